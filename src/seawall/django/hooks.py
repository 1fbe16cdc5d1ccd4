"""Shows a tracker what one of Django's connections does. Async code comes this way too, through the ORM's threads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper

from seawall.django import pools
from seawall.django.spares import spares_of
from seawall.ext import running_load
from seawall.orm.link import Link, dialect_of, quoted
from seawall.orm.probes import PATH_AS_SET
from seawall.orm.replay import Altered, Finished, Replay, unwrapped
from seawall.orm.rows import Statement
from seawall.orm.tracker import Tracker
from seawall.orm.watcher import DatabaseWatcher, read_unwatched

if TYPE_CHECKING:
    from django.db.backends.utils import CursorWrapper as _Wrapper
else:
    _Wrapper = object


def link(connection: Any) -> Link:
    def is_autocommit() -> bool:
        # Django does not notice MySQL's `SET autocommit = 0`, but the driver does.
        ask = getattr(connection.connection, "get_autocommit", None)
        return bool(connection.autocommit and (ask is None or ask()))

    driver = connection.connection
    made = Link(dialect_of(connection.vendor), "format", connection.create_cursor, is_autocommit, driver)
    made.roll_back = driver.rollback
    if pools.is_pooled(connection):
        made.spares = spares_of(driver._pool)
    return made


def track(connection: Any, watcher: DatabaseWatcher) -> None:
    """Call it each time that Django has connected. Its object outlives the driver's connections."""
    if hasattr(connection, "_seawall"):
        connection._seawall.close()
    else:
        _hook(connection)
    connection._seawall = Tracker(watcher, link(connection))
    if hasattr(connection, "set_tenant") and connection.vendor == "postgresql":
        # django-tenants sets the path as each cursor is made, even while connecting, and the context has its tenant.
        shared = getattr(settings, "PUBLIC_SCHEMA_NAME", "public"), *getattr(settings, "PG_EXTRA_SEARCH_PATHS", ())
        connection._seawall.settings.managed = {"search_path": shared, PATH_AS_SET: shared}


@functools.cache
def follow_connects() -> None:
    """The receivers of `connection_created` come after ours, and what they set is still part of connecting."""
    connect = BaseDatabaseWrapper.connect

    @functools.wraps(connect)
    def connect_and_note(connection: Any) -> None:
        connect(connection)
        if (tracker := vars(connection).get("_seawall")) is not None:
            with connection.wrap_database_errors:
                tracker.connected(str(connection.settings_dict["NAME"]), unseen=False)  # tests switch to another
            if isinstance(connection, pools.Pooled):
                connection._seawall_connected()

    BaseDatabaseWrapper.connect = connect_and_note


def notice(connection: Any) -> None:
    """For a connection to a database that is not watched."""
    if _unwatched not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _unwatched)  # a block of `execute_wrapper` removes the last one


def _unwatched(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    if running_load() is not None:
        alias = context["connection"].alias
        read_unwatched(
            f'Its loader reads the database {alias!r}, which is not watched. Add it to SEAWALL["DATABASES"].'
        )
    return execute(sql, params, many, context)


def _hook(connection: Any) -> None:
    commit, switch, prepare = connection._commit, connection._set_autocommit, connection._prepare_cursor
    initialise = connection.init_connection_state
    is_pooled = pools.is_pooled(connection)
    mixin = _PooledCursor if is_pooled else _SQLiteCursor if connection.vendor == "sqlite" else _Cursor

    def ending(action: Callable[[], None], *, closes: bool = False) -> None:
        try:
            action()
        finally:
            connection._seawall.close() if closes else connection._seawall.end()

    def set_autocommit(on: bool) -> None:
        if on:  # which commits what is open
            connection._seawall.open_change()
        switch(on)
        if on:
            connection._seawall.commit()

    def prepare_cursor(cursor: Any) -> Any:
        wrapper = prepare(cursor)
        wrapper.__class__ = _mixed(mixin, wrapper.__class__)
        if is_pooled:
            wrapper._seawall_opened()
        return wrapper

    def init_connection_state() -> None:
        # Not followed, as on the first connection. On MySQL it may be a script, which would invalidate every read.
        followed, connection._prepare_cursor = connection._prepare_cursor, prepare
        try:
            initialise()
        finally:
            connection._prepare_cursor = followed

    def last_executed_query(cursor: Any, sql: Any, params: Any) -> Any:
        # `connection.queries` shows the application's statement, without the column that we had it return.
        return connection.ops.compose_sql(sql, params) if isinstance(cursor, Altered) else last(cursor, sql, params)

    if connection.vendor == "postgresql":
        last, connection.ops.last_executed_query = connection.ops.last_executed_query, last_executed_query
    if is_pooled and not isinstance(connection, pools.Pooled):  # a copy of a connection has its class
        connection.__class__ = _mixed(pools.Pooled, connection.__class__)
    connection.init_connection_state = init_connection_state
    connection._commit = lambda: connection._seawall.commit(commit)  # `atomic` runs the on_commit hooks after this
    connection._rollback = functools.partial(ending, connection._rollback)
    connection._close = functools.partial(ending, connection._close, closes=True)
    connection._set_autocommit = set_autocommit
    connection._prepare_cursor = prepare_cursor


@functools.lru_cache(64)
def _mixed(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})


def _driver_method(name: str, passing: Callable[..., Any]) -> property:
    """One of a driver's own ways to run SQL, which Django passes on untouched. Each driver has only some of them."""

    def get(wrapper: _Cursor) -> Callable[..., Any]:
        found = getattr(super(_Cursor, wrapper), name, None) or getattr(wrapper.cursor, name)
        return functools.partial(passing, wrapper, found)

    return property(get)


