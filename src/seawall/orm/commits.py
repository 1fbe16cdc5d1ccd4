"""The invalidation that goes round one commit."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable

from seawall.ext import Invalidation
from seawall.ext.toolkit import Steps
from seawall.orm.capacity import lack_of_room
from seawall.orm.changes import Changes
from seawall.orm.link import Link
from seawall.orm.schema_cache import SchemaCache
from seawall.orm.shapes import Shapes

_LOOK_AGAIN = 0.005  # seconds, about what a new connection takes


class Commit:
    """`open` goes ahead of the commit where that can be seen coming, and `close` follows it. Then `confirm`, or `end`.

    It runs no statement, so it can be confirmed when the connection is back in its pool.
    """

    def __init__(self, schemas: SchemaCache, link: Link, *, wait: bool) -> None:
        self.schemas = schemas
        self._link = link
        self._wait = wait
        self._named: set[str] = set()
        self._unclosed: list[Invalidation] = []
        self._invalidations: list[Invalidation] = []

    def open(self, names: Iterable[str]) -> None:
        """From now until the close, nothing that is built on these names is stored. It waits for no reader."""
        if (invalidation := self._add(names)) is not None:
            self.schemas.run(self._link, invalidation.open())

    def close(self, names: Iterable[str] = ()) -> bool:
        """Close what is open, and send any other of these names. False if some are queued for want of Redis."""
        self._add(names)
        closing, self._unclosed = self._unclosed, []
        try:
            for invalidation in closing:
                self.schemas.run(self._link, invalidation.close())
        except BaseException:  # the caller was cancelled, and its write is committed all the same
            self.schemas.process.queue_invalidation([name for each in closing for name in each.names])
            raise
        self.schemas.moments.note_close()
        return all(invalidation.is_sent for invalidation in self._invalidations)

    def is_prompt(self) -> bool:
        """Wait only as long as healthy readers take, and say whether that was enough."""
        return all(self.schemas.run(self._link, each.is_prompt()) for each in self._invalidations)

    def is_confirmed_within(self, seconds: float) -> bool:
        time = self.schemas.process.now() + seconds
        return all(self.schemas.run(self._link, each.is_confirmed_by(time)) for each in self._invalidations)

    def confirm(self) -> None:
        """Wait until no process can serve the old values."""
        try:
            self.schemas.run(self._link, self._confirm())
        finally:
            self.end()

    def end(self) -> None:
        """A change that is still open runs out by itself."""
        for invalidation in self._invalidations:
            invalidation.end()

    def _add(self, names: Iterable[str]) -> Invalidation | None:
        if not (new := [name for name in names if name not in self._named]):
            return None
        self._named.update(new)
        invalidation = self.schemas.process.invalidation(self.schemas.as_sent(new), wait=self._wait)
        self._unclosed.append(invalidation)
        self._invalidations.append(invalidation)
        return invalidation

    def _confirm(self) -> Steps[None]:
        for invalidation in self._invalidations:
            yield from invalidation.confirm()


def send(schemas: SchemaCache, link: Link, changes: Changes) -> bool:
    """Invalidate for writes that are committed, with no wait for readers. False if it is queued for want of Redis."""
    shapes = Shapes.of(schemas.process)
    if shapes.is_due():
        schemas.run(link, shapes.ask())
    names = changes.names(shapes.declared())
    is_sent = schemas.invalidate(link, names)
    more = set(changes.names(shapes.declared() if is_sent else None)).difference(names)
    return (not more or schemas.invalidate(link, sorted(more))) and is_sent


def confirm_all(commits: list[Commit], give_back: Callable[[], Iterable[Link]] | None = None) -> None:
    """Confirm them, and empty the list.

    `give_back` is called if the wait turns out slow. It returns the connections that it could not give back.
    """
    try:
        if give_back is not None and not all(commit.is_prompt() for commit in commits):
            _wait_keeping(commits, give_back())
        for commit in commits:
            commit.confirm()
    finally:
        while commits:
            commits.pop().end()


def _wait_keeping(commits: list[Commit], links: Iterable[Link]) -> None:
    """Meanwhile a pool that runs out gets a spare for each of these connections."""
    with contextlib.ExitStack() as stack:
        kept = [(link, stack.enter_context(link.spares.waiting())) for link in links if link.spares is not None]
        while kept:
            for link, spares in kept:
                spares.open_if_needed(functools.partial(lack_of_room, link), commits[0].schemas.process)
            if all(commit.is_confirmed_within(_LOOK_AGAIN) for commit in commits):
                return
