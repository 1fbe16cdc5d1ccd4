"""What the caller's context says about a cached call: which load it is part of, and whether to skip the cache."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from seawall.core import names
from seawall.core.entry import UNSTAMPED, Entry
from seawall.core.errors import SeawallError
from seawall.core.steps import Signal

if TYPE_CHECKING:
    from seawall.core.calls import Function
    from seawall.core.engine import Engine


class Frame:
    """One running load, and all that its result will depend on."""

    __slots__ = (
        "born",
        "ended",
        "engine",
        "expires",
        "function",
        "has_permit",
        "horizon",
        "is_batch",
        "items",
        "keys",
        "late",
        "lent",
        "needs",
        "own",
        "parent",
        "provisional",
        "spoiled",
        "started",
        "verified",
    )

    def __init__(self, engine: Engine, parent: Frame | None, keys: frozenset[str]) -> None:
        self.engine = engine
        self.parent = parent
        self.keys = keys  # of the entries being loaded
        self.function: Function | None = None  # set as its loader is called
        self.is_batch = False
        self.items: Collection[Any] = ()  # what a batch was asked for
        self.own: dict[Any, list[str]] | None = None  # in a batch: for each item, names that only its value depends on
        self.born = engine.ledger.tick
        self.started = engine.now()
        self.ended = 0.0
        self.needs: dict[str, bytes] = {}  # stamps inherited from inner values
        self.late: set[str] = set()  # names learnt without a stamp; these need a look at the log before the fill
        self.expires = math.inf  # the first expiry of an inner value
        self.verified = math.inf  # the oldest inner value that was served without a lease
        self.horizon = 0.0  # inner values that expire by then are refreshed, as they would cap this one
        self.provisional = False
        self.spoiled = False  # it used something that must not be kept
        self.has_permit: bool = parent is not None and parent.has_permit
        self.lent: tuple[Signal, ...] = () if parent is None else parent.lent  # of its flight and those around it

    def may_lend(self) -> bool:
        return self.has_permit or any(signal.fired for signal in self.lent)

    def inherit(self, entry: Entry) -> None:
        """Depend on an inner value, under the stamps that it was validated with."""
        self.need([(entry.name, entry.stamp), *entry.needs.items()])
        self.expires = min(self.expires, entry.expires)
        self.provisional |= entry.provisional

    def need(self, stamps: Iterable[tuple[str, bytes]]) -> None:
        for name, stamp in stamps:
            if self.needs.setdefault(name, stamp) != stamp:
                self.needs[name] = UNSTAMPED  # at most one of the two is current

    def names(self) -> list[str]:
        return [*self.needs, *self.late]

    def absorb(self, inner: Frame) -> None:
        """Depend on all that an inner load read, when that load left no entry to inherit from."""
        self.need(inner.needs.items())
        self.late |= inner.late
        self.born = min(self.born, inner.born)
        self.expires = min(self.expires, inner.expires)
        self.verified = min(self.verified, inner.verified)
        self.provisional |= inner.provisional
        self.spoiled |= inner.spoiled

    def lineage(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            if not frame.ended:
                yield frame
            frame = frame.parent


class Bypass:
    """While it is `active`, calls to `cache` from the contexts that carry it skip every tier and flight."""

    __slots__ = ("active", "cache", "lasting")

    def __init__(self, cache: object, *, lasting: bool = False) -> None:
        self.lasting = lasting  # it outlives the loader or block in which it began
        self.cache = cache
        self.active = True


@dataclass(frozen=True, slots=True)
class Scope:
    frame: Frame | None = None
    tracking: bool = True
    bypasses: tuple[Bypass, ...] = ()

    def running(self) -> Frame | None:
        """The innermost load that is still running. A task can outlive the load that started it."""
        frame = self.frame
        return frame if frame is None or not frame.ended else next(frame.lineage(), None)

    def dependent(self) -> Frame | None:
        """The load that depends on what is read here."""
        return self.running() if self.tracking else None

    def skips(self, cache: object) -> bool:
        return any(bypass.active and bypass.cache is cache for bypass in self.bypasses)


# None wherever there is nothing to heed, which is all that the local hit has to check.
current: ContextVar[Scope | None] = ContextVar("seawall", default=None)


def carry(bypass: Bypass) -> None:
    """Make this context heed a bypass that no block encloses, such as that of a transaction which has written."""
    scope = current.get() or Scope()
    if bypass not in scope.bypasses:
        current.set(replace(scope, bypasses=(*(other for other in scope.bypasses if other.active), bypass)))


def leave(token: Token[Scope | None]) -> None:
    """Go back to the scope before, with any lasting bypass that began since."""
    inner = current.get()
    current.reset(token)
    if inner is not None:
        for bypass in inner.bypasses:
            if bypass.active and bypass.lasting:
                carry(bypass)


def tidy() -> None:
    """Drop a scope that has nothing left to say, which would keep local hits off their fast path."""
    scope = current.get()
    if scope and scope.running() is None and scope.tracking and not any(b.active for b in scope.bypasses):
        current.set(None)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        try:
            leave(token)
        except ValueError:
            raise SeawallError(
                "This block began and ended in different contexts, so it covered none of the calls in between. "
                "In FastAPI, make the dependency an `async def`, or put the block in the endpoint."
            ) from None


def depends_on(*tags: str) -> None:
    """Inside a loader, make its result depend on these names. Outside one, do nothing."""
    checked = names.checked(tags, "depends_on()")
    if (scope := current.get()) is not None and (frame := scope.dependent()) is not None:
        frame.late.update(checked)


@contextmanager
def untracked() -> Iterator[None]:
    """Inside a loader, read cached values without depending on them."""
    with entered(replace(current.get() or Scope(), tracking=False)):
        yield


@contextmanager
def bypassing(cache: object) -> Iterator[None]:
    scope, bypass = current.get() or Scope(), Bypass(cache)
    try:
        with entered(replace(scope, bypasses=(*scope.bypasses, bypass))):
            yield
    finally:
        bypass.active = False
