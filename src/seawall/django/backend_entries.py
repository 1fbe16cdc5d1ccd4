"""The Django backend's entries, in Redis and in the local tier.

Unlike a cached function's value, an entry has no source to be loaded from again: it may be a session or a counter.
So Redis holds it under a key of its own, which no stamp or epoch can void. Only the local copies follow the log:
a write changes the key and logs its name, and a read keeps a copy unless that name came by meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from seawall.atomics.integers import unpacked
from seawall.atomics.store import Store, key_prefix, spelt
from seawall.cache import Cache
from seawall.cached import Site
from seawall.core.calls import Function
from seawall.core.entry import UNSTAMPED, Entry
from seawall.core.frames import Frame
from seawall.core.scope import current
from seawall.core.steps import Steps
from seawall.django import backend_dependents as dependents
from seawall.django import backend_writes as writes
from seawall.django.backend_copies import copier
from seawall.django.backend_values import verified
from seawall.signatures import ABSENT

_FORM = b"d1"
# Redis has to see a key read now and then, or it would evict the most used ones first.
_LOCAL_LIFE = 30.0
# Where a write has two steps, a writer that is killed between them leaves old copies behind, for this long at most.
_SHORT_LIFE = 1.0
_AT_ONCE = 1000


class _Copy(Entry):
    __slots__ = ("ends",)
    ends: float  # when the entry expires in Redis, which may be long after this copy does


class Entries(Site):
    """Those of one `KEY_PREFIX`. A key here is what Django's `make_key` gives."""

    def __init__(self, cache: Cache, prefix: str, loads: Callable[[bytes], Any]) -> None:
        self.prefix = key_prefix(cache.namespace, "django", prefix)
        super().__init__(cache, self.prefix.decode())
        self._loads = loads
        self._local_prefix = f"{id(self):x} "

    def redis_key(self, key: str) -> bytes:
        return self.prefix + spelt(key, "A cache key")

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
        if current.get() is not None and (frame := self._depend([key])) is not None:
            dependents.expire_within(frame, cast("_Copy", entry).ends - engine.now())
        return entry.copy()  # type: ignore[misc]

    def read(self, keys: Sequence[str]) -> Steps[dict[str, Any]]:
        """The values that exist, for keys that `peek` had no answer to."""
        store = self._store()
        engine, function = store.wiring.engine, self.bind()[1]
        longest = _SHORT_LIFE if writes.has_two_steps(store) else _LOCAL_LIFE
        holds = engine.reader.holds and store.router is not None
        found, frame = {}, self._depend(keys)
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
                if frame is not None:
                    dependents.expire_within(frame, sent + life - engine.now())
                found[key] = value = unpacked(integer, 0) if integer else self._loads(payload)
                if holds:
                    times = sent + min(life, longest), sent + life
                    found[key] = self._keep(function, key, place, value, payload, times, born)
        return found

    def write(self, changes: writes.Changes) -> Steps[list[bytes]]:
        return writes.write(self._store(), changes)

    def clear(self) -> Steps[None]:
        return writes.clear(self._store(), self.prefix, self.name)

    def _keep(
        self,
        function: Function,
        key: str,
        place: bytes,
        value: Any,
        payload: bytes,
        times: Sequence[float],
        born: int,
    ) -> Any:
        """`times` are when the copy and the entry expire. Returns the value for the caller, who may change it."""
        engine, (copy, size) = function.engine, copier(value)
        entry = _Copy(times[0], 0.0, 0.0, 0.0, False, UNSTAMPED, {self.name: UNSTAMPED}, b"" if copy else payload)
        entry.key, entry.name, entry.function = self._local_prefix + key, writes.name_of(place), function
        entry.value, entry.copy, entry.ends = ABSENT, copy or partial(self._loads, payload), times[1]
        with engine.lock:
            if not engine.ledger.changed(entry.names(), born):
                engine.local.put(entry, missing=False)
                engine.local.resize(entry, size)
        return copy() if copy else value

    def _depend(self, keys: Sequence[str]) -> Frame | None:
        """Make the running load, if there is one, depend on the keys and on `clear`."""
        if (frame := dependents.running_load()) is not None:
            dependents.depend(frame, self.cache, [self.prefix, *map(self.redis_key, keys)])
        return frame

    def _store(self) -> Store:
        return self.cache._holder.live().part(Store, Store)


_UNSIGNED = (
    "A value in the Django cache is not signed by SECRET_KEY or SECRET_KEY_FALLBACKS, so it counts as missing. "
    "Every process needs the same SECRET_KEY; after changing it, keep the old one among the fallbacks."
)
