"""Puts a tracker between an engine's dialect and each of its connections.

The dialect's methods are wrapped, because SQLAlchemy has no event after a connection's commit. It is also the one
place that every statement passes, and costs less than an event.
"""

from __future__ import annotations

import asyncio
import functools
import weakref
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.util import await_only, greenlet_spawn

from seawall.errors import ConfigError
from seawall.orm.link import Link, dialect_of
from seawall.orm.replay import unwrapped
from seawall.orm.rows import Statement
from seawall.orm.tracker import Tracker
from seawall.orm.watcher import DatabaseWatcher, read_unwatched
from seawall.outbox.relay import Opener
from seawall.sqlalchemy.spares import spares_of

_KEY = "seawall"
_WAS_USED = "seawall: checked out before"
_MAP = "schema_translate_map"
_UNWATCHED = (
    "Its loader reads through an engine that is not watched. Call watch(cache, engine) for that one too, and if it is "
    "a replica, give the cache a replica_lag=."
)
_trackers: weakref.WeakValueDictionary[int, Tracker] = weakref.WeakValueDictionary()  # by the DBAPI connection's id
on_unwatched: set[Callable[[object], None]] = set()  # told before such a dialect's statement, which they may yet follow


def follow(engine: Engine, watcher: DatabaseWatcher, *, is_provisional: bool = False) -> None:
    """A provisional watcher is one that the application has not asked for. It gives way to the application's own."""
    dialect: Any = engine.dialect
    dialect_of(dialect.name)
    if (former := vars(dialect).get("_seawall")) is not None:
        if former is dialect._seawall_provisional:
            dialect._seawall = watcher
            event.listen(engine, "checkout", functools.partial(_leave_watcher, former), insert=True)
            watcher.activate()
        elif former.cache is not watcher.cache or former.options != watcher.options:
            raise ConfigError("This engine is already watched, for another cache or with other options.")
        dialect._seawall_schemas &= _targets(engine.get_execution_options())
        return
    _notice_unwatched()
    dialect._seawall, dialect._seawall_provisional = watcher, watcher if is_provisional else None
    dialect._seawall_schemas = _targets(engine.get_execution_options())  # which every watched engine translates to
    execute, execute_bare, execute_many = dialect.do_execute, dialect.do_execute_no_params, dialect.do_executemany
    is_sqlite = dialect.name == "sqlite"

    def do_execute(cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        try:  # `tracker_for`, inlined for the path that every query takes
            tracker = context._dbapi_connection._connection_record.info[_KEY]
        except (AttributeError, KeyError):
            tracker = tracker_for(dialect, context._dbapi_connection)
        if _MAP in context.execution_options and tracker is not None:
            translate(tracker, context)
        if tracker is None or tracker.reads(
            statement, parameters, cursor is context.cursor and not context._is_server_side
        ):
            if is_sqlite:
                _hold(tracker, context)
            if tracker is None or tracker.awaits_rows is None:
                execute(cursor, statement, parameters, context)
            else:
                context.cursor = tracker.read(context.cursor, lambda: execute(cursor, statement, parameters, context))
        else:
            write(tracker, context, cursor, statement, [parameters], execute, parameters)

    def do_execute_no_params(cursor: Any, statement: str, context: Any = None) -> None:
        tracker = tracker_for(dialect, context._dbapi_connection)
        if _MAP in context.execution_options and tracker is not None:
            translate(tracker, context)
        if tracker is None or tracker.reads(statement, None):
            if is_sqlite:
                _hold(tracker, context)
            execute_bare(cursor, statement, context)
        else:
            write(tracker, context, cursor, statement, [None], execute_bare)

    def do_executemany(cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        tracker = tracker_for(dialect, context._dbapi_connection)
        if tracker is None or tracker.reads(None, None):
            execute_many(cursor, statement, parameters, context)
        else:
            write(tracker, context, cursor, statement, parameters, execute_many, parameters)

    def write(tracker: Tracker, context: Any, cursor: Any, sql: str, sets: Any, method: Any, *given: Any) -> None:
        def run_instead(other: str, parameters: Any) -> None:
            execute_bare(cursor, other, context) if parameters is None else execute(cursor, other, parameters, context)

        replay = tracker.execute(
            Statement(sql, sets, cursor, lambda: method(cursor, sql, *given, context), run_instead)
        )
        if replay is not None and cursor is unwrapped(context.cursor):
            context.cursor = replay
            context.fetchall_for_returning = lambda _: replay.fetchall()  # a bulk insert's batches keep the old cursor

    dialect.do_execute, dialect.do_execute_no_params = do_execute, do_execute_no_params
    dialect.do_executemany = do_executemany
    dialect.do_rollback = _rolling_back(dialect.do_rollback)
    dialect.do_rollback_twophase = _rolling_back(dialect.do_rollback_twophase)
    dialect.do_commit = _committing(dialect.do_commit)
    dialect.do_commit_twophase = _committing(dialect.do_commit_twophase)
    dialect.set_isolation_level = _isolating(dialect.set_isolation_level)
    for name in ("invalidate", "close"):
        event.listen(engine, name, _lost)
    # Ahead of the application's own listeners, which may set the connection up for one caller.
    event.listen(engine, "checkout", functools.partial(_checked_out, dialect), insert=True)
    event.listen(engine, "checkin", _checked_in)
    watcher.activate()


@functools.cache
def _notice_unwatched() -> None:
    """An event for all engines would slow each of their statements far more."""

    def noticing(execute: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(execute)
        def notice(dialect: Any, *args: Any, **kwargs: Any) -> None:
            if "_seawall" not in vars(dialect):
                for listener in on_unwatched:
                    listener(dialect)
                if "_seawall" in vars(dialect):
                    return getattr(dialect, execute.__name__)(*args, **kwargs)  # type: ignore[no-any-return]
                read_unwatched(_UNWATCHED)
            return execute(dialect, *args, **kwargs)

        return notice

    for name in ("do_execute", "do_execute_no_params"):
        setattr(DefaultDialect, name, noticing(getattr(DefaultDialect, name)))


def _targets(options: Any) -> set[str]:
    return {str(schema) for schema in (options.get(_MAP) or {}).values() if schema}


def translate(tracker: Tracker, context: Any) -> None:
    if schemas := _targets(context.execution_options) - context.dialect._seawall_schemas:
        tracker.translated(tuple(sorted(schemas)))


def _checked_out(dialect: Any, _: object, record: Any, pooled: Any) -> None:
    if _WAS_USED not in record.info:
        record.info[_WAS_USED] = True
        if (tracker := tracker_for(dialect, pooled)) is not None:
            tracker.connected(dialect, unseen=True)


def _leave_watcher(former: DatabaseWatcher, _: object, record: Any, __: object) -> None:
    if (tracker := record.info.get(_KEY)) is not None and tracker.watcher is former:
        _lost(None, record)
        record.info.pop(_WAS_USED, None)


def _checked_in(_: object, record: Any) -> None:
    if record is not None and (tracker := record.info.get(_KEY)) is not None:
        tracker.confirm_later = None
        if tracker.settings.changes:
            tracker.settings.release()


def tracker_of(connection: Connection) -> Tracker | None:
    return tracker_for(connection.dialect, connection.connection) if "_seawall" in vars(connection.dialect) else None


def tracker_for(dialect: Any, pooled: Any) -> Tracker | None:
    try:
        info = pooled.info
    except NotImplementedError:  # the dialect is setting itself up, on a connection that is in no pool yet
        return None
    tracker: Tracker | None = info.get(_KEY)
    if tracker is None:
        link = _link(dialect, pooled.dbapi_connection)
        link.spares = spares_of(pooled._pool)
        tracker = info[_KEY] = _trackers[id(pooled.dbapi_connection)] = Tracker(dialect._seawall, link)
    return tracker


def _link(dialect: Any, connection: Any) -> Link:
    driver, wait = dialect.get_driver_connection(connection), await_only if dialect.is_async else None
    is_autocommit = functools.partial(dialect.detect_autocommit_setting, connection)
    if dialect.name == "sqlite" and isinstance(getattr(driver, "autocommit", None), bool):
        # From Python 3.12 on, this overrides the isolation level that the dialect looks at.
        is_autocommit = functools.partial(getattr, driver, "autocommit")
    link = Link(dialect_of(dialect.name), dialect.paramstyle, connection.cursor, is_autocommit, driver, wait)
    link.roll_back = connection.rollback
    if dialect.is_async:
        link.next_result = _next_result
    return link


def _next_result(adapted: Any) -> Any:
    """The adapter's own `nextset` does not say whether there was one."""
    if (found := await_only(adapted._cursor.nextset())) and adapted.description and not adapted.server_side:
        adapted._rows.extend(await_only(adapted._cursor.fetchall()))
    return found


def _hold(tracker: Tracker | None, context: Any) -> None:
    """While a query has rows left, SQLite shows the whole connection its snapshot, even with no transaction."""
    if tracker is not None and tracker.link.is_autocommit():
        context.cursor = _Holding(context.cursor, tracker.hold())


class _Holding:
    """A cursor that says when it is closed or dropped."""

    def __init__(self, cursor: Any, release: Callable[[], object]) -> None:
        self._cursor = cursor
        self._release = weakref.finalize(self, release)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def close(self) -> None:
        self._cursor.close()
        self._release()


def existing_tracker(connection: Any) -> Tracker | None:
    try:
        tracker: Tracker | None = connection.info.get(_KEY)
    except (AttributeError, NotImplementedError):  # the driver's own connection, or one that is in no pool yet
        return None
    return tracker


def _committing(commit: Callable[..., None]) -> Callable[..., None]:
    def do_commit(connection: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("recover") and (tracker := tracker_of(connection)) is not None:
            tracker.recover()
        if (tracker := existing_tracker(connection)) is None:
            commit(connection, *args, **kwargs)
        else:
            tracker.commit(lambda: commit(connection, *args, **kwargs))

    return do_commit


def _rolling_back(rollback: Callable[..., None]) -> Callable[..., None]:
    def do_rollback(connection: Any, *args: Any, **kwargs: Any) -> None:
        tracker = existing_tracker(connection)
        try:
            rollback(connection, *args, **kwargs)
        finally:
            if tracker is not None:
                tracker.end()

    return do_rollback


def _isolating(isolate: Callable[[Any, str], None]) -> Callable[[Any, str], None]:
    def set_isolation_level(connection: Any, level: str) -> None:
        isolate(connection, level)
        if level != "AUTOCOMMIT" and (tracker := _trackers.get(id(connection))) is not None:
            tracker.isolation.note(level)

    return set_isolation_level


def _lost(_: object, record: Any, *__: object) -> None:
    if record is not None and (tracker := record.info.pop(_KEY, None)) is not None:
        tracker.close()


def opener(engine: Engine) -> Opener:
    """Connections made as the engine makes its own, but outside its pool and with no tie to its event loop."""

    def use(work: Callable[[Link], Any]) -> Any:
        pool = engine.pool.recreate()
        # Setting the dialect up runs once, and the application would not wait for this thread to finish it.
        listeners: Any = pool.dispatch.connect.for_modify(pool.dispatch).listeners
        for listener in list(listeners):
            if getattr(listener, "__qualname__", "").startswith("only_once."):
                listeners.remove(listener)
        listeners = pool.dispatch.checkout.for_modify(pool.dispatch).listeners
        for listener in list(listeners):
            if getattr(listener, "func", None) is _checked_out:
                listeners.remove(listener)
        pooled = pool.connect()
        connection = pooled.dbapi_connection
        assert connection is not None
        try:
            engine.dialect.do_rollback(pooled)
            return work(_link_aside(engine.dialect, connection))
        finally:
            pooled.invalidate()

    if engine.dialect.is_async:
        return lambda work: asyncio.run(greenlet_spawn(use, work))
    return use


def _link_aside(dialect: Any, connection: Any) -> Link:
    """Behind PgBouncer each transaction may get another server connection, so no statement stays prepared."""
    link = _link(dialect, connection)
    if dialect.driver == "psycopg":
        link.driver.prepare_threshold = None
    elif dialect.driver == "asyncpg":
        # It prepares and executes in two steps, and only a transaction keeps them on one server connection.
        connection._prepared_statement_cache, connection._prepared_statement_name_func = None, lambda: ""
        link.finish = connection.commit
    dialect.set_isolation_level(connection, "READ COMMITTED" if link.finish else "AUTOCOMMIT")
    return link
