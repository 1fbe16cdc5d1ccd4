"""Stand-ins for a cursor whose results have been fetched, which give them out again."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

from seawall.orm.link import Link, described


class Replay:
    def __init__(self, cursor: Any, rows: list[Sequence[Any]]) -> None:
        self.spent = cursor
        self._rows = iter(rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.spent, name)

    def __iter__(self) -> Any:
        return self._rows

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self._rows, size or self.spent.arraysize))

    def fetchall(self) -> list[Any]:
        return list(self._rows)


class Finished(Replay):
    """Waits for all results of a script or procedure. MySQL sends the first while it is still running the rest."""

    def __init__(self, link: Link, cursor: Any) -> None:
        super().__init__(cursor, [])
        self._results: deque[tuple[Any, ...]] = deque()
        while not self._results or link.next_result(cursor):
            rows = described(cursor)[1]
            self._results.append((cursor.description, cursor.rowcount, cursor.lastrowid, iter(rows)))
        self.nextset()

    def nextset(self) -> bool | None:
        if not self._results:
            return None
        self.description, self.rowcount, self.lastrowid, self._rows = self._results.popleft()
        return True


def unwrapped(cursor: Any) -> Any:
    return cursor.spent if isinstance(cursor, Replay) else cursor
