"""64-bit integers as `lua/_integers.lua` takes and gives them."""

import struct

LEAST, MOST = -(2**63), 2**63 - 1

_HALF = 2**32
_HALVES = struct.Struct(">dd")


def packed(value: int) -> bytes:
    return _HALVES.pack(*divmod(value, _HALF))


def unpacked(data: bytes, start: int) -> int:
    high, low = _HALVES.unpack_from(data, start)
    return int(high) * _HALF + int(low)


def bound_ahead(amount: int, least: int = LEAST, most: int = MOST) -> int:
    """Only this bound counts, so that a value beyond one that has since been tightened can come back."""
    return least if amount < 0 else most if amount else MOST
