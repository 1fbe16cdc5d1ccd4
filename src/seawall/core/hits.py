"""The ways to answer a call without loading. Each checks what its source needs checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seawall.core.calls import Call
from seawall.core.copies import Plan
from seawall.core.engine import log
from seawall.core.entry import IDENTITY, Entry, unpack
from seawall.core.errors import RedisError
from seawall.core.flights import Flight
from seawall.core.kinds import Unsupported
from seawall.core.policy import refresh_time
from seawall.core.ports import Claim, Guard
from seawall.core.scope import Frame
from seawall.core.steps import Steps
from seawall.core.values import NONE, Unreadable


def from_local(call: Call) -> bool:
    engine = call.engine
    with engine.lock:
        born, entry = engine.ledger.tick, engine.local.get(call.key)
    if entry is None:
        return False
    now = engine.now()
    if not call.trusted and not _survives_outage(call, entry, now):
        return False
    if now >= entry.expires + entry.grace or not _open(call, entry):
        with engine.lock:
            engine.local.drop(entry)
    elif _is_fresh(call, entry, now, born):
        entry.hits += 1
        call.answer(value_of(call, entry), entry)
    return call.answered


def from_guard(call: Call, guard: Guard) -> bool:
    guard.touch()
    if not call.trusted or call.held is not None or not guard.denies(call.arguments):
        return False
    if guard.wants_sample():
        call.sampled = True
        return False
    call.function.counts.rejections += 1
    call.answer_unkept(None, spoils=False)
    if call.outer is not None:
        call.leave_trace()
        call.outer.late.update(guard.names(call.arguments))
        call.outer.expires = min(call.outer.expires, call.engine.now() + call.recipe.policy.life(None))
    return True


def from_redis(calls: Sequence[Call]) -> Steps[None]:
    first, engine = calls[0], calls[0].engine
    born = engine.ledger.tick
    # Stamps that are sure to be needed travel with the entries.
    names = first.tags() if len(calls) == 1 else [first.function.name]
    if first.trusted:
        names = [name for name in names if name not in engine.reader.stamps]
    replies = yield from engine.shared.read(calls, names)
    stamps = dict(zip(names, replies[len(calls) :], strict=True))
    yield from _accept(calls, replies, stamps, born)
    first.function.missed = not first.answered and len(calls) == 1


def from_stored(call: Call, claim: Claim, born: int) -> Steps[Entry | None]:
    """Try the entry that a claim found in Redis."""
    entries = yield from _accept([call], [claim.stored], dict(claim.signed.stamps), born)
    if not call.answered:
        return None
    call.function.missed = False
    return entries[0][1]


def _accept(
    calls: Sequence[Call], stored: Sequence[Any], stamps: dict[str, Any], born: int
) -> Steps[list[tuple[Call, Entry]]]:
    """Answer calls from stored entries that are still valid. `stamps` are those just read from Redis."""
    first, engine = calls[0], calls[0].engine
    reader, counts = engine.reader, first.function.counts
    known = (reader.stamps if first.trusted and not stamps else stamps).items()
    offset = reader.clock_offset
    valid, doubtful = [], []
    for call, data in zip(calls, stored, strict=False):
        if type(data) is bytes:
            call.seen = data[:IDENTITY] or b"-"
            if (entry := unpack(data, offset)) is None:
                counts.corrupt += 1
            elif entry.needs.items() <= known:
                valid.append((call, entry))
            else:
                doubtful.append((call, entry))
        elif data is not None:
            engine.fail(call, data)
    if doubtful:
        valid += yield from _validate(doubtful, stamps)
    if first.trusted and stamps:
        reader.remember({name: stamp for name, stamp in stamps.items() if type(stamp) is bytes}, born)
    if engine.ledger.floor > born:
        for call in calls:
            call.seen = b""
        return []  # the epoch may have changed between the reads, which then prove nothing together
    now = engine.now()
    for call, entry in valid:
        if now >= entry.expires + entry.grace:
            continue
        try:
            value = engine.codec.decode(entry.payload, call.key)
        except Unreadable:
            counts.corrupt += 1
            continue
        adopt(call, entry, now)
        if reader.holds:
            install(call, entry, born)
        if _is_fresh(call, entry, now, born):
            if call.waited:
                counts.misses += 1
                counts.shared_loads += 1
            else:
                counts.redis_hits += 1
            call.answer(value, entry)
    return valid


def _validate(found: list[tuple[Call, Entry]], stamps: dict[str, Any]) -> Steps[list[tuple[Call, Entry]]]:
    """Keep the entries whose stamps all stand. A cached stamp may confirm one, but only Redis can reject it."""
    first = found[0][0]
    cached = first.engine.reader.stamps if first.trusted else {}
    unconfirmed = [[need for need in entry.needs.items() if cached.get(need[0]) != need[1]] for _, entry in found]
    if names := list({name: None for needs in unconfirmed for name, _ in needs if name not in stamps}):
        stamps.update(zip(names, (yield from first.engine.shared.read((), names)), strict=True))
    valid = []
    for (call, entry), needs in zip(found, unconfirmed, strict=True):
        wrong = [stamps[name] for name, stamp in needs if stamps[name] != stamp]
        if not wrong:
            valid.append((call, entry))
        elif isinstance(wrong[0], RedisError):
            call.engine.fail(call, wrong[0])
    return valid


def from_held(call: Call) -> bool:
    """Serve the value that is being refreshed, unless it has been invalidated or has run out since we found it."""
    entry, engine = call.held, call.engine
    if entry is None:
        return False
    now = engine.now()
    if (
        now >= entry.expires + entry.grace
        or engine.ledger.changed(entry.names(), call.held_since)
        or (not call.trusted and call.offline and not _survives_outage(call, entry, now))
    ):
        call.held = None
        return False
    counts = call.function.counts
    if now >= entry.expires:
        counts.stale_serves += 1
        call.answer_unkept(value_of(call, entry), spoils=True)
    else:
        counts.local_hits += engine.reader.holds
        counts.redis_hits += not engine.reader.holds
        call.answer(value_of(call, entry), entry)
    return True


def from_flight(call: Call, flight: Flight, arrival: int) -> Steps[None]:
    """Take another caller's result, unless it may have been invalidated before this caller arrived."""
    born = flight.born if flight.frame is None else flight.frame.born
    if (flight.entry is None and flight.error is None) or (arrival > born and flight.is_outdated()):
        return
    if flight.frame is None:
        call.function.counts.redis_hits += not flight.call.waited
    if flight.frame is not None or flight.call.waited:
        call.function.counts.misses += 1
        call.function.counts.shared_loads += 1
    if flight.entry is not None:
        from_load(call, flight, value_of(call, flight.entry))
    elif flight.error is not None and flight.frame is not None:
        # From the load's own traceback, or each waiter would add to the last one's.
        yield from despite(call, flight.error.with_traceback(flight.traceback), flight.frame)


