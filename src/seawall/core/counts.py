"""What `Cache.stats()` reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass


@dataclass(slots=True)
class Counts:
    """What became of the calls to one function, in this process."""

    local_hits: int = 0
    host_hits: int = 0
    redis_hits: int = 0
    misses: int = 0
    """Calls that found no value to serve in any tier."""
    loads: int = 0
    """Values asked of the source. A batch counts each of its items."""
    shared_loads: int = 0
    """Misses that were answered by another caller's load, in this process or another."""
    load_errors: int = 0
    load_seconds: float = 0.0
    refused_fills: int = 0
    """Loads whose value was not kept: invalidated meanwhile, past a limit, or turned down by `store_if`."""
    stale_serves: int = 0
    rejections: int = 0
    """Calls that the guard answered."""
    timeouts: int = 0
    redis_errors: int = 0
    corrupt: int = 0
    """Stored entries that gave no value: damaged, unsigned, of another format, or of a class that has changed."""
    conflicts: int = 0
    """Calls whose Redis key held something that Seawall did not write."""
    checks: int = 0
    """Cached values that were compared with the source, with no invalidation in the way."""
    mismatches: int = 0
    """Checks in which the two differed, and no invalidation followed."""

    @classmethod
    def sum(cls, counts: Iterable[Counts]) -> Counts:
        return cls(*map(sum, zip(*map(astuple, counts), strict=True)))


@dataclass(frozen=True, slots=True)
class Stats:
    """A snapshot of this process's cache."""

    functions: dict[str, Counts]
    """By key template. `get_or_load` counts as one function."""
    local_entries: int
    local_bytes: int
    queued_invalidations: int

    @property
    def total(self) -> Counts:
        return Counts.sum(self.functions.values())
