"""The ways to answer a call without loading. Each checks what its source needs checked."""

from __future__ import annotations

import functools
import math
from typing import Any

from seawall.core.arguments import weight
from seawall.core.calls import ABSENT, Call
from seawall.core.copies import Plan, Redefined, while_defined
from seawall.core.engine import log
from seawall.core.entry import Entry
from seawall.core.flights import Flight
from seawall.core.frames import Frame
from seawall.core.interruptions import is_callers_own
from seawall.core.kinds import Unsupported
from seawall.core.policy import is_far_from_due, refresh_time
from seawall.core.ports import Guard
from seawall.core.steps import Steps
from seawall.core.values import NONE, Codec, Unreadable

_USUAL_ALIAS = 64  # bytes, which are part of every entry's size


def from_local(call: Call) -> bool:
    engine = call.engine
    with engine.lock:
        born, entry = engine.ledger.tick, engine.local.get(call.key)
    if entry is None:
        return False
    now = engine.now()
    if not call.trusted and not _survives_outage(call, entry, now):
        return False
    alive = now < entry.expires + entry.grace
    if alive and not is_fresh(call, entry, now, born):
        return False
    if not alive or not _open(call, entry) or (value := value_of(call, entry)) is ABSENT:
        with engine.lock:
            engine.local.drop(entry)
    else:
        entry.hits += 1
        call.is_local = True
        call.answer(value, entry)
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
    if (value := value_of(call, entry)) is ABSENT:
        call.held = None
        return False
    counts = call.function.counts
    if now >= entry.expires:
        counts.stale_serves += 1
        call.answer_unkept(value, spoils=True)
    else:
        counts.local_hits += engine.reader.holds
        counts.redis_hits += not engine.reader.holds
        call.answer(value, entry)
    return True


def from_flight(call: Call, flight: Flight, arrival: int) -> Steps[None]:
    """Take another caller's result, unless it may have been invalidated before this caller arrived."""
    if flight.frame is not None and flight.frame.spoiled:
        return  # not even its error, which may come from uncommitted rows
    if flight.error is not None and call.held is None and is_callers_own(flight.error):
        call.gave_way += 1  # it shares one more load, and after that makes its own
        return
    born = flight.born if flight.frame is None else flight.frame.born
    if (flight.entry is None and flight.error is None) or (arrival > born and flight.is_outdated()):
        return
    if call.offline and not call.trusted:
        # Redis may have held the leader up after it had its result, and we cannot tell what has happened since.
        verified = flight.frame.ended if flight.frame is not None else -math.inf
        if flight.entry is not None:
            verified = max(verified, call.engine.reader.verified_at(flight.entry))
        if call.deadline - call.recipe.policy.timeout > verified + _outage_ttl(call):
            return
    if flight.frame is None:
        call.function.counts.redis_hits += not flight.call.waited
    if flight.frame is not None or flight.call.waited:
        call.function.counts.misses += 1
        call.function.counts.shared_loads += 1
    if flight.entry is not None:
        if (value := value_of(call, flight.entry)) is not ABSENT:
            from_load(call, flight, value)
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
            if engine.now() >= call.function.quiet_until:
                call.function.quiet_until = engine.now() + 60
                log.warning("The refresh of %r failed, so its old value is served: %r", call.name, error)
            engine.flights.rest(call.key, 0.25, 10.0)
            return
    if call.outer is not None:
        call.leave_trace()
        call.outer.absorb(frame)
    raise error


def adopt(call: Call, entry: Entry, now: float) -> None:
    entry.name = call.name
    entry.verified = -math.inf  # it is as current as the reader
    # A provisional value would be replaced by one that expires at the same time.
    # Nor is a draw worth its time for an entry that is far from due and that we will not hold.
    if entry.provisional or (not call.engine.local.capacity and is_far_from_due(entry.expires - now, entry.cost)):
        entry.until = entry.expires
    else:
        entry.until = refresh_time(entry.expires, entry.life, entry.cost)


