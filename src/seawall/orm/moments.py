"""The moments by which transactions and ORM objects are dated."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

from seawall.errors import RedisError
from seawall.ext import Moment, Process
from seawall.ext.toolkit import Steps

_RECENT = 0.2  # seconds; a process that is serving hits hears from Redis more often than this anyway


class Moments:
    """A load that is dated back to a moment is refused if a row changed after the process last heard from Redis.

    An idle process hears nothing, so it would refuse the first load of each row that was written while it idled. It
    therefore asks for news first. It has to anyway at its start, as the first word from Redis voids all before it.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self._due = -math.inf

    @staticmethod
    def of(process: Process) -> Moments:
        return process.state(Moments, Moments)

    def present(self, run: Callable[[Steps[None]], object]) -> Moment:
        """`run` carries out a job, by blocking or on the caller's event loop."""
        process = self._process
        if (now := process.now()) >= self._due:
            if now >= process.heard_at + _RECENT:
                if process.has_heard_from_redis:  # one caller is enough, and the others need not wait for it
                    self._due = now + _RECENT
                with contextlib.suppress(RedisError):
                    run(process.catch_up())
                self._due = process.now() + _RECENT
            else:
                self._due = process.heard_at + _RECENT
        return process.moment()
