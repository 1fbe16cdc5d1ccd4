"""Reading the schema from the database's own catalog. Each dialect gives the same kinds of facts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from seawall.core.names import digest
from seawall.orm.link import Link
from seawall.orm.schema import Column, Rank, Schema, Table, column_label, table_label
from seawall.orm.tokens import Unclear, split, tokenize, walk

OUTBOX = "seawall_outbox"
_OURS = re.compile(r"seawall_[0-9a-f]{8}_")  # the triggers that write to it

Rows = Sequence[Sequence[Any]]


@dataclass(slots=True)
class _Facts:
    tables: Rows  # schema, name, is opaque, is transactional
    columns: Rows  # table, name, type (a key of _TYPES), compares exactly, has a default, counts up, in how many tables
    indexes: Rows  # table, column, is unique by itself, is in the primary key
    references: Rows  # child, its column, parent, its column, acts on delete, acts on update
    triggers: Rows  # table, body (None if that cannot be seen), name
    routines: Rows  # name, may write
    exact: bool = True


_TYPES = {"integer": "integer", "flag": "integer", "string": "text", "prose": "text", "uuid": "uuid"}


def read(link: Link) -> Schema:
    facts = _READERS[link.dialect](link)
    schema = Schema({}, set(), {}, facts.exact, "")
    copies = Counter(name.lower() for _, name, *_ in facts.tables)
    for qualifier, written, opaque, transactional in facts.tables:
        name = written.lower()
        table = schema.tables.setdefault(name, Table(name, written, table_label(name)))
        table.opaque |= bool(opaque)
        table.transactional &= bool(transactional)
        schema.qualifiers.add(qualifier.lower())
    for name, writes in facts.routines:
        schema.routines[name.lower()] = bool(writes) or schema.routines.get(name.lower(), False)
    _add_columns(schema, facts, copies)
    for child, _, parent, column, on_delete, on_update in facts.references:
        if (found := schema.tables.get(parent.lower())) is not None:
            if on_delete:
                found.on_delete.add(child.lower())
            if on_update:
                followed = [column.lower()] if column else [key.name for key in found.primary]
                found.on_update.update((child.lower(), name) for name in followed)
    for name, body, title in facts.triggers:
        if name.lower() in schema.tables and not _OURS.match(title):
            _add_trigger(schema, schema.tables[name.lower()], body)
    parts = (facts.tables, facts.columns, facts.indexes, facts.references, facts.triggers, facts.routines)
    schema.fingerprint = digest(repr([sorted(repr(tuple(row)) for row in rows) for rows in parts]), 9)
    return schema


def _add_columns(schema: Schema, facts: _Facts, copies: Counter[str]) -> None:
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
    words = set(re.findall(r"[\w$]+", text))
    if body is None or words & {"execute", "call"} or any(_mentions(text, words, name) for name in schema.routines):
        table.triggers.add("")
    table.triggers.update(name for name in schema.tables if _mentions(text, words, name))
    if re.search(r"\bnew\s*:?=|\binto\s+(strict\s+)?new\b|\breturn\s+(?!(new|old|null)\s*;)", text):
        table.rewritten.update(table.columns)
    for name in table.columns:
        if re.search(rf"\bnew\s*\.\s*[\"`]?{re.escape(name)}[\"`]?\s*:?=", text):
            table.rewritten.add(name)


def _mentions(text: str, words: set[str], name: str) -> bool:
    return name in words if re.fullmatch(r"[\w$]+", name) else re.split('["`]', name)[0] in text


def _sqlite(link: Link) -> _Facts:
    objects = link.query("SELECT type, name, tbl_name, coalesce(sql, '') FROM sqlite_master WHERE type <> 'index'")
    ordinary = "m.type = 'table' AND m.sql NOT LIKE 'CREATE VIRTUAL %'"
    tables, triggers, collated = [], [], set()
    for kind, title, name, sql in objects:
        if kind == "trigger":
            triggers.append((name, re.split(r"(?i)\bbegin\b", sql, maxsplit=1)[-1], title))
            continue
        try:
            tokens = tokenize(sql, "sqlite", "")
        except Unclear:
            tokens = []
        tables.append(("main", name, kind == "view" or len(tokens) < 2 or tokens[1].word == "virtual", True))
        # No pragma shows a column's collation, or that a conflict deletes the other row.
        for definition in split(next((token.inside for token in tokens if token.word == "("), ())):
            words = [token.word for token in definition]
            if "collate" in words and definition[words.index("collate") + 1].name not in ("binary", "rtrim"):
                collated.add((name, definition[0].name or str(getattr(definition[0].operand, "constant", "")).lower()))
        if {"conflict", "replace"} <= {token.word for token in walk(tokens)}:
            triggers.append((name, name, ""))
    described = link.query(
        "SELECT m.name, c.name, upper(c.type), c.dflt_value IS NOT NULL, c.hidden, c.pk, "
        "max(c.pk) OVER (PARTITION BY m.name), "
        "NOT EXISTS (SELECT 1 FROM pragma_index_list(m.name) WHERE origin = 'pk') "
        f"FROM sqlite_master m, pragma_table_xinfo(m.name) c WHERE {ordinary}"
    )
    columns, indexes = [], []
    for table, name, declared, has_default, generated, in_key, key_width, by_rowid in described:
        exact = not generated and (table, name.lower()) not in collated
        columns.append((table, name, _affinity(declared), exact, has_default, bool(in_key and by_rowid), 1))
        if in_key:
            indexes.append((table, name, key_width == 1, True))
    indexes += link.query(  # type: ignore[arg-type]
        'SELECT m.name, c.name, i."unique" AND NOT i.partial AND (SELECT count(*) FROM pragma_index_info(i.name)) = 1, '
        "0 FROM sqlite_master m, pragma_index_list(m.name) i, pragma_index_info(i.name) c "
        f"WHERE {ordinary} AND c.name IS NOT NULL"
    )
    references = link.query(
        f"""SELECT m.name, k."from", k."table", k."to", k.on_delete {_ACTS}, k.on_update {_ACTS}
        FROM sqlite_master m, pragma_foreign_key_list(m.name) k WHERE {ordinary}"""
    )
    return _Facts(tables, columns, indexes, references, triggers, [])


_ACTS = "NOT IN ('NO ACTION', 'RESTRICT')"


def _affinity(declared: str) -> str:
    """In the order of SQLite's own rules."""
    for part, sort in ("INT", "integer"), ("CHAR", "string"), ("CLOB", "prose"), ("TEXT", "prose"), ("BOOL", "flag"):
        if part in declared:
            return sort
    return ""


