"""Collecting the counts of local hits, which only raise `entry.hits` and tell nobody.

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

from seawall.core.entry import Entry

_SLICE = 512
_MOST_FAVOURED = 512
_VACANT: Any = SimpleNamespace(hits=0)
_hits = attrgetter("hits")


class LocalHits:
    def __init__(self, lock: AbstractContextManager[Any], tell: Callable[[Entry, int, Any], None]) -> None:
        self._lock = lock
        self._tell = tell  # called under the lock with an entry, its new hits and its note
        self._entries: list[Entry] = []
        self._counted: list[int] = []
        self._notes: list[Any] = []
        self._vacant: list[int] = []
        self._next = 0
        self._favoured: dict[int, None] = {}

    def add(self, entry: Entry, note: Any) -> None:
        """Call it under the lock."""
        if entry.place >= 0:
            self._notes[entry.place] = note
        elif self._vacant:
            place = entry.place = self._vacant.pop()
            self._entries[place], self._notes[place] = entry, note
        else:
            place = len(self._entries)
            self._counted += (0,)  # not `append`: a signal's handler can raise after any call
            self._notes += (note,)
            self._entries += (entry,)
            entry.place = place

    def remove(self, entry: Entry) -> None:
        """Call it under the lock."""
        place = entry.place
        self._count(place)
        self._entries[place], self._counted[place], self._notes[place] = _VACANT, 0, None
        entry.place = -1
        self._vacant.append(place)

    def total(self, entry: Entry) -> int:
        """All the hits that it has had. Call it under the lock."""
        return int(entry.hits) + (self._counted[entry.place] if entry.place >= 0 else 0)

    def favour(self, entry: Entry) -> None:
        if (place := entry.place) >= 0 and len(self._favoured) < _MOST_FAVOURED:
            self._favoured[place] = None

    def read_all(self) -> None:
        for start in range(0, len(self._entries), _SLICE):
            self._read(start)

    def read_some(self, budget: float) -> bool:
        """Go on from the last time, for about `budget` seconds of this thread's CPU time. True if that was all."""
        deadline = time.thread_time() + budget
        favoured, self._favoured = self._favoured, {}
        for place in list(favoured):
            with self._lock:
                if self._count(place) > 20:  # it stays while it is busy
                    self._favoured[place] = None
        for _ in range(0, len(self._entries), _SLICE):
            if time.thread_time() > deadline:
                return False
            self._read(self._next)
            self._next = self._next + _SLICE if self._next + _SLICE < len(self._entries) else 0
        return True

    def _read(self, start: int) -> None:
        stop = start + _SLICE
        with self._lock:
            for place in compress(range(start, stop), map(_hits, self._entries[start:stop])):
                self._count(place)

    def _count(self, place: int) -> int:
        entry = self._entries[place]
        if new := int(entry.hits):
            # An int up to 256 is shared, which spares the next hit an allocation and a miss in the CPU's cache.
            entry.hits -= new
            entry.spent -= new  # eviction goes by the difference
            self._counted[place] += new
            entry.function.counts.local_hits += new
            self._tell(entry, new, self._notes[place])
        return new
