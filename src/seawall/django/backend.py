"""A Django cache backend with local hits that are never older than the last write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from django.core.exceptions import SynchronousOnlyOperation

from seawall.atomics.integers import LEAST, MOST, bound_ahead, packed, unpacked
from seawall.atomics.loads import note_read
from seawall.atomics.redaction import redacted
from seawall.atomics.store import MICROSECONDS, YES, checked_int, pack_number
from seawall.django import backend_dependents as dependents
from seawall.django.backend_entries import Entries
from seawall.django.backend_settings import cache_for
from seawall.django.backend_values import Values
from seawall.django.backend_writes import NO, Change, Changes
from seawall.ext import process_of, running_load
from seawall.ext.toolkit import ABSENT, Steps

T = TypeVar("T")

_SHORTEST_TTL = 0.001  # microseconds: too short to move Redis's clock. One of 0 would be endless.
_shared: dict[str, tuple[Entries, Values]] = {}


class SeawallCache(BaseCache):  # type: ignore[misc,unused-ignore]
    """Set `BACKEND` to `"seawall.django.backend.SeawallCache"`. The rest is as for Django's Redis backend."""

    def __init__(self, server: Any, params: dict[str, Any]) -> None:
        super().__init__(params)
        options = params.get("OPTIONS", {})
        which = repr((server, self.key_prefix, options))  # under ASGI, each request makes a backend
        if which not in _shared:
            values = Values(options.get("serializer"))
            _shared.setdefault(which, (Entries(cache_for(server, options), str(self.key_prefix), values.loads), values))
        self._entries, self._values = _shared[which]

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        key = self.make_key(key, version)
        value = self._entries.peek(key)
        return self._block(self._read((key,))).get(key, default) if value is ABSENT else value

    async def aget(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        key = self.make_key(key, version)
        value = self._entries.peek(key)
        return (await self._await(self._read((key,)))).get(key, default) if value is ABSENT else value

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        return self._block(self._get_many(keys, version))

    async def aget_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        return await self._await(self._get_many(keys, version))

    def set(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> None:
        self.set_many({key: value}, timeout, version)

    async def aset(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> None:
        await self.aset_many({key: value}, timeout, version)

    def set_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        self._write(self._storing(b"s", data, timeout, version))
        return []

    async def aset_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        await self._awrite(await _off_loop_if_needed(self._storing, b"s", data, timeout, version))
        return []

    def add(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        added = _done(self._write(self._storing(b"a", {key: value}, timeout, version)))
        # In a load, the answer holds for as long as the entry does. Reading it makes the load depend on it.
        if (load := running_load()) is not None and not self.has_key(key, version):
            load.do_not_share()
        return added

    async def aadd(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        calls = await _off_loop_if_needed(self._storing, b"a", {key: value}, timeout, version)
        added = _done(await self._awrite(calls))
        if (load := running_load()) is not None and not await self.ahas_key(key, version):
            load.do_not_share()
        return added

    def get_or_set(self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> Any:
        if (value := self.get(key, ABSENT, version)) is not ABSENT:
            return value
        default = default() if callable(default) else default
        calls = self._storing(b"a", {key: default}, timeout, version)
        added = _done(self._write(calls))
        if (value := self.get(key, ABSENT, version)) is ABSENT and not added:
            self._write(_overwriting(calls))
        return default if value is ABSENT else value

    async def aget_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        if (value := await self.aget(key, ABSENT, version)) is not ABSENT:
            return value
        default = default() if callable(default) else default
        calls = await _off_loop_if_needed(self._storing, b"a", {key: default}, timeout, version)
        added = _done(await self._awrite(calls))
        if (value := await self.aget(key, ABSENT, version)) is ABSENT and not added:
            await self._awrite(_overwriting(calls))
        return default if value is ABSENT else value

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        return _done(self._write(self._answering("touch", key, version, Change(b"t", self._ttl(timeout)))))

    async def atouch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        return _done(await self._awrite(self._answering("touch", key, version, Change(b"t", self._ttl(timeout)))))

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        return _sum(key, delta, self._write(self._increment(key, delta, version)))

    async def aincr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        return _sum(key, delta, await self._awrite(self._increment(key, delta, version)))

    def delete(self, key: Any, version: int | None = None) -> bool:
        return _done(self._write(self._answering("delete", key, version, Change(b"d"))))

    async def adelete(self, key: Any, version: int | None = None) -> bool:
        return _done(await self._awrite(self._answering("delete", key, version, Change(b"d"))))

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        self._write(self._deleting(keys, version))

    async def adelete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        await self._awrite(self._deleting(keys, version))

    def clear(self) -> bool:  # type: ignore[override,unused-ignore]
        """Remove every entry with this `KEY_PREFIX`, and nothing else that is in Redis."""
        with dependents.Invalidation([self._entries.prefix]) as invalidation:
            self._block(self._entries.clear())
            invalidation.confirm()
        return True

    async def aclear(self) -> bool:  # type: ignore[override,unused-ignore]
        with dependents.Invalidation([self._entries.prefix]) as invalidation:
            await self._await(self._entries.clear())
            await invalidation.aconfirm()
        return True

    def _write(self, changes: Changes) -> list[bytes]:
        with dependents.Invalidation(changes) as invalidation:
            replies = self._block(self._entries.write(changes))
            invalidation.confirm(map(Change.had_effect, changes.values(), replies))
        return replies

    async def _awrite(self, changes: Changes) -> list[bytes]:
        with dependents.Invalidation(changes) as invalidation:
            replies = await self._await(self._entries.write(changes))
            await invalidation.aconfirm(map(Change.had_effect, changes.values(), replies))
        return replies

    def _block(self, job: Steps[T]) -> T:
        return process_of(self._entries.cache).run(job)

    async def _await(self, job: Steps[T]) -> T:
        return await process_of(self._entries.cache).arun(job)

    def _redis_key(self, key: Any, version: int | None) -> bytes:
        self.validate_key(key := self.make_key(key, version))
        return self._entries.redis_key(key)

    def _ttl(self, timeout: Any) -> bytes:
        timeout = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        if timeout is None:
            return pack_number(0)
        if isinstance(timeout, timedelta) or (seconds := float(timeout)) != seconds:
            raise ValueError(f"A cache timeout must be a number of seconds or None, not {timeout!r}.")
        return pack_number(max(seconds * MICROSECONDS, _SHORTEST_TTL))

    def _storing(self, action: bytes, data: Mapping[Any, Any], timeout: Any, version: int | None) -> Changes:
        ttl, by_key = self._ttl(timeout), {self._redis_key(key, version): value for key, value in data.items()}
        if action == b"s" and running_load() is not None:
            action = b"w"  # a write-back: some code sets whatever it has read, and would void its own load each time
        return {key: Change(action, ttl, *self._values.stored(value, key)) for key, value in by_key.items()}

    def _answering(self, method: str, key: Any, version: int | None, change: Change) -> Changes:
        """A change whose reply reveals what the entry was before. A load that has seen that cannot be stored."""
        note_read(f"{method}() of Django's cache")
        return {self._redis_key(key, version): change}

    def _deleting(self, keys: Iterable[Any], version: int | None) -> Changes:
        return {self._redis_key(key, version): Change(b"d") for key in keys}

    def _read(self, keys: Sequence[str]) -> Steps[dict[str, Any]]:
        """A local hit skips the validation, as its key went through here."""
        for key in keys:
            self.validate_key(key)
        return self._entries.read(keys)

    def _get_many(self, keys: Iterable[Any], version: int | None) -> Steps[dict[Any, Any]]:
        asked = {self.make_key(key, version): key for key in keys}
        values = {key: self._entries.peek(key) for key in asked}
        if remote := [key for key, value in values.items() if value is ABSENT]:
            values.update((yield from self._read(remote)))
        return {asked[key]: value for key, value in values.items() if value is not ABSENT}

    def _increment(self, key: Any, delta: int, version: int | None) -> Changes:
        delta = checked_int(delta, "delta", LEAST, MOST)
        return self._answering("incr", key, version, Change(b"i", b"", packed(delta) + packed(bound_ahead(delta))))


def _sum(key: Any, delta: int, replies: list[bytes]) -> int:
    (reply,) = replies
    if reply[0] == YES:
        return unpacked(reply, 1)
    shown = redacted(str(key))
    if reply == NO:
        raise ValueError(f"Key {shown!r} not found.")
    if reply == b"o":
        raise OverflowError(f"Adding {delta} to {shown!r} would not fit in 64 bits.")
    raise TypeError(f"The value of {shown!r} is not an integer of 64 bits, so nothing can be added to it.")


def _overwriting(adds: Changes) -> Changes:
    """For an entry that is there and cannot be read. It was signed with another secret, and would stay in the way."""
    return {key: change._replace(action=b"s") for key, change in adds.items()}


def _done(replies: list[bytes]) -> bool:
    return replies[0][0] == YES


async def _off_loop_if_needed(function: Callable[..., T], *arguments: Any) -> T:
    """Pickling a queryset runs its query, which Django forbids on an event loop."""
    try:
        return function(*arguments)
    except SynchronousOnlyOperation:
        return await sync_to_async(function)(*arguments)  # type: ignore[no-any-return,unused-ignore]