_MYSQL = (
    """SELECT table_schema, table_name, table_type = 'VIEW' OR engine IN ('MRG_MyISAM', 'FEDERATED', 'CONNECT'),
        table_type = 'VIEW' OR engine IN (SELECT engine FROM information_schema.engines WHERE transactions = 'YES')
    FROM information_schema.tables WHERE table_schema = DATABASE()""",
    """SELECT table_name, column_name,
        CASE WHEN column_type = 'tinyint(1)' THEN 'flag'
            WHEN data_type IN ('tinyint', 'smallint', 'mediumint', 'int', 'bigint') THEN 'integer'
            WHEN data_type IN ('char', 'varchar') THEN 'string' WHEN data_type = 'uuid' THEN 'uuid' ELSE '' END,
        coalesce(right(collation_name, 4) = '_bin', 1) AND coalesce(generation_expression, '') = '',
        coalesce(column_default, 'NULL') <> 'NULL' OR data_type IN ('char', 'varchar') AND column_default IS NOT NULL
            AND locate('MariaDB', version()) = 0,
        locate('auto_increment', extra) > 0, 1
    FROM information_schema.columns WHERE table_schema = DATABASE()""",
    """SELECT table_name, column_name, non_unique = 0 AND count(*) OVER (PARTITION BY table_name, index_name) = 1,
        index_name = 'PRIMARY'
    FROM information_schema.statistics WHERE table_schema = DATABASE() AND column_name IS NOT NULL""",
    # A child in another database gets a name that no table here has.
    f"""SELECT IF(k.table_schema = DATABASE(), k.table_name, ''), k.column_name, k.referenced_table_name,
        k.referenced_column_name, r.delete_rule {_ACTS}, r.update_rule {_ACTS}
    FROM information_schema.key_column_usage k JOIN information_schema.referential_constraints r
        ON r.constraint_schema = k.constraint_schema AND r.constraint_name = k.constraint_name
        AND r.table_name = k.table_name
    WHERE k.referenced_table_schema = DATABASE()""",
    """SELECT event_object_table, nullif(action_statement, ''), trigger_name FROM information_schema.triggers
    WHERE event_object_schema = DATABASE()""",
    """SELECT routine_name, sql_data_access NOT IN ('NO SQL', 'READS SQL DATA') FROM information_schema.routines
    WHERE routine_schema = DATABASE() AND routine_type = 'FUNCTION'""",
)


