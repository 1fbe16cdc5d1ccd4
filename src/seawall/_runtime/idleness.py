"""Which caches of a process may end their threads until their next call.

An idle cache holds no lease, so no writer waits for it, and its next call catches up before it trusts anything. Its
threads only keep it in view of operators. The caches that were used last keep theirs for that, and the others sleep.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from seawall._core.ports import LONGEST_LEASE

STAY_AWAKE = 4
_QUIET = LONGEST_LEASE + 0.5

_turns = count()
_awake: dict[Idleness, int] = {}  # each with the turn of its last use


class Idleness:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._used = now()
        self._uses = 0

    def note_use(self) -> None:
        self._used, _awake[self] = self._now(), next(_turns)

    def may_sleep(self, uses: int) -> bool:
        """`uses` counts the commands that the cache has sent."""
        if uses != self._uses:
            self._uses = uses
            self.note_use()
        if self._now() < self._used + _QUIET:
            return False
        own = _awake.get(self, -1)
        return sum(turn > own for turn in _awake.copy().values()) >= STAY_AWAKE

    def forget(self) -> None:
        _awake.pop(self, None)
