"""A value that is changed by optimistic updates: read it, compute, and write if nobody else has."""

from __future__ import annotations

import copy
import os
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from seawall.atomics.awaiting import needs_await
from seawall.atomics.errors import Conflict, Contended
from seawall.atomics.loads import note_read
from seawall.atomics.store import YES, Store, Stored, checked_int, key_part, key_prefix, packed_ttl, script
from seawall.errors import UnsupportedValue
from seawall.ext import BaseCache, values
from seawall.ext.toolkit import Duration, Run, Steps, Wait, backoff

T = TypeVar("T")

_ATOMIC = script("atomic")
_REVISION = 12  # bytes


class Atomic(Stored):
    """See `Cache.atomic`."""

    def __init__(self, cache: BaseCache, name: str, ttl: Duration | None) -> None:
        super().__init__(cache, name, "atomic value")
        self._ttl = packed_ttl(ttl)
        self._key = key_prefix(cache.namespace, "atomic") + key_part(name, "name")
        self._signed_key = self._key.hex()  # a pickle is signed together with this

    def update(self, change: Callable[[Any], T], *, default: Any = None, attempts: int = 50) -> T:
        """Store `change(value)` and return it. Raises `Contended`.

        Args:
            change: It runs again whenever another writer came first, so it must have no other effect.
            default: What `change` is given, as a copy, if there is no value.
            attempts: How often it may run.
        """
        return self._block(self._update, change, default, attempts)  # type: ignore[no-any-return]

    async def aupdate(self, change: Callable[[Any], Awaitable[T] | T], *, default: Any = None, attempts: int = 50) -> T:
        """Like `update`. `change` may be async."""
        return await self._await(self._update, change, default, attempts)  # type: ignore[no-any-return]

    def get(self, default: Any = None) -> Any:
        """The value, or `default` if there is none."""
        return self._block(self._read, default)[1]

    @needs_await
    async def aget(self, default: Any = None) -> Any:
        """Like `get`."""
        return (await self._await(self._read, default))[1]

    def set(self, value: object) -> None:
        """Replace the value, whatever it is, and keep its expiry."""
        self._block(self._write, b"s", b"", value)

    async def aset(self, value: object) -> None:
        """Like `set`."""
        await self._await(self._write, b"s", b"", value)

    def delete(self) -> bool:
        """Remove the value. False if there was none."""
        return self._block(Store.write, _ATOMIC, self._key, b"d")[0] == YES

    @needs_await
    async def adelete(self) -> bool:
        """Like `delete`."""
        return (await self._await(Store.write, _ATOMIC, self._key, b"d"))[0] == YES

    def _update(self, store: Store, change: Callable[[Any], Any], default: Any, attempts: int) -> Steps[Any]:
        if not callable(change):
            raise TypeError(f"update() takes a function from the old value to the new, not a {type(change).__name__}.")
        for attempt in range(checked_int(attempts, "attempts", 1, 10_000)):
            if attempt:
                yield Wait([], store.process.now() + backoff(attempt, 0.0005, 0.05))
            revision, old = yield from self._read(store, default)
            value = yield Run(change, (old if revision else copy.deepcopy(default),))
            if value is None and not isinstance(old, Hashable):  # as from `lambda items: items.append(1)`
                raise TypeError(
                    f"The function that updates {self._shown} returned None, which would replace the value. Nothing "
                    f"was changed. Have it return the changed {type(old).__name__}, or an empty one to clear it."
                )
            if (yield from self._write(store, b"u", revision, value)):
                return value
        raise Contended(
            f"Another writer changed {self._shown} during each of {attempts} attempts, so this update was not made. "
            "Raise attempts, split the value, or take a lock around its updates."
        )

    def _read(self, store: Store, default: Any) -> Steps[tuple[bytes, Any]]:
        note_read("an atomic value")
        (reply,) = yield from store.read(_ATOMIC, (self._key,), b"g")
        if reply[0] != YES:
            return b"", default
        try:
            return reply[1 : 1 + _REVISION], values.decode(self._cache, reply[1 + _REVISION :], self._signed_key)
        except values.Unreadable as error:
            raise Conflict(
                f"The value of {self._shown} cannot be read here: its class has changed or is not imported, or it "
                "was signed with another secret. It is left alone; set() or delete() replaces it."
            ) from error

    def _write(self, store: Store, action: bytes, revision: bytes, value: object) -> Steps[bool]:
        try:
            data = values.encode(self._cache, value, self._signed_key)
        except UnsupportedValue as error:
            raise UnsupportedValue(f"The value of {self._shown} cannot be stored: {error}") from error.__cause__
        reply = yield from store.write(_ATOMIC, self._key, action, self._ttl, revision, os.urandom(_REVISION), data)
        return reply[0] == YES
