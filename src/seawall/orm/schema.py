"""The tables of a database as far as invalidation cares, and the names that stand for their rows."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from datetime import date
from enum import Enum, IntEnum
from typing import Any
from uuid import UUID

from seawall.ext.toolkit import bounded, digest
from seawall.orm.effects import StoredCode

ANY_WRITE = "sql:"
EVERY_READ = "sql:*"
SCHEMA = "sql:#"  # among changes and in the outbox, it says that the schema was altered; see `SchemaCache.as_sent`
ANYWHERE = "*"  # in place of a table's home; see `tenants`

OTHER_TEXT = "~"  # the second spelling of every text that is not plain; see `Column.spellings`

# Past this many values of one column, a read depends on all rows, and a transaction reaches all reads by that column.
MOST_VALUES = 1000
MOST_MET = 100  # the same for the rows that a query has met, as each costs the value a name

_NUMBER = re.compile(r"\s*[-+]?[0-9]+\s*")
_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def _integer(value: Any) -> str | None:
    if type(value) is not int:
        if not isinstance(value, int) or isinstance(value, Enum):  # a driver may send an enum's name
            return None
        value = int(value)
    return str(value) if value.bit_length() <= 64 else None


def is_plain_text(value: str) -> bool:
    """Collations that ignore case agree on such text. Beyond it they differ on accents, ligatures and much else."""
    return value.isascii() and value.isprintable()


def _text(value: Any) -> str | None:
    if type(value) is not str:
        # A driver may send an enum's name. All that Django works with send the value of one of its choices.
        is_choice = any(cls.__module__ == "django.db.models.enums" for cls in type(value).__mro__)
        if not isinstance(value, str) or (isinstance(value, Enum) and not is_choice):
            return None
    # Hashed, as names reach logs and a column may hold secrets. Most collations ignore spaces at the end.
    return digest((value.lower() if value.isascii() else value).rstrip(" "), 12)


def _uuid(value: Any) -> str | None:
    try:
        return digest((value if isinstance(value, UUID) else UUID(value)).hex, 12)
    except (AttributeError, TypeError, ValueError):
        return None


def _label(value: Any) -> str | None:
    """MySQL takes a number, also in quotes, for the place of an enum's label."""
    return _text(value) if isinstance(value, str) and not _NUMBER.fullmatch(value) else None


def _date(value: Any) -> str | None:
    if type(value) is str and _DAY.fullmatch(value):
        with contextlib.suppress(ValueError):
            value = date.fromisoformat(value)
    return value.isoformat() if type(value) is date else None


# Each gives one text for all values that the database finds equal, or None for a value that it would convert first.
SPELLINGS: dict[str, Callable[[Any], str | None]] = {
    "integer": _integer,
    "text": _text,
    "uuid": _uuid,
    "enum": _label,
    "date": _date,
}


class Rank(IntEnum):
    """How few rows share a value, as far as the catalog tells."""

    UNIQUE = 0
    INDEXED = 1
    PLAIN = 2
    FLAG = 3


@dataclass(slots=True, eq=False)
class Column:
    name: str  # in lower case, as are all keys here
    written: str  # as the catalog has it
    kind: str  # a key of SPELLINGS, or ""
    keyed: bool  # its values are equal only if their spellings are
    has_default: bool
    counts_up: bool  # the database numbers new rows in it
    rank: Rank
    is_case_blind: bool = False  # among texts of printable ASCII, its collation ignores case and nothing else
    is_derived: bool = False  # it is generated, or the server sets it whenever its row changes
    type: str = ""  # its name in PostgreSQL

    def is_key(self) -> bool:
        """Whether reads can go by its values."""
        return self.keyed or self.is_case_blind

    def spell(self, value: Any) -> str | None:
        return SPELLINGS[self.kind](value)

    def spell_all(self, values: Iterable[Any]) -> dict[Any, str] | None:
        """The spelling of each value but NULL, or None unless all have one."""
        found = {}
        for value in values:
            if value is not None:
                if (spelt := self.spell(value)) is None:
                    return None
                found[value] = spelt
        return found

    def spellings(self, value: Any) -> tuple[str, ...] | None:
        """Those by which reads find a row with this value, or None if there is no telling.

        A read that ignores case goes only by plain texts, and also by `OTHER_TEXT`, since any other text may equal one.
        """
        if value is None:
            return ()
        if (spelt := self.spell(value)) is None:
            return None
        return (spelt,) if self.kind not in ("text", "enum") or is_plain_text(value) else (spelt, OTHER_TEXT)


@dataclass(frozen=True, slots=True)
class Confinement:
    """A policy that shows only the rows whose column equals a setting."""

    oid: int  # of the table
    column: Column
    setting: str


