"""The blocks of `Engine.begin`. Their commit waits for readers only once the connection is back in the pool."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.util import greenlet_spawn

from seawall.orm.commits import Commit, confirm_all
from seawall.sqlalchemy.engines import tracker_of


def follow() -> None:
    begin, async_begin = Engine.begin, AsyncEngine.begin

    @functools.wraps(begin)
    @contextlib.contextmanager
    def begin_and_confirm(engine: Engine) -> Iterator[Connection]:
        commits: list[Commit] = []
        try:
            with begin(engine) as connection:
                if (tracker := tracker_of(connection)) is not None:
                    tracker.expect_writes()  # see `requests`
                yield connection
                _confirm_later(connection, commits)
        finally:
            confirm_all(commits)

    @functools.wraps(async_begin)
    @contextlib.asynccontextmanager
    async def async_begin_and_confirm(engine: AsyncEngine) -> AsyncIterator[AsyncConnection]:
        commits: list[Commit] = []
        try:
            async with async_begin(engine) as connection:
                yield connection
                _confirm_later(connection._proxied, commits)
        finally:
            if commits:
                await greenlet_spawn(confirm_all, commits)

    Engine.begin = begin_and_confirm  # type: ignore[method-assign,assignment]
    AsyncEngine.begin = async_begin_and_confirm  # type: ignore[method-assign,assignment]


def _confirm_later(connection: Connection, commits: list[Commit]) -> None:
    """Only at the end of the block, since a commit inside it has to be confirmed before it returns."""
    if not (connection.closed or connection.invalidated) and (tracker := tracker_of(connection)) is not None:
        tracker.confirm_later = commits