def _call(wrapper: _Cursor, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with (tracker := wrapper._begin_statement()).unseen():
        result = method(*args, **kwargs)
        if tracker.link.dialect == "mysql" and not hasattr(wrapper.cursor, "stored_results"):  # Connector/Python waits
            with wrapper.db.wrap_database_errors:
                wrapper.cursor = Finished(tracker.link, wrapper.cursor)
        return result


@contextlib.contextmanager
def _copy(wrapper: _Cursor, method: Callable[..., Any], /, statement: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    tracker = wrapper._begin_statement()
    with tracker.unseen(_text(statement, tracker)), method(statement, *args, **kwargs) as stream:
        yield stream


def _copy_expert(wrapper: _Cursor, method: Callable[..., Any], /, sql: Any, *args: Any, **kwargs: Any) -> Any:
    tracker = wrapper._begin_statement()
    with tracker.unseen(_text(sql, tracker)):
        return method(sql, *args, **kwargs)


def _copy_table(
    direction: str, wrapper: _Cursor, method: Callable[..., Any], /, file: Any, table: str, *args: Any, **kwargs: Any
) -> Any:
    """psycopg2's `copy_from` and `copy_to`."""
    with wrapper._begin_statement().unseen(f"COPY {quoted(table, 'postgresql')} {direction}"):
        return method(file, table, *args, **kwargs)


def _stream(wrapper: _Cursor, method: Callable[..., Any], /, query: Any, params: Any = None, **kwargs: Any) -> Any:
    tracker = wrapper._begin_statement()
    with contextlib.nullcontext() if tracker.reads(_text(query, tracker), params) else tracker.unseen():
        yield from method(query, params, **kwargs)


def _text(sql: Any, tracker: Tracker) -> str:
    """Drivers also take bytes, and psycopg takes composed statements."""
    if hasattr(sql, "as_string"):
        return str(sql.as_string(tracker.link.driver))
    return sql.decode(errors="replace") if isinstance(sql, bytes) else str.__str__(sql) if isinstance(sql, str) else ""


class _Cursor(_Wrapper):  # type: ignore[misc,unused-ignore]
    """It sits below the `execute_wrappers`, as those may change a statement, repeat it or leave it out."""

    callproc, executescript = _driver_method("callproc", _call), _driver_method("executescript", _call)
    copy_from = _driver_method("copy_from", functools.partial(_copy_table, "FROM STDIN"))
    copy_to = _driver_method("copy_to", functools.partial(_copy_table, "TO STDOUT"))
    copy_expert = _driver_method("copy_expert", _copy_expert)
    copy, stream = _driver_method("copy", _copy), _driver_method("stream", _stream)
    cursor: Any

    def _execute(self, sql: Any, params: Any, *_: object) -> Any:
        return self._track(super()._execute, sql, params, many=False)

    def _executemany(self, sql: Any, param_list: Any, *_: object) -> Any:
        return self._track(super()._executemany, sql, param_list, many=True)

    def _track(self, execute: Callable[[Any, Any], Any], sql: Any, parameters: Any, *, many: bool) -> Any:
        database, tracker = self.db, self._begin_statement(sql)
        if database.needs_rollback:
            return execute(sql, parameters)  # which refuses it
        try:
            text = sql if type(sql) is str else _text(sql, tracker)
            results = []
            if tracker.reads(None if many else text, parameters, not getattr(self.cursor, "name", None)):
                self._reading(tracker)
                if tracker.awaits_rows is None:
                    return execute(sql, parameters)
                replay: Replay | None = tracker.read(self.cursor, lambda: results.append(execute(sql, parameters)))
            else:
                sets = list(parameters) if many else [parameters]

                def run() -> None:
                    results.append(execute(sql, sets if many else parameters))

                def run_instead(other: str, values: Any) -> None:
                    results.append(super(_Cursor, self)._execute(other, values))

                replay = tracker.execute(Statement(text, sets, self.cursor, run, run_instead if text is sql else None))
        except database.Database.Error:  # from a statement of our own
            with database.wrap_database_errors:
                raise
        if replay is None:
            return results[0]
        self.cursor = replay
        return replay if results[0] is replay.spent else results[0]

    def _begin_statement(self, sql: object = None) -> Tracker:
        """Forget the last statement's results."""
        self.cursor = unwrapped(self.cursor)
        return self.db._seawall  # type: ignore[no-any-return]

    def _reading(self, tracker: Tracker) -> None:
        pass


class _PooledCursor(pools.PooledCursor, _Cursor):
    pass


class _SQLiteCursor(_Cursor):
    """While any query has rows left, SQLite shows the whole connection that query's snapshot."""

    def _track(self, *args: Any, **kwargs: Any) -> Any:
        self._release_snapshot()
        return super()._track(*args, **kwargs)

    def _reading(self, tracker: Tracker) -> None:
        self.cursor.hold = _Hold(tracker)  # on the driver's cursor, which `execute` returns and which may outlive us

    def _release_snapshot(self) -> None:
        unwrapped(self.cursor).hold = None

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        self._release_snapshot()

    def fetchall(self) -> Any:
        rows = self.__getattr__("fetchall")()
        self._release_snapshot()
        return rows

    def close(self) -> None:
        self.cursor.close()
        self._release_snapshot()


class _Hold:
    def __init__(self, tracker: Tracker) -> None:
        self._release = tracker.hold()

    def __del__(self) -> None:
        self._release()
