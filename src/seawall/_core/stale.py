"""Entries that are still valid but due for a refresh, and when one may be served."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from seawall._codec.entry import Entry
from seawall._core.ledger import Moment


class StaleEntry:
    """An entry that a call found close to its expiry, or past it and within `stale_ttl`."""

    __slots__ = ("entry", "found", "source", "value", "verified")

    def __init__(self, entry: Entry, source: Any, value: Callable[[], Any], found: Moment, verified: float) -> None:
        self.entry = entry
        self.source = source  # the tier that had it
        self.value = value
        """Gives a copy of the value."""
        self.found = found
        self.verified = verified  # when it was last known to be current

    @property
    def overdue(self) -> float:
        """The seconds since it expired, or less than 0 if it has not."""
        return self.found.now() - self.entry.expires

    def is_valid(self) -> bool:
        """Whether nothing that it depends on has been invalidated since it was found, as far as we were told."""
        return not self.found.changed(self.entry.names())


class StalePolicy:
    """What one request does with a stale entry. The defaults are those of a cached function."""

    def serves_while_loading(self, stale: StaleEntry) -> bool:
        """Whether to serve it instead of waiting for another caller's load. This is asked first, and once."""
        return True

    def refreshes_in_background(self, stale: StaleEntry, by_option: bool) -> bool:
        return by_option

    def patience(self, stale: StaleEntry) -> float:
        """After how many seconds a wait for another's load ends, if that is before the function's `timeout`."""
        return math.inf

    def serves_after(self, stale: StaleEntry, error: Exception) -> bool:
        """Whether to serve it in place of the load's error, or of a `TimeoutError` if the wait has ended."""
        return True

    def is_answer(self, value: Any) -> bool:
        """False for a value that only leads the caller to another name, so that no check compares it."""
        return True


DEFAULT_STALE_POLICY = StalePolicy()