@dataclass(slots=True, eq=False)
class Table:
    name: str
    written: str
    columns: dict[str, Column] = field(default_factory=dict)
    primary: list[Column] = field(default_factory=list)
    opaque: bool = False  # a view or the like: its rows are really somewhere else
    has_namesakes: bool = False  # several schemas have a table of this name
    reaches_out: bool = False  # a foreign key changes a table of another schema along with it
    runs_code: bool = False  # it has a trigger of the application's
    lacks_triggers: bool = False  # the other tables report to the outbox
    policed: bool = False  # it has row-level security
    confinement: Confinement | None = None
    transactional: bool = True
    readable: bool = True  # this user may read and lock whole rows
    is_granted_by_column: bool = False  # some role may read only a part of each row
    is_partitioned: bool = False
    on_delete: set[str] = field(default_factory=set)  # tables that a foreign key changes along with it
    on_update: set[tuple[str, str]] = field(default_factory=set)  # the same, each with the column that it follows
    triggers: set[str] = field(default_factory=set)  # tables that its triggers may write; "" for any
    rewritten: set[str] = field(default_factory=set)  # columns that its triggers set
    elsewhere: set[str] = field(default_factory=set)  # those of all these tables that may be in any schema

    def changing(self, assigned: Collection[str]) -> frozenset[str]:
        """The columns that may change when these do."""
        changed = self.rewritten.union(assigned)
        return frozenset(changed.union(c.name for c in self.columns.values() if c.is_derived) if changed else ())

    def lookup_columns(self) -> list[Column]:
        """The columns by which reads find rows, and those that Bloom filters and foreign keys may use."""
        return [c for c in self.columns.values() if c.is_key() or (c.kind and c.rank < Rank.PLAIN)]


def all_reads(table: str) -> str:
    """The name that every read of a table depends on, in whichever schema."""
    return f"{table_label(table)}.*"


@functools.lru_cache(4096)
def table_label(table: str) -> str:
    """The name that every write to a table invalidates. It is short enough to leave room for a key and a value."""
    return bounded(f"sql:{table if len(table) <= 64 else digest(table, 12)}")


def at_home(name: str, home: str) -> str:
    """A table's name, or that of one of its columns or values, for the copy in one schema."""
    return f"{ANY_WRITE}{_short(home)}/{name.removeprefix(ANY_WRITE)}"


@functools.lru_cache(1024)
def _short(home: str) -> str:
    return home.lower() if home == ANYWHERE or re.fullmatch(r"\w{1,30}", home, re.ASCII) else digest(home.lower(), 12)


@dataclass(slots=True, eq=False)
class Schema:
    """Tables go by their bare names. Those that share one, as tenants' do, are merged to what holds for all of them."""

    tables: dict[str, Table]
    qualifiers: set[str]  # the schemas that these tables are in
    code: StoredCode
    exact: bool  # the server refuses a value that does not fit, instead of cutting it
    database: str  # tells this database and its replicas from others
    fingerprint: str = ""
    tenants: set[str] = field(default_factory=set)  # the schemas with a table that another schema has too
    expects_triggers: bool = False  # the outbox's were installed for every table
    is_elsewhere: bool = False  # the connection is in another database, so a bare name is none of these tables
    has_tenants: bool = False  # what a query sees may well depend on who asks
    extensions: set[str] = field(default_factory=set)

    def find(self, path: list[str]) -> Table | None:
        """The ordinary table with this dotted name."""
        if self.is_elsewhere and len(path) < 2:
            return None
        table = self.tables.get(path[-1]) if path and self.qualifiers.issuperset(path[:-1]) else None
        return None if table is None or table.opaque else table

    def side_effects(self, table: Table, *, deletes: bool, updates: Collection[str]) -> dict[str, bool] | None:
        """The tables that cascades and triggers change as well, and whether each may get new keys. None is "any"."""
        reached: dict[str, bool] = {}
        pending = list(_next(table, deletes, updates, adds=True))
        while pending:
            name, adds = pending.pop()
            other = self.tables.get(name)
            if other is None:
                return None
            if name not in reached or adds > reached[name]:
                reached[name] = adds
                pending += _next(other, True, other.columns, adds=adds)
        return reached

    def reached_elsewhere(self, written: Iterable[str], anywhere: Iterable[str], verb: str) -> set[str]:
        """The names whose tables `side_effects` has to know in every schema, as far as the known ones tell.

        A statement with this verb goes to the tables `written`, and its functions to those that may be `anywhere`.
        """
        seen, pending = set(), [*((name, True, "") for name in anywhere), *((name, False, verb) for name in written)]
        while pending:
            name, is_far, verb = step = pending.pop()
            if step not in seen and (table := self.tables.get(name)) is not None:
                children = table.on_delete | {child for child, _ in table.on_update}
                updates = () if verb == "insert" else table.columns
                others = {other for other, _ in _next(table, verb not in ("insert", "update"), updates, adds=True)}
                others |= table.elsewhere - children  # the unknown targets of its triggers
                pending += ((other, is_far or other in table.elsewhere, "") for other in others)
                pending.append((table.name, is_far, verb))  # the root, if the name is a partition's
            seen.add(step)
        return {name for name, is_far, _ in seen if is_far and name}


def _next(table: Table, deletes: bool, updates: Collection[str], *, adds: bool) -> Iterable[tuple[str, bool]]:
    yield from ((name, True) for name in table.triggers)
    yield from ((name, False) for name in table.on_delete if deletes)
    yield from ((name, adds) for name, column in table.on_update if column in updates or column in table.rewritten)
