"""Follows a session's identity map, which answers from memory and keeps old values even when a query brings new ones.

A load that gets an object which was there before it depends on all that the session has read, as of when it read it.
"""

from __future__ import annotations

import functools
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.orm.identity import _WeakInstanceDict

from seawall.core.scope import Frame, current
from seawall.orm.loads import Moment
from seawall.orm.tracker import Recalled, Tracker
from seawall.sqlalchemy.engines import tracker_of


class _Memory:
    """Where the objects of an identity map have come from."""

    __slots__ = ("frame", "is_foreign", "own", "reads", "recalled", "trackers")

    def __init__(self) -> None:
        self.reads: dict[object, tuple[Tracker, Moment, Recalled]] = {}  # by watcher
        self.trackers: list[Tracker] = []  # of the open transaction
        self.is_foreign = False  # some were written or brought in, so no read accounts for their values
        self.frame: Frame | None = None
        self.own: set[object] = set()  # the keys that `frame` found missing, and so loaded itself
        self.recalled = False

    def estrange(self) -> None:
        self.is_foreign = True

    def lend(self, frame: Frame) -> None:
        frame.spoiled |= self.is_foreign
        if not self.recalled:
            self.recalled = True
            for tracker, since, reads in self.reads.values():
                if since.engine.settings is frame.engine.settings:
                    since.date(frame)
                    tracker.recall(frame, reads)


class _Watched(_WeakInstanceDict):
    memory: _Memory

    def get(self, key: Any, default: Any = None) -> Any:
        # This runs for every row of every query.
        state = self._dict.get(key)
        instance = None if state is None else state.obj()
        if (here := current.get()) is not None and (frame := here.dependent()) is not None:
            memory = self.memory
            if memory.frame is not frame:
                memory.frame, memory.own, memory.recalled = frame, set(), False
            if instance is None or (not self._modified and _is_blank(state)):
                memory.own.add(key)
            elif self._modified:
                frame.spoiled = True  # it may show changes that were not even flushed
            elif key not in memory.own:
                memory.lend(frame)
        return default if instance is None else instance


def _is_blank(state: Any) -> bool:
    return bool(state.expired) and state.manager.keys().isdisjoint(state.dict)


def _memory(session: Session) -> _Memory:
    objects: Any = session.identity_map
    if type(objects) is not _Watched:
        objects.__class__, objects.memory = _Watched, _Memory()
        objects.memory.is_foreign = len(objects) > 0
    return objects.memory  # type: ignore[no-any-return]


def _began(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.nested or (tracker := tracker_of(connection)) is None:
        return
    memory, objects = _memory(session), session.identity_map
    if not memory.trackers and (memory.reads or memory.is_foreign) and all(map(_is_blank, objects.all_states())):
        memory.reads, memory.is_foreign = {}, False
    memory.frame = memory.frame if memory.reads else None
    if tracker.watcher not in memory.reads:
        memory.reads[tracker.watcher] = tracker, tracker.moment(), []
    tracker.recalled, tracker.on_write = memory.reads[tracker.watcher][2], memory.estrange
    memory.trackers.append(tracker)
    vars(transaction)["_seawall"] = memory


def _ended(session: Session, transaction: SessionTransaction) -> None:
    if (memory := vars(transaction).pop("_seawall", None)) is not None:
        for tracker in memory.trackers:
            if tracker.on_write == memory.estrange:  # another session may have the connection by now
                tracker.recalled = tracker.on_write = None
        memory.trackers.clear()


def _attached(session: Session, _: object) -> None:
    _memory(session).estrange()


@functools.cache
def follow() -> None:
    """For all sessions, since any of them may be bound to a watched engine."""
    expunge_all = Session.expunge_all

    @functools.wraps(expunge_all)
    def expunge_and_follow(session: Session) -> None:
        # It makes a new identity map in the middle of a transaction, and no event says so.
        former = session.identity_map
        expunge_all(session)
        if type(former) is _Watched:
            objects: Any = session.identity_map
            objects.__class__, objects.memory = _Watched, former.memory

    Session.expunge_all = expunge_and_follow  # type: ignore[method-assign,assignment]
    event.listen(Session, "after_begin", _began)
    event.listen(Session, "after_transaction_end", _ended)
    event.listen(Session, "detached_to_persistent", _attached)
