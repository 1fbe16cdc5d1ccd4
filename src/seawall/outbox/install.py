"""The statements that set the outbox up or take its triggers down, and a way to run them."""

from __future__ import annotations

from collections.abc import Sequence

from seawall.core.errors import ConfigError
from seawall.orm import catalog
from seawall.orm.link import Link
from seawall.orm.schema import Table
from seawall.outbox.table import definition
from seawall.outbox.triggers import Triggers


def statements(link: Link, namespace: str | None, tables: Sequence[str] | None, *, remove: bool = False) -> list[str]:
    """`tables` are those to get triggers: None for none, and an empty list for all."""
    if tables is None or namespace is None:
        return [definition(link.dialect)]
    triggers, chosen = Triggers(link, namespace), _chosen(link, tables)
    dropping = list(triggers.drop(chosen if tables else None))
    return dropping if remove else [definition(link.dialect), *dropping, *triggers.create(chosen)]


def run(link: Link, script: list[str]) -> None:
    """In one transaction, where the server lets the schema change in one."""
    link.begin()
    for statement in script:
        link.query(statement)
    link.query("COMMIT")


def _chosen(link: Link, names: Sequence[str]) -> list[Table]:
    schema = catalog.read(link)
    ordinary = {
        name: table
        for name, table in sorted(schema.tables.items())
        if not table.opaque and name != catalog.OUTBOX and not name.startswith("sqlite_")
    }
    for name in names:
        if name.lower() not in ordinary:
            raise ConfigError(f"{name!r} is not an ordinary table of this database, which has: {', '.join(ordinary)}.")
    return [ordinary[name] for name in dict.fromkeys(map(str.lower, names))] or list(ordinary.values())
