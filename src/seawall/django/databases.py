"""Which of the project's databases are watched, and by what."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from seawall.django import hooks, pools
from seawall.django.options import configured, is_replica
from seawall.django.runners import is_testing
from seawall.errors import ConfigError
from seawall.orm import named_rows
from seawall.orm.link import Link, dialect_of
from seawall.orm.named_rows import Rows
from seawall.orm.watcher import DatabaseWatcher
from seawall.outbox import table as outbox
from seawall.outbox.relay import Opener

_watchers: dict[str, DatabaseWatcher] = {}


def watcher_of(alias: str) -> DatabaseWatcher | None:
    """None for an alias that is left out. It is made on demand, as a project may add an alias for each tenant."""
    if alias in _watchers:
        return _watchers[alias]
    setting = configured()
    if alias not in connections.settings or (setting.aliases is not None and alias not in setting.aliases):
        return None
    connection, options = connections[alias], setting.options
    if connection.vendor == "unknown":  # the stand-in for a project with no database
        return None
    try:
        dialect_of(connection.vendor)
    except ConfigError as error:
        raise ImproperlyConfigured(f'{error} Leave {alias!r} out of SEAWALL["DATABASES"].') from None
    if is_testing() or is_replica(connection.settings_dict):  # a replica's outbox is its primary's
        options = replace(options, relay=False)
    watcher = DatabaseWatcher(setting.cache, opener(alias), options)
    if _watchers.setdefault(alias, watcher) is watcher:
        hooks.follow_connects()
        if pools.is_pooled(connection):
            pools.follow()
        watcher.activate()
    return _watchers[alias]


def connected(*, connection: Any, **_: object) -> None:
    if hasattr(connection, "_seawall_aside"):
        return
    if (watcher := watcher_of(connection.alias)) is None:
        hooks.notice(connection)
    else:
        hooks.track(connection, watcher)


def stop_relays() -> None:
    for watcher in list(_watchers.values()):
        watcher.stop_starting_relays()


def invalidate_on_commit(*names: str | Rows, using: str = DEFAULT_DB_ALIAS) -> None:
    """Invalidate these names too when the transaction commits, or now if there is none."""
    ready, connection = named_rows.checked(names, "invalidate_on_commit()"), connections[using]
    if watcher_of(using) is None:
        raise ImproperlyConfigured(f'The database {using!r} is not watched. Add it to SEAWALL["DATABASES"].')
    connection.ensure_connection()
    with connection.wrap_database_errors, pools.confirming(connection):
        connection._seawall.add(ready)


def create_outbox(*, using: str, **_: object) -> None:
    """Before `migrate` does anything, since its own writes need the table."""
    if (watcher := watcher_of(using)) is not None and watcher.options.outbox:
        connection = connections[using]
        connection.ensure_connection()
        if not outbox.exists(hooks.link(connection)):
            with connection.cursor() as cursor:
                cursor.execute(outbox.definition(dialect_of(connection.vendor)))


def opener(alias: str) -> Opener:
    def use(work: Callable[[Link], Any]) -> Any:
        connection = connections.create_connection(alias)
        connection._seawall_aside = True
        # A relay keeps its connection for good, so that must not be one of the pool's.
        options = {name: value for name, value in connection.settings_dict["OPTIONS"].items() if name != "pool"}
        connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
        try:
            connection.set_autocommit(True)
            return work(hooks.link(connection))
        finally:
            connection.close()

    return use
