"""Keeping a loaded value: in Redis if it can be signed, and in the local tier if the ledger agrees."""

from __future__ import annotations

from typing import Any

from seawall.core import hits
from seawall.core.calls import Call
from seawall.core.engine import Engine
from seawall.core.entry import UNSTAMPED, Entry
from seawall.core.errors import RedisError, Refused, UnsupportedValue
from seawall.core.flights import Flight
from seawall.core.frames import Frame
from seawall.core.names import hidden_twins
from seawall.core.packing import TooBig
from seawall.core.ports import Claim
from seawall.core.steps import Steps

MAX_DEPENDENCIES = 10_000


def keep(flight: Flight, claim: Claim, frame: Frame, value: Any) -> Steps[None]:
    """Set `flight.entry` if waiters may have the value, and `flight.kept` if later callers may too."""
    call, engine = flight.call, flight.call.engine
    entry = _entry(call, claim, frame, value)
    if entry is None:
        engine.flights.mark_pass(call.key)
    else:
        engine.flights.unmark(call.key)
        yield from _sign(call, claim, frame, entry)
        hits.adopt(call, entry, engine.now())
        entry.verified = min(frame.ended, frame.verified)
        flight.entry = entry
        flight.kept = (
            may_fill(flight)
            and engine.now() < entry.expires + entry.grace
            and (yield from _fill(flight, claim, entry))
            and (not engine.reader.holds or hits.install(call, entry, frame.born))
        )
        frame.expires = entry.expires
    call.function.counts.refused_fills += not flight.kept


def may_fill(flight: Flight) -> bool:
    return not flight.is_outdated()


def _entry(call: Call, claim: Claim, frame: Frame, value: Any) -> Entry | None:
    policy = call.recipe.policy
    if frame.spoiled or (policy.store_if is not None and not policy.store_if(value)):
        return None
    frame.late.update(policy.tags_of(value))
    frame.late.update(hidden_twins(call.engine.hiding, frame.late))
    try:
        payload = call.engine.codec.encode(value, call.key)
        if len(frame.needs) + len(frame.late) > MAX_DEPENDENCIES and len(set(frame.names())) > MAX_DEPENDENCIES:
            raise TooBig(f"it depends on more than {MAX_DEPENDENCIES:,} names")
    except TooBig as reason:
        call.engine.warn_once(f"big {call.function.name}", f"The value of {call.name!r} is not cached: {reason}.")
        return None
    except UnsupportedValue as error:
        raise UnsupportedValue(f"The value of {call.name!r} cannot be cached: {error}") from error.__cause__
    if not (life := policy.life(value)):
        return None
    expires = min(frame.ended + call.engine.watcher.life(call, payload, life), frame.expires)
    cost = frame.ended - frame.started
    return Entry(expires, expires - frame.ended, policy.grace(value), cost, frame.provisional, claim.stamp, {}, payload)


def _sign(call: Call, claim: Claim, frame: Frame, entry: Entry) -> Steps[None]:
    """Give the entry the stamps of all that it depends on.

    A stamp taken before the load needs no more proof: any later invalidation deletes it. One taken afterwards may
    be younger than an invalidation that the load missed, and only the log can show that.
    """
    engine = call.engine
    frame.need(claim.signed.stamps.items())
    lag_ends, end = claim.signed.lag_ends, entry.expires + entry.grace
    names = [*frame.late, *(call.tags() if end > claim.kept_until else ())]
    if names and not call.offline:
        try:
            signed = yield from engine.shared.sign(names, end - engine.now())
            yield from engine.reader.catch_up()
        except RedisError as error:
            engine.fail(call, error)
        else:
            frame.need(signed.stamps.items())
            lag_ends = max(lag_ends, signed.lag_ends)
    if call.offline:
        frame.need((name, UNSTAMPED) for name in (*frame.late, *call.tags()))
        if engine.settings.replica_lag:
            lag_ends = frame.started + engine.settings.replica_lag  # the marks are in Redis, so assume one
    entry.needs = dict(frame.needs)
    if frame.started < lag_ends < end:
        entry.expires, entry.provisional = min(entry.expires, lag_ends), True
    if entry.provisional:
        entry.grace, frame.provisional = 0.0, True


def _fill(flight: Flight, claim: Claim, entry: Entry) -> Steps[bool]:
    """False if the name's stamp no longer stands. A value that Redis cannot take is still good for this process."""
    call, engine = flight.call, flight.call.engine
    if call.offline or UNSTAMPED in entry.needs.values():
        return True
    try:
        stored = yield from engine.shared.fill(call, claim, entry, entry.expires + entry.grace - engine.now())
    except RedisError as error:
        engine.fail(call, error)
        if not isinstance(error, Refused):
            claim.lease = None  # it will lapse, and this call has waited enough
        return True
    claim.lease = None
    return stored


def release(flight: Flight, *, passed: bool) -> Steps[None]:
    """Give up the flight's fill lease, if no fill has ended it."""
    call, claim = flight.call, flight.claim
    if claim is None or (lease := claim.lease) is None:
        return
    claim.lease = None
    try:
        # After an invalidation the next load may well be stored, so others should still share it.
        yield from call.engine.shared.release(call, lease, passed=passed and not flight.is_outdated())
    except RedisError as error:
        call.engine.fail(call, error)


def tend_leases(engine: Engine) -> Steps[None]:
    """Renew the fill leases of running loads, and free those of loads that can no longer be stored."""
    leases = []
    for flight in engine.flights.leased.copy():
        if flight.is_outdated() or flight.is_stranded():
            yield from release(flight, passed=False)
        elif flight.claim is not None and (lease := flight.claim.lease) is not None:
            leases.append((flight.call, lease))
    if leases:
        yield from engine.shared.extend(leases)
