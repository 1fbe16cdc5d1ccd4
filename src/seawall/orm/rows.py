"""Finding out which rows a write touches.

The old values come from the database, under a lock, just before the write. What an ORM remembers of a row may be out
of date, and a listing that the row had joined since would then be missed.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seawall.orm.changes import UNKNOWN, Changes, Row
from seawall.orm.link import Link, has_code, quoted
from seawall.orm.schema import MOST_VALUES, Table
from seawall.orm.schema_cache import Layout
from seawall.orm.tokens import Operand
from seawall.orm.writes import Assignments, Change, Insert, Sweep, Write

_SETS_AT_ONCE = 100
_MOST_PARAMETERS = 30_000  # SQLite and asyncpg take 32,766
_UNKNOWN_COLUMN = 1054  # MySQL's error


@dataclass(slots=True)
class Outcome:
    """What the cursor said after the write."""

    count: int
    last_id: Any
    columns: list[str]
    returned: list[Sequence[Any]]


def before(link: Link, write: Write, sets: Sequence[Any], style: str) -> list[Row] | None:
    """Lock and read the rows that are about to change. None if there is no cheap and sure way."""
    if not isinstance(write, Change) or not write.condition or len(sets) > MOST_VALUES:
        return None
    if len(write.condition) // 2 * min(len(sets), _SETS_AT_ONCE) > _MOST_PARAMETERS:
        return None
    if link.dialect == "sqlite":
        # It has no row locks. This takes the write lock, and makes the driver begin its transaction.
        link.query(f"DELETE FROM {_plain(write.target, style)} WHERE 0")
    rows: list[Row] = []
    for start in range(0, len(sets), _SETS_AT_ONCE):
        values: list[Any] = []
        try:
            picks = [_filled(link, write.condition, each, values) for each in sets[start : start + _SETS_AT_ONCE]]
        except (LookupError, TypeError):  # the driver will say what is wrong with the parameters
            return None
        parts = write.target, write.alias, " OR ".join(picks)
        target, alias, condition = parts if values else (_plain(part, style) for part in parts)
        found = _select(link, write.table, target, alias, condition, values, locking=True)
        if found is None or len(rows) + len(found) > MOST_VALUES:
            return None
        rows += found
    return rows


def _plain(text: str, style: str) -> str:
    """A part of a statement that had parameters, for one that has none."""
    return text.replace("%%", "%") if "format" in style else text


def _escaped(link: Link, name: str) -> str:
    """A quoted name, for a statement with parameters."""
    name = quoted(name, link.dialect)
    return name.replace("%", "%%") if "format" in link.style else name


def _filled(link: Link, pieces: list[str | Operand], parameters: Any, values: list[Any]) -> str:
    text, marks = [], {}
    for piece in pieces:
        # A parameter that is used twice stays one, as PostgreSQL may tell its type from only one of the uses.
        if isinstance(piece, Operand) and (piece not in marks or link.style in ("qmark", "format")):
            values.append(piece.given(parameters))
            marks[piece] = link.mark(len(values))
        text.append(piece if isinstance(piece, str) else marks[piece])
    return f"({''.join(text)})"


def _select(
    link: Link, table: Table, target: str, alias: str, condition: str, values: list[Any], *, locking: bool
) -> list[Row] | None:
    """A column may have been dropped since the catalog was read, and that must not fail the user's write."""
    columns = table.lookup_columns()
    names = [_escaped(link, c.written) if values else quoted(c.written, link.dialect) for c in columns]
    rest = f"FROM {target} WHERE {condition} LIMIT {MOST_VALUES + 1}"
    if link.dialect == "postgresql":
        # An error would abort the transaction, so a missing column is found in the outer query, as a fraction, which
        # has no name. The result is JSON, since a prepared statement fails once its columns change their types.
        outer = f"(SELECT {', '.join(f'0.5 AS {name}' for name in names)}) seawall_missing"
        inner = f"(SELECT {', '.join(names)} {rest}{' FOR NO KEY UPDATE' * locking}) seawall_row"
        text = link.query(f"SELECT json_agg(seawall_row)::text FROM {outer}, LATERAL {inner}", values)[0][0]
        rows = [row.values() for row in json.loads(text or "[]")]
    else:
        lock = " FOR UPDATE" if locking and link.dialect == "mysql" else ""
        try:
            rows = link.query(f"SELECT {', '.join(f'{alias}.{name}' for name in names) or 1} {rest}{lock}", values)
        except Exception as error:
            # SQLite also keeps text that its driver cannot decode. Other errors of MySQL may end the transaction.
            if link.in_transaction() or has_code(error, _UNKNOWN_COLUMN):
                return None
            raise
    keys = [column.name for column in columns]
    return [dict(zip(keys, row, strict=False)) for row in rows]