def from_load(call: Call, flight: Flight, value: Any) -> None:
    if flight.entry is not None and flight.kept:
        call.answer(value, flight.entry)
        return
    call.answer_unkept(value, spoils=flight.entry is None)
    if call.outer is not None and flight.frame is not None:
        # The outer load now fails the same checks, and its waiters are judged by the same dates.
        call.leave_trace()
        call.outer.absorb(flight.frame)


def despite(call: Call, error: Exception, frame: Frame) -> Steps[None]:
    """The load failed: serve the value that it was to replace, or raise."""
    engine = call.engine
    if call.held is not None:
        # The load took time, and an invalidation confirmed meanwhile must not be answered with the old value.
        if not call.offline and not engine.reader.is_trusted() and (failure := (yield from engine.reader.renew())):
            call.trusted = False
            engine.fail(call, failure)
        if from_held(call):
            log.warning("The refresh of %r failed, so its old value is served: %r", call.name, error)
            engine.flights.rest(call.key, 0.25, 10.0)
            return
    if call.outer is not None:
        call.leave_trace()
        call.outer.absorb(frame)
    raise error


def adopt(call: Call, entry: Entry, now: float) -> None:
    entry.name = call.name
    entry.verified = now
    # A provisional value would be replaced by one that expires at the same time.
    entry.until = entry.expires if entry.provisional else refresh_time(entry.expires, entry.life, entry.cost)


def install(call: Call, entry: Entry, born: int) -> bool:
    """Put an entry in the local tier. The check and the insert are one step, so no event can fall between them."""
    engine = call.engine
    entry.key, entry.function, entry.gate = call.key, call.function, engine.reader.gate
    with engine.lock:
        if engine.ledger.changed(entry.names(), born):
            return False
        engine.local.put(entry, missing=entry.payload == NONE)
    return True


def _is_fresh(call: Call, entry: Entry, now: float, born: int) -> bool:
    """Whether to serve the entry as it is. One that is due for a refresh is held, to serve if that takes time."""
    if entry.expires <= call.horizon:
        return False
    if now < entry.until:
        return True
    call.held, call.held_since = entry, born
    return False


def _survives_outage(call: Call, entry: Entry, now: float) -> bool:
    ttl = call.recipe.policy.outage_ttl
    return now < call.engine.reader.verified_at(entry) + (call.engine.settings.outage_ttl if ttl is None else ttl)


def value_of(call: Call, entry: Entry) -> Any:
    if payload := entry.payload:
        return call.engine.codec.decode(payload, call.key)
    return entry.value if entry.copy is None else entry.copy()


def _open(call: Call, entry: Entry) -> bool:
    """Make a local entry ready for fast hits. That waits for its first hit, which many entries never get."""
    engine, size = call.engine, None
    if payload := entry.payload:
        codec, key = engine.codec, call.key
        try:
            value = codec.decode(payload, key)
            plan = Plan(value)
            entry.value, entry.copy, size = value, plan.copy, plan.size
        except Unsupported:  # a pickle
            entry.value, entry.copy, size = None, lambda: codec.decode(payload, key), len(payload)
        except Unreadable:
            return False
    elif entry.types is not None and call.function.index.get(entry.alias) is entry:
        return True
    alias = call.recipe.alias(call.arguments)
    if size is None and alias is None:
        return True
    with engine.lock:
        if size is not None and entry.payload:
            entry.payload = b""
            engine.local.resize(entry, size - len(payload))
        if alias is not None and engine.local.get(call.key) is entry:
            entry.alias, entry.types = alias
            call.function.index[entry.alias] = entry
    return True
