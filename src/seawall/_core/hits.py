"""Answering a call from a tier or by the guard. Each checks what its source needs checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from seawall._base.steps import Steps
from seawall._codec.copies import Redefined, while_defined
from seawall._codec.entry import IDENTITY, UNSTAMPED, Entry, unpack
from seawall._codec.graphs import plan_for
from seawall._codec.kinds import Unsupported
from seawall._codec.orms import Unbound
from seawall._codec.values import Codec, Unreadable
from seawall._core.calls import ABSENT, Call
from seawall._core.functions import Guard
from seawall._core.ledger import Moment
from seawall._core.load import keep_locally, refresh_time_of
from seawall._core.policy import is_far_from_due
from seawall._core.ports import BROADCAST_HEAD, Claim
from seawall._core.requests import Source
from seawall._keys.arguments import weight
from seawall._tiers.host import Host
from seawall._tiers.local_entry import LocalEntry
from seawall.errors import RedisError

_USUAL_ALIAS = 64  # bytes, which are part of every entry's size


def from_local(call: Call, unheld: list[tuple[Call, LocalEntry]] | None = None) -> bool:
    """An entry that cannot be served before it is held goes on the list `unheld`."""
    engine = call.engine
    if engine.local.get(call.request.key) is None:
        return False
    with engine.lock:
        found, kept = Moment(engine.ledger), engine.local.get(call.request.key)
    if kept is None:
        return False
    entry, now, verified = kept.entry, found.time, engine.reader.verified_at(kept.verified, kept.held_until)
    if now < entry.expires + entry.stale_ttl:
        if not call.is_usable(entry) or not (call.trusted or call.survives_outage(verified, now)):
            return False
        if now >= kept.held_until:
            if call.trusted:
                if unheld is not None:
                    unheld.append((call, kept))
                return False
            if call.outer is not None:  # nobody will tell us if it has changed, so the directory has to be asked
                call.outer.backdate(found.at(kept.position))
        # One that was loaded without Redis has no stamp, so no other process could use what is built on it.
        lacks_stamp = entry.stamp == UNSTAMPED and call.outer is not None and call.trusted and not call.offline
        if now >= kept.due or lacks_stamp:
            call.note_stale(entry, "local", functools.partial(_value_of, call, kept), found, verified)
            return False
        if _prepare_fast_hits(call, kept) and (value := _value_of(call, kept)) is not ABSENT:
            kept.hits += 1
            call.answer(value, "local", entry, verified)
            if engine.local.hits.samples_wanted > 0:
                engine.local.hits.sample(kept)
                engine.reader.close_gate()
            return True
    with engine.lock:
        engine.local.drop(kept)
    return False


def from_unheld(unheld: list[tuple[Call, LocalEntry]]) -> Steps[None]:
    """Hold these local entries, and answer the calls with those that are still good."""
    try:
        yield from unheld[0][0].engine.holds.hold_entries([kept for _, kept in unheld])
    except RedisError as error:
        for call, _ in unheld:
            call.trusted = False
            call.fail(error)
    for call, _ in unheld:
        from_local(call)


def from_guard(call: Call, guard: Guard) -> bool:
    request = call.request
    guard.touch()
    if not call.trusted or call.stale is not None or not guard.denies(request.arguments):
        return False
    if guard.wants_sample():
        call.is_sample = True
        return False
    call.function.counts.rejections += 1
    call.answer_unkept(None, "guard")
    if call.outer is not None:
        call.pass_to_outer()
        call.outer.depend_on_valid(guard.names(request.arguments))
        call.outer.expire_within(request.spec.policy.ttl_of(None))
    return True


def from_host(call: Call, host: Host) -> bool:
    """The host tier gives only what the host's inbox shows to be valid, so it needs the lease and no stamps."""
    born = Moment(call.engine.ledger)
    if (found := host.get(call.request.key, born.time)) is None or born.time >= found[0].expires:
        return False
    return _serve(call, found[0], "host", born, found[1])


