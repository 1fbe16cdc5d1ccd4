"""The queries for each database's catalog. They all give the same kinds of facts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from seawall.orm.link import Link
from seawall.orm.tokens import Unclear, split, tokenize, walk

Rows = Sequence[Sequence[Any]]


@dataclass(slots=True)
class Facts:
    tables: Rows  # schema, name, is opaque, is transactional
    columns: Rows  # table, name, sort (see `catalog`), compares exactly, has a default, counts up, copies
    indexes: Rows  # table, column, is unique by itself, is in the primary key
    references: Rows  # child, its column, parent, its column, acts on delete, acts on update
    triggers: Rows  # table, body (None if that cannot be seen), name
    routines: Rows  # name, body (None if that cannot be seen)
    database: str
    unreadable: Rows = ()  # table
    exact: bool = True
    defaults: Rows = ()  # table, a function that one of its columns' defaults calls


def _sqlite(link: Link) -> Facts:
    objects = link.query("SELECT type, name, tbl_name, coalesce(sql, '') FROM sqlite_master WHERE type <> 'index'")
    ordinary = "m.type = 'table' AND m.sql NOT LIKE 'CREATE VIRTUAL %'"
    tables, triggers, collated = [], [], set()
    virtual = {name for kind, _, name, sql in objects if kind == "table" and sql.startswith("CREATE VIRTUAL ")}
    for kind, title, name, sql in objects:
        if kind == "trigger":
            triggers.append((name, re.split(r"(?i)\bbegin\b", sql, maxsplit=1)[-1], title))
            continue
        try:
            tokens = tokenize(sql, "sqlite", "")
        except Unclear:
            tokens = []
        owner, _, part = name.rpartition("_")
        is_virtual = name in virtual or (owner in virtual and part in _SHADOWS)
        tables.append(("main", name, kind == "view" or len(tokens) < 2 or is_virtual, True))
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
    file = link.query("SELECT file FROM pragma_database_list WHERE name = 'main'")[0][0]
    return Facts(tables, columns, indexes, references, triggers, [], os.path.basename(file))


_ACTS = "NOT IN ('NO ACTION', 'RESTRICT')"
# The tables in which full-text and R*Tree indexes keep their data.
_SHADOWS = ("config", "content", "data", "docsize", "idx", "node", "parent", "rowid", "segdir", "segments", "stat")


def _affinity(declared: str) -> str:
    """In the order of SQLite's own rules."""
    for part, sort in ("INT", "integer"), ("CHAR", "string"), ("CLOB", "prose"), ("TEXT", "prose"), ("BOOL", "flag"):
        if part in declared:
            return sort
    return ""


