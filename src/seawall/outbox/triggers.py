"""Triggers that put each changed row's values into the outbox, whoever changes it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from hashlib import blake2b

from seawall.orm.catalog import OUTBOX
from seawall.orm.link import Link, quoted
from seawall.orm.schema import Column, Rank, Table
from seawall.outbox.table import COLUMNS, VERSION

_IMAGES = {"INSERT": ("new",), "UPDATE": ("old", "new"), "DELETE": ("old",)}
_RANDOM = {"sqlite": "lower(hex(randomblob(16)))", "mysql": "UUID()", "postgresql": "gen_random_uuid()::text"}
_MOST_COLUMNS = 60  # a function of SQLite takes 127 arguments; a column that is left out is voided as a whole
_LISTS = {
    "sqlite": "SELECT name, tbl_name, 'main' FROM sqlite_master WHERE type = 'trigger'",
    "mysql": "SELECT trigger_name, event_object_table, trigger_schema FROM information_schema.triggers "
    "WHERE trigger_schema = DATABASE()",
    "postgresql": "SELECT t.tgname::text, c.relname::text, n.nspname::text FROM pg_trigger t "
    "JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace WHERE t.tgparentid = 0",
}
_PLACES = """SELECT n.nspname::text, c.relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema' ORDER BY 1, 2"""

# Its arguments are the namespace, the table and the columns. It runs as its owner, so that whoever may write a table
# needs no right to the outbox, and with a fixed search path, so that they cannot put their own code in its way.
_FUNCTION = """CREATE OR REPLACE FUNCTION {outbox}_note() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $seawall$
DECLARE
  payload jsonb := jsonb_build_object('table', TG_ARGV[1]);
BEGIN
  IF TG_OP IN ('UPDATE', 'DELETE') THEN
    payload := payload || jsonb_build_object('old', (SELECT coalesce(jsonb_object_agg(key, value), '{{}}')
      FROM jsonb_each(to_jsonb(OLD)) WHERE key = ANY (TG_ARGV[2:])));
  END IF;
  IF TG_OP IN ('INSERT', 'UPDATE') THEN
    payload := payload || jsonb_build_object('new', (SELECT coalesce(jsonb_object_agg(key, value), '{{}}')
      FROM jsonb_each(to_jsonb(NEW)) WHERE key = ANY (TG_ARGV[2:])));
  END IF;
  INSERT INTO {schema}.{outbox} {columns} VALUES (TG_ARGV[0], {random}, {version}, payload::text);
  RETURN NULL;
END $seawall$"""


