"""Whether anyone is left who could release a lock. If not, its lease must not be renewed.

The end of the thread or task that took a lock proves nothing by itself: it may have handed the lock on, as FastAPI
does when it enters a dependency on one worker thread and leaves it on another. So what counts is the means of release.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Sentinel:
    """Only a thread-local refers to it, so it is freed when its thread ends, or under gevent its greenlet."""


class _PerThread(threading.local):
    exit: weakref.ref[MethodType] | None = None  # what the latest `with` statement looked up

    def __init__(self) -> None:
        self.sentinel = _Sentinel()


_thread = _PerThread()


class _TrackedExit:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            forget_block()
            return self._function
        method = MethodType(self._function, instance)
        _thread.exit = weakref.ref(method)
        return method


def tracks_block(method: F) -> F:
    """For `__exit__` and `__aexit__`.

    A `with` statement looks that method up just before it enters, and keeps the result until the block ends. So the
    bound method lives exactly as long as the block, even if a signal handler's exception stops it from being called.
    """
    return cast(F, _TrackedExit(method))


def entering_block(manager: object) -> weakref.ref[MethodType] | None:
    """For `__enter__`: a reference that dies with the block. None if the caller is no `with` statement."""
    block, _thread.exit = _thread.exit, None
    method = None if block is None else block()
    return block if method is not None and method.__self__ is manager else None


def forget_block() -> None:
    _thread.exit = None


class Holder:
    """The calling thread or task, the `handle` that it is given, and the `with` block that it is entering, if any."""

    __slots__ = ("_block", "_handle", "_references", "_task", "_thread")

    def __init__(self, handle: object, block: weakref.ref[MethodType] | None) -> None:
        task = None if asyncio._get_running_loop() is None else asyncio.current_task()
        self._task = None if task is None else weakref.ref(task)
        self._thread = weakref.ref(_thread.sentinel)
        self._handle = weakref.ref(handle)
        self._block = block
        self._references = 0

    def is_gone(self) -> bool:
        task = None if self._task is None else self._task()
        is_stranded = task is not None and not task.done() and task.get_loop().is_closed()
        if self._block is not None:
            return is_stranded or self.has_left_block()
        has_ended = self._thread() is None if self._task is None else task is None or task.done()
        return is_stranded or (has_ended and not self._was_handed_on())

    def has_left_block(self) -> bool:
        return self._block is not None and self._block() is None

    def _was_handed_on(self) -> bool:
        """Whether anything has the handle, apart from finished frames, which a kept exception's traceback holds."""
        if (handle := self._handle()) is None:
            return False
        references = sys.getrefcount(handle) - 2  # without our variable and the argument
        if references == self._references:
            return True  # the search below walks the whole heap, so it is not repeated
        # The collector sees into a frame only once that has finished.
        frames = [referrer for referrer in gc.get_referrers(handle) if type(referrer) is FrameType]
        if references == list(map(id, gc.get_referents(*frames))).count(id(handle)):
            return False
        self._references = references
        return True