_MYSQL = (
    """SELECT table_schema, table_name,
        table_type IN ('VIEW', 'SEQUENCE') OR engine IN ('MRG_MyISAM', 'FEDERATED', 'CONNECT'),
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
    """SELECT routine_name, CASE WHEN routine_definition <> '' THEN routine_definition
        WHEN sql_data_access IN ('NO SQL', 'READS SQL DATA') THEN '' END FROM information_schema.routines
    WHERE routine_schema = DATABASE() AND routine_type = 'FUNCTION'""",
)


def _mysql(link: Link) -> Facts:
    tables, columns, indexes, references, triggers, routines = map(link.query, _MYSQL)
    unreadable = link.query(
        "SELECT DISTINCT table_name FROM information_schema.columns "
        "WHERE table_schema = DATABASE() AND locate('select', privileges) = 0"
    )
    database, mode = link.query("SELECT coalesce(DATABASE(), ''), @@sql_mode")[0]
    return Facts(tables, columns, indexes, references, triggers, routines, database, unreadable, "STRICT_" in mode)


_OWN = "n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'"
PG_RELATIONS = (
    f"pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace AND {_OWN} AND c.relkind IN ('r','p','v','m','f')"
)
PG_ROOT = "(SELECT relname::text FROM pg_class WHERE oid = coalesce(pg_partition_root({0}), {0}))"
_POSTGRESQL = (
    # A policy may consult other tables, and rows are shared along inheritance. Partitions go by their root.
    f"""SELECT n.nspname::text, c.relname::text, c.relkind NOT IN ('r', 'p') OR c.relrowsecurity OR c.relhasrules
        OR c.relispartition
        OR c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhrelid, inhparent)), true
    FROM {PG_RELATIONS}""",
    f"""SELECT c.relname::text, a.attname::text,
        CASE WHEN a.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN 'integer'
            WHEN a.atttypid IN ('varchar'::regtype, 'bpchar'::regtype) THEN 'string'
            WHEN a.atttypid = 'text'::regtype THEN 'prose' WHEN a.atttypid = 'bool'::regtype THEN 'flag'
            WHEN a.atttypid = 'uuid'::regtype THEN 'uuid' ELSE '' END,
        bool_and(coalesce(o.collisdeterministic, true) AND a.attgenerated = ''),
        bool_or(a.atthasdef OR a.attidentity <> ''), false, count(*)
    FROM {PG_RELATIONS} JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        LEFT JOIN pg_collation o ON o.oid = a.attcollation
    WHERE NOT c.relispartition GROUP BY 1, 2, 3""",
    f"""SELECT DISTINCT c.relname::text, a.attname::text, i.indisunique AND i.indnatts = 1 AND i.indpred IS NULL,
        i.indisprimary
    FROM {PG_RELATIONS} JOIN pg_index i ON i.indrelid = c.oid
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY (i.indkey)""",
    f"""SELECT DISTINCT {PG_ROOT.format("k.conrelid")}, a.attname::text, {PG_ROOT.format("k.confrelid")},
        b.attname::text, k.confdeltype NOT IN ('a', 'r'), k.confupdtype NOT IN ('a', 'r')
    FROM pg_constraint k JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
        JOIN pg_attribute b ON b.attrelid = k.confrelid AND b.attnum = ANY (k.confkey)
    WHERE k.contype = 'f'""",
    # The server's own trigger functions change the new row, and no other table.
    f"""SELECT DISTINCT {PG_ROOT.format("t.tgrelid")}, CASE WHEN l.lanname = 'plpgsql' THEN p.prosrc
        WHEN l.lanname = 'internal' OR p.proname = 'moddatetime' THEN '' END, t.tgname::text
    FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid JOIN pg_language l ON l.oid = p.prolang
    WHERE NOT t.tgisinternal""",
    f"""SELECT DISTINCT p.proname::text,
        CASE WHEN p.provolatile = 's' THEN '' WHEN l.lanname IN ('sql', 'plpgsql') THEN nullif(p.prosrc, '') END
    FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_language l ON l.oid = p.prolang
    WHERE {_OWN} AND p.provolatile <> 'i' AND p.prokind <> 'p' AND l.lanname NOT IN ('c', 'internal')
        AND p.prorettype <> 'trigger'::regtype""",
)


def _postgresql(link: Link) -> Facts:
    tables, columns, indexes, references, triggers, routines = map(link.query, _POSTGRESQL)
    unreadable = link.query(
        f"SELECT c.relname::text FROM {PG_RELATIONS} "
        "WHERE NOT (has_table_privilege(c.oid, 'SELECT') AND has_any_column_privilege(c.oid, 'UPDATE'))"
    )
    defaults = link.query(
        f"SELECT {PG_ROOT.format('d.adrelid')}, p.proname::text FROM pg_attrdef d "
        "JOIN pg_depend e ON e.classid = 'pg_attrdef'::regclass AND e.objid = d.oid "
        "JOIN pg_proc p ON e.refclassid = 'pg_proc'::regclass AND p.oid = e.refobjid"
    )
    database = link.query("SELECT current_database()::text")[0][0]
    return Facts(tables, columns, indexes, references, triggers, routines, database, unreadable, defaults=defaults)


READERS: dict[str, Callable[[Link], Facts]] = {"sqlite": _sqlite, "mysql": _mysql, "postgresql": _postgresql}
