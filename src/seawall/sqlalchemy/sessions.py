"""Follows a session's memory: its identity map, and the changes that it has yet to flush or commit.

The identity map answers from memory, and keeps old values even when a query brings new ones. So a load that gets an
object which was there before it depends on all that the session has read, as of when it read it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Dialect, event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.orm.session import SessionTransactionState

from seawall.ext import Load, Moment, running_load
from seawall.orm import arguments
from seawall.orm.commits import Commit, confirm_all
from seawall.orm.keys import is_query
from seawall.orm.link import Link
from seawall.orm.tracker import MOST_PAST_READS, Tracker
from seawall.sqlalchemy import attributes, blocks, objects, pools, requests
from seawall.sqlalchemy.engines import tracker_of
from seawall.sqlalchemy.history import History, Reads, leave_with
from seawall.sqlalchemy.requests import Writes

_IdentityMap: Any = type(Session().identity_map)  # whose name differs between releases
_MOST_TOLD_APART = 500  # in a larger identity map, every object counts as old, or each load would copy all the keys


class _SessionState:
    """What is known of one session. A pooled connection may keep this after the session has been dropped."""

    __slots__ = (
        "commits",
        "has_past_dependencies",
        "has_read",
        "history",
        "load",
        "older",
        "session",
        "states",
        "trackers",
    )

    def __init__(self, session: Session) -> None:
        self.session = weakref.ref(session)
        self.states: dict[Any, Any] = session.identity_map._dict
        self.history = History(is_doubtful=bool(self.states))
        self.trackers: list[Tracker] = []  # of the open transaction
        self.has_read = False  # in the open transaction, whose results may be yet to make their objects
        self.commits: list[Commit] = []  # those that are yet to be confirmed
        self.load: Load | None = None
        self.older: set[Any] | None = None  # the keys that were there before `load`; None for all
        self.has_past_dependencies = False

    def saw_uncommitted(self) -> None:
        self.history.is_doubtful = True

    def flushed(self) -> None:
        self.history.has_written = True

    def changed(self) -> None:
        if (session := self.session()) is not None and (writes := _writes(session)) is not None:
            writes.begin()

    def is_flushing(self) -> bool:
        return (session := self.session()) is not None and session._flushing

    def transaction_ended(self) -> None:
        session: Any = self.session()
        writes = None if session is None else vars(session).get("_seawall_writes")
        if writes is None or not writes.exist() or not session._is_clean():
            return
        if not any(tracker.session is self and tracker.skips_cache() for tracker in self.trackers):
            writes.end()

    def confirms_later(self) -> list[Commit] | None:
        session = self.session()
        transaction = None if session is None else session._transaction
        if transaction is None or transaction._parent is not None:
            return None
        return self.commits if transaction._state is SessionTransactionState.PREPARED else None

    def is_uncommitted(self) -> bool:
        for tracker in self.trackers:  # noqa: SIM110  # every session asks, and `any` is slower
            if tracker.session is self and tracker.has_written():
                return True
        return False

    def shown(self) -> History:
        """The history of the objects as they are now."""
        return History(self.history.reads, is_doubtful=True) if self.is_uncommitted() else self.history

    def note_load(self, load: Load) -> None:
        if is_query(load.request):
            return  # it makes no objects. A load around it was noted before it began
        if load is not self.load:
            self.load, self.has_past_dependencies = load, False
            self.older = set(self.states) if len(self.states) <= _MOST_TOLD_APART else None

    def depend_on_object(self, load: Load, key: Any, state: Any) -> None:
        self.note_load(load)
        if self.older is not None and key not in self.older:
            return
        if _is_blank(state):  # the load is about to read it again
            if self.older is not None:
                self.older.discard(key)
            return
        if self.history.is_doubtful or self.history.has_written:  # no read accounts for such values
            load.do_not_share()
        if not self.has_past_dependencies:
            self.has_past_dependencies = True
            self.history.depend_on_cached(load)
            for reads in self.history.reads.values():
                if reads.belongs_to(load):
                    load.backdate(reads.since)
                    reads.depend_on_past(load, None)


class _Modified(set[Any]):
    """The identity map's changed objects. Every kind of attribute and collection adds to it, and no event says so."""

    __slots__ = ("tracked",)
    tracked: _SessionState

    def add(self, state: Any) -> None:
        set.add(self, state)
        self.tracked.changed()


