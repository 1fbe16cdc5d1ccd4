"""An entry: a value with its lifetime and the stamps that it was made under, in memory and as stored bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from zlib import crc32

import msgspec

FORMAT = 1

# Stands where no stamp is known. It matches none, so the entry can be kept in this process alone.
UNSTAMPED = b""

# Enough of the stored form to tell one fill from another: the format, the checksum and the expiry.
IDENTITY = 16


class Entry:
    __slots__ = (
        "alias",
        "copy",
        "cost",
        "expires",
        "function",
        "gate",
        "grace",
        "hits",
        "key",
        "life",
        "name",
        "needs",
        "payload",
        "provisional",
        "size",
        "spent",
        "stamp",
        "types",
        "until",
        "value",
        "verified",
    )

    # The local tier sets these.
    key: str
    name: str
    function: Any
    size: int
    hits: int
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
        """The stored form. Its expiry is on Redis's clock, which is `clock_offset` ahead of ours."""
        times = (self.expires + clock_offset, self.life, self.grace, self.cost)
        body = _encode((*times, self.provisional, self.stamp, self.needs, self.payload))
        return b"%c%b%b" % (FORMAT, crc32(body).to_bytes(4), body)


def unpack(data: bytes, clock_offset: float) -> Entry | None:
    """Read a stored entry. A damaged one, or one of a format that we do not know, gives None."""
    body = data[5:]
    if not body or data[0] != FORMAT or crc32(body).to_bytes(4) != data[1:5]:
        return None
    try:
        entry = Entry(*_decode(body))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    entry.expires -= clock_offset
    return entry


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[float, float, float, float, bool, bytes, dict[str, bytes], bytes]).decode