def from_redis(
    calls: Sequence[Call], claim: Claim | None = None, born: Moment | None = None, *, unless_behind: bool = False
) -> Steps[Entry | None]:
    """Read the calls' entries, or take the one that a claim found after the moment `born`. Returns one served.

    With `unless_behind`, it serves none if the broadcast has a notice that this process had not applied.
    """
    first = calls[0]
    engine, function, trusted = first.engine, first.function, first.trusted
    reader, born = engine.reader, born or Moment(engine.ledger)
    cached = engine.stamps.by_name if trusted and born.time < engine.stamps.held_until else {}
    stamps: dict[str, Any]
    if claim is None:
        # Stamps that are sure to be needed travel with the entries.
        names = first.request.tags if len(calls) == 1 else [function.name]
        if cached:
            names = [name for name in names if name not in cached]
        keys = [call.request.key for call in calls]
        if unless_behind:
            *stored, head = yield from engine.backend.read(keys, [*names, BROADCAST_HEAD])
            if type(head) is bytes and (int(head) != reader.broadcast or function.wrappers):
                return None
            if type(head) is not bytes:
                stored[0] = head
        else:
            stored = yield from engine.backend.read(keys, names)
        stamps = {names[0]: stored[-1]} if len(names) == 1 else dict(zip(names, stored[len(calls) :], strict=True))
    else:
        stored, stamps = [claim.stored], {} if claim.hold is None else dict(claim.hold.stamps)

    known, offset = (stamps or cached).items(), reader.clock_offset
    valid, doubtful = [], []
    for index, call in enumerate(calls):
        if type(data := stored[index]) is bytes:
            call.seen = data[:IDENTITY]
            if (entry := unpack(call.request.name, data, offset, function.name)) is None:
                function.counts.corrupt += 1
            elif entry.needs.items() <= known:
                valid.append((call, entry))
            else:
                doubtful.append((call, entry))
        elif data is not None:
            call.fail(data)
    if doubtful and claim is None and engine.backend.is_sharded():
        # Shards answer in any order, so a stamp that travelled with an entry may have been read before it was made.
        for _, entry in doubtful:
            for name in [name for name, stamp in entry.needs.items() if stamps.get(name, stamp) != stamp]:
                if not isinstance(stamps[name], RedisError):
                    del stamps[name]
    if doubtful:
        valid += yield from _validate(doubtful, stamps, cached)
    if trusted and type(stamp := stamps.get(function.name)) is bytes:  # it needs no hold
        with engine.lock:
            if not born.changed((function.name,)):
                engine.stamps.remember([(function.name, stamp)], math.inf, born.time)
    held_until, is_opaque = 0.0, engine.backend.is_opaque()
    if is_opaque and valid:
        valid, held_until = yield from _not_brought_back(valid, born)
    if born.is_forgotten():  # the epoch may have changed between the reads, which then prove nothing together
        for call, _ in valid:
            call.seen = b""
        return None

    if (backlog := engine.backlog).names or backlog.last_delivery >= born.time:
        for call, entry in valid:
            call.offline |= backlog.voids(entry.names(), born)
        valid = [(call, entry) for call, entry in valid if not call.offline]

    if engine.host is not None and valid and trusted and not is_opaque:
        held_until = yield from _hold_for_host([entry for _, entry in valid], first, born)
    served, now = None, engine.now()
    for call, entry in valid:
        source: Source = "shared" if call.waited else "redis"
        if now < entry.expires + entry.stale_ttl and _serve(call, entry, source, born, held_until):
            served = entry
            function.note_validated(call.request.key, entry, call.seen, max(born.position, entry.position))
    if served is None:
        function.expect(miss=first.spare is None and len(calls) == 1 and not first.offline)
    else:
        function.expect(hit=is_far_from_due(served.expires - now, served.load_seconds))
    return served


def _hold_for_host(entries: list[Entry], call: Call, born: Moment) -> Steps[float]:
    """Other workers cannot wait for a later hold. Returns the end of this one, or 0 if any entry has changed."""
    names = [name for entry in entries for name in entry.names()]
    try:
        hold = yield from call.engine.holds.ask(names, born.position)
    except RedisError as error:
        call.fail(error)
        return 0.0
    is_clear = all(hold.is_clear(entry.names(), max(born.position, entry.position)) for entry in entries)
    return hold.until if is_clear else 0.0


def _not_brought_back(found: list[tuple[Call, Entry]], born: Moment) -> Steps[tuple[list[tuple[Call, Entry]], float]]:
    """Hold the entries, and keep those with no mark since their load. Also returns the hold's end, or 0.

    A shard that has lost a delete has the entry again, with stamps that match. Only the marks still know better.
    """
    first, entries = found[0][0], [entry for _, entry in found]
    try:
        names = [name for entry in entries for name in entry.names()]
        hold = yield from first.engine.holds.ask(names, min(entry.position for entry in entries))
    except RedisError as error:
        for call, _ in found:
            call.fail(error)
        return [], 0.0
    if hold.floor > hold.position:  # the epoch has ended
        return [], 0.0
    # Marks that are forgotten are no objection: their writers have long since checked that the deletes were kept.
    kept = [pair for pair in found if all(hold.marks.get(name, 0) <= pair[1].position for name in pair[1].names())]
    is_held = first.trusted and all(max(born.position, entry.position) >= hold.floor for _, entry in kept)
    return kept, hold.until if is_held else 0.0


