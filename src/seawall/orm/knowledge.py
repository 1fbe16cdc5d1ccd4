"""What one process knows of a database's schema, and how it learns that it is out of date.

Readers and writers must agree on which columns have names. So a process that reads the catalog announces its
fingerprint in the log, before it caches anything by it. One that hears another fingerprint reads the catalog again,
and a transaction that it worked out by the old one invalidates every read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from seawall.core.errors import RedisError
from seawall.core.invalidation import invalidate
from seawall.core.names import EVERYTHING
from seawall.core.steps import Steps
from seawall.orm import catalog, guards
from seawall.orm.link import Link
from seawall.orm.schema import EVERY_READ, SCHEMA, Schema
from seawall.orm.statements import Plans

if TYPE_CHECKING:
    from seawall.wiring import Wiring

T = TypeVar("T")

_REVIEW_EVERY = 300.0  # for changes that nobody announces, such as a cascade added in a console
_DOUBT_EVERY = 5.0


class Layout(Plans):
    """One reading of the catalog, with the plans and the guards that go by it."""

    def __init__(self, schema: Schema, dialect: str, places: dict[str, str | None], era: int, read_at: float) -> None:
        super().__init__(schema, dialect)
        self.era = era
        self.read_at = read_at
        self.until = read_at + _REVIEW_EVERY
        self.resets = [guards.reset_name(pattern) for pattern in places]
        self.guards: dict[str, list[guards.Guard]] = {}
        self.unplaced: list[str] = []
        for pattern, place in places.items():
            bound = guards.bind(pattern, place, schema)
            for table, guard in bound:
                self.guards.setdefault(table.name, []).append(guard)
            if not bound:
                self.unplaced.append(pattern)


class Knowledge:
    def __init__(self, wiring: Wiring, places: dict[str, str]) -> None:
        self.wiring = wiring
        self.engine = wiring.engine
        self.era = 0  # rises whenever the schema may have changed
        self.layout: Layout | None = None
        self._places = places
        self._fingerprint = ""
        self._patterns = 0  # how many Bloom filters the cache had when the layout was made
        self._has_met = False
        self._was_told = False  # of a change to the schema, by whoever made it
        self.engine.reader.listeners.append(self._hear)

    def run(self, link: Link, job: Steps[T]) -> T:
        if link.wait is None:
            return self.wiring.blocking.run(job)
        return link.wait(self.wiring.aio.run(job))  # type: ignore[no-any-return]

    def meet(self, link: Link) -> None:
        """The first word from Redis voids all that came before it, so have it before anything is worked out."""
        if not self._has_met and not self.engine.reader.epoch:
            with contextlib.suppress(RedisError):
                self.run(link, self.engine.reader.catch_up())
        self._has_met = True

    def places(self) -> dict[str, str | None]:
        return {**dict.fromkeys(self.engine.settings.guards), **self._places}

    def resets(self) -> list[str]:
        return [guards.reset_name(pattern) for pattern in self.places()]

    def current(self, link: Link) -> Layout:
        layout, engine = self.layout, self.engine
        if layout is not None and engine.now() < layout.until and self._patterns == len(engine.settings.guards):
            return layout
        self.meet(link)
        era, self._patterns = self.era, len(engine.settings.guards)
        schema = catalog.read(link)
        layout = Layout(schema, link.dialect, self.places(), era, engine.now())
        with engine.lock:
            former, self._fingerprint = self._fingerprint, schema.fingerprint
            unannounced, self._was_told = former != "" and not self._was_told, False
            if former not in ("", schema.fingerprint) and era == self.era:
                layout.era = self.era = era + 1
        if former != schema.fingerprint:
            # Writes since a change that nobody announced may have missed a new cascade or trigger.
            names = [SCHEMA + schema.fingerprint, *([EVERY_READ] if unannounced else [])]
            self.run(link, invalidate(engine, names, wait=False))
        with engine.lock:
            if layout.era == self.era:
                self.layout = layout
        return layout

    def doubt(self, layout: Layout) -> None:
        """A statement was not understood, perhaps because its table is new."""
        layout.until = min(layout.until, layout.read_at + _DOUBT_EVERY)

    def forget(self) -> None:
        self.era += 1
        self.layout = None

    def _hear(self, names: Sequence[str]) -> None:
        for name in names:
            if name == EVERYTHING or (name.startswith(SCHEMA) and name != SCHEMA + self._fingerprint):
                self.forget()
                self._was_told |= name in (SCHEMA, EVERYTHING)
