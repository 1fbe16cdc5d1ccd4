"""The outbox table and the stored form of its rows.

A row of version 1 holds a JSON object. The tracker writes `{"names": [...]}`. A trigger writes
`{"table": ..., "old": {...}, "new": {...}}`, without `old` for an insert, without `new` for a delete, and without
both if any row may have changed. On PostgreSQL it adds `"schema"`; a row without one stands for that table in
every schema.
"""

from __future__ import annotations

import json
import os

from seawall.orm.catalog import OUTBOX
from seawall.orm.link import Link

VERSION = 1

# Ids are random. A counter would change what LAST_INSERT_ID() tells the application, and order means nothing here.
_TYPES = {
    "sqlite": ("TEXT", "TEXT", " WITHOUT ROWID"),
    "mysql": ("VARCHAR(64) CHARACTER SET ascii COLLATE ascii_bin", "LONGTEXT CHARACTER SET utf8mb4", " ENGINE=InnoDB"),
    "postgresql": ("text", "text", ""),
}
# On PostgreSQL, IF NOT EXISTS looks only in the first schema of the search path, and would hide one in a later schema.
EXISTS = {
    "sqlite": f"SELECT 1 FROM sqlite_master WHERE name = '{OUTBOX}'",
    "mysql": f"SHOW TABLES LIKE '{OUTBOX}'",
    "postgresql": f"SELECT 1 WHERE to_regclass('{OUTBOX}') IS NOT NULL",
}
_READ_ONLY = {"mysql": "SELECT @@read_only", "postgresql": "SELECT current_setting('transaction_read_only')"}
COLUMNS = "(namespace, id, version, payload)"


def definition(dialect: str) -> str:
    key, payload, options = _TYPES[dialect]
    return (
        f"CREATE TABLE IF NOT EXISTS {OUTBOX} (\n  namespace {key} NOT NULL,\n  id {key} NOT NULL,\n"
        f"  version SMALLINT NOT NULL,\n  payload {payload} NOT NULL,\n  PRIMARY KEY (namespace, id)\n){options}"
    )


def exists(link: Link) -> bool:
    return bool(link.query(EXISTS[link.dialect]))


def is_read_only(link: Link) -> bool:
    return link.dialect in _READ_ONLY and link.query(_READ_ONLY[link.dialect])[0][0] not in (0, "off", "OFF")


def put(link: Link, namespace: str, names: list[str]) -> None:
    sql = f"INSERT INTO {OUTBOX} {COLUMNS} VALUES ({link.mark(1)}, {link.mark(2)}, {VERSION}, {link.mark(3)})"
    try:
        link.query(sql, [namespace, os.urandom(16).hex(), json.dumps({"names": names})])
    except Exception as error:
        if OUTBOX in str(error):
            error.add_note("Seawall's outbox is on. If its table is missing, run `seawall outbox --install`.")
        raise


def take(link: Link, namespace: str, most: int) -> list[tuple[str, int, str | bytes]]:
    payload = "CAST(payload AS BLOB)" if link.dialect == "sqlite" else "payload"  # whose text need not be UTF-8
    sql = f"SELECT id, version, {payload} FROM {OUTBOX} WHERE namespace = {link.mark(1)} LIMIT {most}"
    return [(row[0], row[1], row[2]) for row in link.query(sql, [namespace])]


def remove(link: Link, namespace: str, ids: list[str]) -> None:
    # One by one and in order: a scan would wait for writers' uncommitted rows, and relays could deadlock.
    sql = f"DELETE FROM {OUTBOX} WHERE namespace = {link.mark(1)} AND id = {link.mark(2)}"
    link.repeat(sql, [(namespace, id) for id in sorted(ids)])
