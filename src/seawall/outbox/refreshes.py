"""Noticing PostgreSQL's REFRESH MATERIALIZED VIEW from another program, for which no ordinary trigger fires.

An event trigger would need a superuser. Each refresh, concurrent or not, rewrites the view's row in pg_class.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

from seawall.orm.link import Link

_VERSIONS = "SELECT md5(string_agg(oid || ' ' || xmin, ' ' ORDER BY oid)) FROM pg_class WHERE relkind = 'm'"
_REST = 100  # times as long as the query took, since it scans a catalog that grows with the number of tenants
_LONGEST_REST = 5.0


@dataclass(slots=True)
class Refreshes:
    _delivered: str | None = None  # a new relay cannot know what happened before it
    _found: str | None = None
    _due: float = 0.0

    def are_pending(self, link: Link) -> bool:
        if link.dialect == "postgresql" and (started := time.monotonic()) >= self._due:
            self._found = link.query(_VERSIONS)[0][0]
            self._due = started + min(_REST * (time.monotonic() - started), _LONGEST_REST)
        return self._found != self._delivered

    def mark_delivered(self) -> None:
        self._delivered = self._found
