"""Whether a pooled connection can be given back while its commit waits for readers, and another take its place.

As in a pooler, it is *pinned* by anything that its user may have left on it, or may still hold of it. Statements are
only collected as they run, and judged when a wait turns out slow, which is rare.
"""

from __future__ import annotations

import re
import sys

from seawall.ext import lasting_bypasses
from seawall.orm.assignments import assignments
from seawall.orm.schema import Schema
from seawall.orm.statements import is_script, temporary_table, verb_of
from seawall.orm.tracker import Tracker

_MOST_STATEMENTS = 100
_OF_TRANSACTIONS = frozenset({"begin", "start", "savepoint", "release", "rollback", "commit", "end", "notify", "show"})
_OF_ROWS = frozenset({"select", "with", "values", "insert", "update", "delete", "replace", "merge"})
_SETS_LOCALLY = re.compile(r"\s*set\s+(?:local|transaction|constraints)\b")
_LEAVES_STATE = re.compile(r"\b(?:nextval|setval|setseed|dblink\w*|sql_calc_found_rows|next\s+value|load_extension)\b")
_MAKES_KEY = re.compile(r"\b(?:insert|default|replace\s+into)\b")


class Pins:
    """Those of one connection, from when it is taken from its pool."""

    __slots__ = ("_cursors", "_statements", "is_pinned")

    def __init__(self) -> None:
        self.is_pinned = False
        self._statements: set[str] = set()
        self._cursors: set[int] = set()

    def pin(self) -> None:
        self.is_pinned = True

    def note_statement(self, sql: str) -> None:
        if len(self._statements) < _MOST_STATEMENTS:
            self._statements.add(sql)
        elif sql not in self._statements:
            self.is_pinned = True

    def note_access(self, trusted: tuple[str, ...]) -> None:
        """Call it in a property that gives out the driver's object, which only these packages are sure not to keep."""
        reader = sys._getframe(1).f_back
        if reader is None or not reader.f_globals.get("__name__", "").startswith(trusted):
            self.is_pinned = True

    def note_cursor(self, cursor: object) -> None:
        self._cursors.add(id(cursor))

    def forget_cursor(self, cursor: object) -> None:
        self._cursors.discard(id(cursor))

    def handover(self, tracker: Tracker) -> list[str] | None:
        """The statements that make another connection ready to take this one's place. None if it is pinned."""
        # Whoever has a lock, even through another connection, must not wait for the pool. Its users may want the lock.
        if self.is_pinned or self._cursors or any(bypass.active for bypass in lasting_bypasses()):
            return None
        if any(_leaves_state(tracker, sql) for sql in self._statements):
            return None
        link = tracker.link
        try:
            if link.is_in_memory():
                return None
            if link.dialect == "mysql":
                return [f"DO LAST_INSERT_ID({int(link.query('SELECT LAST_INSERT_ID()')[0][0])})"]
        except Exception:  # the commit has succeeded, and the next statement will meet the fault
            return None
        return []


def _leaves_state(tracker: Tracker, sql: str) -> bool:
    text, verb, dialect = sql.lower(), verb_of(sql), tracker.link.dialect
    if is_script(sql):
        return True
    if verb in _OF_TRANSACTIONS or (dialect == "postgresql" and _SETS_LOCALLY.match(text)):
        return False
    if verb not in _OF_ROWS or (layout := tracker.known_layout()) is None:
        return True
    schema = layout.widest().schema
    if schema.code.is_used_by(text) or (verb != "select" and _may_fire_trigger(schema, text)):
        return True
    if temporary_table(sql) or _LEAVES_STATE.search(text):
        return True
    if (sets := schema.code.of(sql).sets) and not all(
        made.is_local for made in assignments(sql, None, dialect, tracker.link.style, sets)
    ):
        return True
    # The next statement may ask for the key that it generated, and only MySQL's can be carried over.
    return dialect != "mysql" and _MAKES_KEY.search(text) is not None


def _may_fire_trigger(schema: Schema, text: str) -> bool:
    for table in (table for name, table in schema.tables.items() if name in text):
        reached = schema.side_effects(table, deletes=True, updates=table.columns)
        if reached is None or table.runs_code or any(schema.tables[name].runs_code for name in reached):
            return True
    return False
