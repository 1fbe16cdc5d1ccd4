"""Fill leases, from the win to the release, and waiting for the process that has one.

A key that is invalidated faster than it loads is never stored. Its loads are shared all the same: a result is good for
every caller that arrived before the load began, so the loader hands it over through a key of its own.
"""

from __future__ import annotations

from itertools import count

from seawall._base.chance import backoff
from seawall._base.steps import Signal, Steps, Wait
from seawall._codec.entry import unpack
from seawall._core.calls import ABSENT, Call, count_failure
from seawall._core.engine import Engine
from seawall._core.flights import Flight
from seawall._core.ledger import Moment
from seawall._core.load import answer_from
from seawall._core.ports import LONGEST_LEASE, Claim
from seawall.errors import RedisError

POLL = 0.05  # an invalidation deletes the list of waiters, so nobody may be left to wake us
_SILENCE = 0.6  # a loader shows that it is still running within a round of maintenance


def release(call: Call, flight: Flight, *, passed: bool) -> Steps[None]:
    """No fill has ended the flight's lease. Give it up, and hand over what the load has for those who wait."""
    engine, won, lease, entry = call.engine, flight.won, flight.take_lease(), flight.entry
    flight.note_answered()
    if won is None:
        return
    is_fit = entry is not None and flight.is_fit_for_peers and not call.offline
    try:
        if entry is not None and is_fit:
            yield from engine.backend.hand_over(won, entry.pack(engine.reader.clock_offset))
        # After an invalidation the next load may well be stored, so others should still share it.
        passed = passed and not is_fit and not flight.is_outdated()
        is_released = lease is not None and (yield from engine.backend.release(flight.request, lease, passed=passed))
        if not is_released and not is_fit:
            yield from engine.backend.hand_over(won, b"")
    except RedisError as error:
        count_failure(call.function, flight.request.name, error)


def renew_fill_leases(engine: Engine) -> Steps[None]:
    """Renew the fill leases of running loads, and free those of loads that can no longer be stored."""
    leases = []
    for flight in engine.flights.leased.copy():
        is_stranded = flight.is_stranded()
        if (is_stranded or flight.is_outdated()) and (lease := flight.take_lease()) is not None:
            yield from engine.backend.release(flight.request, lease, passed=False)
        if (won := flight.won) is not None and not is_stranded:
            leases.append((flight.request, won))
    if leases:
        yield from engine.backend.extend(leases)


def await_result(call: Call, flight: Flight, claim: Claim, filled: Signal, until: float, first: Moment) -> Steps[bool]:
    """Wait out another process's load, which began after the flight's `first` caller arrived. True if it gave a value.

    Otherwise the key was filled, or the load has nothing for us, and a new claim will show which. Raises `RedisError`.
    """
    engine, request, seen = call.engine, call.request, call.engine.now()
    assert claim.busy is not None
    for attempt in count():
        yield Wait([filled], min(until, engine.now() + backoff(attempt, 0.01, POLL)))
        progress = yield from engine.backend.progress(request, claim.busy)
        seen = engine.now() if progress.is_running else seen
        if progress.has_ended or filled.fired or engine.now() >= min(until, seen + _SILENCE):
            break
    entry = unpack(request.name, progress.entry, engine.reader.clock_offset) if progress.entry else None
    if entry is None or engine.backlog.voids(entry.names(), first) or (value := call.decode(entry)) is ABSENT:
        return False
    # The loader may have read, from its own memory, an inner value that we have invalidated without waiting for it.
    if engine.backlog.last_unconfirmed + LONGEST_LEASE > claim.busy_since and entry.needs.keys() - request.tags:
        return False
    flight.take_over(entry, claim.busy_since)
    if flight.is_good_for(call.arrival):
        call.count_hit("shared")
        answer_from(flight, call, value, "shared")
    return True
