"""The Django backend's entries, in Redis and in the local tier.

Unlike a cached function's value, an entry has no source to be loaded from again: it may be a session or a counter.
So Redis holds it under a key of its own, which no stamp or epoch can void. Only the local copies follow the log:
a write changes the key and then invalidates its name, and a read keeps a copy unless that name came by meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from sys import getsizeof
from typing import Any

from seawall.atomics.errors import Conflict
from seawall.atomics.integers import unpacked
from seawall.atomics.store import Arguments, Store, key_prefix, spelt
from seawall.cache import Cache
from seawall.cached import Site
from seawall.core.calls import Function
from seawall.core.entry import UNSTAMPED, Entry
from seawall.core.errors import Refused, Unreachable
from seawall.core.invalidation import invalidate
from seawall.core.names import function_name
from seawall.core.steps import Steps
from seawall.django.backend_values import verified
from seawall.runtime.nodes import Node, pack
from seawall.runtime.scripts import Script
from seawall.signatures import ABSENT

NO = ord("n")
_FORM = b"d1"
_ENTRY = Script(Path(__file__).parent / "lua" / "entry.lua")
# A writer that is killed between its write and its invalidation leaves old copies behind, for this long at most.
_LOCAL_LIFE = 30.0
_AT_ONCE = 1000
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


class Entries(Site):
    """Those of one `KEY_PREFIX`. A key here is what Django's `make_key` gives."""

    def __init__(self, cache: Cache, prefix: str, loads: Callable[[bytes], Any]) -> None:
        self._prefix = key_prefix(cache.namespace, "django", prefix)
        super().__init__(cache, self._prefix.decode())
        self._loads = loads
        self._local_prefix = f"{id(self):x} "

    def redis_key(self, key: str) -> bytes:
        return self._prefix + spelt(key, "A cache key")

    def peek(self, key: str) -> Any:
        """The local hit, or `ABSENT`."""
        engine = self.bind()[0].engine
        if not engine.reader.is_trusted():
            return ABSENT
        with engine.lock:
            entry = engine.local.get(self._local_prefix + key)
        if entry is None or engine.now() >= entry.expires:
            return ABSENT
        entry.hits += 1
        return self._loads(entry.payload) if entry.value is ABSENT else entry.value

    def read(self, keys: Sequence[str]) -> Steps[dict[str, Any]]:
        """The values that exist, for keys that `peek` had no answer to."""
        wiring, function = self.bind()
        engine, store = wiring.engine, wiring.part(Store, Store)
        holds = engine.reader.holds and store.router is not None
        found = {}
        if holds and not engine.reader.is_trusted():
            if failure := (yield from engine.reader.renew()):
                raise failure
            found = {key: value for key in keys if (value := self.peek(key)) is not ABSENT}
            keys = [key for key in keys if key not in found]
        for start in range(0, len(keys), _AT_ONCE):
            places = {key: self.redis_key(key) for key in keys[start : start + _AT_ONCE]}
            born, sent = engine.ledger.tick, engine.now()
            stored = yield from store.fetch(_FORM, list(places.values()))
            for (key, place), (life, integer, signed) in zip(places.items(), stored, strict=True):
                if life <= 0:
                    continue
                if (payload := b"" if integer else verified(signed, place)) is None:
                    engine.warn_once("unsigned", _UNSIGNED)
                    continue
                found[key] = value = unpacked(integer, 0) if integer else self._loads(payload)
                if holds:
                    self._keep(function, key, place, value, payload, sent + min(life, _LOCAL_LIFE), born)
        return found

    def write(self, calls: dict[bytes, Arguments], *, if_absent: bool = False) -> Steps[list[bytes]]:
        """Run the script on each Redis key, and return once no process can serve what they held."""
        store, items, replies = self._store(), list(calls.items()), []
        names = list(map(_name, calls))
        try:
            for start in range(0, len(items), _AT_ONCE):
                replies += yield from store.write_many(_ENTRY, dict(items[start : start + _AT_ONCE]))
        except BaseException as error:
            if len(items) > 1 or not _changed_nothing(error):
                yield from self._after_failure(names, error)
            raise
        # Even a key that was absent may have copies: Redis may have evicted it.
        if not (if_absent and replies[0][0] == NO):
            yield from self._confirm(names)
        return replies

    def clear(self) -> Steps[None]:
        try:
            while not (yield from self._unlink_all(self._store())):
                pass
        except BaseException as error:
            yield from self._after_failure([self.name], error)
            raise
        yield from self._confirm([self.name])

    def _keep(
        self, function: Function, key: str, place: bytes, value: Any, payload: bytes, expires: float, born: int
    ) -> None:
        engine, shared = function.engine, type(value) in _IMMUTABLE
        entry = Entry(expires, 0.0, 0.0, 0.0, False, UNSTAMPED, {self.name: UNSTAMPED}, b"" if shared else payload)
        entry.key, entry.name, entry.function = self._local_prefix + key, _name(place), function
        entry.value = value if shared else ABSENT
        with engine.lock:
            if not engine.ledger.changed(entry.names(), born):
                engine.local.put(entry, missing=False)
                engine.local.resize(entry, getsizeof(value) if shared else 0)

    def _store(self) -> Store:
        return self.bind()[0].part(Store, Store)

    def _confirm(self, names: list[str]) -> Steps[None]:
        if self._store().router is not None and not (yield from invalidate(self.bind()[0].engine, names)):
            raise Unreachable(
                "The change was made, but Redis failed before other processes heard of it. They will once it is back",
                outcome_unknown=True,
            )

    def _after_failure(self, names: list[str], error: BaseException) -> Steps[None]:
        """The write may have been made. If Redis is away, this is queued."""
        if not isinstance(error, GeneratorExit):
            yield from invalidate(self.bind()[0].engine, names, wait=False)

    def _unlink_all(self, store: Store) -> Steps[bool]:
        """False if the primaries changed on the way, as a cursor means nothing to another server."""
        yield from store.send([self._prefix], [pack(("EXISTS", self._prefix))])  # which finds the primaries
        primaries = _primaries(store)
        for _, route in primaries:
            cursor = b"0"
            while True:
                scan = pack(("SCAN", cursor, "MATCH", self._prefix + b"[:#]*", "COUNT", _AT_ONCE))
                ((cursor, keys),) = yield from store.send([route], [scan])
                if keys:
                    yield from store.send(keys, [pack(("UNLINK", key)) for key in keys])
                if cursor == b"0":
                    break
        return primaries == _primaries(store)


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


def _name(redis_key: bytes) -> str:
    """An internal name has no key of its own to delete, so its invalidation is one script on a Cluster too."""
    return function_name(redis_key.decode("latin-1"))


def _changed_nothing(error: BaseException) -> bool:
    return isinstance(error, Conflict | Refused) or (isinstance(error, Unreachable) and not error.outcome_unknown)


_UNSIGNED = (
    "A value in the Django cache is not signed by SECRET_KEY or SECRET_KEY_FALLBACKS, so it counts as missing. "
    "Every process needs the same SECRET_KEY; after changing it, keep the old one among the fallbacks."
)
