"""Arguments as text that is the same in every process."""

from __future__ import annotations

import enum
from datetime import date, time
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from seawall.core.kinds import ATOMS
from seawall.core.records import identity, kind_of, qualified

MAX_NESTING = 32
MAX_PARTS = 1_000_000

# Where two of these are equal and of one type, their text is equal, and the other way round.
SIMPLE = frozenset({str, int, bool, type(None), UUID, date})
_PRINTED = (str, UUID, float, Decimal, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)


class Intricate(Exception):
    """An argument is past the limits above."""


def spell(value: Any) -> tuple[str, str]:
    """Return what stands for `value` in a name, and what else tells it from arguments that read the same.

    Raises `Unsupported` or `Intricate`.
    """
    cls = type(value)
    if cls in SIMPLE and not _huge(value):
        return str(value), cls.__name__
    if isinstance(value, enum.Enum) and type(value.value) in SIMPLE:
        text = str(value.value)
    elif isinstance(value, date | time):
        text = value.isoformat()
    elif cls is bytes:
        text = value.hex()
    elif isinstance(value, _PRINTED):
        text = str(value)
    else:
        text = _Spelling(exact=False).of(value, 0)
    return text, _Spelling(exact=True).of(value, 0)


def is_indexable(value: object) -> bool:
    """Whether a dict keyed by `value`, with a check of its type, finds only arguments that are spelt like it."""
    cls = type(value)
    if cls is float:
        return value == value and value != 0
    return cls in SIMPLE or cls is bytes or isinstance(value, type | enum.Enum)


def _huge(value: object) -> bool:
    """Python refuses to print an int of more than a few thousand decimal digits."""
    return type(value) is int and value.bit_length() > 2000


class _Spelling:
    """Equal dicts have one name. A function can see their order, though, so the exact spelling keeps it."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self._parts_left = MAX_PARTS

    def of(self, value: Any, depth: int) -> str:
        cls = type(value)
        self._parts_left -= 1
        if depth > MAX_NESTING or self._parts_left < 0:
            raise Intricate
        if cls in ATOMS:
            return hex(value) if _huge(value) else ascii(value)
        if isinstance(value, type):
            return identity(value) if self._exact else qualified(value)
        if cls is dict:
            items = [f"{self.of(k, depth + 1)}={self.of(v, depth + 1)}" for k, v in value.items()]
            return f"dict({','.join(items if self._exact else sorted(items))})"
        parts = [self.of(part, depth + 1) for part in (value if cls is list else kind_of(value).split(value))]
        if cls is set or cls is frozenset:
            parts.sort()
        if cls is list:
            return f"[{','.join(parts)}]"
        return f"{'' if cls is tuple else identity(cls) if self._exact else cls.__name__}({','.join(parts)})"
