"""The local tier: entries in process memory, bounded in bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from seawall.core.contexts import is_named
from seawall.core.entry import Entry
from seawall.core.names import EVERYTHING
from seawall.tiers.eviction import S3Fifo

# What an entry and each of its dependencies cost beside the value, measured with tracemalloc on CPython 3.11.
_ENTRY = 1200
_DEPENDENCY = 190
_MISSING_SHARE = 0.1
_SWEPT_AT_ONCE = 256


Method = TypeVar("Method", bound=Callable[..., Any])


def _all_or_nothing(method: Method) -> Method:
    """Empty the tier if the change is interrupted: an entry that is half inserted might never be invalidated."""

    @functools.wraps(method)
    def change(local: Local, *arguments: Any, **named: Any) -> Any:
        try:
            return method(local, *arguments, **named)
        except BaseException:
            local.clear()
            raise

    return cast(Method, change)


class Local:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[str, Entry] = {}
        self._values = S3Fifo(capacity)
        # "Not found" has a queue of its own, so that junk ids cannot push real values out.
        self._missing = S3Fifo(int(capacity * _MISSING_SHARE))
        # Most names have one dependent, which then stands alone: a set would double the cost of an entry.
        self._dependents: dict[str, Entry | set[Entry]] = {}
        self._functions: set[Any] = set()
        # Invalidated, but too many to remove at once.
        self._doomed: list[set[Entry]] = []

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def size(self) -> int:
        return self._values.size + self._missing.size

    def get(self, key: str) -> Entry | None:
        entry = self._entries.get(key)
        if entry is not None and self._doomed and any(entry in group for group in self._doomed):
            return None
        return entry

    @_all_or_nothing
    def put(self, entry: Entry, *, missing: bool) -> None:
        if (old := self._entries.get(entry.key)) is not None:
            self._drop(old)
        queue = self._missing if missing else self._values
        entry.size = _ENTRY + 2 * len(entry.key) + len(entry.payload) + _DEPENDENCY * len(entry.needs)
        entry.hits = entry.spent = 0
        entry.types, entry.place = None, -1
        if entry.size > queue.capacity // 2:
            return
        self._functions.add(entry.function)
        self._entries[entry.key] = entry
        for name in entry.names():
            group = self._dependents.setdefault(name, entry)
            if isinstance(group, set):
                group.add(entry)
            elif group is not entry:
                self._dependents[name] = {group, entry}
        entry.function.local_bytes += entry.size
        queue.add(entry)
        self._make_room()

    @_all_or_nothing
    def resize(self, entry: Entry, growth: int) -> None:
        if self._entries.get(entry.key) is entry:
            queue = self._queue(entry)
            queue.resize(entry, growth)
            entry.function.local_bytes += growth
            if entry.size > queue.capacity // 2:
                self._drop(entry)
            self._make_room()

    @_all_or_nothing
    def drop(self, entry: Entry) -> None:
        self._drop(entry)

    def clear(self) -> None:
        """Start afresh, whatever state the tier is in."""
        for entry in self._entries.values():
            entry.until = 0.0
            if entry.place >= 0:
                entry.function.engine.watcher.dropped(entry)
        for function in self._functions:
            function.index.clear()
            function.local_bytes = 0
        self._entries, self._dependents, self._doomed = {}, {}, []
        self._values, self._missing = S3Fifo(self._values.capacity), S3Fifo(self._missing.capacity)

    def _drop(self, entry: Entry, *, remember: bool = True) -> None:
        if self._entries.get(entry.key) is not entry:
            return
        entry.until = 0.0
        function: Any = entry.function
        if entry.types is not None and function.index.get(entry.alias) is entry:
            del function.index[entry.alias]
        del self._entries[entry.key]
        self._queue(entry).remove(entry, remember=remember)
        function.local_bytes -= entry.size
        if entry.place >= 0:
            function.engine.watcher.dropped(entry)
        for name in entry.names():
            group = self._dependents.get(name)
            if isinstance(group, set):
                group.discard(entry)
            if group is entry or (group is not None and not group):
                del self._dependents[name]

    @_all_or_nothing
    def invalidate(self, names: Iterable[str]) -> None:
        for name in names:
            if name == EVERYTHING:
                self.invalidate([function.name for function in self._functions])
            elif isinstance(group := self._dependents.pop(name, None), Entry):
                self._drop(group)
            elif group is not None and len(group) > _SWEPT_AT_ONCE:
                self._doomed.append(group)
            elif group is not None:
                for entry in group:
                    self._drop(entry)

    @_all_or_nothing
    def sweep(self) -> bool:
        if not self._doomed:
            return True
        group = self._doomed[-1]
        for _ in range(min(len(group), _SWEPT_AT_ONCE)):
            self._drop(group.pop(), remember=False)  # a table for so many would pause as it grew
        if not group:
            self._doomed.pop()
        return not self._doomed

    def named(self, name: str) -> list[Entry]:
        """The entries of one name: one for each variant and context."""
        group = self._dependents.get(name)
        if isinstance(group, set) and len(group) > 10_000:  # a tag, or a name with too many dependents to look through
            return []
        found = group if isinstance(group, set) else () if group is None else (group,)
        return [entry for entry in found if is_named(entry.name, name) and self.get(entry.key) is entry]

    @_all_or_nothing
    def set_capacity(self, capacity: int) -> None:
        self.capacity = self._values.capacity = capacity
        self._missing.capacity = int(capacity * _MISSING_SHARE)
        self._make_room()

    def _queue(self, entry: Entry) -> S3Fifo:
        return self._missing if entry in self._missing else self._values

    def _make_room(self) -> None:
        if self._missing.size > self._missing.capacity:
            for entry in self._missing.victims(self._missing.capacity):
                self._drop(entry)
        if self.size > self.capacity:
            for entry in self._values.victims(self.capacity - self._missing.size):
                self._drop(entry)
