"""Alembic's `env.py` usually makes an engine of its own. If that leads to a watched database, it is watched too."""

from __future__ import annotations

import sys
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from sqlalchemy import Engine

from seawall.orm.watcher import DatabaseWatcher
from seawall.sqlalchemy import engines

# Only its keys are used. Unlike a WeakSet, it can list them while another thread adds one.
_watched: weakref.WeakKeyDictionary[Engine, None] = weakref.WeakKeyDictionary()


def follow(engine: Engine) -> None:
    _watched[engine] = None
    engines.on_unwatched.add(_watch_migration)


def is_running() -> bool:
    return "alembic" in sys.modules and bool(_proxy("alembic.context") or _proxy("alembic.op"))


def _proxy(module: str) -> Any:
    """Alembic sets these for as long as it migrates."""
    return getattr(sys.modules.get(module), "_proxy", None)


def _watch_migration(dialect: object) -> None:
    operations = _proxy("alembic.op")
    if operations is None or getattr(connection := operations.get_bind(), "dialect", None) is not dialect:
        return
    for ref in reversed(_watched.keyrefs()):  # a later application replaces an earlier one, as in tests
        if (known := ref()) is not None and _database(known) == _database(engine := connection.engine):
            watcher = vars(known.dialect)["_seawall"]
            options = replace(watcher.options, outbox=False, relay=False)  # the outbox may not exist yet
            engines.follow(engine, DatabaseWatcher(watcher.cache, engines.opener(engine), options), is_provisional=True)
            return


def _database(engine: Engine) -> tuple[object, ...]:
    """Migrations often have another driver, user or host, as past a pooler. Watching one too many does no harm."""
    name = engine.url.database
    if name and engine.dialect.name == "sqlite":  # the same file may be reached from another folder
        name = Path(name.removeprefix("file:")).resolve().name
    return engine.dialect.name.replace("mariadb", "mysql"), name
