"""Naming a table or some of its rows by hand, for reads and writes that no watched connection makes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any
from uuid import UUID

from seawall.errors import ConfigError, RedisError
from seawall.ext import BaseCache, Process, Receipt, process_of, running_load
from seawall.ext.guards import declared_patterns, shared_patterns
from seawall.ext.toolkit import Steps, checked_names
from seawall.orm import guards
from seawall.orm.changes import Changes
from seawall.orm.layouts import Layout
from seawall.orm.schema import (
    ANY_WRITE,
    EVERY_READ,
    MOST_VALUES,
    OTHER_TEXT,
    SPELLINGS,
    Column,
    Rank,
    Table,
    all_reads,
    is_plain_text,
    table_label,
)
from seawall.orm.shapes import Shape, Shapes, label, value_names
from seawall.orm.writes import Sweep

_KINDS = {bool: "integer", int: "integer", str: "text", UUID: "uuid", date: "date"}
_TABLE = re.compile(r"sql:[\w$]+")
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")


class Rows:
    """A table, or those of its rows that have a value in one column: `Rows("product")`, `Rows("product", id=42)`.

    The value may be a list. No connection is needed, so it suits a program that uses another ORM, or none.
    """

    __slots__ = ("_column", "_table", "_values")

    def __init__(self, table: str, /, **key: Any) -> None:
        if not isinstance(table, str) or not table.rpartition(".")[2]:
            raise ConfigError(f"Rows() takes the name of a table in the database, such as 'product', not {table!r}.")
        if len(key) > 1:
            raise ConfigError(f"Rows() takes one column, not {' and '.join(key)}. Any one of a key's columns will do.")
        self._table = table.rpartition(".")[2].lower()
        column, given = next(iter(key.items()), ("", ()))
        self._column = column.lower()
        self._values = list(given) if isinstance(given, list | tuple | set | frozenset | range) else [given]

    def __repr__(self) -> str:
        return f"Rows({self._table!r}, {self._column}={self._values!r})" if self._column else f"Rows({self._table!r})"

    def depend(self, cache: BaseCache) -> None:
        """Inside a loader, make its result depend on these rows. Outside one, do nothing."""
        if (load := running_load()) is None:
            return
        if not load.belongs_to(cache):
            load.do_not_share("Its loader depends on rows of another Cache, whose invalidations would not reach it.")
            return
        load.depend_on_valid([EVERY_READ, all_reads(self._table)])
        spellings, texts = self._spellings(), [value for value in self._values if isinstance(value, str)]
        # The column may ignore case, and then only plain texts are sure to be spelt as those that they equal.
        if spellings is None or not all(map(is_plain_text, texts)):
            load.depend_on_valid([table_label(self._table)])
            return
        shape = Shape(self._table, (self._column,), frozenset())
        Shapes.of(process_of(cache)).require(load, shape)
        load.depend_on_valid([label(shape), *value_names(label(shape), zip([*spellings, *[OTHER_TEXT] * bool(texts)]))])

    def invalidate(self, cache: BaseCache, *, wait: bool = True) -> Receipt:
        """Call it after these rows were inserted, changed or deleted, and committed. It follows no cascade."""
        process = process_of(cache)
        return process.run(self._invalidate(process, wait))

    async def ainvalidate(self, cache: BaseCache, *, wait: bool = True) -> Receipt:
        """Like `invalidate`."""
        process = process_of(cache)
        return await process.arun(self._invalidate(process, wait))

    def changes(self, layout: Layout | None = None) -> Changes:
        """With a layout, those of cascades, triggers and Bloom filters too."""
        spellings = self._spellings()
        if spellings is not None and not all(is_plain_text(each) for each in self._values if isinstance(each, str)):
            spellings.append(OTHER_TEXT)
        rows = None if spellings is None else [{self._column: spellings}]
        changes = Changes.from_json({"changes": {"names": [], "tables": [[self._table, "write", [], None, rows]]}})
        if layout is not None and (table := layout.schema.tables.get(self._table)) is not None:
            if spellings is None or table.opaque or table.name != self._table:
                changes.sweep(layout, Sweep((table,)))
            else:
                changes.deleted(layout, table, [])
                changes.updated(layout, table, [], [{self._column: value} for value in self._values], table.columns)
        return changes

    def _spellings(self) -> list[str] | None:
        """The column's type is not known, so these are the values' spellings for every type that it could have."""
        if not self._column or len(self._values) > MOST_VALUES // 4 or not all(type(v) in _KINDS for v in self._values):
            return None
        found = {spell(form) for value in self._values for form in _forms(value) for spell in SPELLINGS.values()}
        return sorted(filter(None, found))

    def _invalidate(self, process: Process, wait: bool) -> Steps[Receipt]:
        shapes, changes = Shapes.of(process), self.changes()
        if shapes.is_due():
            yield from shapes.ask()
        names = changes.names(shapes.declared())
        receipt = yield from process.invalidate(names, wait=wait)
        # That round trip may have told of new shapes.
        more = set(changes.names(shapes.declared() if receipt.sent else None)).difference(names)
        patterns = set(declared_patterns(process))
        with contextlib.suppress(RedisError):
            patterns.update((yield from shared_patterns(process)))
        more.update(self._for_filters(patterns))
        if more and not (last := (yield from process.invalidate(sorted(more), wait=wait))):
            return last if receipt.sent else receipt
        return receipt

    def _for_filters(self, patterns: Iterable[str]) -> Iterable[str]:
        """The names that add these rows to the Bloom filters of their table, or else drop those filters."""
        table = Table(self._table, self._table)
        if self._values and (kind := _KINDS.get(type(self._values[0]))):
            table.columns[self._column] = Column(self._column, self._column, kind, True, False, False, Rank.PLAIN)
        for pattern in patterns:
            for _, guard in guards.bind(pattern, None, {table.name: table}):
                for value in self._values if self._column else [None]:
                    yield from guard.names([value]) or [guard.reset]


def _forms(value: Any) -> list[Any]:
    forms = [value, str(value)]
    if isinstance(value, str) and _INTEGER.fullmatch(value):
        forms.append(int(value))
    with contextlib.suppress(ValueError):
        as_uuid = UUID(str(value))
        forms += [as_uuid.hex, str(as_uuid)]
    return forms


def checked(names: Iterable[str | Rows], where: str) -> list[str | Rows]:
    given = list(names)
    texts = checked_names([name for name in given if not isinstance(name, Rows)], where)
    return [*texts, *(name for name in given if isinstance(name, Rows))]


def changes_of(names: Sequence[str | Rows], layout: Layout | None) -> Changes:
    """For names of the user's."""
    changes = Changes.from_json({"names": [name for name in names if isinstance(name, str)]})
    for rows in _rows_among(names):
        changes.merge(rows.changes(layout))
    return changes


def tables_among(names: Sequence[str | Rows]) -> set[str]:
    return {rows._table for rows in _rows_among(names)}


def _rows_among(names: Sequence[str | Rows]) -> list[Rows]:
    """The name of a table, such as `sql:product`, stands for all its rows."""
    tables = [Rows(name[len(ANY_WRITE) :]) for name in names if isinstance(name, str) and _TABLE.fullmatch(name)]
    return [*tables, *(name for name in names if isinstance(name, Rows))]
