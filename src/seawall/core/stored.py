"""Answering calls from entries that are stored as bytes: in the host tier, or in Redis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seawall.core import hits
from seawall.core.calls import Call
from seawall.core.entry import IDENTITY, Entry, unpack
from seawall.core.errors import RedisError
from seawall.core.policy import is_far_from_due
from seawall.core.ports import Claim, HostTier
from seawall.core.steps import Steps
from seawall.core.values import Unreadable


def from_host(call: Call, host: HostTier) -> bool:
    """The host tier gives only what the log shows to be valid, so it needs the lease and no stamps."""
    engine = call.engine
    born = engine.ledger.tick
    entry = host.get(call.name, call.key)
    if entry is not None and (now := engine.now()) < entry.expires and _serve(call, entry, now, born):
        call.function.counts.host_hits += 1
    return call.answered


def from_redis(calls: Sequence[Call], claim: Claim | None = None, born: int = 0) -> Steps[Entry | None]:
    """Read the calls' entries, or take the one that a claim found after the tick `born`. Returns one served."""
    first = calls[0]
    engine, counts, trusted = first.engine, first.function.counts, first.trusted
    reader = engine.reader
    stamps: dict[str, Any]
    if claim is None:
        born = engine.ledger.tick
        # Stamps that are sure to be needed travel with the entries.
        names = first.tags() if len(calls) == 1 else [first.function.name]
        if trusted:
            names = [name for name in names if name not in reader.stamps]
        stored = yield from engine.shared.read([call.key for call in calls], names)
        stamps = {names[0]: stored[-1]} if len(names) == 1 else dict(zip(names, stored[len(calls) :], strict=True))
    else:
        stored, stamps = [claim.stored], dict(claim.signed.stamps)

    known, offset = (stamps or (reader.stamps if trusted else stamps)).items(), reader.clock_offset
    valid, doubtful = [], []
    for index, call in enumerate(calls):
        if type(data := stored[index]) is bytes:
            call.seen = data[:IDENTITY]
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
    if trusted and stamps:
        reader.remember({name: stamp for name, stamp in stamps.items() if type(stamp) is bytes}, born)
    if engine.ledger.floor > born:  # the epoch may have changed between the reads, which then prove nothing together
        for call, _ in valid:
            call.seen = b""
        return None

    served, now = None, engine.now()
    for call, entry in valid:
        if now < entry.expires + entry.grace and _serve(call, entry, now, born, share=True):
            served = entry
            if call.waited:
                counts.misses += 1
                counts.shared_loads += 1
            else:
                counts.redis_hits += 1
    first.function.missed = served is None and first.held is None and len(calls) == 1
    if served is not None and not reader.holds:
        first.function.is_ordinary = len(served.needs) == 1 and is_far_from_due(served.expires - now, served.cost)
    return served


def _validate(found: list[tuple[Call, Entry]], stamps: dict[str, Any]) -> Steps[list[tuple[Call, Entry]]]:
    """Keep the entries whose stamps all stand. A cached stamp may confirm one, but only Redis can reject it."""
    first = found[0][0]
    cached = first.engine.reader.stamps.items() if first.trusted else frozenset()
    unconfirmed = [[need for need in entry.needs.items() if need not in cached] for _, entry in found]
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


def _serve(call: Call, entry: Entry, now: float, born: int, *, share: bool = False) -> bool:
    engine = call.engine
    try:
        value = engine.codec.decode(entry.payload, call.key)
    except Unreadable:
        call.function.counts.corrupt += 1
        return False
    hits.adopt(call, entry, now)
    if hits.is_fresh(call, entry, now, born):
        call.answer(value, entry)
    if engine.local.capacity or (share and engine.host is not None):
        hits.install(call, entry, born, share=share)
    return call.answered
