"""Changing the Django backend's entries, so that no process serves what they held.

On one primary, one script makes the change and invalidates the copies, so a writer may die at any moment.
A Cluster has the entries on many servers, and needs two steps.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from seawall.atomics.errors import Conflict
from seawall.atomics.store import Store, StoreRef
from seawall.errors import Refused, Unreachable
from seawall.ext.copies import InvalidatingScript, LocalCopies
from seawall.ext.redis import pack
from seawall.ext.toolkit import Steps

NO = b"n"
_ENTRY = InvalidatingScript(Path(__file__).parent / "lua" / "entry.lua")
_PER_SCRIPT = 250  # entries, which hold Redis up for a few milliseconds
_SCANNED = 1000


class Change(NamedTuple):
    """`lua/entry.lua` says what these mean."""

    action: bytes
    ttl: bytes = b""
    integer: bytes = b""
    value: bytes = b""

    def had_effect(self, reply: bytes) -> bool:
        """Whether anything that was built on the entry is out of date."""
        return reply != b"y=" and (self.action, reply) != (b"a", NO)


Changes = dict[bytes, Change]  # by Redis key


def name_of(redis_key: bytes) -> str:
    """The name that invalidates the entry's copies."""
    return redis_key.decode("latin-1")


def has_two_steps(store: Store) -> bool:
    return store.redis is None or store.redis.is_cluster


def write(ref: StoreRef, copies: LocalCopies, changes: Changes, *, voids_all: bool = False) -> Steps[list[bytes]]:
    """The replies, once no process has a copy from before. `voids_all` invalidates the other entries' copies too."""
    store, items = ref.live(), list(changes.items())
    replies: list[bytes] = []
    send = _in_two_steps if has_two_steps(store) else _in_one_step
    for start in range(0, len(items), _PER_SCRIPT):
        part = dict(items[start : start + _PER_SCRIPT])
        # Even a key that turns out to be absent may have copies: Redis may have evicted it.
        names = None if voids_all else list(map(name_of, part))
        try:
            reply = yield from send(store, copies, part, names)
            replies += [reply] if type(reply) is bytes else reply
        except BaseException as error:
            if not isinstance(error, GeneratorExit) and (len(part) > 1 or not _changed_nothing(error)):
                yield from copies.invalidate(names, wait=False)
            raise
    return replies


def clear(ref: StoreRef, copies: LocalCopies, prefix: bytes) -> Steps[None]:
    """Remove the keys with this prefix, and all the copies."""
    store, scanned = ref.live(), None
    yield from store.send([prefix], [pack(("EXISTS", prefix))])  # which finds the primaries
    # Again if they changed on the way, as a cursor means nothing to another server.
    while (primaries := store.redis.primaries() if store.redis else {("", b"")}) != scanned:
        for _, route in (scanned := primaries):
            cursor = b"0"
            while True:
                scan = pack(("SCAN", cursor, "MATCH", prefix + b"[:#]*", "COUNT", _SCANNED))
                ((cursor, keys),) = yield from store.send([route], [scan])
                yield from write(ref, copies, dict.fromkeys(keys, Change(b"d")), voids_all=True)
                if cursor == b"0":
                    break
    yield from copies.invalidate(None)  # for the copies of what Redis had evicted


def _in_one_step(store: Store, copies: LocalCopies, changes: Changes, names: list[str] | None) -> Steps[Any]:
    keys, arguments = tuple(changes), [argument for change in changes.values() for argument in change]
    shown = keys[0] if len(keys) == 1 else keys[0].partition(b"{}")[0] + b"{}*"  # in an error's message

    def send(script: Callable[..., bytes]) -> Steps[Any]:
        return store.write(lambda _, *record: script(keys, *record, *arguments), shown)

    return copies.invalidate_through(_ENTRY, names, send)


def _in_two_steps(store: Store, copies: LocalCopies, changes: Changes, names: list[str] | None) -> Steps[list[bytes]]:
    replies = yield from store.write_many(_ENTRY, {**changes})
    if any(map(Change.had_effect, changes.values(), replies)):
        yield from copies.invalidate(names)
    return replies


def _changed_nothing(error: BaseException) -> bool:
    return isinstance(error, Conflict | Refused) or (isinstance(error, Unreachable) and not error.outcome_unknown)
