"""Telling a running load what it has read, and from when."""

from __future__ import annotations

from typing import Any

from seawall.core.engine import Engine
from seawall.core.frames import Frame
from seawall.orm.reads import Read
from seawall.orm.schema import EVERY_READ

_LONG_AGO = 60.0  # seconds; a younger object is one request's, and the next request will have a new one
_ROOMY = 5000  # names; half of what one value may depend on


class Moment:
    """When a transaction or an identity map began. What it shows may be as old as that."""

    __slots__ = ("engine", "tick", "time")

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.tick = engine.ledger.tick
        self.time = engine.now()

    def date(self, frame: Frame) -> None:
        """Move the load's birth back to this moment."""
        if frame.engine is not self.engine:  # the cache was closed or the process forked, and the ticks began anew
            frame.do_not_share()
        elif self.tick < frame.born:
            frame.born = self.tick
        if self.engine.settings.replica_lag:
            frame.started = min(frame.started, self.time)


def date_object(frame: Frame, since: Moment, cls: type) -> None:
    """The load is given an object that may be as old as this. Call it before depending on the object's rows."""
    # With this, those rows count for every item of a batch, even if their keys happen to equal the items.
    frame.late.add(EVERY_READ)
    since.date(frame)
    if since.tick < since.engine.ledger.floor and since.engine.now() - since.time > _LONG_AGO:
        frame.do_not_share(
            f"Its loader was given a {cls.__name__} that was read too long ago to tell whether it has changed. "
            "Read the object again, or pass its id."
        )


def depend(frame: Frame, read: Read, parameters: Any) -> None:
    late = frame.late
    is_first = EVERY_READ not in late
    late |= read.fixed
    items = None
    for table, choices in read.keyed:
        for column, operands in choices:
            if (names := column.names_of(operands, parameters)) is not None:
                break
        if names is None or len(late) + len(names) > _ROOMY:
            late.add(table.label)
            continue
        late.add(column.label)
        if frame.is_batch and len(names) == len(frame.items) and all(item in names for item in frame.items):
            # The first query of a batch asks for exactly its items, so each value is built from its own rows, and
            # from those that are joined to them by the same value.
            if is_first and not frame.needs and (items is None or items is operands):
                items, frame.own = operands, frame.own or {}
                for item, name in names.items():
                    frame.own.setdefault(item, []).append(name)
                continue
            # One of two lists may only happen to equal the items, and there is no telling which.
            late.update(*(frame.own or {}).values())
            frame.own, is_first = None, False
        late.update(names.values())
