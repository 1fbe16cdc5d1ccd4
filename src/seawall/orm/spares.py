"""Spare connections, which make up for pinned ones in a pool while their commits wait for a slow reader.

The pool does not count them. A commit that is waiting opens one when the pool has run out, so no other caller meets its
failure. Once the wait is over, the next connection that comes back is closed.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from seawall.ext import Process
from seawall.ext.toolkit import raise_if_interruption

_KEY = "_seawall_spares"
_PAUSE = 5.0  # seconds without spares after one could not be had
_NO_SPARE = "The pool ran out while commits waited for a slow reader, and it got no spare connection. "
_OF_ONE = "It is a pool of one, whose application may count on there being no other connection."
_FIX = "Make the pool larger, or find the slow reader in the console. See 'Pooled connections' in docs/databases.md."


class Pool(Protocol):
    """What `Spares` needs of a library's pool."""

    def limit(self) -> float: ...

    def is_exhausted(self) -> bool:
        """Whether the next caller would have to queue."""

    def is_full(self) -> bool:
        """Whether it has all the idle connections that it keeps."""

    def connect(self) -> Any:
        """A new connection that is set up like the others."""

    def attach(self, spares: Spares) -> None:
        """From now on, connections that come back go to its `put`."""

    def take_idle(self) -> Any | None: ...

    def put(self, connection: Any) -> None: ...

    def close(self, connection: Any) -> None: ...


class Spares:
    """Those of one pool. There are never more than there were commits waiting."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.RLock()  # the collector may give a connection back at any point
        self._open = self._opening = self._waiting = 0
        self._paused_until = self._waited_at = -math.inf

    @classmethod
    def of(cls, pool: Any, adapt: Callable[[Any], Pool]) -> Spares:
        """They are kept on the library's pool, and made when first asked for."""
        spares: Spares = vars(pool).get(_KEY) or vars(pool).setdefault(_KEY, cls(adapt(pool)))
        return spares

    def has_waited_since(self, moment: float) -> bool:
        return self._waiting > 0 or self._waited_at >= moment

    @contextlib.contextmanager
    def waiting(self) -> Iterator[Spares]:
        """For the time that a commit waits with one of the pool's connections."""
        self._pool.attach(self)
        with self._lock:
            self._waiting += 1
        try:
            yield self
        finally:
            with self._lock:
                self._waiting -= 1
                self._waited_at = time.monotonic()
            if self._open > self._waiting and (idle := self._pool.take_idle()) is not None:
                self.put(idle)

    def open_if_needed(self, lack_of_room: Callable[[], str | None], process: Process) -> None:
        """`lack_of_room` asks the server, and gives the reason if it cannot take one more connection."""
        if process.now() < self._paused_until or not self._pool.is_exhausted():
            return
        with self._lock:
            if self._open + self._opening >= self._waiting:
                return
            self._opening += 1
        connection = None
        try:
            connection = self._connect(lack_of_room, process)
        finally:
            with self._lock:
                self._opening -= 1
                self._open += connection is not None
        if connection is not None:
            self.put(connection)

    def _connect(self, lack_of_room: Callable[[], str | None], process: Process) -> Any | None:
        try:
            if (cause := _OF_ONE if self._pool.limit() == 1 else lack_of_room()) is None:
                return self._pool.connect()
        except Exception as error:  # the commit has succeeded
            raise_if_interruption(error)
            cause = f"The attempt raised {type(error).__name__}."
        self._paused_until = process.now() + _PAUSE
        process.report_finding("database pool", _NO_SPARE + cause, _FIX, level=logging.INFO)
        return None

    def put(self, connection: Any) -> None:
        if self._open and self._retire():
            with contextlib.suppress(Exception):
                self._pool.close(connection)
        else:
            self._pool.put(connection)

    def _retire(self) -> bool:
        with self._lock:
            if self._open > (0 if self._pool.is_full() else self._waiting):
                self._open -= 1
                return True
            return False
