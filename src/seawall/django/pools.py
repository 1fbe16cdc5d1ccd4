"""Gives a connection back to Django's pool while its commit waits for a slow reader. See `orm.pins`.

Django takes another when it next needs one, as it does for each request.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from django.db import transaction
from django.db.models.sql.compiler import SQLDeleteCompiler, SQLInsertCompiler, SQLUpdateCompiler

from seawall.orm.commits import Commit, confirm_all
from seawall.orm.link import Link
from seawall.orm.pins import Pins

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper as _Database
    from django.db.backends.utils import CursorWrapper as _Cursor
else:
    _Database = _Cursor = object

_TRUSTED = ("django.db.", "seawall.")


def is_pooled(connection: Any) -> bool:
    return connection.vendor == "postgresql" and bool(connection.settings_dict["OPTIONS"].get("pool"))


class Pooled(_Database):  # type: ignore[misc,unused-ignore]
    """Mixed into the class of a connection that has a pool."""

    _seawall_pins = Pins()  # replaced as it connects
    _seawall_is_given_back = False
    _seawall_commits: list[Commit] | None = None  # while waits are put off
    run_on_commit: list[Any]

    @property
    def connection(self) -> Any:
        if self._seawall_is_given_back:
            self._seawall_is_given_back = False
            self.ensure_connection()
        self._seawall_pins.note_access(_TRUSTED)
        return vars(self)["connection"]

    @connection.setter
    def connection(self, driver: Any) -> None:
        self.__dict__["connection"], self._seawall_is_given_back = driver, False

    def _seawall_connected(self) -> None:
        """What has happened so far happens to each connection."""
        self._seawall_pins = Pins()

    def close(self) -> None:
        self._seawall_is_given_back = False
        super().close()

    def close_if_unusable_or_obsolete(self) -> None:
        self._seawall_is_given_back = False
        super().close_if_unusable_or_obsolete()

    def run_and_clear_commit_hooks(self) -> None:
        """They may start work elsewhere, so the wait comes before them."""
        self.run_commit_hooks_on_set_autocommit_on = False  # or a hook that connects again would end up here
        if self._seawall_commits is not None:
            hooks, self.run_on_commit = self.run_on_commit, []
            self._seawall_confirm()
            self.run_on_commit = hooks
        super().run_and_clear_commit_hooks()

    def _seawall_confirm(self) -> None:
        commits, self._seawall_commits, self._seawall.confirm_later = self._seawall_commits, None, None
        if commits:
            confirm_all(commits, self._seawall_give_back)

    def _seawall_give_back(self) -> list[Link]:
        """Returns the connection if it is pinned."""
        if vars(self)["connection"] is None:
            return []
        tracker = self._seawall
        if not self.settings_dict["AUTOCOMMIT"] or tracker.is_open() or self._seawall_pins.handover(tracker) is None:
            return [tracker.link]
        self.close()  # PostgreSQL's handover has no statements
        self._seawall_is_given_back = True
        return []


class PooledCursor(_Cursor):  # type: ignore[misc,unused-ignore]
    """Mixed into the class of such a connection's cursors."""

    def _seawall_opened(self) -> None:
        self.db._seawall_pins.note_cursor(self)

    @property
    def cursor(self) -> Any:
        self.db._seawall_pins.note_access(_TRUSTED)
        return vars(self)["cursor"]

    @cursor.setter
    def cursor(self, cursor: Any) -> None:
        self.__dict__["cursor"] = cursor

    @property
    def connection(self) -> Any:
        self.db._seawall_pins.pin()
        return self.cursor.connection

    def _begin_statement(self, sql: object = None) -> Any:
        database, tracker = self.db, super()._begin_statement(sql)
        tracker.confirm_later = database._seawall_commits  # it is a new one if Django has just connected
        database._seawall_pins.note_statement(sql if isinstance(sql, str) else "")
        return tracker

    def close(self) -> None:
        self.db._seawall_pins.forget_cursor(self)
        self.cursor.close()


@contextlib.contextmanager
def confirming(connection: Any) -> Iterator[None]:
    """The wait for whatever the block commits comes after it, when Django is done with the connection."""
    if not _is_followed(connection) or connection._seawall_commits is not None:
        yield
        return
    connection._seawall_commits = connection._seawall.confirm_later = []
    try:
        yield
    finally:
        connection._seawall_confirm()


def _is_followed(connection: Any) -> bool:
    return isinstance(connection, Pooled) and "_seawall" in vars(connection)


@functools.cache
def follow() -> None:
    leave = transaction.Atomic.__exit__

    @functools.wraps(leave)
    def leave_and_confirm(block: Any, *failure: Any) -> Any:
        with confirming(transaction.get_connection(block.using)):
            return leave(block, *failure)

    transaction.Atomic.__exit__ = leave_and_confirm
    for compiler in SQLInsertCompiler, SQLUpdateCompiler, SQLDeleteCompiler:
        compiler.execute_sql = _confirming_writes(compiler)


def _confirming_writes(cls: Any) -> Callable[..., Any]:
    own = vars(cls).get("execute_sql")

    def execute_sql(compiler: Any, *args: Any, **kwargs: Any) -> Any:
        # An inherited one is looked up each time, as other libraries may yet wrap it.
        execute = super(cls, compiler).execute_sql if own is None else functools.partial(own, compiler)
        if "_seawall" not in vars(connection := compiler.connection) and is_pooled(connection):
            connection.ensure_connection()  # it is followed from its first connection on
        with confirming(connection):
            return execute(*args, **kwargs)

    return execute_sql
