"""A part of the catalog with its tables' columns, and what holds for a table that schemas define differently."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from seawall.ext.toolkit import digest
from seawall.orm.facts import Details
from seawall.orm.schema import Column, Rank, Table

_KINDS = {"flag": "integer", "string": "text", "prose": "text"}  # the other sorts are kinds themselves


class Definition(NamedTuple):
    """One table's rows of `Details`, without its name."""

    columns: frozenset[tuple[Any, ...]]
    indexes: frozenset[tuple[Any, ...]]


@dataclass(frozen=True, slots=True)
class Part:
    """The tables of one schema, or all those of one name. Tenants' schemas that are alike have equal parts."""

    fingerprint: str
    details: Details = field(compare=False)
    written: frozenset[str] = field(compare=False)  # the tables' names as the catalog has them
    definitions: dict[str, set[Definition]] = field(compare=False)  # several if names differ only in case
    granted_by_column: frozenset[str] = field(compare=False)

    @classmethod
    def of(cls, details: Details) -> Part:
        rows: dict[str, tuple[set[Any], set[Any]]] = {}
        for name, *column in details.columns:
            rows.setdefault(name, (set(), set()))[0].add(tuple(column))
        for name, *index in details.indexes:
            rows.get(name, (set(), set()))[1].add(tuple(index))
        definitions: dict[str, set[Definition]] = {}
        for name, (columns, indexes) in rows.items():
            definitions.setdefault(name.lower(), set()).add(Definition(frozenset(columns), frozenset(indexes)))
        facts = (getattr(details, each.name) for each in fields(details) if each.name != "unreadable")  # by the user
        fingerprint = digest(repr([sorted({repr(tuple(row)) for row in each}) for each in facts]), 9)
        granted = frozenset(name.lower() for (name,) in details.granted_by_column)
        return cls(fingerprint, details, frozenset(name for name, *_ in details.tables), definitions, granted)


def add(table: Table, parts: Collection[Part]) -> None:
    """Give the table the columns that it has in these schemas."""
    definitions = {each for part in parts for each in part.definitions.get(table.name, ())}
    table.is_granted_by_column = any(table.name in part.granted_by_column for part in parts)
    for definition in definitions:
        for column in _columns(table, definition):
            if (other := table.columns.get(column.name)) is not None:
                column = _merged(column, other)
            table.columns[column.name] = column
    if not table.columns and not table.opaque:  # so that a write to all its columns is not taken for one to none
        table.columns["?"] = Column("?", "?", "", False, True, False, Rank.PLAIN)
    table.columns = dict(sorted(table.columns.items()))
    keys = {frozenset(name.lower() for name, _, is_primary in each.indexes if is_primary) for each in definitions}
    if len(keys) == 1:
        table.primary = [column for column in table.columns.values() if column.name in next(iter(keys))]
    for definition in definitions if len(definitions) > 1 else ():
        for name in table.columns.keys() - {row[0].lower() for row in definition.columns}:
            table.columns[name].keyed = table.columns[name].is_case_blind = False


def _columns(table: Table, definition: Definition) -> Iterable[Column]:
    ranks: dict[str, Rank] = {}
    for written, is_unique, _ in definition.indexes:
        ranks[written.lower()] = min(Rank.UNIQUE if is_unique else Rank.INDEXED, ranks.get(written.lower(), Rank.PLAIN))
    names = [row[0].lower() for row in definition.columns]
    for written, sort, exact, has_default, counts_up, is_blind, is_derived, type_ in definition.columns:
        name, kind = written.lower(), _KINDS.get(sort, str(sort))
        rank = Rank.FLAG if sort == "flag" else ranks.get(name, Rank.PLAIN)
        # Nobody looks rows up by a long text that has no index, and each write would have to fetch and hash it.
        is_usable = bool(kind) and not is_derived and (sort != "prose" or rank < Rank.PLAIN) and names.count(name) == 1
        column = Column(name, written, kind, is_usable and bool(exact), bool(has_default), bool(counts_up), rank)
        column.is_case_blind = is_usable and bool(is_blind) and kind in ("text", "enum")
        column.is_derived, column.type = bool(is_derived), type_.lower()
        yield column


def _merged(one: Column, other: Column) -> Column:
    is_alike = (one.written, one.kind) == (other.written, other.kind)
    one.keyed &= is_alike and other.keyed
    one.is_case_blind &= is_alike and other.is_case_blind
    one.kind, one.type = one.kind if is_alike else "", one.type if one.type == other.type else ""
    one.has_default |= other.has_default
    one.counts_up &= other.counts_up
    one.is_derived |= other.is_derived
    one.rank = max(one.rank, other.rank)
    return one
