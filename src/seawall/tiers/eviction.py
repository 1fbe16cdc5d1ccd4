"""S3-FIFO (Yang and others, SOSP 2023), weighted by size.

New entries wait in a small queue, and only those that are hit there reach the main one, so a scan cannot flush
it. A hit only raises `entry.hits`; all reordering happens when room is needed.
"""

from collections import OrderedDict
from collections.abc import Iterator

from seawall.core.entry import Entry

_SMALL_SHARE = 0.1
_MOST_CREDIT = 3
_MOST_SPARED = 1000  # per eviction, so that a queue full of popular entries cannot hold a caller up


class S3Fifo:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._small: OrderedDict[Entry, None] = OrderedDict()
        self._small_size = 0
        self._main: OrderedDict[Entry, None] = OrderedDict()
        self._ghosts: OrderedDict[int, None] = OrderedDict()  # hashes of keys that left lately

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._main or entry in self._small

    def add(self, entry: Entry) -> None:
        self.size += entry.size
        if (ghost := hash(entry.key)) in self._ghosts:
            del self._ghosts[ghost]
            self._main[entry] = None
        else:
            self._small[entry] = None
            self._small_size += entry.size

    def remove(self, entry: Entry) -> None:
        """A key that comes back soon keeps its standing, whether it was evicted, invalidated or replaced."""
        self.size -= entry.size
        if entry in self._small:
            del self._small[entry]
            self._small_size -= entry.size
            self._haunt(entry)
        else:
            del self._main[entry]
            if entry.hits > entry.spent:
                self._haunt(entry)

    def resize(self, entry: Entry, growth: int) -> None:
        entry.size += growth
        self.size += growth
        if entry in self._small:
            self._small_size += growth

    def victims(self, capacity: int) -> Iterator[Entry]:
        """Entries to remove until the rest fit. The caller removes each before it asks for the next."""
        spared = 0
        while self.size > capacity:
            from_small = self._small_size > capacity * _SMALL_SHARE or not self._main
            entry = next(iter(self._small if from_small else self._main))
            credit = min(entry.hits - entry.spent, _MOST_CREDIT)
            if credit <= 0 or spared >= _MOST_SPARED:
                yield entry
                continue
            spared += 1
            if from_small:
                del self._small[entry]
                self._small_size -= entry.size
                self._main[entry] = None
                entry.spent = entry.hits
            else:
                self._main.move_to_end(entry)
                entry.spent = entry.hits - credit + 1

    def _haunt(self, entry: Entry) -> None:
        self._ghosts[hash(entry.key)] = None
        for _ in range(2):
            if len(self._ghosts) > len(self._main) + len(self._small) + 1:
                self._ghosts.popitem(last=False)
