"""The statements that set the outbox up or take its triggers down, and a way to run them."""

from __future__ import annotations

from collections.abc import Sequence

from seawall.errors import ConfigError
from seawall.orm import catalog
from seawall.orm.exclusions import Excluded
from seawall.orm.link import Link
from seawall.orm.schema import Table
from seawall.outbox import table as outbox
from seawall.outbox.triggers import Triggers


def statements(
    link: Link,
    namespace: str | None,
    tables: Sequence[str] | None,
    *,
    remove: bool = False,
    exclude: Sequence[str] = (),
) -> list[str]:
    """`tables` are those to get triggers: None for none, and an empty list for all that are not excluded."""
    is_there = link.dialect == "postgresql" and outbox.exists(link)  # see `outbox.EXISTS`
    creation = [] if is_there else [outbox.definition(link.dialect)]
    if tables is None or namespace is None:
        return creation
    triggers = Triggers(link, namespace, schema := catalog.read(link, with_names=True), for_all=not tables)
    able = triggers.able()
    for name in tables:
        if name.lower() not in able:
            raise ConfigError(f"{name!r} is not an ordinary table of this database, which has: {', '.join(able)}.")
    chosen = {name.lower() for name in tables}
    if remove:
        return triggers.change([], chosen or None)
    wanted = (chosen or set(able)) - Excluded(exclude, schema).names[1]
    if link.dialect == "mysql":
        wanted = _with_parents(wanted, able)
    return [*creation, *triggers.change([able[name] for name in sorted(wanted)], (chosen | wanted) if chosen else None)]


def for_console(link: Link, script: list[str]) -> str:
    if link.dialect == "mysql" and any(";" in statement for statement in script):
        return "".join(["DELIMITER //\n", *(f"{statement}//\n" for statement in script), "DELIMITER ;\n"])
    return "".join(f"{statement};\n" for statement in script)


def run(link: Link, script: list[str]) -> None:
    """In one transaction, where the server lets the schema change in one."""
    link.begin()
    for statement in script:
        link.query(statement)
    link.commit()


def _with_parents(names: set[str], tables: dict[str, Table]) -> set[str]:
    """A cascade of MySQL fires no trigger, so the tables that can set one off need theirs."""
    children = {name: table.on_delete | {child for child, _ in table.on_update} for name, table in tables.items()}
    while more := {name for name in tables.keys() - names if children[name] & names}:
        names = names | more
    return names
