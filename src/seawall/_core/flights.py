"""Single-flight: the loads under way in this process, which callers that miss the same key wait for."""

from __future__ import annotations

import asyncio
import threading
from types import TracebackType
from typing import Any

from seawall._base.chance import backoff
from seawall._base.steps import Signal
from seawall._codec.entry import Entry
from seawall._core.ledger import Ledger, Moment
from seawall._core.limits import Permit
from seawall._core.load_context import LoadContext
from seawall._core.requests import Request

_PASS = 30.0
_MOST_MARKS = 10_000


class Flight:
    """One caller, the leader, gets a value for all who wait. Only the leader calls the methods that change it."""

    load: LoadContext | None = None  # once the leader has called the source
    lease: bytes | None = None  # the fill lease, until it is used or given up
    won: bytes | None = None  # the same, until the processes that wait for it have been answered
    entry: Entry | None = None  # the value, if waiters may have it
    verified = 0.0  # when that was last known to be current
    is_fit_for_peers = False  # those of other processes too
    kept = False  # later callers may have it too
    checked: Moment | None = None  # the outcome is good for callers that arrived before this
    is_cut_off = False  # the leader could not ask Redis
    first_arrival: Moment | None = None  # of its waiters
    last_arrival: Moment | None = None
    came_from_peer = False  # the leader waited for another process's load
    permit: Permit | None = None  # for which its leader may be queueing
    began: float | None = None  # if another process has handed its result over: no later than that load's start
    error: Exception | None = None
    traceback: TracebackType | None = None

    def __init__(self, request: Request, ledger: Ledger, *, is_refresh: bool, batches: object) -> None:
        self.request = request
        self.is_refresh = is_refresh  # its leader has a stale value, so Redis has one too
        self.batches = batches  # where its leader's load gathers with others
        self.thread = threading.get_ident()
        self.loop = None if request.blocking else asyncio._get_running_loop()
        self.born = Moment(ledger)
        self.landed = Signal()
        self.lent = Signal()  # a load that holds a permit waits for this one

    def is_stranded(self) -> bool:
        """Whether its event loop has stopped, as one does between two `run_until_complete`, or for good."""
        return self.loop is not None and not self.loop.is_running()

    def is_outdated(self) -> bool:
        """Whether we have been told that something it depends on was invalidated since its load or read began."""
        born = (self.load or self).born
        return born.tick != born.ledger.tick and born.changed(self.names())

    def restart(self, *, is_refresh: bool) -> None:
        """The leader is about to ask Redis, so whatever it gets is younger than this moment."""
        self.born, self.is_refresh = Moment(self.born.ledger), is_refresh

    def note_arrival(self, arrival: Moment) -> None:
        """Called by a waiter."""
        if self.last_arrival is None or arrival.serial > self.last_arrival.serial:
            self.last_arrival = arrival
        if self.first_arrival is None or arrival.serial < self.first_arrival.serial:
            self.first_arrival = arrival
        if self.permit is not None:
            self.permit.hurry()

    def queue_with(self, permit: Permit) -> None:
        self.permit = permit

    def is_good_for(self, arrival: Moment) -> bool:
        """Whether a caller arrived before the load or read began, or before its names were found to be unchanged."""
        if self.began is not None:
            return arrival.time < self.began
        born = (self.load or self).born
        return arrival.serial < born.serial or (self.checked is not None and arrival.serial < self.checked.serial)

    def note_check(self, moment: Moment) -> None:
        self.checked = moment

    def note_cut_off(self) -> None:
        self.is_cut_off = True

    def names(self) -> list[str]:
        """All that the outcome depends on."""
        if self.load is not None:
            return [self.request.name, *self.request.tags, *self.load.names()]
        return [] if self.entry is None else list(self.entry.names())

    def begin_load(self, load: LoadContext | None) -> None:
        self.load = load

    def take_lease(self) -> bytes | None:
        """The fill lease, for whoever ends it."""
        lease, self.lease = self.lease, None
        return lease

    def note_answered(self) -> None:
        self.lease = self.won = None

    def succeed(self, entry: Entry, verified: float, *, kept: bool, came_from_peer: bool = False) -> None:
        self.verified, self.kept, self.came_from_peer, self.entry = verified, kept, came_from_peer, entry

    def note_fit_for_peers(self, is_fit: bool) -> None:
        self.is_fit_for_peers = is_fit

    def take_over(self, entry: Entry, began: float) -> None:
        """Another process has loaded this, and could not store it."""
        self.began = began
        self.succeed(entry, began, kept=False, came_from_peer=True)

    def fail(self, error: Exception) -> None:
        self.error, self.traceback = error, error.__traceback__


class Flights:
    def __init__(self, lock: Any, ledger: Ledger) -> None:
        self._lock = lock
        self._ledger = ledger
        self.flying: dict[str, Flight] = {}
        self.leased: set[Flight] = set()  # those that have won a fill lease, which the maintenance thread renews
        self.in_background: set[Flight] = set()
        self._passes: dict[str, float] = {}
        self._delays: dict[str, tuple[float, int]] = {}

    def use_lock(self, lock: Any) -> None:
        self._lock = lock

    def join(self, own: Flight, arrival: Moment) -> Flight:
        """The flight to wait for; or `own`, which its caller then has to lead."""
        key = own.request.key
        if self._passes and self._passes.get(key, 0) > self._ledger.now():
            return own
        with self._lock:
            flight = self.flying.get(key)
            if flight is None or flight.is_stranded() or (not flight.is_good_for(arrival) and flight.is_outdated()):
                self.flying[key] = own
                return own
        # A leader on this very thread cannot go on while we block, unless both are items of one `many`.
        is_sibling = own.batches is not None and own.batches is flight.batches
        return own if own.request.blocking and flight.thread == own.thread and not is_sibling else flight

    def hold_lease(self, flight: Flight, lease: bytes) -> None:
        flight.lease = flight.won = lease
        self.leased.add(flight)

    def send_to_background(self, flight: Flight, request: Request) -> None:
        flight.request, flight.thread = request, 0
        self.in_background.add(flight)

    def land(self, flight: Flight) -> None:
        """End the flight and wake its waiters. It may be called more than once."""
        with self._lock:
            if self.flying.get(flight.request.key) is flight:
                del self.flying[flight.request.key]
        self._ledger.unpin(flight)
        self.leased.discard(flight)
        self.in_background.discard(flight)
        flight.landed.fire()

    def mark_pass(self, key: str) -> None:
        """The key's values cannot be shared, so its callers load side by side instead of one after another."""
        if len(self._passes) > _MOST_MARKS:
            self._passes.clear()
        self._passes[key] = self._ledger.now() + _PASS

    def delay_refresh(self, key: str, base: float = 0.25, cap: float = 10.0) -> None:
        """Put off the next refresh of a value that can still be served, for longer each time."""
        if len(self._delays) > _MOST_MARKS:
            self._delays.clear()
        attempt = self._delays.get(key, (0, 0))[1]
        self._delays[key] = self._ledger.now() + backoff(attempt, base, cap), attempt + 1

    def is_refresh_delayed(self, key: str) -> bool:
        return self._ledger.now() < self._delays.get(key, (0, 0))[0]

    def unmark(self, key: str) -> None:
        self._passes.pop(key, None)
        self._delays.pop(key, None)
