"""Flights: the loads under way in this process, which callers that miss the same key wait for."""

from __future__ import annotations

import asyncio
import threading
from types import TracebackType
from typing import TYPE_CHECKING

from seawall.core.entry import Entry
from seawall.core.errors import RecursiveLoad
from seawall.core.policy import backoff
from seawall.core.steps import Signal

if TYPE_CHECKING:
    from seawall.core.calls import Call
    from seawall.core.engine import Engine
    from seawall.core.frames import Frame
    from seawall.core.ports import Claim

_PASS = 30.0
_MOST_MARKS = 10_000


class Flight:
    frame: Frame | None = None  # set once the load has begun
    claim: Claim | None = None
    entry: Entry | None = None
    kept = False  # the entry passed every check
    error: Exception | None = None
    traceback: TracebackType | None = None

    def __init__(self, call: Call) -> None:
        self.call = call
        self.thread = threading.get_ident()
        self.loop = None if call.blocking else asyncio._get_running_loop()
        self.born = call.engine.ledger.tick
        self.landed = Signal()
        self.lent = Signal()  # a load that holds a permit waits for this one
        call.flight = self

    def is_stranded(self) -> bool:
        """Whether its event loop has stopped, as one does between two `run_until_complete`, or for good."""
        return self.loop is not None and not self.loop.is_running()

    def is_outdated(self) -> bool:
        """Whether something that the result depends on has been invalidated since its load or read began."""
        changed = self.call.engine.ledger.changed
        if self.frame is not None:
            return changed([self.call.name, *self.call.tags(), *self.frame.names()], self.frame.born)
        return self.entry is not None and changed(self.entry.names(), self.born)


class Flights:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.flying: dict[str, Flight] = {}
        self.leased: set[Flight] = set()  # those whose fill lease the keeper renews
        self.in_background: set[Flight] = set()
        self._passes: dict[str, float] = {}
        self._rests: dict[str, tuple[float, int]] = {}

    def join(self, call: Call) -> Flight:
        """The flight that will answer `call`. The caller has to lead it if it is the flight's own `call`."""
        if (
            _is_loading(call)
            or call.gave_way > 1
            or (self._passes and self._passes.get(call.key, 0) > self._engine.now())
        ):
            return Flight(call)
        with self._engine.lock:
            flight = self.flying.get(call.key)
            if flight is None or flight.is_outdated() or flight.is_stranded():
                flight = self.flying[call.key] = Flight(call)
            elif call.blocking and flight.thread == threading.get_ident() and not _are_siblings(call, flight.call):
                return Flight(call)  # its leader cannot go on while this thread waits
        return flight

    def land(self, flight: Flight) -> None:
        with self._engine.lock:
            if self.flying.get(flight.call.key) is flight:
                del self.flying[flight.call.key]
        self._engine.ledger.pins.pop(flight, None)
        self.leased.discard(flight)
        self.in_background.discard(flight)
        flight.landed.fire()
        if flight.call.flight is flight:
            flight.call.flight = None

    def mark_pass(self, key: str) -> None:
        """The key's values cannot be shared, so its callers load side by side instead of one after another."""
        if len(self._passes) > _MOST_MARKS:
            self._passes.clear()
        self._passes[key] = self._engine.now() + _PASS

    def rest(self, key: str, base: float, cap: float) -> None:
        """Put off the next refresh of a value that can still be served, for longer each time."""
        if len(self._rests) > _MOST_MARKS:
            self._rests.clear()
        attempt = self._rests.get(key, (0, 0))[1]
        self._rests[key] = self._engine.now() + backoff(attempt, base, cap), attempt + 1

    def is_resting(self, key: str) -> bool:
        return self._engine.now() < self._rests.get(key, (0, 0))[0]

    def unmark(self, key: str) -> None:
        self._passes.pop(key, None)
        self._rests.pop(key, None)


def _are_siblings(one: Call, other: Call) -> bool:
    return one.batches is not None and one.batches is other.batches


def _is_loading(call: Call) -> bool:
    """Whether the call is made from within a batch that includes it. Within its own single load, it is an error."""
    if call.scope is None or call.scope.frame is None:
        return False
    merged = False  # beneath a batch, it may be another item that needs the key
    for frame in call.scope.frame.lineage():
        merged |= frame.is_batch
        if frame.engine is call.engine and call.key in frame.keys:
            if not merged:
                raise RecursiveLoad(
                    f"The load of {call.name!r} needs its own result. Break the cycle of calls, or give a task that "
                    "the loader does not wait for a context of its own: context=contextvars.Context()."
                )
            call.batches = None
            return True
    return False
