"""An entry: a value with its lifetime and the stamps that it was made under, in memory and as stored bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import lz4.block
import msgspec
from xxhash import xxh3_64_digest

FORMAT = 2
_COMPRESSED = 0x80
_COMPRESS_FROM = 8192  # below this, the transfer that it saves takes less time than it does
_LARGEST = 64 << 20

# Stands where no stamp is known. It matches none, so the entry can be kept in this process alone.
UNSTAMPED = b""

# Enough of the stored form to tell one fill from another: it includes the checksum.
IDENTITY = 16


Fields = tuple[float, float, float, float, bool, bytes, dict[str, bytes], bytes]  # the arguments of `Entry`


class _Hit:
    """What the local hit reads. In a class of their own these lie side by side, and cost fewer cache misses."""

    __slots__ = ("copy", "gate", "hits", "types", "until", "value")


class Entry(_Hit):
    __slots__ = (
        "alias",
        "cost",
        "expires",
        "function",
        "grace",
        "key",
        "life",
        "name",
        "needs",
        "payload",
        "place",
        "provisional",
        "size",
        "spent",
        "stamp",
        "verified",
    )

    # The local tier sets these.
    key: str
    name: str
    function: Any
    size: int
    hits: int
    place: int  # in the list of entries whose hits are collected, or -1
    spent: int  # hits that the eviction policy has already credited
    alias: Any  # its key in the function's index, with the `types` that the arguments must have
    types: Any
    gate: Any
    value: Any
    copy: Callable[[], Any] | None

    until: float  # from then on, callers try to refresh it
    verified: float  # when it was last known to be current, apart from the reader lease

    def __init__(
        self,
        expires: float,
        life: float,
        grace: float,
        cost: float,
        provisional: bool,
        stamp: bytes,
        needs: dict[str, bytes],
        payload: bytes,
    ) -> None:
        self.expires = expires  # on this process's monotonic clock
        self.life = life  # the seconds from its fill to `expires`
        self.grace = grace  # how long past `expires` it may be served stale
        self.cost = cost  # the seconds that its load took
        self.provisional = provisional  # loaded while a replica may have lagged, so never served past `expires`
        self.stamp = stamp  # of its own name
        self.needs = needs  # every other name that it depends on, with its stamp
        self.payload = payload  # the encoded value; empty once the local tier has unpacked it

    def names(self) -> tuple[str, ...]:
        return (self.name, *self.needs)

    def pack(self, clock_offset: float) -> bytes:
        """The stored form: a byte for the format, a checksum, and MessagePack. The expiry is on Redis's clock."""
        times = (self.expires + clock_offset, self.life, self.grace, self.cost)
        body = _encode((*times, self.provisional, self.stamp, self.needs, self.payload))
        if len(body) > _COMPRESS_FROM and len(smaller := lz4.block.compress(body)) < 0.7 * len(body):
            return b"%c%b%b" % (FORMAT | _COMPRESSED, xxh3_64_digest(smaller), smaller)
        return b"%c%b%b" % (FORMAT, xxh3_64_digest(body), body)


def unpack(data: bytes, clock_offset: float) -> Entry | None:
    if (found := fields(data)) is None:
        return None
    expires, life, grace, cost, provisional, stamp, needs, payload = found
    return Entry(expires - clock_offset, life, grace, cost, provisional, stamp, needs, payload)


def fields(data: bytes) -> Fields | None:
    """Read a stored entry. A damaged one, or one of a format that we do not know, gives None."""
    body = data[9:]
    if not data.startswith(xxh3_64_digest(body), 1):
        return None
    try:
        if data[0] != FORMAT:
            # The claimed size is allocated up front.
            if data[0] != FORMAT | _COMPRESSED or int.from_bytes(body[:4], "little") > min(255 * len(body), _LARGEST):
                return None
            body = lz4.block.decompress(body)
        return _decode(body)
    except (ValueError, msgspec.DecodeError, lz4.block.LZ4BlockError):
        return None


_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytes], Fields] = msgspec.msgpack.Decoder(Fields).decode