def _validate(
    found: list[tuple[Call, Entry]], stamps: dict[str, Any], cached: dict[str, bytes]
) -> Steps[list[tuple[Call, Entry]]]:
    """Keep the entries whose stamps all stand. A cached stamp may confirm one, but only Redis can reject it."""
    first = found[0][0]
    confirmed = cached.items()
    unconfirmed = [[need for need in entry.needs.items() if need not in confirmed] for _, entry in found]
    if names := list({name: None for needs in unconfirmed for name, _ in needs if name not in stamps}):
        stamps.update(zip(names, (yield from first.engine.backend.read((), names)), strict=True))
    valid = []
    for (call, entry), needs in zip(found, unconfirmed, strict=True):
        wrong = [stamps[name] for name, stamp in needs if stamps[name] != stamp]
        if not wrong:
            valid.append((call, entry))
        elif isinstance(wrong[0], RedisError):
            call.fail(wrong[0])
    return valid


def _serve(call: Call, entry: Entry, source: Source, born: Moment, held_until: float) -> bool:
    """Answer with a valid entry from the host tier or Redis, unless it is due, and keep it in the nearer tiers."""
    engine = call.engine
    try:
        value = engine.codec.decode(entry.payload, call.request.key, for_lookup=True)
    except Unreadable:
        call.function.counts.corrupt += 1
        return False
    now = engine.now()
    until = refresh_time_of(engine, entry, now)
    if not call.is_usable(entry):
        pass
    elif now < until:
        call.count_hit(source)
        call.answer(value, source, entry, born.time)
    else:
        call.note_stale(entry, source, functools.partial(call.decode, entry), born, born.time)
    if engine.local.capacity or (source != "host" and held_until):
        # A value that has come from the host is only as current as the lease, which the reader accounts for.
        verified = -math.inf if source == "host" else born.time
        keep_locally(call, entry, born, until, verified, held_until, in_host=source != "host")
    return call.result is not None


def _value_of(call: Call, kept: LocalEntry) -> Any:
    """The caller's own copy of a local entry's value, or `ABSENT`."""
    if (entry := kept.entry).payload:
        return call.decode(entry)
    try:
        return kept.value if kept.copy is None else kept.copy()
    except KeyError:  # `Redefined`, or the class or its module is gone
        return ABSENT


def _prepare_fast_hits(call: Call, kept: LocalEntry) -> bool:
    """Decode the value and enter it in the index. That waits for an entry's first hit, which many never get."""
    engine, request, entry = call.engine, call.request, kept.entry
    if payload := entry.payload:
        if (value := call.decode(entry)) is ABSENT:
            return False
        try:
            plan = plan_for(value)
            if plan.size > engine.local.capacity // 4 and type(value) is not Unbound:
                raise Unsupported(value)
            copy, size = while_defined(plan.homes, value, plan.copy), plan.size
        except Unsupported:  # a pickle, or a value that fits only as bytes
            value, copy, size = None, functools.partial(_decode_again, engine.codec, payload, request.key), len(payload)
        with engine.lock:
            if kept.entry is entry:
                engine.local.set_value(kept, value, copy, size)
    elif kept.types is not None and kept.index.entries.get(kept.alias) is kept:
        return True
    alias = None if type(kept.value) is Unbound else request.alias()  # only `lookup` binds such a value
    if alias is not None and request.has_drifted():
        alias = None
    with engine.lock:
        if engine.local.get(request.key) is kept:
            engine.local.hits.add(kept)
            is_allowed = all(wrapper.allows_fast_hits(request, entry) for wrapper in call.function.wrappers)
            if alias is not None and is_allowed and kept.index is call.function.index:
                engine.local.add_to_index(kept, *alias, weight(alias[0]) - _USUAL_ALIAS)
    return True


def _decode_again(codec: Codec, payload: bytes, key: str) -> Any:
    try:
        return codec.decode(payload, key)
    except Unreadable:  # it was readable before
        raise Redefined from None
