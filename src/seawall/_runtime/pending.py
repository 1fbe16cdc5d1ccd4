"""The coroutine of an invalidation, which must not be lost even if it never runs."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, TypeVar

from seawall._base.steps import Steps

T = TypeVar("T")


class PendingInvalidation(Coroutine[Any, Any, T]):
    """Closes its job when it is cancelled before its start.

    A plain coroutine cannot: it runs none of its code then, and its traceback keeps the job for as long as anybody
    holds the task.
    """

    def __init__(self, pending: Coroutine[Any, Any, T], job: Steps[T]) -> None:
        self._pending = pending
        self._job = job

    def __await__(self) -> Any:
        return self._pending.__await__()

    def __getattr__(self, name: str) -> Any:
        """Tasks and debuggers read its name and its frame."""
        return getattr(self._pending, name)

    def send(self, value: Any) -> Any:
        return self._pending.send(value)

    def throw(self, *error: Any) -> Any:
        try:
            return self._pending.throw(*error)
        except BaseException:
            self._job.close()
            raise

    def close(self) -> None:
        self._pending.close()
        self._job.close()
