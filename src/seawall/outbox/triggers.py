"""Triggers that put each changed row's values into the outbox, whoever changes it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from hashlib import blake2b

from seawall.orm.catalog import FOR_ALL, OUTBOX
from seawall.orm.dialects import PG_RELATIONS, PG_ROOT
from seawall.orm.link import Link, quoted
from seawall.orm.schema import Column, Schema, Table
from seawall.outbox.table import COLUMNS, VERSION

_IMAGES = {"INSERT": ("new",), "UPDATE": ("old", "new"), "DELETE": ("old",)}
_RANDOM = {"sqlite": "lower(hex(randomblob(16)))", "mysql": "UUID()", "postgresql": "gen_random_uuid()::text"}
_MOST_COLUMNS = 60  # a function of SQLite takes 127 arguments; a column that is left out is voided as a whole
_ROOT = PG_ROOT.format("c.oid")
# Each trigger's name, schema and table, the table that it reports on, and its text where a rename rewrites that.
_LISTS = {
    "sqlite": "SELECT name, '', tbl_name, tbl_name, sql FROM sqlite_master WHERE type = 'trigger'",
    "mysql": "SELECT trigger_name, '', event_object_table, event_object_table, '' FROM information_schema.triggers "
    "WHERE trigger_schema = DATABASE()",
    "postgresql": f"SELECT t.tgname::text, n.nspname::text, c.relname::text, {_ROOT}, '' FROM pg_trigger t "
    "JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace WHERE t.tgparentid = 0",
}
# An extension's tables are not the user's to alter.
_PLACES = f"""SELECT n.nspname::text, c.relname::text, {_ROOT}, c.relispartition
    FROM {PG_RELATIONS} WHERE c.relkind IN ('r', 'p') AND NOT EXISTS
        (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
    ORDER BY 1, 2"""
_HOME = f"""SELECT coalesce((SELECT n.nspname FROM {PG_RELATIONS} WHERE c.oid = to_regclass('{OUTBOX}')),
    current_schema())::text"""

# Its arguments are the namespace, the table and the columns. It runs as its owner, so that whoever may write a table
# needs no right to the outbox, and with a fixed search path, so that they cannot put their own code in its way.
_FUNCTION = """CREATE OR REPLACE FUNCTION {schema}.{outbox}_note() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $seawall$
DECLARE
  payload jsonb := jsonb_build_object('table', TG_ARGV[1]);
BEGIN
  IF TG_TABLE_NAME = TG_ARGV[1] THEN  -- a partition may be in another schema than its root
    payload := payload || jsonb_build_object('schema', TG_TABLE_SCHEMA);
  END IF;
  BEGIN
    IF TG_OP IN ('UPDATE', 'DELETE') THEN
      payload := payload || jsonb_build_object('old', (SELECT coalesce(jsonb_object_agg(key, value), '{{}}')
        FROM jsonb_each(to_jsonb(OLD)) WHERE key = ANY (TG_ARGV[2:])));
    END IF;
    IF TG_OP IN ('INSERT', 'UPDATE') THEN
      payload := payload || jsonb_build_object('new', (SELECT coalesce(jsonb_object_agg(key, value), '{{}}')
        FROM jsonb_each(to_jsonb(NEW)) WHERE key = ANY (TG_ARGV[2:])));
    END IF;
  EXCEPTION WHEN data_exception OR program_limit_exceeded THEN  -- a value that jsonb cannot hold
    payload := payload - 'old';
  END;
  INSERT INTO {schema}.{outbox} {columns} VALUES (TG_ARGV[0], {random}, {version}, payload::text);
  RETURN NULL;
END $seawall$"""


Key = tuple[str, str, str]  # a trigger's name, schema and table


class Triggers:
    """The statements that add and drop the triggers of one namespace.

    A trigger's name holds a hash of its definition. So one that is up to date is left alone, without a lock on its
    table, and a new one stands before the old one goes, also where the schema cannot change in a transaction.
    """

    def __init__(self, link: Link, namespace: str, *, for_all: bool = False) -> None:
        self._suffix = FOR_ALL * for_all
        self._link = link
        self._dialect = link.dialect
        self._namespace = namespace
        self._prefix = f"seawall_{_tag(namespace)}_"

    def able(self, schema: Schema) -> dict[str, Table]:
        """The tables that can have triggers."""
        if self._dialect == "postgresql":
            names = {root.lower() for _, _, root, _ in self._link.query(_PLACES)} & schema.tables.keys()
        else:
            names = {name for name in schema.tables if schema.find([name]) and not name.startswith("sqlite_")}
        return {name: schema.tables[name] for name in sorted(names - {OUTBOX})}

    def change(self, tables: list[Table], among: set[str] | None) -> list[str]:
        """Give these tables their triggers, and drop the other ones of the tables in `among`, or of all."""
        script, wanted = [], {}
        if self._dialect != "postgresql":
            wanted = dict(trigger for table in tables for trigger in self._of_table(table))
        elif tables:
            home = self._name(self._link.query(_HOME)[0][0])
            random = _RANDOM["postgresql"]
            script.append(_FUNCTION.format(outbox=OUTBOX, schema=home, columns=COLUMNS, random=random, version=VERSION))
            wanted = dict(self._postgresql(tables, home))
        titles, outdated = {title for title, _, _ in wanted}, []
        for title, schema, table, root, text in sorted(map(tuple, self._link.query(_LISTS[self._dialect]))):
            key = title, schema, table
            if key in wanted and (not text or text.endswith(wanted[key])):
                del wanted[key]
            elif title in titles:  # its table or a column was renamed, and its name is needed again
                script.append(self._drop(key))
            elif title.startswith(self._prefix) and (among is None or root.lower() in among):
                outdated.append(self._drop(key))
        for (title, *place), definition in wanted.items():
            script.append(f"CREATE TRIGGER {self._name(title)} {definition}")
            if self._dialect == "postgresql":  # or logical replication would not fire it
                script.append(f"ALTER TABLE {self._name(*place)} ENABLE ALWAYS TRIGGER {self._name(title)}")
        return script + outdated

    def _drop(self, key: Key) -> str:
        where = f" ON {self._name(*key[1:])}" if self._dialect == "postgresql" else ""
        return f"DROP TRIGGER IF EXISTS {self._name(key[0])}{where}"

    def _of_table(self, table: Table) -> Iterator[tuple[Key, str]]:
        on, whole = f"ON {self._name(table.written)} FOR EACH ROW", self._insert(table, ())
        # MySQL lets a column be dropped that a trigger names, and every write would then fail.
        handler = f"DECLARE CONTINUE HANDLER FOR 1054 {whole};\n" if self._dialect == "mysql" else ""
        for event, images in _IMAGES.items():
            yield self._titled(
                "", table.written, f"AFTER {event} {on}\nBEGIN {handler}{self._insert(table, images)}; END"
            )
            if self._dialect == "sqlite" and event != "DELETE" and (clash := self._clash(table, event)):
                yield self._titled("", table.written, f"BEFORE {event} {on} WHEN {clash}\nBEGIN {whole}; END")

    def _insert(self, table: Table, images: tuple[str, ...]) -> str:
        parts = [f"'table', {self._text(table.written)}"]
        for image in images:
            pairs = (f"{self._text(column.name)}, {self._value(image, column)}" for column in _carried(table))
            parts.append(f"'{image}', json_object({', '.join(pairs)})")
        values = f"{self._text(self._namespace)}, {_RANDOM[self._dialect]}, {VERSION}, json_object({', '.join(parts)})"
        return f"INSERT INTO {OUTBOX} {COLUMNS} VALUES ({values})"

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
        indexes = f'SELECT name, partial FROM pragma_index_list({mark}) WHERE "unique" ORDER BY 1'
        for index, is_partial in self._link.query(indexes, [table.written]):
            rows = self._link.query(f"SELECT name, coll FROM pragma_index_xinfo({mark}) WHERE key", [index])
            if is_partial or any(name is None for name, _ in rows):
                return "1"  # the catalog does not give the index's condition or expression
            keys.append([(name, collation) for name, collation in rows])
        clashes = []
        for key in keys:
            pairs = [(self._name(name), self._name(collation)) for name, collation in key]
            same = " AND ".join(f"{name} = NEW.{name} COLLATE {collation}" for name, collation in pairs)
            if event == "UPDATE":
                same += f" AND ({' OR '.join(f'OLD.{name} IS NOT NEW.{name}' for name, _ in pairs)})"
            clashes.append(f"EXISTS (SELECT 1 FROM {self._name(table.written)} WHERE {same})")
        return " OR ".join(clashes)

    def _postgresql(self, tables: list[Table], home: str) -> Iterator[tuple[Key, str]]:
        wanted = {table.name: table for table in tables}
        for schema, written, root, is_partition in self._link.query(_PLACES):
            if (table := wanted.get(root.lower())) is not None:
                arguments = map(self._text, [self._namespace, root, *(c.written for c in _carried(table))])
                on = f"ON {self._name(schema, written)} FOR EACH"
                action = f"EXECUTE FUNCTION {home}.{OUTBOX}_note({', '.join(arguments)})"
                yield self._titled(schema, written, f"AFTER TRUNCATE {on} STATEMENT\n{action}")
                if not is_partition:  # which inherits this one
                    yield self._titled(schema, written, f"AFTER INSERT OR UPDATE OR DELETE {on} ROW\n{action}")

    def _titled(self, schema: str, table: str, definition: str) -> tuple[Key, str]:
        readable = re.sub(r"[^a-z0-9]+", "_", " ".join([table.lower()[:20], *definition.lower().split()[:2]]))
        return (f"{self._prefix}{readable}_{_tag(definition)}{self._suffix}", schema, table), definition

    def _name(self, *parts: str) -> str:
        return ".".join(quoted(part, self._dialect) for part in parts)

    def _text(self, text: str) -> str:
        if "\\" in text and self._dialect != "sqlite":  # what a backslash means depends on the server's settings
            if self._dialect == "mysql":
                return f"_utf8mb4 X'{text.encode().hex()}'"
            return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
        return "'" + text.replace("'", "''") + "'"


def _tag(text: str) -> str:
    return blake2b(text.encode(), digest_size=4).hexdigest()


def _carried(table: Table) -> list[Column]:
    # The relay has no use for the values of an opaque table, and a policy may hide them from the outbox's readers.
    columns = [] if table.opaque or table.policed else table.lookup_columns()
    return sorted(columns, key=lambda column: (column.rank, column.name))[:_MOST_COLUMNS]