class _WatchedMap(_IdentityMap):  # type: ignore[misc]
    tracked: _SessionState

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self._dict:  # as for most rows of most queries
            return default
        state = self._dict.get(key)
        if state is None or (instance := state.obj()) is None:
            return default
        if (load := running_load()) is not None:
            if self._modified:
                load.do_not_share()  # it may show changes that were not even flushed
            else:
                self.tracked.depend_on_object(load, key, state)
        return instance

    def safe_discard(self, state: Any) -> None:
        leave_with(state, self.tracked.shown())
        super().safe_discard(state)


def _is_blank(state: Any) -> bool:
    return bool(state.expired) and state.manager.keys().isdisjoint(state.dict)


def _are_blank(states: dict[Any, Any]) -> bool:
    try:
        return all(map(_is_blank, states.values()))  # with no copy, as the first one usually settles it
    except RuntimeError:  # the collector has dropped one meanwhile
        return all(map(_is_blank, list(states.values())))


def _tracked(session: Session, former: _SessionState | None = None) -> _SessionState:
    states: Any = session.identity_map
    if type(states) is not _WatchedMap:
        tracked, modified = former or _SessionState(session), _Modified(states._modified)
        modified.tracked, tracked.states = tracked, states._dict
        states.__class__, states.tracked, states._modified = _WatchedMap, tracked, modified
    return states.tracked  # type: ignore[no-any-return]


def history_of_session(session: Session) -> History:
    """For objects that come into the session with no query. Nobody reads it if no engine is watched."""
    return _tracked(session).history if follow.cache_info().currsize else History()


def _writes(session: Session) -> Writes | None:
    """None for a session that is bound to an engine which nobody watches."""
    attributes = vars(session)
    if (writes := attributes.get("_seawall_writes")) is None:
        cache = None  # with several engines, it is not known before a flush which of them a change goes to
        binds = attributes.get("binds") or attributes.get("_Session__binds")  # SQLAlchemy 2.1 and 2.0
        if session.bind is not None and not binds and type(session).get_bind is Session.get_bind:
            if (watcher := vars(session.bind.dialect).get("_seawall")) is None:
                return None
            cache = watcher.cache
        writes = attributes["_seawall_writes"] = Writes(cache)
    return writes


def _reads(session: Session, tracker: Tracker, dialect: Dialect, since: Callable[[], Moment]) -> Reads:
    """The session's record for the tracker's database. It starts afresh if no object is left of the earlier reads."""
    tracked = _tracked(session)
    history = tracked.history
    has_past = not tracked.has_read and (history.reads or history.cached or history.is_doubtful)
    tracked.has_read = True
    if has_past and _are_blank(tracked.states):
        history = tracked.history = History()
    if (reads := history.reads.get(tracker.watcher)) is None:
        reads = history.reads[tracker.watcher] = Reads(tracker, dialect, since(), [])
    return reads


def note_cached_read(
    session: Session, tracker: Tracker, dialect: Dialect, since: Moment, sql: str, parameters: Any
) -> None:
    """The session was given a statement's rows, as they were at that moment, without a connection."""
    reads = _reads(session, tracker, dialect, lambda: since)
    reads.since = reads.since.earliest(since)
    if len(reads.statements) <= MOST_PAST_READS:
        reads.statements.append((sql, parameters))


