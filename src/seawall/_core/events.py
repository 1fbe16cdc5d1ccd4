"""What `Cache.subscribe` tells its listeners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from seawall._base.interruptions import raise_if_interruption
from seawall._base.log import log
from seawall._core.load_context import Load
from seawall._core.requests import Request, Result


class Event(msgspec.Struct, frozen=True):
    """The base of all events. A `function` is given by its key template."""


class Hit(Event, frozen=True):
    """Calls were answered from a tier."""

    function: str
    name: str
    tier: Literal["local", "host", "redis"]
    count: int


class LocalHits(Hit, frozen=True):
    """Local hits have no time to tell anybody. They are collected, and reported within a moment by another thread."""

    key: str


class Answered(Event, frozen=True):
    """A call has ended, other than by the quick local hit or the quick rejection of a Bloom filter."""

    request: Request
    result: Result


class LoadStarted(Event, frozen=True):
    """A loader is about to be called, in this very thread or task. If a listener fails, the result is not shared."""

    load: Load
    arguments: tuple[Any, ...]


class LoadEnded(Event, frozen=True):
    """A loader has returned or raised, in this very thread or task."""

    load: Load
    seconds: float
    error: BaseException | None


class Invalidated(Event, frozen=True):
    """An invalidation by this process has reached Redis."""

    names: Sequence[str]
    seconds: float | None
    """How long it took, if it waited to be confirmed."""


class SlowConfirmation(Event, frozen=True):
    """An invalidation has had to wait for other processes, which are given by their ids."""

    processes: Sequence[str]
    seconds: float


class Outage(Event, frozen=True):
    """Redis has become unreachable for this process, or is back."""

    is_over: bool
    reason: str


Listener = Callable[[Any], object]
_KINDS = (Hit, LocalHits, Answered, LoadStarted, LoadEnded, Invalidated, SlowConfirmation, Outage)


class Listeners:
    """Code that would make an event first looks whether `wanted` has its class."""

    def __init__(self) -> None:
        self.wanted: dict[type, tuple[Listener, ...]] = {}
        self.watch_calls = False  # somebody wants an event for each call
        self._subscriptions: dict[object, tuple[Listener, tuple[type, ...]]] = {}

    def subscribe(self, token: object, listener: Listener, kinds: tuple[type, ...]) -> None:
        self._subscriptions[token] = listener, kinds or (Event,)
        self._sort()

    def unsubscribe(self, token: object) -> None:
        self._subscriptions.pop(token, None)
        self._sort()

    def emit(self, event: Event) -> bool:
        """False if a listener failed. That is logged, and never fails the call."""
        has_worked = True
        for listener in self.wanted.get(type(event), ()):
            try:
                listener(event)
            except Exception as error:
                raise_if_interruption(error)
                log.exception("The listener %r failed.", listener)
                has_worked = False
        return has_worked

    def _sort(self) -> None:
        every = list(self._subscriptions.values())
        by_kind = {kind: tuple(listener for listener, kinds in every if issubclass(kind, kinds)) for kind in _KINDS}
        self.wanted = {kind: listeners for kind, listeners in by_kind.items() if listeners}
        self.watch_calls = Hit in self.wanted or Answered in self.wanted
