"""The moments by which transactions and ORM objects are dated."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

from seawall.errors import RedisError
from seawall.ext import Moment, Process, running_load
from seawall.ext.toolkit import Steps
from seawall.orm.schema import ANY_WRITE

_RECENT = 0.2  # seconds; a process that is serving hits hears from Redis more often than this anyway


class Moments:
    """A load that is dated back to a moment is refused if a row changed after the process last heard from Redis.

    So that it is not refused for a commit that was over by then, the process asks for news first in two cases. It may
    have idled and heard nothing. Or it was told of a change to rows that it holds, but nobody is told of the close.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self._due = -math.inf
        self._was_told = False
        process.on_applied(self._on_invalidation)

    @staticmethod
    def of(process: Process) -> Moments:
        return process.state(Moments, Moments)

    def present(self, run: Callable[[Steps[None]], object]) -> Moment:
        """`run` carries out a job, by blocking or on the caller's event loop."""
        process = self._process
        if (now := process.now()) >= self._due and now < process.heard_at + _RECENT:
            self._due = process.heard_at + _RECENT
        # A load has asked the directory as it began.
        if now >= self._due or (self._was_told and running_load() is None):
            self._was_told = False
            if process.has_heard_from_redis:  # all must await its first word, which voids what came before
                self._due = now + _RECENT
            with contextlib.suppress(RedisError):
                run(process.catch_up())
            self._due = process.now() + _RECENT
        return process.moment()

    def note_close(self) -> None:
        """The process has closed a change of its own, and the reply was news enough."""
        self._was_told = False

    def _on_invalidation(self, names: Sequence[str]) -> None:
        if any(name.startswith(ANY_WRITE) for name in names):  # as all names of rows do
            self._was_told = True
