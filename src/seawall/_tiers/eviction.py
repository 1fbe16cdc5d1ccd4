"""S3-FIFO (Yang and others, SOSP 2023), weighted by size.

New entries wait in a small queue, and only those that are hit there reach the main one, so a scan cannot flush
it. A hit only raises `entry.hits`; all reordering happens when room is needed.

The paper fixes the small queue at a tenth. Here it follows the workload: when a key returns just after it was
evicted, a little more room in its queue would have made a hit, so that queue gets it.
"""

from collections import OrderedDict
from collections.abc import Iterator

from seawall._tiers.local_entry import LocalEntry

_LEAST_SHARE, _FIRST_SHARE, _MOST_SHARE = 0.05, 0.1, 0.9
_JUST_AFTER = 0.15  # evictions, as a share of the entries
_MOST_CREDIT = 3
_MOST_SPARED = 1000  # per eviction, so that a queue full of popular entries cannot hold a caller up


class S3Fifo:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._small: OrderedDict[LocalEntry, None] = OrderedDict()
        self._small_size = 0
        self._main: OrderedDict[LocalEntry, None] = OrderedDict()
        self._small_share = _FIRST_SHARE
        self._small_evictions = 0
        # Hashes of keys that left lately, each with the count of evictions then, or 0 if it left for another reason.
        self._ghosts: OrderedDict[int, int] = OrderedDict()
        self._main_ghosts: OrderedDict[int, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._main) + len(self._small)

    def __contains__(self, entry: LocalEntry) -> bool:
        return entry in self._main or entry in self._small

    def add(self, entry: LocalEntry) -> None:
        self.size += entry.size
        hashed = hash(entry.key)
        if (left := self._ghosts.pop(hashed, None)) is not None:
            if left and self._small_evictions - left < len(self) * _JUST_AFTER:
                self._small_share = min(self._small_share + entry.size / self.capacity, _MOST_SHARE)
            self._main[entry] = None
        else:
            if self._main_ghosts.pop(hashed, None) is not None:
                self._small_share = max(self._small_share - entry.size / self.capacity, _LEAST_SHARE)
            self._small[entry] = None
            self._small_size += entry.size

    def remove(self, entry: LocalEntry, *, remember: bool = True) -> None:
        """With `remember`, a key that comes back soon keeps its standing, be it evicted, invalidated or replaced."""
        self.size -= entry.size
        if entry in self._small:
            del self._small[entry]
            self._small_size -= entry.size
        else:
            del self._main[entry]
            remember = remember and entry.hits > entry.spent
        if remember:
            self._add_ghost(self._ghosts, entry, 0, len(self))

    def resize(self, entry: LocalEntry, growth: int) -> None:
        entry.size += growth
        self.size += growth
        if entry in self._small:
            self._small_size += growth

    def victims(self, capacity: int) -> Iterator[LocalEntry]:
        """Entries to remove until the rest fit. The caller removes each before it asks for the next."""
        spared = 0
        while self.size > capacity:
            from_small = self._small_size > capacity * self._small_share or not self._main
            entry = next(iter(self._small if from_small else self._main))
            credit = min(entry.hits - entry.spent, _MOST_CREDIT)
            if credit <= 0 or spared >= _MOST_SPARED:
                if from_small:
                    self._small_evictions += 1
                    self._add_ghost(self._ghosts, entry, self._small_evictions, len(self))
                else:
                    self._add_ghost(self._main_ghosts, entry, 0, len(self) * _JUST_AFTER)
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

    def _add_ghost(self, ghosts: OrderedDict[int, int], entry: LocalEntry, when: int, most: float) -> None:
        ghosts.setdefault(hash(entry.key), when)
        for _ in range(2):
            if len(ghosts) > most + 1:
                ghosts.popitem(last=False)
