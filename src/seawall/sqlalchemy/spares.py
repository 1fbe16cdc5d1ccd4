"""SQLAlchemy's pool, as `orm.spares` needs it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import QueuePool
from sqlalchemy.util.queue import Empty

from seawall.orm.spares import Spares


def spares_of(pool: Any) -> Spares | None:
    """None for the kinds of pool at which no caller queues."""
    if not isinstance(pool, QueuePool):
        return None
    return vars(pool).setdefault("_seawall_spares", Spares(_Pool(pool)))  # type: ignore[no-any-return]


@dataclass(slots=True)
class _Pool:
    pool: Any

    def limit(self) -> float:
        return math.inf if self.pool._max_overflow < 0 else int(self.pool.size() + self.pool._max_overflow)

    def is_exhausted(self) -> bool:
        return bool(self.pool.checkedout() >= self.limit())

    def is_full(self) -> bool:
        return bool(self.pool.checkedin() >= self.pool.size())

    def connect(self) -> Any:
        return self.pool._create_connection()

    def divert(self, put: Callable[[Any], None]) -> None:
        self.pool._do_return_conn = put

    def take_idle(self) -> Any | None:
        try:
            return self.pool._pool.get(False)
        except Empty:
            return None

    def put(self, connection: Any) -> None:
        type(self.pool)._do_return_conn(self.pool, connection)

    def close(self, connection: Any) -> None:
        connection.close()
