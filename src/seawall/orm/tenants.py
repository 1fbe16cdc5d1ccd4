"""Names for tables that several schemas have, so that one tenant's writes leave the others' reads alone.

A table's *home* is the schema that it is in, or on MySQL the database that USE has chosen. Either side may not know
it, so there are three forms of each name:

| name                  | a read depends on it...        | a write invalidates it...   |
|-----------------------|--------------------------------|-----------------------------|
| `sql:invoice.id=1`    | always                         | if its home is not known    |
| `sql:a/invoice.id=1`  | if its home may be `a`         | if its home may be `a`      |
| `sql:*/invoice.id=1`  | if its home is not known       | if its home is known        |

A read of a table that seems to be the only one of its name depends on `sql:*/invoice`, in case a writer knows better.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from seawall.orm.reads import Read
from seawall.orm.schema import ANYWHERE, Table, at_home


def homes(table: Table, qualifier: str, search_path: Callable[[], Sequence[str]]) -> list[str]:
    """Where the table of this name may be. A schema early in the path may have got one since the catalog was read."""
    if qualifier:
        return [qualifier]
    path = [name.lower() for name in search_path()]
    last = next((index for index, name in enumerate(path) if name in table.homes), len(path))
    return path[: last + 1]


def placed(read: Read, database: str, search_path: Sequence[str]) -> Read:
    """The plan of a read, for a connection with this database or path. Both are empty if they are not known."""
    places: dict[Table, set[str]] = {}
    for table, qualifier in read.tables:
        if database or table.homes:
            found = [database] if database else homes(table, qualifier, lambda: search_path)
            places.setdefault(table, set()).update(found or [ANYWHERE])
    fixed = set(read.fixed).difference(at_home(table.label, ANYWHERE) for table in places)
    fixed.update(at_home(table.label, home) for table in places if table.label in read.fixed for home in places[table])
    keyed = list(read.keyed)
    for table, choices in read.keyed:
        for home in places.get(table, ()):
            moved = [(replace(column, label=at_home(column.label, home)), operands) for column, operands in choices]
            keyed.append((replace(table, label=at_home(table.label, home)), moved))
    return Read(frozenset(fixed), tuple(keyed))