class Triggers:
    """The statements that add and drop the triggers of one namespace."""

    def __init__(self, link: Link, namespace: str) -> None:
        self._link = link
        self._dialect = link.dialect
        self._namespace = namespace
        self._prefix = f"seawall_{_tag(namespace)}_"

    def drop(self, tables: list[Table] | None) -> Iterator[str]:
        """Those of these tables, or all."""
        names = None if tables is None else {table.name for table in tables}
        for trigger, table, schema in sorted(map(tuple, self._link.query(_LISTS[self._dialect]))):
            if trigger.startswith(self._prefix) and (names is None or table.lower() in names):
                where = f" ON {self._name(schema)}.{self._name(table)}" if self._dialect == "postgresql" else ""
                yield f"DROP TRIGGER IF EXISTS {self._name(trigger)}{where}"

    def create(self, tables: list[Table]) -> Iterator[str]:
        if self._dialect == "postgresql":
            yield from self._postgresql(tables)
            return
        for table in tables:
            for event, images in _IMAGES.items():
                yield self._trigger(table, f"AFTER {event}", "", images)
                if self._dialect == "sqlite" and event != "DELETE" and (clash := self._clash(table, event)):
                    yield self._trigger(table, f"BEFORE {event}", f" WHEN {clash}", ())

    def _trigger(self, table: Table, moment: str, condition: str, images: tuple[str, ...]) -> str:
        parts = [f"'table', {self._text(table.written)}"]
        for image in images:
            pairs = (f"{self._text(column.name)}, {self._value(image, column)}" for column in _carried(table))
            parts.append(f"'{image}', json_object({', '.join(pairs)})")
        values = f"{self._text(self._namespace)}, {_RANDOM[self._dialect]}, {VERSION}, json_object({', '.join(parts)})"
        insert = f"INSERT INTO {OUTBOX} {COLUMNS} VALUES ({values})"
        head = f"CREATE TRIGGER {self._title(table, moment)} {moment} ON {self._name(table.written)} FOR EACH ROW"
        return f"{head}{condition}\n" + (f"BEGIN {insert}; END" if self._dialect == "sqlite" else insert)

    def _value(self, image: str, column: Column) -> str:
        value = f"{image.upper()}.{self._name(column.written)}"
        if self._dialect == "mysql":  # columns may differ in their character sets
            return f"{value} + 0" if column.kind == "integer" else f"CONVERT({value} USING utf8mb4)"
        # Any column of SQLite may hold a blob, which JSON refuses. A fraction tells the relay that it is not known.
        return f"CASE WHEN typeof({value}) IN ('blob', 'real') THEN 0.5 ELSE {value} END"

    def _clash(self, table: Table, event: str) -> str:
        """Whether the new row takes another's key. REPLACE then deletes that one, and fires no trigger for it."""
        mark = self._link.mark(1)
        keys = [[(column.written, "BINARY")] for column in table.primary if column.counts_up]
        for (index,) in self._link.query(f'SELECT name FROM pragma_index_list({mark}) WHERE "unique"', [table.written]):
            rows = self._link.query(f"SELECT name, coll FROM pragma_index_xinfo({mark}) WHERE key", [index])
            keys.append([(name, collation) for name, collation in rows])
        clashes = []
        for key in keys:
            if any(name is None for name, _ in key):
                return "1"  # an index on an expression
            pairs = [(self._name(name), self._name(collation)) for name, collation in key]
            same = " AND ".join(f"{name} = NEW.{name} COLLATE {collation}" for name, collation in pairs)
            if event == "UPDATE":
                same += f" AND ({' OR '.join(f'OLD.{name} IS NOT NEW.{name}' for name, _ in pairs)})"
            clashes.append(f"EXISTS (SELECT 1 FROM {self._name(table.written)} WHERE {same})")
        return " OR ".join(clashes)

    def _postgresql(self, tables: list[Table]) -> Iterator[str]:
        schema = self._name(self._link.query("SELECT current_schema()::text")[0][0])
        yield _FUNCTION.format(
            outbox=OUTBOX, schema=schema, columns=COLUMNS, random=_RANDOM["postgresql"], version=VERSION
        )
        wanted = {table.name: table for table in tables}
        for qualifier, written in self._link.query(_PLACES):
            if (table := wanted.get(written.lower())) is not None:
                arguments = map(self._text, [self._namespace, written, *(c.written for c in _carried(table))])
                action = f"EXECUTE FUNCTION {schema}.{OUTBOX}_note({', '.join(arguments)})"
                place = f"{self._name(qualifier)}.{self._name(written)}"
                for events, each in ("INSERT OR UPDATE OR DELETE", "ROW"), ("TRUNCATE", "STATEMENT"):
                    title = self._title(table, each)
                    yield f"CREATE TRIGGER {title} AFTER {events} ON {place} FOR EACH {each}\n{action}"

    def _title(self, table: Table, moment: str) -> str:
        readable = re.sub(r"[^a-z0-9]+", "_", f"{table.name[:20]} {moment.lower()}")
        return self._name(f"{self._prefix}{readable}_{_tag(table.name)}")

    def _name(self, name: str) -> str:
        return quoted(name, self._dialect)

    def _text(self, text: str) -> str:
        if "\\" in text and self._dialect != "sqlite":  # what a backslash means depends on the server's settings
            if self._dialect == "mysql":
                return f"_utf8mb4 X'{text.encode().hex()}'"
            return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
        return "'" + text.replace("'", "''") + "'"


def _tag(text: str) -> str:
    return blake2b(text.encode(), digest_size=4).hexdigest()


def _carried(table: Table) -> list[Column]:
    """The columns that reads go by, and those that Bloom filters and foreign keys may."""
    columns = [c for c in table.columns.values() if c.keyed or (c.kind and c.rank < Rank.PLAIN)]
    return sorted(columns, key=lambda column: (column.rank, column.name))[:_MOST_COLUMNS]
