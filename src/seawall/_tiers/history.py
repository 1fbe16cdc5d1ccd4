"""For each name, the last position of the host's inbox at which it may have been invalidated.

The ledger forgets all but recent names and starts empty. The host tier has to judge entries that are far older,
some from before this process began, so this keeps one position per hash bucket: a fixed size, and a collision can
only cause a miss. Changes are made under the engine's lock.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

from seawall._keys.names import EVERYTHING

_BUCKETS = 1 << 18


class History:
    def __init__(self) -> None:
        self.floor = 0  # nothing is known of the positions up to this one
        self.exhausted = False  # the host's inbox has nothing to add below the floor
        self._last = array("q", [0]) * _BUCKETS

    def restart(self, position: int) -> None:
        # Old buckets stay: a new epoch starts past them, and if Redis's clock went back they only cause misses.
        self.floor, self.exhausted = position, False

    def record(self, position: int, names: Sequence[str]) -> None:
        if EVERYTHING in names:
            self.floor, self.exhausted = position, True
        last = self._last
        for name in names:
            bucket = hash(name) % _BUCKETS
            last[bucket] = max(last[bucket], position)

    def record_earlier(self, position: int, names: Sequence[str]) -> bool:
        """Add the notice that ends at the floor. False if this is not it."""
        if self.exhausted or position != self.floor or not names:
            return False
        self.record(position, names)
        if not self.exhausted:
            self.floor -= len(names)
        return True

    def note_end(self, floor: int) -> None:
        """The inbox was asked for what lies below this floor. If that did not lower it, it has no more."""
        self.exhausted |= self.floor == floor

    def changed(self, names: Iterable[str], since: int) -> bool:
        last = self._last
        for name in names:
            if last[hash(name) % _BUCKETS] > since:
                return True
        return since < self.floor
