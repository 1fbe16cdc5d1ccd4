"""Counters: 64-bit integers with optional bounds and expiry."""

from __future__ import annotations

from seawall.atomics.awaiting import needs_await
from seawall.atomics.errors import OutOfBounds
from seawall.atomics.integers import LEAST, MOST, bound_ahead, packed, unpacked
from seawall.atomics.loads import note_read
from seawall.atomics.store import YES, Store, Stored, Text, checked_int, key_part, key_prefix, packed_ttl, script
from seawall.errors import ConfigError
from seawall.ext import BaseCache
from seawall.ext.toolkit import Duration, Steps, seconds

_COUNTER = script("counter")


class Counter(Stored):
    """See `Cache.counter`."""

    def __init__(
        self,
        cache: BaseCache,
        name: str,
        minimum: int | None,
        maximum: int | None,
        ttl: Duration | None,
        replay_ttl: Duration,
    ) -> None:
        super().__init__(cache, name, "counter")
        self.minimum = LEAST if minimum is None else checked_int(minimum, "minimum", LEAST, MOST, ConfigError)
        self.maximum = MOST if maximum is None else checked_int(maximum, "maximum", self.minimum, MOST, ConfigError)
        self._ttl = packed_ttl(ttl)
        self._replay_ttl = seconds(replay_ttl, "replay_ttl")
        self._key = key_prefix(cache.namespace, "counter") + key_part(name, "name")

    def add(self, amount: int = 1, request_id: Text | None = None) -> int:
        """Add `amount`, which may be negative, and return the sum. Raises `OutOfBounds`, and then changes nothing."""
        return self._block(self._add, amount, request_id)

    async def aadd(self, amount: int = 1, request_id: Text | None = None) -> int:
        """Like `add`."""
        return await self._await(self._add, amount, request_id)

    def get(self) -> int:
        """The value. A counter that was never written, was reset or has expired is 0."""
        return self._block(self._get)

    @needs_await
    async def aget(self) -> int:
        """Like `get`."""
        return await self._await(self._get)

    def set(self, value: int) -> None:
        """Replace the value, and keep its expiry."""
        self._block(self._set, value)

    async def aset(self, value: int) -> None:
        """Like `set`."""
        await self._await(self._set, value)

    def reset(self) -> None:
        """Remove the value and its expiry. Request ids are still remembered."""
        self._block(Store.write, _COUNTER, self._key, b"r")

    async def areset(self) -> None:
        """Like `reset`."""
        await self._await(Store.write, _COUNTER, self._key, b"r")

    def _add(self, store: Store, amount: int, request_id: Text | None) -> Steps[int]:
        note_read("a counter")
        amount = checked_int(amount, "amount", LEAST, MOST)
        bound = bound_ahead(amount, self.minimum, self.maximum)
        call = _COUNTER, self._key, b"a", self._ttl, packed(amount) + packed(bound)
        if request_id is None:
            reply = yield from store.write(*call)
        else:
            reply, _ = yield from store.write_as(request_id, amount, self._replay_ttl, *call)
        value = unpacked(reply, 1)
        if reply[0] != YES:
            raise OutOfBounds(
                f"The counter {self._shown} is at {value}, and adding {amount} would pass {bound}.", value
            )
        return value

    def _get(self, store: Store) -> Steps[int]:
        note_read("a counter")
        return unpacked((yield from store.read(_COUNTER, (self._key,), b"g"))[0], 1)

    def _set(self, store: Store, value: int) -> Steps[bytes]:
        value = checked_int(value, f"The value of the counter {self._shown}", self.minimum, self.maximum)
        return store.write(_COUNTER, self._key, b"s", self._ttl, packed(value))
