"""Django's pool, which is psycopg's, as `orm.spares` needs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from seawall.orm.spares import Spares

_CONNECT_TIMEOUT = 2  # seconds, the least that libpq takes


def spares_of(pool: Any) -> Spares:
    return Spares.of(pool, _Pool)


@dataclass(slots=True)
class _Pool:
    pool: Any

    def limit(self) -> float:
        return int(self.pool.max_size)

    def is_exhausted(self) -> bool:
        stats = self.pool.get_stats()
        return not self.pool.closed and not stats["pool_available"] and stats["pool_size"] >= self.limit()

    def is_full(self) -> bool:
        return bool(self.pool.get_stats()["pool_available"] >= self.limit())

    def connect(self) -> Any:
        return self.pool._connect(_CONNECT_TIMEOUT)

    def attach(self, spares: Spares) -> None:
        self.pool._add_to_pool = spares.put

    def take_idle(self) -> Any | None:
        with self.pool._lock:
            return self.pool._pool.popleft() if self.pool._pool else None

    def put(self, connection: Any) -> None:
        type(self.pool)._add_to_pool(self.pool, connection)

    def close(self, connection: Any) -> None:
        connection._pool = None  # or closing it may give it back
        connection.close()
