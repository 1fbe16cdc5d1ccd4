"""Where the objects of a session have come from. It is kept by session, as a mark on each would slow every query."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Dialect, Table
from sqlalchemy.orm import InstanceState

from seawall.core.frames import Frame
from seawall.orm.loads import Moment
from seawall.orm.tracker import _MOST_RECALLED, Recalled, Tracker


@dataclass(slots=True)
class Reads:
    """What a session has read from one database. Its objects may be as old as the first of these."""

    tracker: Tracker
    dialect: Dialect
    since: Moment
    statements: Recalled

    def recall(self, frame: Frame, tables: Collection[str] | None) -> None:
        """Make a load depend on the reads that mention one of these tables, or on all of them."""
        statements = self.statements
        if tables is not None and len(statements) <= _MOST_RECALLED:
            names = [table.lower() for table in tables]
            statements = [each for each in statements if any(name in each[0].lower() for name in names)]
        self.tracker.recall(frame, statements)

    def qualifies(self, table: Table) -> bool:
        """Whether a read has put the table in a schema other than its own, as `schema_translate_map` does."""
        preparer = self.dialect.identifier_preparer
        dotted, own = f".{preparer.quote(table.name)}.", f"{preparer.format_table(table)}."
        return any(dotted in each[0] and (table.schema is None or own not in each[0]) for each in self.statements)


@dataclass(slots=True)
class History:
    reads: dict[object, Reads] = field(default_factory=dict)  # by watcher
    has_written: bool = False
    is_doubtful: bool = False  # some objects were brought in, or show what may never have been committed


def history_of(state: InstanceState[Any]) -> History | None:
    """None if the object did not come from a session of this process, as after unpickling."""
    objects: Any = state._instance_dict() if state.session_id else None
    if (memory := getattr(objects, "memory", None)) is not None:
        return memory.shown()  # type: ignore[no-any-return]
    return getattr(state, "_seawall", None)


def leave_with(state: InstanceState[Any], history: History) -> None:
    """The object leaves its session. SQLAlchemy does not pickle attributes of a state that it does not know."""
    state._seawall = history  # type: ignore[attr-defined]
