"""Reading the schema from the database's own catalog."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from seawall.ext.toolkit import digest
from seawall.orm import columns, dialects, policies, postgresql
from seawall.orm.columns import Part
from seawall.orm.effects import NONE, StoredCode
from seawall.orm.facts import Facts
from seawall.orm.link import Link
from seawall.orm.schema import Schema, Table
from seawall.orm.targets import ANY_TABLE, Path

OUTBOX = "seawall_outbox"
FOR_ALL = "_a"  # ends the names of triggers that were installed for every table
_OURS = re.compile(r"seawall_[0-9a-f]{8}_")  # the triggers that write to it

_ASKS_FOR_USER = re.compile(r"\b(?:current_user|session_user|current_role|user\s*\()")
_ASSIGNED = r"""\bnew["`]?\s*\.\s*["`]?{}["`]?\s*(?:[\[.][^;]*?)?:?="""  # a column of the new row, or a part of it


@dataclass(slots=True, eq=False)
class Catalog(Schema):
    """A schema, with the facts that the planners have no use for."""

    facts: Facts = field(kw_only=True)
    depends_on_user: bool = False  # two users who may read a table can see different rows of it
    is_outline: bool = False  # it has several schemas, whose tables are read only once a statement uses them
    writing_defaults: set[str] = field(default_factory=set)  # the tables with a default that calls a writing function


def read(link: Link, database: str = "", *, with_names: bool = False) -> Catalog:
    """`database` is one of MySQL's other than the connection's own. With `with_names`, an outline has `Facts.names`."""
    if link.dialect == "postgresql":
        facts = postgresql.read(link, with_names=with_names)
    else:
        facts = dialects.read_sqlite(link) if link.dialect == "sqlite" else dialects.read_mysql(link, database)
    parts = [] if facts.details is None else [Part.of(facts.details)]
    schema = with_parts(_outline(facts), parts)
    schema.is_outline = facts.details is None
    # Tenants' databases of MySQL that are alike get one fingerprint, and so share their plans.
    schemas = () if facts.dialect == "mysql" else facts.schemas
    confined = [(name, column, settings) for name, _, column, _, settings in facts.policies]
    rows = schemas, facts.routines, facts.defaults, facts.views, facts.opaque, facts.policed, confined
    described = [sorted(repr(tuple(row)) for row in each) for each in rows]
    schema.fingerprint = digest(repr([described, schema.expects_triggers, [part.fingerprint for part in parts]]), 9)
    return schema


def read_part(link: Link, home: str) -> Part:
    """The tables of one of PostgreSQL's schemas."""
    return Part.of(postgresql.read_schema(link, home))


def read_namesakes(link: Link, name: str) -> Part:
    """What a write to a table of this name sets off, in whichever schema."""
    return Part.of(postgresql.read_namesakes(link, name))


def with_parts(outline: Catalog, parts: Collection[Part]) -> Catalog:
    """The outline with these tables, and no others."""
    schema, facts = replace(outline, tables={}, is_outline=False), outline.facts
    unclear = _add_tables(schema, parts)
    for table in schema.tables.values():
        columns.add(table, parts)
    _add_partitions(schema, parts)
    for child, _, parent, column, on_delete, on_update, crosses in _rows(parts, "references"):
        if (found := schema.tables.get(parent.lower())) is not None:
            if crosses and (on_delete or on_update):
                found.reaches_out = True
                found.elsewhere.add(child.lower())
            if on_delete:
                found.on_delete.add(child.lower())
            if on_update:
                followed = [column.lower()] if column else [key.name for key in found.primary]
                found.on_update.update((child.lower(), name) for name in followed)
                if not found.columns.keys() >= set(followed):  # a write to all its columns must still set this off
                    found.on_delete.add(child.lower())
    for name, function in facts.defaults:
        if name.lower() in schema.tables:
            _add_targets(schema, schema.tables[name.lower()], schema.code.routines.get(function.lower(), NONE).writes)
    _add_indirect_targets(schema, parts)
    for name, body, title in _rows(parts, "triggers"):
        if name.lower() in schema.tables and not _OURS.match(title):
            _add_trigger(schema, schema.tables[name.lower()], body)
    for name, oid, column, tree, settings in facts.policies:
        if (found := schema.tables.get(name.lower())) is not None and found not in unclear and found.written == name:
            found.confinement = policies.confinement(found, oid, column, tree, settings)
    if schema.expects_triggers:
        _mark_unreported(schema, parts)
    return schema


def _outline(facts: Facts) -> Catalog:
    routines = [(name.lower(), body, bool(may_write)) for name, body, may_write, _ in facts.routines]
    fields = [name.lower() for name, _, _, is_field in facts.routines if is_field]
    code = StoredCode(facts.dialect, routines, [(name.lower(), text or "") for name, text in facts.views], fields)
    qualifiers = {name.lower() for name, _ in facts.schemas}
    schema = Catalog({}, qualifiers, code, facts.exact, digest(facts.database, 6), facts=facts)
    schema.extensions = {name.lower() for (name,) in facts.extensions}
    schema.tenants = {name.lower() for name, is_tenant in facts.schemas if is_tenant}
    schema.has_tenants = bool(schema.tenants or facts.policed or facts.has_neighbours)
    schema.depends_on_user = bool(facts.policed) or any(_ASKS_FOR_USER.search(text) for _, text in code.texts)
    schema.writing_defaults = {
        name.lower() for name, function in facts.defaults if code.routines.get(function.lower(), NONE).writes
    }
    titles = (row[-1] for row in (facts.own_triggers if facts.details is None else facts.details.triggers))
    schema.expects_triggers = any(_OURS.match(title) and title.endswith(FOR_ALL) for title in titles)
    return schema


def _rows(parts: Collection[Part], kind: str) -> Iterator[Sequence[Any]]:
    return (row for part in parts for row in getattr(part.details, kind))


def _mark_unreported(schema: Schema, parts: Collection[Part]) -> None:
    """Where every table is meant to have the outbox's triggers, one that was created since has none."""
    for part in parts:
        exempt = {name for name, _, title in part.details.triggers if _OURS.match(title)}
        exempt.update(name for name, *_, is_of_extension in part.details.tables if is_of_extension)
        for name in part.written - exempt:
            if (table := schema.tables[name.lower()]).name == name.lower():
                table.lacks_triggers = True


def _add_tables(schema: Catalog, parts: Collection[Part]) -> set[Table]:
    """Returns those that stand for names which differ only in case."""
    unclear = set()
    for written, opaque, transactional, has_namesakes, is_partitioned, _ in _rows(parts, "tables"):
        table = schema.tables.setdefault(written.lower(), Table(written.lower(), written))
        table.opaque |= bool(opaque)
        table.transactional &= bool(transactional)
        table.has_namesakes |= bool(has_namesakes)
        table.is_partitioned |= bool(is_partitioned)
        if table.written != written:
            unclear.add(table)
    for table in unclear:  # there is no telling which of the names a schema has
        table.has_namesakes = False
    for table in _named(schema, _rows(parts, "unreadable")):
        table.readable = False
    for table in _named(schema, schema.facts.opaque):
        table.opaque = True
    for table in _named(schema, schema.facts.policed):
        table.policed = True
    return unclear


def _named(schema: Schema, rows: Iterable[Sequence[Any]]) -> list[Table]:
    return [schema.tables[name.lower()] for (name,) in rows if name.lower() in schema.tables]


def _add_partitions(schema: Catalog, parts: Collection[Part]) -> None:
    """A partition's rows are its root's, so its name stands for the root's table."""
    roots: dict[str, set[tuple[str, str]]] = {}
    for part in parts if any(part.details.partitions for part in parts) else ():
        found = [(name, (root.lower(), home)) for name, root, home in part.details.partitions]
        for name, root in found:
            roots.setdefault(name.lower(), set()).add(root)
        others = Counter(name for name, *_ in part.details.tables) - Counter(name for name, _ in found)
        for name in others:
            roots.setdefault(name.lower(), set()).add(("", ""))
    for name, ((root_name, home), *more) in roots.items():
        table = schema.tables.get(root_name)
        # A statement's schema tells which copy of the root is meant only if the partition is in the same one.
        if table is not None and not more and not (home and table.has_namesakes):
            schema.tables[name] = table


def _add_indirect_targets(schema: Catalog, parts: Collection[Part]) -> None:
    """A write to a view, or to a table with rules or children, changes other tables."""
    for name, other in _rows(parts, "passes_on"):
        if (table := schema.tables.get(name.lower())) is not None and table.name == name.lower():
            _add_targets(schema, table, [(other.lower(),) if other else ANY_TABLE])
    for name, effects in schema.code.relations.items():
        if (table := schema.tables.get(name)) is not None:
            _add_targets(schema, table, effects.writes)


def _add_targets(schema: Catalog, table: Table, paths: Iterable[Path]) -> None:
    for path in paths:
        if len(path) > 1 and path[-2] not in schema.qualifiers and schema.facts.dialect == "mysql":
            # It is in another database of MySQL. Its name is all that it takes to reach the reads of it.
            name = path[-1]
            schema.tables.setdefault(name, Table(name, name, opaque=True))
        target = schema.tables.get(path[-1]) if path else None
        table.triggers.add("" if target is None else target.name)
        table.elsewhere.update(path[-1:], [] if target is None else [target.name])


def _add_trigger(schema: Catalog, table: Table, body: str | None) -> None:
    text = (body or "").lower()
    table.runs_code |= body != ""
    _add_targets(schema, table, [ANY_TABLE] if body is None else schema.code.written_by(text))
    if re.search(
        r"\bnew\s*:?=|(?<!insert )\binto\b[^;]*?\bnew\b|\bfor\s+new\b|\breturn\s+(?!(new|old|null)\s*;)", text
    ):
        table.rewritten.update(table.columns)
    for name, column in table.columns.items():
        # The server's own trigger functions have no body, and set a time or a search vector.
        if (body == "" and not column.kind) or re.search(_ASSIGNED.format(re.escape(name)), text):
            table.rewritten.add(name)
