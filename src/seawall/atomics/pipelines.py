"""Keeps a blocking Cluster pipeline from sending a command twice.

Whatever its `retry`, redis-py sends such a pipeline's commands again, one by one, if their replies are lost. It has no
option against that, but it takes a connection class. Ours sends nothing more once a pipeline has lost a reply.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import redis

# While a pipeline executes: the errors that its connections have met.
_losses: ContextVar[list[Exception] | None] = ContextVar("seawall.pipeline", default=None)


class _NotSentAgain(redis.RedisError):
    """It is no `ConnectionError`, which would make redis-py take the node for dead."""


class _StopsAfterLoss(redis.Connection):
    def send_command(self, *args: Any, **kwargs: Any) -> None:
        """A pipeline sends its batches packed, so the other nodes still get theirs."""
        if _losses.get():
            raise _NotSentAgain("a reply was lost")
        super().send_command(*args, **kwargs)  # type: ignore[no-untyped-call]

    def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
        with _noting_losses():
            super().send_packed_command(*args, **kwargs)  # type: ignore[no-untyped-call]

    def read_response(self, *args: Any, **kwargs: Any) -> Any:
        with _noting_losses():
            return super().read_response(*args, **kwargs)


@contextlib.contextmanager
def _noting_losses() -> Iterator[None]:
    try:
        yield
    except (redis.ConnectionError, redis.TimeoutError) as error:
        if (losses := _losses.get()) is not None:
            losses.append(error)
        raise


def connection_class(base: type) -> type:
    return type(base.__name__, (_StopsAfterLoss,) if base is redis.Connection else (_StopsAfterLoss, base), {})


def sent_once(pipeline: Any) -> Any:
    """For a pipeline that is no transaction, from a client with our `connection_class`."""

    def execute(raise_on_error: bool = True) -> list[Any]:
        losses: list[Exception] = []
        token = _losses.set(losses)
        try:
            results = type(pipeline).execute(pipeline, raise_on_error)
        except (_NotSentAgain, redis.exceptions.RedisClusterException):
            if not losses:
                raise
            raise losses[0] from None
        finally:
            _losses.reset(token)
        return [losses[0] if isinstance(result, _NotSentAgain) else result for result in results]

    pipeline.execute = execute
    return pipeline