def _mysql(link: Link) -> _Facts:
    tables, columns, indexes, references, triggers, routines = map(link.query, _MYSQL)
    mode = link.query("SELECT @@sql_mode")[0][0]
    return _Facts(tables, columns, indexes, references, triggers, routines, "STRICT_" in mode)


_OWN = "n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'"
_RELATIONS = (
    f"pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace AND {_OWN} AND c.relkind IN ('r','p','v','m','f')"
)
_ROOT = "(SELECT relname::text FROM pg_class WHERE oid = coalesce(pg_partition_root({0}), {0}))"
_POSTGRESQL = (
    # A policy may consult other tables, and rows are shared along inheritance. Partitions go by their root.
    f"""SELECT n.nspname::text, c.relname::text, c.relkind NOT IN ('r', 'p') OR c.relrowsecurity OR c.relhasrules
        OR c.relispartition
        OR c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhrelid, inhparent)), true
    FROM {_RELATIONS}""",
    f"""SELECT c.relname::text, a.attname::text,
        CASE WHEN a.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN 'integer'
            WHEN a.atttypid IN ('varchar'::regtype, 'bpchar'::regtype) THEN 'string'
            WHEN a.atttypid = 'text'::regtype THEN 'prose' WHEN a.atttypid = 'bool'::regtype THEN 'flag'
            WHEN a.atttypid = 'uuid'::regtype THEN 'uuid' ELSE '' END,
        bool_and(coalesce(o.collisdeterministic, true) AND a.attgenerated = ''),
        bool_or(a.atthasdef OR a.attidentity <> ''), false, count(*)
    FROM {_RELATIONS} JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        LEFT JOIN pg_collation o ON o.oid = a.attcollation
    WHERE NOT c.relispartition GROUP BY 1, 2, 3""",
    f"""SELECT DISTINCT c.relname::text, a.attname::text, i.indisunique AND i.indnatts = 1 AND i.indpred IS NULL,
        i.indisprimary
    FROM {_RELATIONS} JOIN pg_index i ON i.indrelid = c.oid
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY (i.indkey)""",
    f"""SELECT DISTINCT {_ROOT.format("k.conrelid")}, a.attname::text, {_ROOT.format("k.confrelid")}, b.attname::text,
        k.confdeltype NOT IN ('a', 'r'), k.confupdtype NOT IN ('a', 'r')
    FROM pg_constraint k JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
        JOIN pg_attribute b ON b.attrelid = k.confrelid AND b.attnum = ANY (k.confkey)
    WHERE k.contype = 'f'""",
    # The server's own trigger functions change the new row, and no other table.
    f"""SELECT DISTINCT {_ROOT.format("t.tgrelid")}, CASE WHEN l.lanname = 'plpgsql' THEN p.prosrc
        WHEN l.lanname = 'internal' OR p.proname = 'moddatetime' THEN '' END, t.tgname::text
    FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid JOIN pg_language l ON l.oid = p.prolang
    WHERE NOT t.tgisinternal""",
    f"""SELECT DISTINCT p.proname::text, p.provolatile = 'v'
    FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_language l ON l.oid = p.prolang
    WHERE {_OWN} AND p.provolatile <> 'i' AND p.prokind <> 'p' AND l.lanname NOT IN ('c', 'internal')
        AND p.prorettype <> 'trigger'::regtype""",
)


def _postgresql(link: Link) -> _Facts:
    tables, columns, indexes, references, triggers, routines = map(link.query, _POSTGRESQL)
    return _Facts(tables, columns, indexes, references, triggers, routines)


_READERS: dict[str, Callable[[Link], _Facts]] = {"sqlite": _sqlite, "mysql": _mysql, "postgresql": _postgresql}