def install(call: Call, entry: Entry, born: int, *, share: bool = True) -> bool:
    """Put an entry in the local tier and, with `share`, the host tier.

    The check and the insert are one step, so no event can fall between them.
    """
    engine, reader = call.engine, call.engine.reader
    entry.key, entry.function, entry.gate = call.key, call.function, reader.gate
    host = engine.host if share and not call.offline else None
    data = b"" if host is None else entry.pack(reader.clock_offset)
    with engine.lock:
        if engine.ledger.changed(entry.names(), born):
            return False
        epoch, position, missing = reader.epoch, reader.position, entry.payload == NONE
        engine.local.put(entry, missing=missing)
    if host is not None and not missing:  # junk ids must not push real values out
        host.put(call, data, epoch, position)
    return True


def is_fresh(call: Call, entry: Entry, now: float, born: int) -> bool:
    """Whether to serve the entry as it is. One that is due for a refresh is held, to serve if that takes time."""
    if entry.expires <= call.horizon or entry.expires - entry.life < call.cutoff:
        return False
    if now < entry.until:
        return True
    call.hold(entry, born)
    return False


def _survives_outage(call: Call, entry: Entry, now: float) -> bool:
    return now < call.engine.reader.verified_at(entry) + _outage_ttl(call)


def _outage_ttl(call: Call) -> float:
    ttl = call.recipe.policy.outage_ttl
    return call.engine.settings.outage_ttl if ttl is None else ttl


def value_of(call: Call, entry: Entry) -> Any:
    """The caller's own copy of the value. `ABSENT` if it cannot be rebuilt, as from a pickle that does not load."""
    if not (payload := entry.payload):
        try:
            return entry.value if entry.copy is None else entry.copy()
        except KeyError:  # `Redefined`, or the class or its module is gone
            return ABSENT
    try:
        return call.engine.codec.decode(payload, call.key)
    except Unreadable as error:
        call.function.counts.corrupt += 1
        call.engine.flights.mark_pass(call.key)
        call.engine.warn_once(
            f"unreadable {call.function.name}",
            f"The value of {call.name!r} is not cached, as it cannot be rebuilt: {error.__cause__!r}. "
            "Return plain data.",
        )
        return ABSENT


def _decoded_again(codec: Codec, payload: bytes, key: str) -> Any:
    try:
        return codec.decode(payload, key)
    except Unreadable:  # it was readable before
        raise Redefined from None


def _open(call: Call, entry: Entry) -> bool:
    """Make a local entry ready for fast hits. That waits for its first hit, which many entries never get."""
    engine, size = call.engine, None
    if payload := entry.payload:
        codec, key = engine.codec, call.key
        if (value := value_of(call, entry)) is ABSENT:
            return False
        try:
            plan = Plan(value)
            if plan.size > engine.local.capacity // 4:
                raise Unsupported(value)
            entry.value, entry.copy, size = value, while_defined(plan.homes, value, plan.copy), plan.size
        except Unsupported:  # a pickle, or a value that fits only as bytes
            entry.value, entry.copy, size = None, functools.partial(_decoded_again, codec, payload, key), len(payload)
    elif entry.types is not None and call.function.index.get(entry.alias) is entry:
        return True
    alias = call.recipe.alias(call.arguments, call.context)
    if call.has_drifted():
        alias = None
    if size is None and alias is None:
        return True
    with engine.lock:
        if size is not None and entry.payload:
            entry.payload = b""
            engine.local.resize(entry, size - len(payload))
        if engine.local.get(call.key) is entry and engine.watcher.opened(call, entry) and alias is not None:
            is_first = entry.types is None
            entry.alias, entry.types = alias
            call.function.index[entry.alias] = entry
            if is_first and (extra := weight(entry.alias) - _USUAL_ALIAS) > 0:
                engine.local.resize(entry, extra)
    return True
