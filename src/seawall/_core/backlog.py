"""Invalidations that have not reached Redis yet. All access is under the engine's lock."""

from collections import deque
from collections.abc import Sequence
from itertools import count, islice

from seawall._keys.names import EVERYTHING

MOST_QUEUED = 100_000
# Sentinel lets a deposed primary take writes for about ten seconds.
_RECENT = 15.0


class Backlog:
    def __init__(self) -> None:
        # The number tells a name that was queued again during its delivery from the one that was delivered.
        self.names: dict[str, int] = {}
        self._numbers = count()
        self._recent: deque[tuple[float, Sequence[str]]] = deque()
        self._recent_names = 0

    def add(self, names: Sequence[str]) -> None:
        number = next(self._numbers)
        if EVERYTHING in self.names or EVERYTHING in names or len(self.names) + len(names) > MOST_QUEUED:
            self.names = {EVERYTHING: number}
        else:
            self.names.update(dict.fromkeys(names, number))

    def first(self, most: int) -> dict[str, int]:
        return dict(islice(self.names.items(), most))

    def delivered(self, names: dict[str, int]) -> None:
        for name, number in names.items():
            if self.names.get(name) == number:
                del self.names[name]

    def note_sent(self, names: Sequence[str], now: float) -> None:
        recent = self._recent
        while recent and recent[0][0] < now - _RECENT:
            self._recent_names -= len(recent.popleft()[1])
        if self._recent_names > MOST_QUEUED:
            recent.clear()
            self._recent_names, names = 0, [EVERYTHING]
        recent.append((now, names))
        self._recent_names += len(names)

    def repeat_recent(self, now: float) -> None:
        """Queue what we sent lately: it may have gone to a primary that was already deposed."""
        for sent, names in self._recent:
            if sent >= now - _RECENT:
                self.add(names)
