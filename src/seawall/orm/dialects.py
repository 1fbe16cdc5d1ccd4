"""The queries for the catalogs of SQLite and MySQL, where a connection has one schema."""

from __future__ import annotations

import os
import re

from seawall.orm.facts import Details, Facts, Rows
from seawall.orm.link import Link
from seawall.orm.tokens import Unclear, split, tokenize, walk


def _facts(dialect: str, database: str, home: str, details: Details) -> Facts:
    """A foreign key's column counts as indexed."""
    details.indexes = [*details.indexes, *((child, column, False, False) for child, column, *_ in details.references)]
    names = [([home], name, None) for name, *_ in details.tables]
    return Facts(dialect, database, [(home, False)] if names else [], details, names)


def read_sqlite(link: Link) -> Facts:
    objects = link.query("SELECT type, name, tbl_name, coalesce(sql, '') FROM sqlite_master WHERE type <> 'index'")
    ordinary = "m.type = 'table' AND m.sql NOT LIKE 'CREATE VIRTUAL %'"
    tables, triggers, views, replacing, collated = [], [], [], [], {}
    virtual = {name for kind, _, name, sql in objects if kind == "table" and sql.startswith("CREATE VIRTUAL ")}
    for kind, title, name, sql in objects:
        if kind == "trigger":
            triggers.append((name, re.split(r"(?i)\bbegin\b", sql, maxsplit=1)[-1], title))
            continue
        try:
            tokens = tokenize(sql, "sqlite", "")
        except Unclear:
            tokens = []
        if kind == "view":
            views.append((name, sql))
        owner, _, part = name.rpartition("_")
        # SQLite changes its own tables, such as sqlite_sequence, with no statement that names them.
        is_indirect = name in virtual or (owner in virtual and part in _SHADOWS) or name.startswith("sqlite_")
        tables.append((name, kind == "view" or len(tokens) < 2 or is_indirect, True, False, False, False))
        # No pragma shows a column's collation, or that a conflict deletes the other row.
        for definition in split(next((token.inside for token in tokens if token.word == "("), ())):
            words = [token.word for token in definition]
            if "collate" in words and definition[words.index("collate") + 1].name not in ("binary", "rtrim"):
                column = definition[0].name or str(getattr(definition[0].operand, "constant", "")).lower()
                collated[name, column] = definition[words.index("collate") + 1].name * (words.count("collate") == 1)
        if {"conflict", "replace"} <= {token.word for token in walk(tokens)}:
            replacing.append((name, name))
    described = link.query(
        "SELECT m.name, c.name, upper(c.type), c.dflt_value IS NOT NULL, c.hidden, c.pk, "
        "max(c.pk) OVER (PARTITION BY m.name), "
        "NOT EXISTS (SELECT 1 FROM pragma_index_list(m.name) WHERE origin = 'pk') "
        f"FROM sqlite_master m, pragma_table_xinfo(m.name) c WHERE {ordinary}"
    )
    columns, indexes = [], []
    for table, name, declared, has_default, generated, in_key, key_width, by_rowid in described:
        exact = not generated and (table, name.lower()) not in collated
        counts_up, is_blind = bool(in_key and by_rowid), collated.get((table, name.lower())) == "nocase"
        columns.append((table, name, _affinity(declared), exact, has_default, counts_up, is_blind, generated, ""))
        if in_key:
            indexes.append((table, name, key_width == 1, True))
    for table, name, is_unique, collation in link.query(
        'SELECT m.name, c.name, i."unique" AND NOT i.partial AND (SELECT count(*) FROM pragma_index_info(i.name)) = 1, '
        "lower(c.coll) FROM sqlite_master m, pragma_index_list(m.name) i, pragma_index_xinfo(i.name) c "
        f"WHERE {ordinary} AND c.name IS NOT NULL AND c.key"
    ):
        # An index that tells more values apart than its column does lets several rows equal one value.
        indexes.append((table, name, is_unique and collated.get((table, name.lower()), collation) == collation, False))
    references = link.query(
        f"""SELECT m.name, k."from", k."table", k."to", k.on_delete {_ACTS}, k.on_update {_ACTS}, 0
        FROM sqlite_master m, pragma_foreign_key_list(m.name) k WHERE {ordinary}"""
    )
    file = link.query("SELECT file FROM pragma_database_list WHERE name = 'main'")[0][0]
    details = Details(tables, columns, indexes, references, triggers, replacing)
    facts = _facts("sqlite", os.path.basename(file), "main", details)
    facts.views = views
    return facts


_ACTS = "NOT IN ('NO ACTION', 'RESTRICT')"
# The tables in which full-text and R*Tree indexes keep their data.
_SHADOWS = ("config", "content", "data", "docsize", "idx", "node", "parent", "rowid", "segdir", "segments", "stat")


