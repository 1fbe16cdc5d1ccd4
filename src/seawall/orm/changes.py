"""The names that written rows invalidate."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from seawall.ext.toolkit import SIMPLE_TYPES
from seawall.orm.schema import ANY_WRITE, ANYWHERE, EVERY_READ, MOST_VALUES, Table, at_home
from seawall.orm.schema_cache import Layout
from seawall.orm.writes import Sweep

UNKNOWN: Any = object()  # a value that the database worked out
_MOST_NEW_ROWS = 10_000  # more than this, and a Bloom filter is rebuilt instead

Row = Mapping[str, Any]  # a column that it lacks is UNKNOWN


class Changes:
    """A set of names that stays small: too many of one group give way to the one name that covers them all."""

    def __init__(self, names: Iterable[str] = (), *, homes: Sequence[str] = ()) -> None:
        """`homes` are the schemas that the written table may be in, if that is known and matters."""
        self._homes = (*homes, ANYWHERE) if homes else ()
        self._plain = set(names)
        self._groups: dict[str, set[str]] = {}  # by the name that covers them

    def __contains__(self, name: str) -> bool:
        return name in self._plain

    def __bool__(self) -> bool:
        return bool(self._plain)

    def names(self) -> list[str]:
        groups = (group for cover, group in self._groups.items() if cover not in self._plain)
        return sorted(self._plain.union(*groups))

    def merge(self, other: Changes) -> None:
        self._plain |= other._plain
        for cover, group in other._groups.items():
            self._add(cover, group)

    def _add(self, cover: str, names: Iterable[str] | None) -> None:
        if names is not None and cover not in self._plain:
            group = self._groups.setdefault(cover, set())
            group.update(names)
            if len(group) <= (MOST_VALUES if cover.startswith(ANY_WRITE) else _MOST_NEW_ROWS):
                return
        self._plain.add(cover)
        self._groups.pop(cover, None)

    def everything(self, resets: Iterable[str]) -> None:
        self._plain.update((EVERY_READ, *resets))

    def sweep(self, layout: Layout, sweep: Sweep) -> None:
        if not sweep.tables:
            self.everything(layout.resets)
        for table in sweep.tables:
            updates = table.columns.keys() if sweep.updates is None else sweep.updates
            self._whole_table(table, self._homes)
            self._reset_guards(layout, table, table.columns if sweep.adds else updates)
            self._side_effects(layout, table, deletes=sweep.deletes, updates=updates)

    def inserted(self, layout: Layout, table: Table, rows: list[Row]) -> None:
        self._values(table, rows)
        self._add_to_guards(layout, table, rows, None)
        self._side_effects(layout, table, deletes=False, updates=())

    def deleted(self, layout: Layout, table: Table, rows: list[Row]) -> None:
        self._values(table, rows)
        self._side_effects(layout, table, deletes=True, updates=())

    def updated(self, layout: Layout, table: Table, old: list[Row], new: list[Row], columns: Collection[str]) -> None:
        self._values(table, [*old, *new])
        self._add_to_guards(layout, table, new, columns)
        self._side_effects(layout, table, deletes=False, updates=columns)

    def _values(self, table: Table, rows: list[Row]) -> None:
        self._plain.update((ANY_WRITE, *_placed([table.label], self._homes)))
        for column in table.keyed():
            names = set()
            values: Collection[Any] = [row.get(column.name, UNKNOWN) for row in rows]
            if len(rows) > 2 and SIMPLE_TYPES.issuperset(map(type, values)):
                values = set(values)  # most come twice or more, and naming one costs a hash
            for value in values:
                if value is not None:
                    names.add(name := column.name_of(value))
                    if name is None or len(names) > MOST_VALUES:
                        break
            known = None not in names and column.name not in table.rewritten
            if not self._homes:
                self._add(column.label, names if known else None)  # type: ignore[arg-type]
            for home in self._homes:
                self._add(at_home(column.label, home), _placed(filter(None, names), [home]) if known else None)

    def _add_to_guards(self, layout: Layout, table: Table, rows: list[Row], columns: Collection[str] | None) -> None:
        for guard in layout.guards.get(table.name, ()):
            keys = {column.name for column in guard.columns}
            if not keys.isdisjoint(table.rewritten):
                self._add(guard.reset, None)
            elif columns is None or not keys or not keys.isdisjoint(columns):
                for row in rows:
                    values = [row.get(column.name, UNKNOWN) for column in guard.columns]
                    if not any(value is None for value in values):
                        self._add(guard.reset, guard.names(values))

    def _whole_table(self, table: Table, homes: Sequence[str]) -> None:
        self._plain.update((ANY_WRITE, *_placed([table.label, *(column.label for column in table.keyed())], homes)))

    def _reset_guards(self, layout: Layout, table: Table, columns: Collection[str]) -> None:
        for guard in layout.guards.get(table.name, ()):
            if columns and (not guard.columns or any(column.name in columns for column in guard.columns)):
                self._add(guard.reset, None)

    def _side_effects(self, layout: Layout, table: Table, *, deletes: bool, updates: Collection[str]) -> None:
        reached = layout.schema.side_effects(table, deletes=deletes, updates=updates)
        if reached is None:
            self.everything(layout.resets)
        others = {layout.schema.tables[name]: adds for name, adds in (reached or {}).items()}
        # A trigger may write to any schema.
        stays_home = not any(each.triggers or each.reaches_out for each in (table, *others))
        for other, adds in others.items():
            self._whole_table(other, self._homes if stays_home else ())
            self._reset_guards(layout, other, other.columns if adds else ())


def _placed(names: Iterable[str], homes: Sequence[str]) -> Iterable[str]:
    return [at_home(name, home) for name in names for home in homes] if homes else names
