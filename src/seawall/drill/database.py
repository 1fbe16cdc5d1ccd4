"""The database under attack: SQLite, behind a connection pool and at the speed of a server across a network."""

from __future__ import annotations

import asyncio
import sqlite3
import time

PRODUCTS = 10_000
CONNECTIONS = 8
POOL_TIMEOUT = 1.0


def name_of(id: int) -> str | None:
    """The right answer for an id."""
    return f"Product {id}" if 0 <= id < PRODUCTS else None


class Database:
    """Each query holds one of the connections for `query_time`. `asked` has the time at which each was asked for."""

    def __init__(self, query_time: float) -> None:
        self._query_time = query_time
        self._pool: asyncio.Semaphore | None = None
        self.asked: list[float] = []
        self._sqlite = sqlite3.connect(":memory:")
        self._sqlite.execute("CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT)")
        self._sqlite.executemany("INSERT INTO products VALUES (?, ?)", ((id, name_of(id)) for id in range(PRODUCTS)))

    def open(self) -> None:
        """The warm-up is over, so the pool's limit holds and queries count."""
        self._pool = asyncio.Semaphore(CONNECTIONS)
        self.asked.clear()

    async def product(self, id: int) -> str | None:
        self.asked.append(time.monotonic())
        async with asyncio.timeout(POOL_TIMEOUT) as waiting, self._pool or asyncio.Semaphore():
            waiting.reschedule(None)
            row = self._sqlite.execute("SELECT name FROM products WHERE id = ?", (id,)).fetchone()
            await asyncio.sleep(self._query_time)
        return None if row is None else str(row[0])

    async def ids(self) -> list[tuple[int]]:
        return self._sqlite.execute("SELECT id FROM products").fetchall()

    def close(self) -> None:
        self._sqlite.close()
