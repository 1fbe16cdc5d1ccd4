"""Changing the Django backend's entries, so that no process serves what they held.

On one primary, one script makes the change and logs its names, so a writer may die at any moment. A Cluster has the
entries and the log on different servers, and needs two steps.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, cast

from seawall.atomics.errors import Conflict
from seawall.atomics.store import Store
from seawall.core.errors import RedisError, Refused, Unreachable
from seawall.core.invalidation import apply_own, invalidate, wait_for_readers
from seawall.core.names import NOTICE, function_name
from seawall.core.steps import Signal, Steps
from seawall.runtime.nodes import Node, pack
from seawall.runtime.scripts import Script
from seawall.tiers.redis import RedisTier, ticket_of

NO = b"n"
_ENTRY = Script(Path(__file__).parent / "lua" / "entry.lua")
_PER_SCRIPT = 250  # entries, which hold Redis up for a few milliseconds
_SCANNED = 1000
# The console leaves out events that start with a notice. The names of ours hold keys, such as those of sessions.
_UNLISTED = NOTICE + "django"
_UNHEARD = "The change was made, but Redis failed before other processes heard of it. They will once it is back"


class Change(NamedTuple):
    """`lua/entry.lua` says what these mean."""

    action: bytes
    life: bytes = b""
    integer: bytes = b""
    value: bytes = b""

    def had_effect(self, reply: bytes) -> bool:
        """Whether anything that was built on the entry is out of date."""
        return reply != b"y=" and (self.action, reply) != (b"a", NO)


Changes = dict[bytes, Change]  # by Redis key


def name_of(redis_key: bytes) -> str:
    """An internal name has no key of its own to delete, so its invalidation is one script on a Cluster too."""
    return function_name(redis_key.decode("latin-1"))


def has_two_steps(store: Store) -> bool:
    return store.wiring.endpoint.topology == "cluster"


def write(store: Store, changes: Changes, name: str | None = None) -> Steps[list[bytes]]:
    """The replies, once no process has a copy from before. A `name` is logged in place of the entries' own."""
    tier, items, replies = store.wiring.redis, list(changes.items()), []
    for start in range(0, len(items), _PER_SCRIPT):
        part = dict(items[start : start + _PER_SCRIPT])
        if tier is None:
            replies += yield from store.write_many(_ENTRY, {**part})
            continue
        # Even a key that turns out to be absent may have copies: Redis may have evicted it.
        names = [name] if name else [_UNLISTED, *map(name_of, part)]
        try:
            replies += yield from (
                _in_two_steps(store, part, names) if has_two_steps(store) else _in_one_step(store, tier, part, names)
            )
        except BaseException as error:
            if not isinstance(error, GeneratorExit) and (len(part) > 1 or not _changed_nothing(error)):
                yield from invalidate(store.wiring.engine, names, wait=False)  # if Redis is away, this is queued
            raise
    return replies


def clear(store: Store, prefix: bytes, name: str) -> Steps[None]:
    """Remove the keys with this prefix, whose copies all depend on `name`."""
    scanned = None
    yield from store.send([prefix], [pack(("EXISTS", prefix))])  # which finds the primaries
    # Again if they changed on the way, as a cursor means nothing to another server.
    while (primaries := _primaries(store)) != scanned:
        for _, route in (scanned := primaries):
            cursor = b"0"
            while True:
                scan = pack(("SCAN", cursor, "MATCH", prefix + b"[:#]*", "COUNT", _SCANNED))
                ((cursor, keys),) = yield from store.send([route], [scan])
                yield from write(store, dict.fromkeys(keys, Change(b"d")), name)
                if cursor == b"0":
                    break
    yield from _confirm(store, [name])  # for the copies of what Redis had evicted


def _in_one_step(store: Store, tier: RedisTier, changes: Changes, names: Sequence[str]) -> Steps[list[bytes]]:
    engine, topic, bell = store.wiring.engine, os.urandom(8).hex(), Signal()
    keys, event = (*tier.keys.shared, *changes), tier.event(names, topic)
    arguments = [argument for change in changes.values() for argument in change]

    def script(_: object, *record: bytes) -> bytes:
        return _ENTRY(keys, *event, *record, *arguments)

    try:
        engine.bells[topic] = bell
        shown = keys[-1] if len(changes) == 1 else keys[-1].partition(b"{}")[0] + b"{}*"  # in an error's message
        replies, *logged = cast("list[Any]", (yield from store.write(cast("Script", script), shown)))
        if logged:
            ticket = ticket_of(*logged[0])
            try:
                yield from apply_own(engine, ticket, names)
            except RedisError as error:
                raise Unreachable(_UNHEARD, outcome_unknown=True) from error
            yield from wait_for_readers(engine, ticket, bell)
        return cast("list[bytes]", replies)
    finally:
        engine.bells.pop(topic, None)


def _in_two_steps(store: Store, changes: Changes, names: Sequence[str]) -> Steps[list[bytes]]:
    replies = yield from store.write_many(_ENTRY, {**changes})
    if any(map(Change.had_effect, changes.values(), replies)):
        yield from _confirm(store, names)
    return replies


def _confirm(store: Store, names: Sequence[str]) -> Steps[None]:
    if store.router is not None and not (yield from invalidate(store.wiring.engine, names)):
        raise Unreachable(_UNHEARD, outcome_unknown=True)


def _changed_nothing(error: BaseException) -> bool:
    return isinstance(error, Conflict | Refused) or (isinstance(error, Unreachable) and not error.outcome_unknown)


def _primaries(store: Store) -> set[tuple[str, bytes]]:
    """The identity of each, and a key that is routed to it."""
    router = store.router
    if router is None:
        return {("", b"")}
    nodes = {router.only} if router.only else set(router.slots)
    routes: dict[Node, bytes] = {}
    for number in count():
        routes.setdefault(router.owner(key := b"%d" % number), key)
        if len(routes) >= len(nodes) or number > 200_000:  # every slot has come up by then
            break
    return {(node.identity, key) for node, key in routes.items()}
