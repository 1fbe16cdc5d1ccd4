"""Follows a session's identity map, which answers from memory and keeps old values even when a query brings new ones.

A load that gets an object which was there before it depends on all that the session has read, as of when it read it.
"""

from __future__ import annotations

import functools
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from seawall.core.frames import Frame
from seawall.core.scope import current
from seawall.orm.loads import Moment
from seawall.orm.tracker import Recalled, Tracker
from seawall.sqlalchemy.engines import tracker_of

_IdentityMap: Any = type(Session().identity_map)  # whose name differs between releases
_MOST_TOLD_APART = 500  # in a larger identity map, every object counts as old, or each load would copy all the keys


class _Memory:
    """Where the objects of an identity map have come from."""

    __slots__ = ("frame", "is_foreign", "older", "reads", "states", "trackers", "was_lent")

    def __init__(self, states: dict[Any, Any]) -> None:
        self.states = states
        self.reads: dict[object, tuple[Tracker, Moment, Recalled]] = {}  # by watcher
        self.trackers: list[Tracker] = []  # of the open transaction
        self.is_foreign = bool(states)  # some were written or brought in, so no read accounts for their values
        self.frame: Frame | None = None
        self.older: set[Any] | None = None  # the keys that were there before `frame`; None for all
        self.was_lent = False

    def wrote(self) -> None:
        self.is_foreign = True

    def serve(self, frame: Frame) -> None:
        if frame is not self.frame:
            self.frame, self.was_lent = frame, False
            self.older = set(self.states) if len(self.states) <= _MOST_TOLD_APART else None

    def lend(self, frame: Frame, key: Any, state: Any) -> None:
        self.serve(frame)
        if self.older is not None and key not in self.older:
            return
        if _is_blank(state):  # the load is about to read it again
            if self.older is not None:
                self.older.discard(key)
            return
        frame.spoiled |= self.is_foreign
        if not self.was_lent:
            self.was_lent = True
            for tracker, since, reads in self.reads.values():
                if since.engine.settings is frame.engine.settings:
                    since.date(frame)
                    tracker.recall(frame, reads)


class _Watched(_IdentityMap):  # type: ignore[misc]
    memory: _Memory

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self._dict:  # as for most rows of most queries
            return default
        state = self._dict.get(key)
        if state is None or (instance := state.obj()) is None:
            return default
        if (here := current.get()) is not None and (frame := here.dependent()) is not None:
            if self._modified:
                frame.spoiled = True  # it may show changes that were not even flushed
            else:
                self.memory.lend(frame, key, state)
        return instance


def _is_blank(state: Any) -> bool:
    return bool(state.expired) and state.manager.keys().isdisjoint(state.dict)


def _memory(session: Session) -> _Memory:
    objects: Any = session.identity_map
    if type(objects) is not _Watched:
        objects.__class__, objects.memory = _Watched, _Memory(objects._dict)
    return objects.memory  # type: ignore[no-any-return]


def _began(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.nested or (tracker := tracker_of(connection)) is None:
        return
    memory = _memory(session)
    has_past = not memory.trackers and (memory.reads or memory.is_foreign)
    if has_past and all(map(_is_blank, session.identity_map.all_states())):
        memory.reads, memory.is_foreign = {}, False
    if (own := memory.reads.get(tracker.watcher)) is None:
        own = memory.reads[tracker.watcher] = tracker, tracker.moment(), []
    if tracker.session is not None and tracker.session is not memory:
        tracker.session.wrote()  # two sessions share the connection, and from here on its reads count for this one
    tracker.session, tracker.recalled = memory, own[2]
    memory.trackers.append(tracker)


def _ended(session: Session, transaction: SessionTransaction) -> None:
    objects = session.identity_map
    if type(objects) is _Watched and transaction._parent is None:
        memory = objects.memory
        for tracker in memory.trackers:
            if tracker.session is memory:  # another session may have the connection by now
                tracker.session = tracker.recalled = None
        memory.trackers.clear()


def _attached(session: Session, _: object) -> None:
    _memory(session).wrote()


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
            objects.__class__, objects.memory, former.memory.states = _Watched, former.memory, objects._dict

    Session.expunge_all = expunge_and_follow  # type: ignore[method-assign,assignment]
    event.listen(Session, "after_begin", _began)
    event.listen(Session, "after_transaction_end", _ended)
    event.listen(Session, "detached_to_persistent", _attached)
