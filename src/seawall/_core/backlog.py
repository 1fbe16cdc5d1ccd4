"""Invalidations that have not reached Redis yet. Changes are made under the engine's lock."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, islice

from seawall._core.ledger import Moment
from seawall._keys.names import EVERYTHING, HIDING

MOST_QUEUED = 100_000
# Sentinel lets a deposed primary take writes for about ten seconds.
_RECENT = 15.0


class Backlog:
    def __init__(self) -> None:
        # The number tells a name that was queued again during its delivery from the one that was delivered.
        self.names: dict[str, int] = {}
        self.last_delivery = -math.inf
        self.last_unconfirmed = -math.inf  # when Redis last took an invalidation for which we did not wait
        self._numbers = count()
        self._recent: deque[tuple[float, Sequence[str]]] = deque()
        self._recent_names = 0

    def add(self, names: Sequence[str]) -> None:
        number = next(self._numbers)
        if EVERYTHING in self.names or EVERYTHING in names or len(self.names) + len(names) > MOST_QUEUED:
            self.names = {EVERYTHING: number}
        else:
            self.names.update(dict.fromkeys(names, number))

    def first(self, most: int, is_reachable: Callable[[str], bool]) -> dict[str, int]:
        return dict(islice((item for item in self.names.items() if is_reachable(item[0])), most))

    def has_any(self, names: Sequence[str]) -> bool:
        queued = self.names
        # A hidden name is voided through a twin, which is worked out only on delivery.
        return bool(queued) and (EVERYTHING in queued or any(n in queued or n.startswith(HIDING) for n in names))

    def voids(self, names: Sequence[str], asked: Moment) -> bool:
        """Whether Redis, which was asked after that moment, may have lacked an invalidation of ours for these names."""
        return self.has_any(names) or (self.last_delivery >= asked.time and asked.changed(names))

    def delivered(self, names: dict[str, int], now: float) -> None:
        self.last_delivery = now
        for name, number in names.items():
            if self.names.get(name) == number:
                del self.names[name]

    def note_unconfirmed(self, now: float) -> None:
        self.last_unconfirmed = now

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
