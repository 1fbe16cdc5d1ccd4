"""SQLAlchemy's pool, as `orm.spares` needs it."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import QueuePool, exc
from sqlalchemy.util import await_only
from sqlalchemy.util.queue import Empty

from seawall.ext.toolkit import raise_if_interruption
from seawall.orm.spares import Spares

_TRY_AGAIN = 0.05  # seconds
_LONGEST_WAIT = 1.5  # a little over the longest lease


def spares_of(pool: Any) -> Spares | None:
    """None for the kinds of pool at which no caller queues."""
    return Spares.of(pool, _Pool) if isinstance(pool, QueuePool) else None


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

    def attach(self, spares: Spares) -> None:
        self.pool._do_return_conn, self.pool._do_get = spares.put, functools.partial(self._get, spares)

    def _get(self, spares: Spares) -> Any:
        """Waiting commits make pools grow, here and in other processes. If the server refuses that, we outwait them."""
        started, sleep = time.monotonic(), _sleep_on_loop if self.pool._is_asyncio else time.sleep
        while True:
            tried = time.monotonic()
            try:
                return type(self.pool)._do_get(self.pool)
            except exc.TimeoutError:
                raise
            except Exception as error:
                raise_if_interruption(error)
                if tried > started + _LONGEST_WAIT or not spares.has_waited_since(tried - 2 * _TRY_AGAIN):
                    raise
            sleep(_TRY_AGAIN)

    def take_idle(self) -> Any | None:
        try:
            return self.pool._pool.get(False)
        except Empty:
            return None

    def put(self, connection: Any) -> None:
        type(self.pool)._do_return_conn(self.pool, connection)

    def close(self, connection: Any) -> None:
        connection.close()


def _sleep_on_loop(seconds: float) -> None:
    await_only(asyncio.sleep(seconds))