def _affinity(declared: str) -> str:
    """In the order of SQLite's own rules."""
    for part, sort in ("INT", "integer"), ("CHAR", "string"), ("CLOB", "prose"), ("TEXT", "prose"), ("BOOL", "flag"):
        if part in declared:
            return sort
    return "date" if declared == "DATE" else ""


_MYSQL = (
    """SELECT table_name,
        table_type IN ('VIEW', 'SEQUENCE') OR engine IN ('MRG_MyISAM', 'FEDERATED', 'CONNECT'),
        table_type = 'VIEW' OR engine IN (SELECT engine FROM information_schema.engines WHERE transactions = 'YES'),
        0, 0, 0
    FROM information_schema.tables WHERE table_schema = DATABASE()""",
    """SELECT table_name, column_name,
        CASE WHEN column_type = 'tinyint(1)' THEN 'flag'
            WHEN data_type IN ('tinyint', 'smallint', 'mediumint', 'int', 'bigint') THEN 'integer'
            WHEN data_type IN ('char', 'varchar') THEN 'string'
            WHEN data_type IN ('uuid', 'date', 'enum') THEN data_type ELSE '' END,
        coalesce(right(collation_name, 4) = '_bin', 1) AND coalesce(generation_expression, '') = '',
        coalesce(column_default, 'NULL') <> 'NULL' OR data_type IN ('char', 'varchar') AND column_default IS NOT NULL
            AND locate('MariaDB', version()) = 0 OR data_type = 'enum' AND is_nullable = 'NO',
        locate('auto_increment', extra) > 0,
        coalesce(collation_name REGEXP
            '^(utf8(mb.)?|ascii|latin1)_(general|swedish|unicode|unicode_520|(0900|uca1400)_a[is])(_nopad)?_ci$', 0)
            AND collation_name NOT REGEXP '^utf8.*swedish',
        coalesce(generation_expression, '') <> '' OR locate('on update', lower(extra)) > 0, ''
    FROM information_schema.columns WHERE table_schema = DATABASE()""",
    # A part of an index that is an expression has no column, but counts.
    """SELECT * FROM (SELECT table_name, column_name,
        non_unique = 0 AND count(*) OVER (PARTITION BY table_name, index_name) = 1 AS is_unique,
        index_name = 'PRIMARY' AS is_primary
    FROM information_schema.statistics WHERE table_schema = DATABASE()) parts WHERE column_name IS NOT NULL""",
    # A child in another database gets a name that no table here has.
    f"""SELECT IF(k.table_schema = DATABASE(), k.table_name, ''), k.column_name, k.referenced_table_name,
        k.referenced_column_name, r.delete_rule {_ACTS}, r.update_rule {_ACTS}, 0
    FROM information_schema.key_column_usage k JOIN information_schema.referential_constraints r
        ON r.constraint_schema = k.constraint_schema AND r.constraint_name = k.constraint_name
        AND r.table_name = k.table_name
    WHERE k.referenced_table_schema = DATABASE()""",
    """SELECT event_object_table, nullif(action_statement, ''), trigger_name FROM information_schema.triggers
    WHERE event_object_schema = DATABASE()""",
    """SELECT routine_name, CASE WHEN routine_definition <> '' THEN routine_definition
        WHEN sql_data_access IN ('NO SQL', 'READS SQL DATA') THEN '' END, 1, 0 FROM information_schema.routines
    WHERE routine_schema = DATABASE()""",
    """SELECT table_name, replace(view_definition, concat('`', DATABASE(), '`.'), '') FROM information_schema.views
    WHERE table_schema = DATABASE()""",
)


def read_mysql(link: Link, named: str = "") -> Facts:
    """Those of the named database, or else of the connection's own."""
    literal = f"_utf8mb4 X'{named.encode().hex()}'"

    def query(sql: str) -> Rows:
        return link.query(sql.replace("DATABASE()", literal) if named else sql)

    tables, columns, indexes, references, triggers, routines, views = map(query, _MYSQL)
    hiding = [(name, "") for name, opaque, *_ in tables if opaque]  # few users may see what a view is made of
    unreadable = query(
        "SELECT DISTINCT table_name FROM information_schema.columns "
        "WHERE table_schema = DATABASE() AND locate('select', privileges) = 0"
    )
    neighbours = query(
        "SELECT 1 FROM information_schema.schemata WHERE schema_name NOT IN "
        "(coalesce(DATABASE(), ''), 'information_schema', 'mysql', 'performance_schema', 'sys') LIMIT 1"
    )
    database, mode = query("SELECT coalesce(DATABASE(), ''), @@sql_mode")[0]
    details = Details(tables, columns, indexes, references, triggers, hiding, unreadable=unreadable)
    facts = _facts("mysql", database, database, details)
    facts.routines, facts.views = routines, views
    facts.exact, facts.has_neighbours = "STRICT_" in mode, bool(neighbours)
    return facts
