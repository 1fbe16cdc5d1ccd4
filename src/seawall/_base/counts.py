"""What `Cache.stats()` reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass


@dataclass(slots=True)
class Counts:
    """What became of the calls to one function."""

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

    @property
    def hits(self) -> int:
        return self.local_hits + self.host_hits + self.redis_hits

    @property
    def calls(self) -> int:
        return self.hits + self.stale_serves + self.rejections + self.misses

    @property
    def hit_rate(self) -> float | None:
        """The share of calls that needed no load. None before the first call."""
        return 1 - self.misses / self.calls if self.calls else None

    @property
    def consistency(self) -> float | None:
        """The share of checks in which the cache agreed with the source. None before the first check."""
        return 1 - self.mismatches / self.checks if self.checks else None

    def since(self, earlier: Counts) -> Counts:
        return Counts(*(max(now - then, 0) for now, then in zip(astuple(self), astuple(earlier), strict=True)))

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
