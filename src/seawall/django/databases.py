"""Puts a tracker on each of Django's connections. Async code reaches them too, through the ORM's threads."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.signals import connection_created

from seawall.cache import Cache
from seawall.core.errors import ConfigError
from seawall.core.names import checked
from seawall.django.options import configured
from seawall.orm.link import Link, Replay, dialect_of
from seawall.orm.tracker import Tracker
from seawall.orm.watcher import Options, Watcher
from seawall.outbox import table as outbox
from seawall.outbox.relay import Opener
from seawall.runtime import url
from seawall.wiring import Wiring

# A driver's own ways to run SQL, which Django's cursors pass on without calling `execute_wrappers`.
_SIDE_DOORS = ("callproc", "executescript", "copy_from", "copy_expert")

_watchers: dict[str, Watcher] = {}


def watch(cache: Cache, alias: str, options: Options) -> None:
    vendor = connections[alias].vendor
    if alias in _watchers or vendor == "unknown":  # the stand-in for a project with no database
        return
    try:
        dialect_of(vendor)
    except ConfigError as error:
        raise ImproperlyConfigured(f'{error} Leave {alias!r} out of SEAWALL["DATABASES"].') from None
    _watchers[alias] = Watcher(cache, opener(alias), options)
    _watchers[alias].activate()
    connection_created.connect(_connected)
    if connections[alias].connection is not None:
        _connected(connection=connections[alias])


def invalidate_on_commit(*names: str, using: str = DEFAULT_DB_ALIAS) -> None:
    """Invalidate these names too when the transaction commits, or now if there is none."""
    ready, connection = checked(names, "invalidate_on_commit()"), connections[using]
    if using not in _watchers:
        raise ImproperlyConfigured(f'The database {using!r} is not watched. Add "seawall.django" to INSTALLED_APPS.')
    connection.ensure_connection()
    with connection.wrap_database_errors:
        connection._seawall.tracker.add(ready)


def create_outbox(*, using: str, **_: object) -> None:
    """Before `migrate` does anything, since its own writes need the table."""
    if using in _watchers and _watchers[using].options.outbox:
        connection = connections[using]
        connection.ensure_connection()
        if not outbox.exists(_link(connection)):
            with connection.cursor() as cursor:
                cursor.execute(outbox.definition(dialect_of(connection.vendor)))


def _connected(*, connection: Any, **_: object) -> None:
    if (watcher := _watchers.get(connection.alias)) is not None and not hasattr(connection, "_seawall_aside"):
        _leave_the_site_if_testing(configured().cache)
        if hasattr(connection, "_seawall"):
            connection._seawall.tracker.end()
            connection._seawall.tracker = Tracker(watcher, _link(connection))
        else:
            connection._seawall = _Hooks(connection, Tracker(watcher, _link(connection)))


def _leave_the_site_if_testing(cache: Cache) -> None:
    """Test runners swap the database, and the site must not serve what tests load. Only they give mail an outbox."""
    holder = cache._holder
    if hasattr(sys.modules.get("django.core.mail"), "outbox") and holder.wiring.endpoint is holder.endpoint:
        holder.wiring.close()
        holder.wiring = Wiring(holder.settings, url.parse("memory://"))


def _link(connection: Any) -> Link:
    return Link(
        dialect_of(connection.vendor),
        "format",
        connection.create_cursor,
        lambda: connection.autocommit,
        connection.connection,
    )


def _text(sql: Any, driver: Any) -> str:
    """Drivers also take bytes, and psycopg takes composed statements."""
    if hasattr(sql, "as_string"):
        return str(sql.as_string(driver))
    return sql.decode(errors="replace") if isinstance(sql, bytes) else str.__str__(sql) if isinstance(sql, str) else ""


class _Hooks:
    def __init__(self, connection: Any, tracker: Tracker) -> None:
        self.tracker = tracker
        commit, make, make_debug = connection._commit, connection.make_cursor, connection.make_debug_cursor
        # In front, since `execute_wrapper()` removes the last one when its block ends.
        connection.execute_wrappers.insert(0, self.execute)
        # `atomic` runs the on_commit hooks after this has returned.
        connection._commit = lambda: self.tracker.commit(commit)
        connection._rollback = self._ending(connection._rollback)
        connection._close = self._ending(connection._close)
        connection._set_autocommit = self._switching(connection._set_autocommit)
        kinds = [_guarded(type(each(None))) for each in (make, make_debug)]
        connection.make_cursor = lambda cursor: kinds[0](cursor, connection)
        connection.make_debug_cursor = lambda cursor: kinds[1](cursor, connection)
        if connection.vendor == "sqlite":
            connection.chunked_cursor = self._holding(connection.chunked_cursor)

    def execute(self, execute: Any, sql: Any, parameters: Any, many: bool, context: Mapping[str, Any]) -> Any:
        tracker, wrapper = self.tracker, context["cursor"]
        if type(wrapper.cursor) is Replay:
            wrapper.cursor = wrapper.cursor.spent
        database = wrapper.db
        if database.needs_rollback:
            return execute(sql, parameters, many, context)  # which refuses it
        try:
            text = sql if type(sql) is str else _text(sql, database.connection)
            if tracker.reads(None if many else text, parameters):
                return execute(sql, parameters, many, context)
            sets = list(parameters) if many else [parameters]
            results = []

            def run() -> None:
                results.append(execute(sql, sets if many else parameters, many, context))

            replay = tracker.execute(text, sets, wrapper.cursor, run)
        except database.Database.Error:  # from a statement of our own
            with database.wrap_database_errors:
                raise
        if replay is None:
            return results[0]
        wrapper.cursor = replay
        return replay if results[0] is replay.spent else results[0]

    def _ending(self, action: Callable[[], None]) -> Callable[[], None]:
        def end() -> None:
            try:
                action()
            finally:
                self.tracker.end()

        return end

    def _switching(self, switch: Callable[[bool], None]) -> Callable[[bool], None]:
        """Turning autocommit on commits what is open."""

        def set_autocommit(on: bool) -> None:
            switch(on)
            if on:
                self.tracker.commit()

        return set_autocommit

    def _holding(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """While `iterator()` has rows left, SQLite shows the whole connection that query's snapshot."""

        def chunked_cursor() -> Any:
            cursor = make()
            weakref.finalize(cursor, self.tracker.hold())
            return cursor

        return chunked_cursor


_guarded_kinds: dict[type, type] = {}


def _guarded(kind: type) -> type:
    """A kind of cursor that takes each use of a side door for a statement that is not understood."""
    if kind not in _guarded_kinds:
        doors = {name: _door(kind, name) for name in (*_SIDE_DOORS, "copy")}
        _guarded_kinds[kind] = type(kind.__name__, (kind,), doors)
    return _guarded_kinds[kind]


def _door(kind: type, name: str) -> property:
    def get(wrapper: Any) -> Callable[..., Any]:
        found = getattr(kind, name).__get__(wrapper) if hasattr(kind, name) else getattr(wrapper.cursor, name)
        tracker = wrapper.db._seawall.tracker

        def call(*args: Any, **kwargs: Any) -> Any:
            with tracker.unseen():
                return found(*args, **kwargs)

        @contextlib.contextmanager
        def copy(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with tracker.unseen(), found(*args, **kwargs) as stream:
                yield stream

        return copy if name == "copy" else call

    return property(get)


def opener(alias: str) -> Opener:
    def use(work: Callable[[Link], Any]) -> Any:
        connection = connections.create_connection(alias)
        connection._seawall_aside = True
        try:
            connection.set_autocommit(True)
            return work(_link(connection))
        finally:
            connection.close()

    return use
