"""Triggers that put the changed rows' values into the outbox, whoever changes them. A statement costs one row there.

SQLite and MySQL have triggers only for single rows. Those of one statement see the same time, so they make the id of
the outbox's row from that, and each adds to the row that the first has inserted.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from hashlib import blake2b

from seawall.orm import catalog
from seawall.orm.catalog import FOR_ALL, OUTBOX, Catalog
from seawall.orm.link import Link, quoted
from seawall.orm.postgresql import PG_RELATIONS, PG_ROOT
from seawall.orm.schema import Column, Table
from seawall.outbox import function
from seawall.outbox.table import COLUMNS, LONGEST_PAYLOAD, VERSION, home

_IMAGES = {"INSERT": ("new",), "UPDATE": ("old", "new"), "DELETE": ("old",)}
_FOR_REPLICAS = " /* for replication */"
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
_PLACES = f"""SELECT n.nspname::text, c.relname::text, {_ROOT},
        (SELECT nspname::text FROM pg_class r JOIN pg_namespace ON pg_namespace.oid = r.relnamespace
            WHERE r.oid = coalesce(pg_partition_root(c.oid), c.oid)), c.relispartition,
        c.relkind = 'r' AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)
            AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
    FROM {PG_RELATIONS} WHERE c.relkind IN ('r', 'p') AND NOT EXISTS
        (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
    ORDER BY 1, 2"""

# The handler is for a column that was dropped, which MySQL allows although every write would then fail. The random
# number changes a row that stands for the table, so that a relay which has read it does not delete it. The variables
# let the rest of a bulk statement pass, unless the session has fixed its clock, which makes its statements look alike.
_ON_MYSQL = """IF NOT (@seawall_done_{tag} <=> now(6) + 0) THEN BEGIN
  DECLARE seawall_entry LONGTEXT CHARACTER SET utf8mb4;
  DECLARE CONTINUE HANDLER FOR 1054 BEGIN END;
  SET @seawall_rows_{tag} = IF(@seawall_at_{tag} <=> now(6) + 0, @seawall_rows_{tag} + 1, 1);
  SET @seawall_at_{tag} = now(6) + 0;
  IF @seawall_rows_{tag} <= {most_rows} THEN SET seawall_entry = {entry}; END IF;
  INSERT INTO {outbox} {columns} VALUES ({namespace}, concat_ws(' ', connection_id(), now(6) + 0, '{tag}'), {version},
    concat({head}, '"rows":[', coalesce(seawall_entry, '{{}}'), ']}}'))
  ON DUPLICATE KEY UPDATE payload = IF(
    seawall_entry IS NOT NULL AND right(payload, 2) = ']}}' AND length(payload) <= {longest},
    concat(left(payload, char_length(payload) - 2), ',', seawall_entry, ']}}'),
    concat({head}, '"random":', rand(), '}}'));
  IF seawall_entry IS NULL AND microsecond(now(6)) > 0 AND timestampdiff(SECOND, now(), sysdate()) BETWEEN 0 AND 60 THEN
    SET @seawall_done_{tag} = now(6) + 0;
  END IF;
END; END IF"""
_CONSTANTS = {
    "outbox": OUTBOX,
    "columns": COLUMNS,
    "version": VERSION,
    "longest": LONGEST_PAYLOAD,
    "most_rows": function.MOST_ROWS,
}

Key = tuple[str, str, str]  # a trigger's name, schema and table


class Triggers:
    """The statements that add and drop the triggers of one namespace.

    A trigger's name holds a hash of its definition. So one that is up to date is left alone, without a lock on its
    table, and a new one stands before the old one goes, also where the schema cannot change in a transaction.
    """

    def __init__(self, link: Link, namespace: str, schema: Catalog, *, for_all: bool = False) -> None:
        self._schema = schema
        self._suffix = FOR_ALL * for_all
        self._link = link
        self._dialect = link.dialect
        self._namespace = namespace
        self._prefix = f"seawall_{_tag(namespace)}_"

    def able(self) -> dict[str, Table]:
        """The tables that can have triggers."""
        schema = self._schema
        if self._dialect == "postgresql":
            # Each schema's copy has columns of its own, which `_postgresql` looks up.
            tables = {root.lower(): Table(root.lower(), root) for _, _, root, *_ in self._link.query(_PLACES)}
        else:
            tables = {
                n: table for n, table in schema.tables.items() if schema.find([n]) and not n.startswith("sqlite_")
            }
        return {name: tables[name] for name in sorted(tables.keys() - {OUTBOX})}

    def change(self, tables: list[Table], among: set[str] | None) -> list[str]:
        """Give these tables their triggers, and drop the other ones of the tables in `among`, or of all."""
        script, wanted = [], {}
        if self._dialect != "postgresql":
            wanted = dict(trigger for table in tables for trigger in self._of_table(table))
        elif tables:
            place = self._name(home(self._link) or self._link.query("SELECT current_schema()::text")[0][0])
            script.append(function.definition(place))
            wanted = dict(self._postgresql(tables, place))
        titles, outdated = {title for title, _, _ in wanted}, []
        for title, schema, table, root, text in sorted(map(tuple, self._link.query(_LISTS[self._dialect]))):
            key = title, schema, table
            if key in wanted and (not text or text.endswith(wanted[key])):
                del wanted[key]
            elif title in titles:  # its table or a column was renamed, and its name is needed again
                script.append(self._drop(key))
            elif title.startswith(self._prefix) and (among is None or root.lower() in among):
                outdated.append(self._drop(key))
        for (title, *where), definition in wanted.items():
            script.append(f"CREATE TRIGGER {self._name(title)} {definition}")
            # Logical replication fires only the triggers for rows and for TRUNCATE, and only if they ask for it.
            if self._dialect == "postgresql" and "\nREFERENCING " not in definition:
                when = "REPLICA" if definition.endswith(_FOR_REPLICAS) else "ALWAYS"
                script.append(f"ALTER TABLE {self._name(*where)} ENABLE {when} TRIGGER {self._name(title)}")
        return script + outdated

    def _drop(self, key: Key) -> str:
        where = f" ON {self._name(*key[1:])}" if self._dialect == "postgresql" else ""
        return f"DROP TRIGGER IF EXISTS {self._name(key[0])}{where}"

    def _of_table(self, table: Table) -> Iterator[tuple[Key, str]]:
        on, whole = f"ON {self._name(table.written)} FOR EACH ROW", "'{}'"
        for event, images in _IMAGES.items():
            entry = self._entry(table, images)
            body = (self._add_on_mysql if self._dialect == "mysql" else self._add_on_sqlite)(table, entry)
            yield self._titled("", table.written, f"AFTER {event} {on}\nBEGIN {body}; END")
            if self._dialect == "sqlite" and event != "DELETE" and (clash := self._clash(table, event)):
                body = self._add_on_sqlite(table, whole)
                yield self._titled("", table.written, f"BEFORE {event} {on} WHEN {clash}\nBEGIN {body}; END")

    def _entry(self, table: Table, images: tuple[str, ...]) -> str:
        """The JSON for one row."""
        parts = []
        for image in images:
            pairs = (f"{self._text(column.name)}, {self._value(image, column)}" for column in _carried(table))
            parts.append(f"'{image}', json_object({', '.join(pairs)})")
        if len(images) == 2 and self._dialect == "mysql":  # SQLite would refuse to drop any column that we name
            names = [(self._text(column.name), self._name(column.written)) for column in table.columns.values()]
            same = "IF(OLD.{1} <=> NEW.{1} AND CAST(OLD.{1} AS BINARY) <=> CAST(NEW.{1} AS BINARY), {0}, 0)"
            parts.append(f"'same', json_array({', '.join(same.format(*pair) for pair in names)})")
        return f"json_object({', '.join(parts)})"

    def _add_on_mysql(self, table: Table, entry: str) -> str:
        tag = _tag(f"{self._namespace} {self._schema.database} {table.written}")
        values = {"namespace": self._text(self._namespace), "head": self._head(table), "entry": entry, "tag": tag}
        return _ON_MYSQL.format(**values, **_CONSTANTS)

    def _add_on_sqlite(self, table: Table, entry: str) -> str:
        head = self._head(table)
        return (
            f"INSERT INTO {OUTBOX} {COLUMNS} VALUES ({self._text(self._namespace)}, "
            f"CAST(julianday('now') * 86400000 AS INTEGER) || ' {_tag(table.written)}', {VERSION}, "
            f"{head} || '\"rows\":[' || {entry} || ']}}')\n"
            "ON CONFLICT (namespace, id) DO UPDATE SET payload = CASE "
            f"WHEN substr(payload, -2) = ']}}' AND length(payload) <= {LONGEST_PAYLOAD} "
            "THEN substr(payload, 1, length(payload) - 2) || ',' || "
            f"substr(excluded.payload, length({head} || '\"rows\":[') + 1) "
            f"ELSE {head} || '\"random\":' || random() || '}}' END"
        )

    def _head(self, table: Table) -> str:
        """The start of the payload, as a constant. It is ASCII."""
        return self._text(f'{{"table":{json.dumps(table.written)},')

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

    def _postgresql(self, tables: list[Table], place: str) -> Iterator[tuple[Key, str]]:
        wanted = {table.name for table in tables}
        part_of = functools.cache(functools.partial(catalog.read_part, self._link))
        variant = functools.cache(lambda part: catalog.with_parts(self._schema, [part]))
        for schema, written, root, root_schema, is_partition, stands_alone in self._link.query(_PLACES):
            if root.lower() not in wanted:
                continue
            table = variant(part_of(root_schema)).tables[root.lower()]
            arguments = map(self._text, [self._namespace, root, *(c.written for c in _carried(table))])
            on = f"ON {self._name(schema, written)}"
            action = f"EXECUTE FUNCTION {place}.{function.NAME}({', '.join(arguments)})"
            yield self._titled(schema, written, f"AFTER TRUNCATE {on} FOR EACH STATEMENT\n{action}")
            if not is_partition:  # which inherits this one
                each_row = f"AFTER INSERT OR UPDATE OR DELETE {on} FOR EACH ROW\n{action}"
                yield self._titled(schema, written, each_row + _FOR_REPLICAS * stands_alone)
            for event, images in _IMAGES.items() if stands_alone else ():
                named = " ".join(f"{image.upper()} TABLE AS seawall_{image}" for image in images)
                yield self._titled(
                    schema, written, f"AFTER {event} {on}\nREFERENCING {named} FOR EACH STATEMENT\n{action}"
                )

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