def after(
    link: Link,
    layout: Layout,
    write: Write,
    sets: Sequence[Any],
    old: list[Row] | None,
    outcome: Outcome,
    homes: list[str],
) -> Changes:
    changes = Changes(homes=homes)
    if isinstance(write, Sweep):
        changes.sweep(layout, write)
    elif isinstance(write, Insert):
        changes.inserted(layout, write.table, _inserted(link, layout, write, sets, outcome))
    elif old is None or not _is_complete(link, write, len(sets), len(old), outcome.count):
        changes.sweep(layout, write.sweep())
    elif old and write.assignments is None:
        changes.deleted(layout, write.table, old)
    elif old and write.assignments is not None:
        assigned = [_assigned(write.assignments, each, layout.schema.exact) for each in sets]
        # Which set of parameters met which row does not matter, as long as every value appears.
        new: list[Row] = [{**row, **assigned[0]} for row in old] + [{**old[0], **each} for each in assigned[1:]]
        changes.updated(layout, write.table, old, new, write.assignments)
        if len(sets) > 1 and any(len(guard.columns) > 1 for guard in layout.guards.get(write.table.name, ())):
            changes.updated(layout, write.table, [], [{**old[0], **dict.fromkeys(assigned[0], UNKNOWN)}], assigned[0])
    return changes


def _is_complete(link: Link, write: Change, sets: int, found: int, count: int) -> bool:
    """The rows that were found are locked, but another transaction may have committed one more that matches."""
    return link.dialect == "sqlite" or count == found or (count < 0 and write.picks_one and found == sets)


def _assigned(assignments: Assignments, parameters: Any, exact: bool) -> dict[str, Any]:
    return {name: value.given(parameters) if value and exact else UNKNOWN for name, value in assignments.items()}


def _inserted(link: Link, layout: Layout, insert: Insert, sets: Sequence[Any], outcome: Outcome) -> list[Row]:
    table = insert.table
    returned: list[Row] = [dict(zip(outcome.columns, row, strict=True)) for row in outcome.returned]
    if insert.rows is None:
        return _reread(link, insert, returned) if len(sets) == 1 else [{}]
    exact = layout.schema.exact
    if insert.may_skip and link.dialect == "mysql":  # IGNORE makes a value fit, and warns
        exact &= len(sets) == 1 and not link.query("SELECT @@warning_count")[0][0]
    nulls = {name: None for name, column in table.columns.items() if exact and not column.has_default}
    rows = [{**nulls, **_assigned(row, each, exact)} for each in sets for row in insert.rows]
    for column in table.columns.values():
        if column.counts_up:
            # Only for a single row is the cursor's word the same on every server and driver.
            sure = len(rows) == 1 and not insert.may_skip and outcome.last_id
            for row in rows:
                if row.get(column.name) in (None, 0) and not (row.get(column.name) == 0 and link.dialect == "sqlite"):
                    row[column.name] = outcome.last_id if sure else UNKNOWN
    if len(sets) > 1 or len(returned) != len(rows):
        return list(rows)
    wide = any(len(guard.columns) > 1 for guard in layout.guards.get(table.name, ()))
    if wide and len(rows) > 1:  # RETURNING promises no order, and such a guard needs values that belong together
        return list(rows)
    return [{**row, **more} for row, more in zip(rows, returned, strict=True)]


def _reread(link: Link, insert: Insert, returned: list[Row]) -> list[Row]:
    """The rows of an INSERT ... SELECT, which is how both ORMs insert in bulk on PostgreSQL."""
    table = insert.table
    if len(table.primary) != 1 or not returned or table.primary[0].name not in returned[0]:
        return [{}]
    if len(returned) > MOST_VALUES or not table.readable:
        return returned
    key = table.primary[0]
    marks = ", ".join(link.mark(number) for number in range(1, len(returned) + 1))
    condition = f"{_escaped(link, key.written)} IN ({marks})"
    values = [row[key.name] for row in returned]
    rows = _select(link, table, insert.target, insert.target, condition, values, locking=False)
    return rows if rows is not None and len(rows) == len(returned) else [{}]
