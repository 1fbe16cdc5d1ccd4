"""The locks that a connection keeps beyond its transaction: advisory locks, GET_LOCK and MySQL's LOCK TABLES.

Whoever holds a lock expects to see all that its last holder committed. That holder gave the lock up before its
invalidation went out, so for a moment the cache still has the values from before.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from seawall.ext import BaseCache, Bypass
from seawall.orm.effects import Effects
from seawall.orm.link import Link

TAKES_LOCK = "Its loader takes a database lock, and a hit would take none. Take the lock outside the cached function."

_VERIFY_EVERY = 1.0  # reading pg_locks briefly holds up the server's lock manager
_PLAIN_CALL = re.compile(r"\s*select\s+(?:pg_catalog\.)?(?:pg_\w*advisory_\w+|get_lock|release_lock)\s*\(", re.I)
_TABLES = re.compile(r"\block\s+tables?\b|\b(?:with\s+read\s+lock|for\s+export)\b", re.IGNORECASE)
_NO_TABLES = re.compile(r"\b(?:unlock\s+tables?|begin|start\s+transaction)\b", re.IGNORECASE)


class SessionLocks:
    """Counts them for one connection. Its users skip the cache while it holds any."""

    __slots__ = ("_cache", "_count", "_has_tables", "_verified", "bypass")

    def __init__(self, cache: BaseCache) -> None:
        self._cache = cache
        self.bypass: Bypass | None = None  # while it holds any
        self._count = 0
        self._verified = -math.inf
        self._has_tables = False

    def count(self, sql: str, effects: Effects, rows: Sequence[Sequence[Any]]) -> None:
        """Call it after a statement that may have taken or released some, with its result."""
        times = 1
        if effects.takes + effects.releases == 1 and _PLAIN_CALL.match(sql) and all(len(row) == 1 for row in rows):
            times = sum(row[0] != 0 for row in rows)  # each call that failed says so, with false or 0
        self._count = 0 if effects.releases_all else self._count
        self._count = max(self._count + times * (effects.takes - effects.releases), 0)
        self._update_bypass()

    def note_table_locks(self, sql: str) -> None:
        """Call it after each statement of MySQL that is not about rows."""
        taken, released = ([match.start() for match in each.finditer(sql)] for each in (_TABLES, _NO_TABLES))
        if taken or released:
            self._has_tables = taken[-1:] > released[-1:]
            self._update_bypass()

    def verify(self, link: Link, now: float) -> None:
        """The count is too high if a pool has reset the connection, or an attempt inside a function has failed."""
        if link.dialect == "postgresql" and now >= self._verified + _VERIFY_EVERY:
            self._verified = now
            if not link.query("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"):
                self.close()

    def close(self) -> None:
        self._count, self._has_tables = 0, False
        self._update_bypass()

    def _update_bypass(self) -> None:
        if self._count or self._has_tables:
            self.bypass = self.bypass or Bypass(self._cache, lasting=True)
            self.bypass.carry()
        elif self.bypass is not None:
            self.bypass.close()
            self.bypass = None
