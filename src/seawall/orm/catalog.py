"""Reading the schema from the database's own catalog."""

from __future__ import annotations

import re
from collections import Counter

from seawall.core.names import digest
from seawall.orm.dialects import READERS, Facts
from seawall.orm.link import Link
from seawall.orm.schema import Column, Rank, Schema, Table, column_label, table_label

OUTBOX = "seawall_outbox"
_OURS = re.compile(r"seawall_[0-9a-f]{8}_")  # the triggers that write to it

_WORD = re.compile(r"[\w$]+")
_WRITING = frozenset(
    {"insert", "update", "delete", "merge", "replace", "truncate", "copy", "refresh", "execute", "call"}
)
_NOT_WRITING = re.compile(r"\breplace\s*\(")  # the function on text

_TYPES = {"integer": "integer", "flag": "integer", "string": "text", "prose": "text", "uuid": "uuid"}


def read(link: Link) -> Schema:
    facts = READERS[link.dialect](link)
    schema = Schema({}, set(), {}, facts.exact, digest(facts.database, 6))
    copies = Counter(name.lower() for _, name, *_ in facts.tables)
    for qualifier, written, opaque, transactional in facts.tables:
        name = written.lower()
        table = schema.tables.setdefault(name, Table(name, written, table_label(name)))
        table.opaque |= bool(opaque)
        table.transactional &= bool(transactional)
        schema.qualifiers.add(qualifier.lower())
    for (name,) in facts.unreadable:
        if name.lower() in schema.tables:
            schema.tables[name.lower()].readable = False
    _add_routines(schema, facts)
    _add_columns(schema, facts, copies)
    for child, _, parent, column, on_delete, on_update in facts.references:
        if (found := schema.tables.get(parent.lower())) is not None:
            if on_delete:
                found.on_delete.add(child.lower())
            if on_update:
                followed = [column.lower()] if column else [key.name for key in found.primary]
                found.on_update.update((child.lower(), name) for name in followed)
    for name, function in facts.defaults:
        if name.lower() in schema.tables and schema.routines.get(function.lower()):
            schema.tables[name.lower()].triggers.add("")
    for name, body, title in facts.triggers:
        if name.lower() in schema.tables and not _OURS.match(title):
            _add_trigger(schema, schema.tables[name.lower()], body)
    parts = facts.tables, facts.columns, facts.indexes, facts.references, facts.triggers, facts.routines, facts.defaults
    schema.fingerprint = digest(repr([sorted(repr(tuple(row)) for row in rows) for rows in parts]), 9)
    return schema


def _add_routines(schema: Schema, facts: Facts) -> None:
    """A function may write if its body has a word for that, or mentions a function that may."""
    words: dict[str, set[str]] = {}
    for name, body in facts.routines:
        text = "execute" if body is None else _NOT_WRITING.sub("", body.lower())
        words.setdefault(name.lower(), set()).update(_WORD.findall(text))
    writing = set(_WRITING)
    while more := {name for name, used in words.items() if name not in writing and used & writing}:
        writing |= more
    schema.routines = {name: name in writing for name in words}


def _add_columns(schema: Schema, facts: Facts, copies: Counter[str]) -> None:
    ranks = {(child.lower(), column.lower()): Rank.INDEXED for child, column, *_ in facts.references}
    for owner, written, unique, _ in facts.indexes:
        key = owner.lower(), written.lower()
        ranks[key] = min(Rank.UNIQUE if unique else Rank.INDEXED, ranks.get(key, Rank.INDEXED))
    primary = {(owner.lower(), written.lower()) for owner, written, _, is_primary in facts.indexes if is_primary}
    for owner, written, sort, exact, has_default, counts_up, count in facts.columns:
        if (table := schema.tables.get(owner.lower())) is None:
            continue
        name, kind = written.lower(), _TYPES.get(sort, "")
        rank = Rank.FLAG if sort == "flag" else ranks.get((table.name, name), Rank.PLAIN)
        # Nobody looks rows up by a long text that has no index, and each write would have to fetch and hash it.
        keyed = bool(kind and exact) and (sort != "prose" or rank < Rank.PLAIN)
        keyed &= count == copies[table.name] and name not in table.columns
        label = column_label(table.name, name)
        table.columns[name] = Column(name, written, label, kind, keyed, bool(has_default), bool(counts_up), rank)
    for table in schema.tables.values():
        if copies[table.name] > 1:  # what is unique in one of them need not be in another
            for column in table.columns.values():
                column.rank = max(column.rank, Rank.INDEXED)
        table.primary = [column for column in table.columns.values() if (table.name, column.name) in primary]


def _add_trigger(schema: Schema, table: Table, body: str | None) -> None:
    """A trigger is taken to write every table that its body mentions."""
    text = (body or "").lower()
    words = set(_WORD.findall(text))
    if body is None or words & {"execute", "call"} or any(schema.routines.get(word) for word in words):
        table.triggers.add("")
    table.triggers.update(name for name in schema.tables if _mentions(text, words, name))
    if re.search(r"\bnew\s*:?=|(?<!insert )\binto\b[^;]*?\bnew\b|\breturn\s+(?!(new|old|null)\s*;)", text):
        table.rewritten.update(table.columns)
    for name in table.columns:
        if re.search(rf"\bnew\s*\.\s*[\"`]?{re.escape(name)}[\"`]?\s*:?=", text):
            table.rewritten.add(name)


def _mentions(text: str, words: set[str], name: str) -> bool:
    return name in words if _WORD.fullmatch(name) else re.split('["`]', name)[0] in text
