"""A coroutine is true, so `if quota.atake(user):` without its `await` would let everyone in."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from operator import attrgetter
from typing import Any, TypeVar, cast

from seawall.ext.toolkit import returns_coroutine

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class _Undecided:
    """Stands for a coroutine, and is neither true nor false. Awaiting it runs no Python code of its own."""

    __slots__ = ("coroutine",)
    coroutine: Any

    __await__, send, throw, close = (
        property(attrgetter(f"coroutine.{name}")) for name in ("__await__", "send", "throw", "close")
    )

    def __bool__(self) -> bool:
        # From Python 3.12, the repr of a task asks this of its coroutine.
        in_asyncio = sys._getframe(1).f_globals.get("__package__") == "asyncio"
        if in_asyncio or inspect.getcoroutinestate(self.coroutine) != inspect.CORO_CREATED:
            return True
        name = self.coroutine.__name__
        raise TypeError(f"{name}() has no result until it is awaited. Add `await`, or call {name[1:]}().")

    def __getattr__(self, name: str) -> Any:
        """Tasks and debuggers read its name and its frame."""
        return getattr(self.coroutine, name)


def needs_await(method: F) -> F:
    """For an `async def` whose result is used as a condition."""

    @returns_coroutine
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> _Undecided:
        pending = _Undecided()
        pending.coroutine = method(*args, **kwargs)
        return pending

    return cast(F, call)
