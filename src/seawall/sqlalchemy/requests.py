"""Makes a whole request read its own writes, though it runs in many contexts.

The context that writes skips the cache, and so do the tasks and threads that it starts afterwards. Two more routes
reach the rest of the request. The context that opens a session carries a dormant bypass for it, which becomes active
wherever the session is written to. And one that awaits a thread adopts the bypasses that the thread was left with,
which covers FastAPI's `def` dependencies. Neither route leads from one request to another through a common parent.
"""

from __future__ import annotations

import asyncio
import functools
import importlib.util
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token
from typing import Any

from sqlalchemy.ext.asyncio import AsyncConnection

from seawall.ext import BaseCache, Bypass, lasting_bypasses
from seawall.sqlalchemy.engines import tracker_of

# A token can be reset only in the context that made it, and there is no other way to tell contexts apart.
_probe: ContextVar[None] = ContextVar("seawall.probe")


class Writes:
    """Whether a session has uncommitted changes, for all contexts that carry its bypass. Its session calls it."""

    __slots__ = ("__weakref__", "_bypass", "_cache", "_opener")
    _opener: Token[None] | None  # of the context that opened it

    def __init__(self, cache: BaseCache | None) -> None:
        self._cache = cache
        self._open()

    def __del__(self) -> None:
        self._bypass.end()

    def exist(self) -> bool:
        return self._bypass.active

    def begin(self) -> None:
        if self._bypass.ended:
            self._open()
        self._bypass.activate()

    def end(self) -> None:
        self._bypass.deactivate()
        if self._is_opener():
            # A long-lived task may keep one session while it starts requests. Each of those inherits the bypass, and
            # with a new one it skips the cache for one transaction at most.
            self.close()
            self._open()

    def close(self) -> None:
        self._bypass.close()
        self._opener = None

    def _open(self) -> None:
        self._bypass = Bypass(self._cache, lasting=True, active=False)
        self._opener = _probe.set(None)
        self._bypass.carry()

    def _is_opener(self) -> bool:
        if (token := self._opener) is None:
            return False
        try:
            _probe.reset(token)
        except (ValueError, RuntimeError):  # it is another context's, which may be using it just now
            return False
        self._opener = _probe.set(None)
        return True


def follow() -> None:
    asyncio.to_thread = _adopting(asyncio.to_thread)  # type: ignore[assignment]
    if importlib.util.find_spec("anyio") is not None:
        threads: Any = importlib.import_module("anyio.to_thread")
        threads.run_sync = _adopting(threads.run_sync)
    start = AsyncConnection.start

    @functools.wraps(start)
    async def start_and_expect(connection: AsyncConnection, *args: Any, **kwargs: Any) -> AsyncConnection:
        await start(connection, *args, **kwargs)
        if (tracker := tracker_of(connection._proxied)) is not None:
            tracker.expect_writes()
        return connection

    AsyncConnection.start = start_and_expect  # type: ignore[method-assign,assignment]


def _adopting(to_thread: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(to_thread)
    async def run(*given: Any, **options: Any) -> Any:
        func, *rest = given or [options.pop("func", None)]
        left: list[Bypass] = []

        def work(*args: Any, **kwargs: Any) -> Any:
            try:
                return func(*args, **kwargs)
            finally:
                left.extend(lasting_bypasses())

        try:
            return await to_thread(work, *rest, **options)
        finally:
            for bypass in left:
                bypass.carry()

    return run
