"""Long lists, stored by column.

A query's result is many rows of one shape. Taken one value at a time, each record, date and Decimal in it costs calls
in Python. Taken one field at a time, the loops run in C. `split` gives a form, and `JOINS` makes the list from it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from itertools import chain, compress, count, islice, repeat
from operator import attrgetter, is_, setitem
from typing import Any, NamedTuple
from uuid import UUID

from msgspec import msgpack

from seawall._codec.kinds import ATOMS, BY_CODE, TypeCodec, each
from seawall._codec.records import kind_labelled, kind_of

FEWEST = 8  # values of one type; with fewer, the form costs more than it saves
_MOST_TYPES = 8

# These are codes of the entry format, like those of `kinds`.
_MIXED, _CHOICES, _GROUPS, _DICTS, _PARTS, _NATIVE, KEYED = range(64, 71)
# So are the places in these two lists.
CONTAINERS: list[Any] = [list, tuple, set, frozenset]
# What msgspec writes and reads exactly, once it is told the type.
_NATIVES: list[Any] = [UUID, Decimal, date, timedelta, datetime]
_write = msgpack.Encoder(uuid_format="bytes").encode
_readers = [msgpack.Decoder(list[cls]).decode for cls in _NATIVES]  # type: ignore[valid-type]


class Form(NamedTuple):
    code: int
    head: list[Any]
    columns: Sequence[list[Any]] = ()
    inner: bool = True  # the columns hold the values' parts, and not the values themselves


def split(values: list[Any], types: set[type]) -> Form | None:
    """The form for a list whose values are of these types, if it has one. Raises `Unsupported`."""
    if len(types) > 1:
        return _mixed(values) if len(types) <= _MOST_TYPES else None
    (cls,) = types
    if cls in ATOMS:
        return None
    if cls in _NATIVES and (not hasattr(cls, "fold") or _are_naive_or_utc(values)):
        return Form(_NATIVE, [_NATIVES.index(cls), _write(values)])
    if issubclass(cls, enum.Enum | tzinfo):
        choices = dict(zip(map(id, values), values, strict=True))
        return Form(_CHOICES, list(choices.values()), [_numbered(choices, map(id, values))], inner=False)
    if cls in CONTAINERS and not (cls is tuple and len(set(map(len, values))) == 1):
        return Form(_GROUPS, [CONTAINERS.index(cls), list(map(len, values))], [list(chain.from_iterable(values))])
    if cls is dict:
        keys = list(values[0])
        # Exactly text, since the keys 1 and True are equal.
        alike = all(map(keys.__eq__, map(list, values))) and {*map(type, chain.from_iterable(values))} == {str}
        return Form(_DICTS, keys, transposed(map(dict.values, values))) if alike else None
    kind = kind_of(values[0])
    if not kind.label and cls is not tuple and hasattr(cls, "__len__"):
        return None  # other containers are seldom rows
    rows = values if cls is tuple else list(map(kind.split, values))
    if len(set(map(len, rows))) > 1 or not rows[0]:
        return None
    return Form(_PARTS, [kind.strict_label or kind.code], transposed(rows))


def _mixed(values: list[Any]) -> Form | None:
    """A column for each type. Most often there are two, and one is that of None."""
    types = list(map(type, values))
    order = dict.fromkeys(types)
    if len(types) - sum(map(types.count, ATOMS.intersection(order))) < FEWEST * (len(order) - 1):
        return None
    columns = [list(compress(values, map(is_, types, repeat(cls)))) for cls in order]
    return Form(_MIXED, [bytes(_numbered(order, types))], columns, inner=False)


def _are_naive_or_utc(moments: list[datetime]) -> bool:
    zones = set(map(id, map(attrgetter("tzinfo"), moments)))
    return zones <= {id(None), id(UTC)} and not any(map(attrgetter("fold"), moments))


def _numbered(known: Iterable[Any], items: Iterable[Any]) -> list[int]:
    return list(map(dict(zip(known, count())).__getitem__, items))


def transposed(rows: Iterable[Iterable[Any]]) -> list[list[Any]]:
    return list(map(list, zip(*rows, strict=True)))


def _join_mixed(head: list[Any], columns: list[list[Any]]) -> list[Any]:
    return list(map(next, map(list(map(iter, columns)).__getitem__, memoryview(head[0]))))


def _join_groups(head: list[Any], columns: list[list[Any]]) -> list[Any]:
    (which, lengths), (members,) = head, columns
    return list(map(CONTAINERS[which], map(islice, repeat(iter(members)), list.copy(lengths))))


def _join_dicts(keys: list[Any], columns: list[list[Any]]) -> list[Any]:
    rows = list(map(dict.copy, repeat(dict.fromkeys(keys), _length(columns, len(keys)))))
    for key, column in zip(keys, columns, strict=True):
        each(map(setitem, rows, repeat(key), column))
    return rows


def _join_parts(head: list[Any], columns: list[list[Any]]) -> list[Any]:
    kind: TypeCodec = kind_labelled(head[0]) if type(head[0]) is str else BY_CODE[head[0]]
    _length(columns, len(columns))
    return kind.join_all(columns) if kind.join_all else list(map(kind.join, transposed(columns)))


def _length(columns: list[list[Any]], expected: int) -> int:
    (length,) = set(map(len, columns))
    if len(columns) != expected:
        raise ValueError("a column is missing")
    return length


JOINS: dict[int, Callable[[list[Any], list[list[Any]]], Any]] = {
    _MIXED: _join_mixed,
    _CHOICES: lambda choices, columns: list(map(choices.__getitem__, columns[0])),
    _GROUPS: _join_groups,
    _DICTS: _join_dicts,
    _PARTS: _join_parts,
    _NATIVE: lambda head, _: _readers[head[0]](head[1]),
    KEYED: lambda keys, columns: dict(zip(keys, columns[0], strict=True)),  # a dict whose values have a form
}
