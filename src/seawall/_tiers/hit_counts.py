"""Collecting the counts of local hits, which only raise their entry's `hits` and tell nobody.

The entries that were ever hit stand in a list. Finding those with new hits runs at the speed of C, a slice at a time,
so the engine's lock is never held for long. In a list too long to read several times a second, the entries that a
sample of calls lands on are read first.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import compress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from seawall._tiers.local_entry import LocalEntry

_SLICE = 512
_MOST_FAVOURED = 512
_READING = 0.003  # seconds of CPU in each round of maintenance, so about 1% of a core at most
_SAMPLES = 16
_VACANT: Any = SimpleNamespace(hits=0)
_hits = attrgetter("hits")


class HitCounts:
    """Only the methods that collect take the lock themselves."""

    def __init__(self, lock: AbstractContextManager[Any], tell: Callable[[LocalEntry, int], None]) -> None:
        self._lock = lock
        self._tell = tell  # called under the lock with an entry and its new hits
        self._entries: list[LocalEntry] = []
        self._counted: list[int] = []
        self._vacant: list[int] = []
        self._next = 0
        self._favoured: dict[int, None] = {}
        self.samples_wanted = 0

    def add(self, kept: LocalEntry) -> None:
        if kept.place >= 0:
            return
        if self._vacant:
            place = self._vacant.pop()
            self._entries[place] = kept
        else:
            place = len(self._entries)
            self._counted += (0,)  # not `append`: a signal's handler can raise after any call
            self._entries += (kept,)
        kept.place = place

    def remove(self, kept: LocalEntry) -> None:
        place = kept.place
        self._count(place)
        self._entries[place], self._counted[place], kept.place = _VACANT, 0, -1
        self._vacant.append(place)

    def total(self, kept: LocalEntry) -> int:
        """All the hits that it has had."""
        return kept.hits + (self._counted[kept.place] if kept.place >= 0 else 0)

    def sample(self, kept: LocalEntry) -> None:
        """A call has landed on this entry, which is therefore likely to be a hot one."""
        self.samples_wanted -= 1
        if (place := kept.place) >= 0 and len(self._favoured) < _MOST_FAVOURED:
            self._favoured[place] = None

    def collect_all(self) -> None:
        for start in range(0, len(self._entries), _SLICE):
            self._read(start)

    def collect_some(self) -> None:
        """Go on from the last time, for a bounded share of this thread's CPU time."""
        deadline = time.thread_time() + _READING
        favoured, self._favoured, self.samples_wanted = self._favoured, {}, 0
        for place in list(favoured):
            with self._lock:
                if self._count(place) > 20:  # it stays while it is busy
                    self._favoured[place] = None
        for _ in range(0, len(self._entries), _SLICE):
            if time.thread_time() > deadline:
                self.samples_wanted = _SAMPLES
                return
            self._read(self._next)
            self._next = self._next + _SLICE if self._next + _SLICE < len(self._entries) else 0

    def _read(self, start: int) -> None:
        stop = start + _SLICE
        with self._lock:
            for place in compress(range(start, stop), map(_hits, self._entries[start:stop])):
                self._count(place)

    def _count(self, place: int) -> int:
        kept = self._entries[place]
        if new := kept.hits:
            # An int up to 256 is shared, which spares the next hit an allocation and a miss in the CPU's cache.
            kept.hits -= new
            kept.spent -= new  # eviction goes by the difference
            self._counted[place] += new
            kept.index.counts.local_hits += new
            self._tell(kept, new)
        return new