def _began(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.nested:
        return
    tracked = _tracked(session)
    if (tracker := tracker_of(connection)) is None:
        return
    reads = _reads(session, tracker, connection.dialect, tracker.moment)
    if tracker.session is not None and tracker.session is not tracked:
        # Two sessions share the connection, and from here on its reads count for this one.
        tracker.session.saw_uncommitted()
    tracker.session, tracker.past_reads = tracked, reads.statements
    tracked.trackers.append(tracker)
    if transaction._connections[connection][3]:  # it is not one that the session was given
        pools.leave_to_session(connection)


def _ended(session: Session, transaction: SessionTransaction) -> None:
    states = session.identity_map
    if type(states) is _WatchedMap:
        tracked = states.tracked
        if transaction._parent is None:
            if tracked.is_uncommitted():  # the session was given a connection whose transaction goes on
                tracked.saw_uncommitted()
            for tracker in tracked.trackers:
                if tracker.session is tracked:  # another session may have the connection by now
                    tracker.session = tracker.past_reads = None
            tracked.trackers.clear()
            tracked.has_read = False
        tracked.transaction_ended()
        if tracked.commits:
            confirm_all(tracked.commits, _way_to_give_back(transaction))


def _way_to_give_back(transaction: SessionTransaction) -> Callable[[], list[Link]] | None:
    """For the connections that the session was given, which stay checked out."""
    given = {connection for connection, _, _, is_own in transaction._connections.values() if not is_own}
    return (lambda: pools.give_back(*given)) if given else None


def _committed(session: Any) -> None:
    """The application's `after_commit` hooks may start work elsewhere, so the wait has to come before them.

    SQLAlchemy would give the connections back only afterwards, though no hook can run a statement through the session.
    """
    states = session.identity_map
    if type(states) is _WatchedMap and states.tracked.commits and len(session.dispatch.after_commit) > 1:
        transaction = session._transaction
        for connection, _, _, is_own in set(transaction._connections.values()):
            if is_own and (pooled := connection._dbapi_connection) is not None:
                connection._dbapi_connection = None  # not closed: for a hook that has kept it, it connects again
                pooled.close()
        try:
            confirm_all(states.tracked.commits, _way_to_give_back(transaction))
        except BaseException:  # such as a cancellation. A session that is left half way could not even roll back
            transaction._remove_snapshot()
            with transaction._expect_state(SessionTransactionState.CLOSED):
                transaction.close()
            raise


def _after(name: str, then: Callable[[Session], object]) -> None:
    """For a method of which no event tells."""
    plain = getattr(Session, name)

    @functools.wraps(plain)
    def method(session: Session, /, *args: Any, **kwargs: Any) -> Any:
        result = plain(session, *args, **kwargs)
        then(session)
        return result

    setattr(Session, name, method)


def _closed(session: Session) -> None:
    if (writes := vars(session).get("_seawall_writes")) is not None:
        writes.close()


def _changed(session: Session, _: object = None) -> None:
    _tracked(session).changed()


@functools.cache
def follow() -> None:
    """For all sessions, since any of them may be bound to a watched engine."""
    expunge_all = Session.expunge_all

    @functools.wraps(expunge_all)
    def expunge_and_follow(session: Session) -> None:
        # It makes a new identity map in the middle of a transaction, and no event says so.
        former = session.identity_map
        expunge_all(session)
        if type(former) is _WatchedMap:
            if states := list(former._dict.values()):
                history = former.tracked.shown()
                for state in states:
                    leave_with(state, history)
            _tracked(session, former.tracked)

    Session.expunge_all = expunge_and_follow  # type: ignore[method-assign,assignment]
    _after("__init__", _writes)
    _after("_delete_impl", _changed)
    _after("_close_impl", _closed)
    event.listen(Session, "after_begin", _began)
    event.listen(Session, "after_commit", _committed, insert=True)
    event.listen(Session, "after_transaction_end", _ended, insert=True)
    event.listen(Session, "transient_to_pending", _changed)
    event.listen(Session, "detached_to_persistent", _attached)
    arguments.add_orm(objects.inspector_of, objects.has_unsaved_changes)
    arguments.on_found_again.append(attributes.escaped)
    requests.follow()
    blocks.follow()
    pools.follow()


def _attached(session: Session, _: object) -> None:
    tracked = _tracked(session)
    tracked.saw_uncommitted()
    if session.identity_map._modified:
        tracked.changed()
