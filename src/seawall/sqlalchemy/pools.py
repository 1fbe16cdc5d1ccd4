"""Gives a `Connection`'s pooled connection back while its commit waits for a slow reader. See `orm.pins`.

The `Connection` takes another from the pool when it is next used, as it would after losing one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, QueuePool, RootTransaction

from seawall.orm.commits import Commit, confirm_all
from seawall.orm.link import Link
from seawall.orm.pins import Pins
from seawall.orm.tracker import Tracker
from seawall.sqlalchemy.engines import existing_tracker, tracker_of

_TRUSTED = ("sqlalchemy.engine.", "sqlalchemy.dialects.", "sqlalchemy.orm.", "seawall.")


def give_back(*connections: Any) -> list[Link]:
    """Returns those that are pinned."""
    kept = []
    for connection in connections:
        tracker = existing_tracker(connection._dbapi_connection)
        if tracker is not None and not connection._dbapi_connection.is_detached and not _give_back(connection, tracker):
            kept.append(tracker.link)
    return kept


def _give_back(connection: Any, tracker: Tracker) -> bool:
    if not isinstance(connection.engine.pool, QueuePool) or not connection._Connection__can_reconnect:
        return False
    # One that commits each statement has a transaction in name only.
    if connection._transaction is not None and (tracker.is_open() or connection._nested_transaction is not None):
        return False
    if (handover := _pins(connection).handover(tracker)) is None:
        return False
    pooled = connection._dbapi_connection
    connection._seawall_handover, connection._dbapi_connection = handover, None
    del connection._seawall_pins
    pooled.close()
    return True


def leave_to_session(connection: Connection) -> None:
    """A session closes its own connections before it waits, so there is no need to follow their statements."""
    _pins(connection).pin()


def _pins(connection: Any) -> Pins:
    if (pins := connection._seawall_pins) is None:
        pins = connection._seawall_pins = Pins()
        if "_seawall" not in vars(connection.dialect):
            pins.pin()
    return pins  # type: ignore[no-any-return]


def _take_another(connection: Any, reconnect: Callable[[Any], Any]) -> Any:
    transaction, connection._transaction = connection._transaction, None
    try:
        pooled = reconnect(connection)
        handover, connection._seawall_handover = connection._seawall_handover, None
        try:
            tracker = tracker_of(connection)
            assert tracker is not None
            for statement in handover:
                tracker.link.query(statement)
            tracker.link.roll_back()  # the driver may have begun a transaction for them
            connection.dialect.set_connection_execution_options(connection, connection._execution_options)
        except BaseException:
            connection._seawall_handover, connection._dbapi_connection = handover, None
            pooled.invalidate()
            raise
        return pooled
    finally:
        connection._transaction = transaction


def _confirming(connection: Connection, tracker: Tracker, work: Callable[[], Any]) -> Any:
    """The wait for whatever this work commits comes after it, when its cursor is closed and its transaction over."""
    commits: list[Commit] = []
    tracker.confirm_later = commits
    try:
        return work()
    finally:
        tracker.confirm_later = None
        if commits:
            confirm_all(commits, functools.partial(give_back, connection))


def _unclaimed(connection: Any) -> Tracker | None:
    """Its tracker, unless a session or a block decides when its commits wait."""
    tracker = existing_tracker(connection._dbapi_connection)
    return tracker if tracker is not None and tracker.session is None and tracker.confirm_later is None else None


def _guarded(name: str) -> property:
    plain = getattr(Connection, name).fget

    @functools.wraps(plain)
    def get(connection: Connection) -> Any:
        _pins(connection).note_access(_TRUSTED)
        return plain(connection)

    return property(get)


def follow() -> None:
    cls: Any = Connection
    execute, close_cursor, reconnect = cls._execute_context, cls._safe_close_cursor, cls._revalidate_connection
    commit = RootTransaction._do_commit

    def execute_and_note(connection: Any, pins: Pins, dialect: Any, make: Any, sql: Any, *args: Any, **kw: Any) -> Any:
        try:
            result = execute(connection, dialect, make, sql, *args, **kw)
        except BaseException:
            pins.note_statement(str(sql))  # a part of it may have run
            raise
        pins.note_statement(result.context.statement)
        if result.cursor is not None and result.returns_rows:  # SQLAlchemy 2.0 never closes a savepoint's
            pins.note_cursor(result.cursor)
        return result

    @functools.wraps(execute)
    def execute_and_confirm(connection: Any, *args: Any, **kwargs: Any) -> Any:
        if (pins := connection._seawall_pins or _pins(connection)).is_pinned:
            return execute(connection, *args, **kwargs)
        if connection._seawall_handover is not None:
            connection.connection  # noqa: B018  # which takes another
        work = functools.partial(execute_and_note, connection, pins, *args, **kwargs)
        return work() if (tracker := _unclaimed(connection)) is None else _confirming(connection, tracker, work)

    @functools.wraps(close_cursor)
    def close_and_forget(connection: Any, cursor: Any) -> None:
        if (pins := connection._seawall_pins) is not None:
            pins.forget_cursor(cursor)
        close_cursor(connection, cursor)

    @functools.wraps(reconnect)
    def reconnect_or_resume(connection: Any) -> Any:
        return reconnect(connection) if connection._seawall_handover is None else _take_another(connection, reconnect)

    @functools.wraps(commit)
    def commit_and_confirm(transaction: RootTransaction) -> None:
        if (tracker := _unclaimed(transaction.connection)) is None:
            return commit(transaction)
        return _confirming(transaction.connection, tracker, lambda: commit(transaction))  # type: ignore[no-any-return]

    cls._seawall_pins = cls._seawall_handover = None
    cls._execute_context, cls._safe_close_cursor = execute_and_confirm, close_and_forget
    cls._revalidate_connection = reconnect_or_resume
    cls.connection, cls.info = _guarded("connection"), _guarded("info")
    RootTransaction._do_commit = commit_and_confirm  # type: ignore[method-assign,assignment]
