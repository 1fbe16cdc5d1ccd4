"""What a database's catalog says, as rows that are alike for all dialects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Rows = Sequence[Sequence[Any]]


@dataclass(slots=True)
class Details:
    """The facts about some tables. They are the bulk of a catalog, and name no schema, so that tenants' are equal."""

    # Name, is opaque, is transactional, another schema has a table of this name, is partitioned, is an extension's.
    tables: Rows
    # Table, name, sort (see `columns`), compares exactly, has a default, counts up, ignores case and no more among
    # letters of ASCII, changes along with other columns, the name of its type.
    columns: Rows = ()
    indexes: Rows = ()  # table, a column of an index or a foreign key, is unique by itself, is in the primary key
    references: Rows = ()  # child, its column, parent, its column, acts on delete, acts on update, crosses schemas
    triggers: Rows = ()  # table, body (None if that cannot be seen), name
    passes_on: Rows = ()  # a table or view, and one that a write to it may change as well, or "" for any
    partitions: Rows = ()  # one that behaves as its root does, that root, and the root's schema if it is another
    unreadable: Rows = ()  # table
    granted_by_column: Rows = ()  # table


@dataclass(slots=True)
class Facts:
    """The facts about a database as a whole. Any SELECT may run stored code that writes, so all of that is here."""

    dialect: str
    database: str
    schemas: Rows  # one that has tables, and whether another has a table of the same name
    details: Details | None  # None if there are several schemas
    names: Rows = ()  # the schemas that have a table, its name, and its root if it is a partition; see `read`
    routines: Rows = ()  # name, body (None if that cannot be seen), may write by itself, can be called as a column
    views: Rows = ()  # a view or a table with policies, and text that mentions what these use
    opaque: Rows = ()  # a name whose rows, in some schema, are really somewhere else
    defaults: Rows = ()  # table, a function that one of its columns' defaults calls
    policed: Rows = ()  # a table with row-level security
    policies: Rows = ()  # such a table, its id, the first column in its policies, their parse trees, their settings
    extensions: Rows = ()  # name
    own_triggers: Rows = ()  # the name of one of the outbox's that was installed for all tables, if `details` is None
    exact: bool = True
    has_neighbours: bool = False  # MySQL's USE could choose another database
