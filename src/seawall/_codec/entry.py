"""An entry: a value with its lifetime and the stamps that it was made under, and its form as stored bytes."""

from __future__ import annotations

from collections.abc import Callable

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


Fields = tuple[
    float, float, float, float, bool, bytes, dict[str, bytes], bytes, int
]  # those of `Entry`, after its name


class Entry(msgspec.Struct, frozen=True, gc=False):
    """What is stored. It is never changed: a tier keeps its own notes about it apart."""

    name: str
    expires: float  # on this process's monotonic clock
    ttl: float  # the seconds from its fill to `expires`
    stale_ttl: float  # how long past `expires` it may be served stale
    load_seconds: float
    provisional: bool  # loaded while a replica may have lagged, so never served past `expires`
    stamp: bytes  # of its own name
    needs: dict[str, bytes]  # every other name that it depends on, with its stamp
    payload: bytes  # the encoded value; left out where the local tier keeps the value itself
    position: int = 0  # none of its names was marked between its load and this position

    @property
    def loaded(self) -> float:
        return self.expires - self.ttl

    def names(self) -> tuple[str, ...]:
        return (self.name, *self.needs)

    def pack(self, clock_offset: float) -> bytes:
        """The stored form: a byte for the format, a checksum, and MessagePack. The expiry is on Redis's clock."""
        times = (self.expires + clock_offset, self.ttl, self.stale_ttl, self.load_seconds)
        body = _encode((*times, self.provisional, self.stamp, self.needs, self.payload, self.position))
        if len(body) > _COMPRESS_FROM and len(smaller := lz4.block.compress(body)) < 0.7 * len(body):
            return b"%c%b%b" % (FORMAT | _COMPRESSED, xxh3_64_digest(smaller), smaller)
        return b"%c%b%b" % (FORMAT, xxh3_64_digest(body), body)


def unpack(name: str, data: bytes, clock_offset: float) -> Entry | None:
    if (found := fields(data)) is None:
        return None
    expires, ttl, stale_ttl, load_seconds, provisional, stamp, needs, payload, position = found
    return Entry(
        name, expires - clock_offset, ttl, stale_ttl, load_seconds, provisional, stamp, needs, payload, position
    )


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
