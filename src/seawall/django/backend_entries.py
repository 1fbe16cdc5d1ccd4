"""The Django backend's entries, in Redis and in the local tier.

Unlike a cached function's value, an entry has no source to be loaded from again: it may be a session or a counter.
So Redis holds it under a key of its own, which no stamp or epoch can void. Only the local copies are invalidated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from seawall.atomics.integers import unpacked
from seawall.atomics.store import StoreRef, key_part, key_prefix
from seawall.cache import Cache
from seawall.django import backend_dependents as dependents
from seawall.django import backend_writes as writes
from seawall.django.backend_copies import copier
from seawall.django.backend_values import verified
from seawall.ext import Load, running_load
from seawall.ext.copies import LocalCopies, LocalCopy
from seawall.ext.toolkit import ABSENT, Steps
from seawall.ops.agent import agent_of

_FORM = b"d1"
# Redis has to see a key read now and then, or it would evict the most used ones first.
_COPY_TTL = 30.0
# Where a write has two steps, a writer that is killed between them leaves old copies behind, for this long at most.
_SHORT_COPY_TTL = 1.0
_KEYS_PER_READ = 1000


class Entries:
    """Those of one `KEY_PREFIX`. A key here is what Django's `make_key` gives. It never changes."""

    def __init__(self, cache: Cache, prefix: str, loads: Callable[[bytes], Any]) -> None:
        self.cache = cache
        self.prefix = key_prefix(cache.namespace, "django", prefix)
        self._loads = loads
        self._store = StoreRef(cache)
        # Each is a function that makes the value anew, and the time at which the entry expires in Redis.
        self._copies = LocalCopies(cache, self.prefix.decode(), self._is_switched_on)

    def redis_key(self, key: str) -> bytes:
        return self.prefix + key_part(key, "A cache key")

    def peek(self, key: str) -> Any:
        """The local hit, or `ABSENT`."""
        if (found := self._copies.get(key)) is ABSENT:
            return ABSENT
        make_value, expires = found
        if (load := running_load()) is not None:
            self._depend(load, [key])
            load.expire_within(expires - self._store.live().process.now())
        return make_value()

    def read(self, keys: Sequence[str]) -> Steps[dict[str, Any]]:
        """The values that exist, for keys that `peek` had no answer to."""
        store, found = self._store.live(), {}
        process, are_kept = store.process, self._copies.are_kept
        copy_ttl = _SHORT_COPY_TTL if writes.has_two_steps(store) else _COPY_TTL
        if (load := running_load()) is not None:
            self._depend(load, keys)
        if are_kept and (yield from self._copies.renew(keys)):
            found = {key: value for key in keys if (value := self.peek(key)) is not ABSENT}
            keys = [key for key in keys if key not in found]
        for start in range(0, len(keys), _KEYS_PER_READ):
            redis_keys = {key: self.redis_key(key) for key in keys[start : start + _KEYS_PER_READ]}
            sent, copies = process.moment(), []
            stored = yield from store.fetch(_FORM, list(redis_keys.values()))
            for (key, redis_key), (ttl, integer, signed) in zip(redis_keys.items(), stored, strict=True):
                if ttl <= 0:
                    continue
                if (payload := b"" if integer else verified(signed, redis_key)) is None:
                    process.warn_once("unsigned", _UNSIGNED)
                    continue
                if load is not None:
                    load.expire_within(sent.time + ttl - process.now())
                found[key] = unpacked(integer, 0) if integer else self._loads(payload)
                if are_kept:
                    if fast := copier(found[key]):
                        found[key] = fast[0]()  # the copier keeps the original, and the caller may change its own
                    make_value, size = fast or (partial(self._loads, payload), len(payload))
                    name, until = writes.name_of(redis_key), sent.time + min(ttl, copy_ttl)
                    copies.append(LocalCopy(key, name, (make_value, sent.time + ttl), size, until))
            if copies:
                self._copies.add(copies, sent)
        return found

    def write(self, changes: writes.Changes) -> Steps[list[bytes]]:
        return writes.write(self._store, self._copies, changes)

    def clear(self) -> Steps[None]:
        return writes.clear(self._store, self._copies, self.prefix)

    def _is_switched_on(self, key: str) -> bool:
        """Redis is the source here, so any other mode leaves the entry without copies."""
        return agent_of(self.cache).switches.route(self.prefix.decode(), key).mode == "on"

    def _depend(self, load: Load, keys: Sequence[str]) -> None:
        """Make the load depend on the keys and on `clear`."""
        dependents.depend(load, self.cache, [self.prefix, *map(self.redis_key, keys)])


_UNSIGNED = (
    "A value in the Django cache is not signed by SECRET_KEY or SECRET_KEY_FALLBACKS, so it counts as missing. "
    "Every process needs the same SECRET_KEY; after changing it, keep the old one among the fallbacks."
)
