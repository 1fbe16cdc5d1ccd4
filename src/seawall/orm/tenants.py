"""Names for tables that several schemas have, so that one tenant's writes leave the others' reads alone.

A table's *home* is the schema that it is in, or on MySQL the database that USE has chosen. Either side may not know
it. A read that does has a *placed* shape, with names for each schema. One that does not, or that takes its table for
the only one of its name, has the plain names, and every writer sends those.

| name of a placed shape | a read depends on it... | a write invalidates it... |
|------------------------|-------------------------|---------------------------|
| `sql:a/invoice.id#=1`  | if its home may be `a`  | if its home may be `a`    |
| `sql:*/invoice.id#`    | always                  | if its home is not known  |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from seawall.orm.layouts import Layout
from seawall.orm.reads import Read
from seawall.orm.schema import Table


def homes(layout: Layout, table: Table, qualifier: str, search_path: Callable[[], Sequence[str]]) -> list[str]:
    """Where the table of this name may be. A schema early in the path may have got one since the catalog was read."""
    if qualifier:
        return [qualifier]
    path = search_path()
    last = next((index for index, name in enumerate(path) if layout.is_home(name, table)), len(path))
    return [name.lower() for name in path[: last + 1]]


def placed(layout: Layout, read: Read, database: str, search_path: Sequence[str]) -> Read:
    """The plan of a read, for a connection with this database or path. Both are empty if they are not known."""
    places: dict[Table, list[list[str]]] = {}
    for table, qualifier in read.tables:
        if database or table.has_namesakes:
            found = [database] if database else homes(layout, table, qualifier, lambda: search_path)
            places.setdefault(table, []).append(found)
    return replace(read, homes={table: sorted(set().union(*found)) for table, found in places.items() if all(found)})
