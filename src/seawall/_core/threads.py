"""The places where work leaves its thread without its context, wrapped as tracing libraries wrap them.

Tasks, `asyncio.to_thread`, anyio and asgiref copy the whole context. Pools, threads and greenlets do not, so a load
would lose sight of what they read for it. Only Seawall's own variable goes along, and where that is not set, each
wrapper just calls what it wraps.
"""

from __future__ import annotations

import concurrent.futures
import functools
import multiprocessing.pool
import multiprocessing.process
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

Work: TypeAlias = Callable[..., Any]

# Every other way to give a `multiprocessing` pool work goes through one of these.
_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")


class ThreadHooks:
    """`carried(work)` gives the work to run on the other thread. `lost()` is told of work that leaves the process."""

    def __init__(self, variable: ContextVar[Any], carried: Callable[[Work], Work], lost: Callable[[], None]) -> None:
        self._variable = variable
        self._carried = carried
        self._lost = lost
        self._has_gevent = False

    def install(self) -> None:
        self._wrap(threading.Thread, "start", self._start_thread)
        self._wrap(multiprocessing.process.BaseProcess, "start", self._send_away)
        self._wrap(concurrent.futures.ThreadPoolExecutor, "submit", self._submit)
        self._wrap(concurrent.futures.ProcessPoolExecutor, "submit", self._send_away)
        self._wrap(multiprocessing.pool.Pool, "__init__", self._unscoped)
        for name in _POOL_METHODS:
            self._wrap(multiprocessing.pool.Pool, name, self._submit_to_pool)

    def hook_gevent(self) -> None:
        """Once the application has imported it, which may be at any time."""
        if not self._has_gevent and (greenlet := getattr(sys.modules.get("gevent"), "Greenlet", None)) is not None:
            self._has_gevent = True
            greenlet.add_spawn_callback(self._start_greenlet)

    def _wrap(self, owner: type, name: str, instead: Work) -> None:
        plain, scope = getattr(owner, name), self._variable.get

        @functools.wraps(plain)
        def method(*args: Any, **kwargs: Any) -> Any:
            return plain(*args, **kwargs) if scope() is None else instead(plain, *args, **kwargs)

        setattr(owner, name, method)

    def _unscoped(self, plain: Work, /, *args: Any, **kwargs: Any) -> Any:
        """A pool starts its workers on demand. They go on to serve others, so they must inherit nothing."""
        token = self._variable.set(None)
        try:
            return plain(*args, **kwargs)
        finally:
            self._variable.reset(token)

    def _send_away(self, plain: Work, /, *args: Any, **kwargs: Any) -> Any:
        self._lost()
        return self._unscoped(plain, *args, **kwargs)

    def _submit(self, plain: Work, pool: object, work: Work, /, *args: Any, **kwargs: Any) -> Any:
        # From Python 3.14, this kind of thread pool pickles its work for another interpreter.
        if any(cls.__name__ == "InterpreterPoolExecutor" for cls in type(pool).__mro__):
            return self._send_away(plain, pool, work, *args, **kwargs)
        return self._unscoped(plain, pool, self._carried(work), *args, **kwargs)

    def _submit_to_pool(self, plain: Work, pool: object, /, func: Work, *args: Any, **kwargs: Any) -> Any:
        send = self._submit if isinstance(pool, multiprocessing.pool.ThreadPool) else self._send_away
        return send(plain, pool, func, *args, **kwargs)

    def _start_thread(self, plain: Work, thread: threading.Thread) -> None:
        own = thread.run
        if thread.ident is None and (carried := self._carried(own)) is not own:
            attributes = vars(thread)
            was_assigned = "run" in attributes

            def run() -> None:
                # Put back first, or the thread would keep the load and itself alive after its end.
                attributes.update(run=own) if was_assigned else attributes.pop("run", None)
                carried()

            attributes["run"] = run
        self._unscoped(plain, thread)

    def _start_greenlet(self, greenlet: Any) -> None:
        if self._variable.get() is not None:
            greenlet._run = self._carried(greenlet._run)
