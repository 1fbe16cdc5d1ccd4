"""What one process knows of a database's schema, and how it learns that it is out of date.

Readers and writers must agree on which columns have names. So a process that reads the catalog announces its
fingerprint in the log, before it caches anything by it. One that hears another fingerprint reads the catalog again,
and a transaction that it worked out by the old one invalidates every read.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from seawall.core.errors import RedisError
from seawall.core.invalidation import invalidate
from seawall.core.names import EVERYTHING, digest
from seawall.core.steps import Signal, Steps, Wait
from seawall.orm import catalog, guards
from seawall.orm.filters import Filters
from seawall.orm.link import Link
from seawall.orm.schema import EVERY_READ, SCHEMA, Schema
from seawall.orm.statements import Plans
from seawall.tiers.snapshots import NEW_GUARD

if TYPE_CHECKING:
    from seawall.orm.loads import Moment
    from seawall.wiring import Wiring

T = TypeVar("T")

_eras = itertools.count()

_REVIEW_EVERY = 300.0  # for changes that nobody announces, such as a cascade added in a console
_SOON = 2.0
_LONGEST_WAIT = 10.0  # for another connection's reading of the catalog


class Layout(Plans):
    """One reading of the catalog, with the plans and the guards that go by it."""

    def __init__(self, schema: Schema, dialect: str, places: dict[str, str | None], era: int, now: float) -> None:
        super().__init__(schema, dialect)
        self.era = era
        self.places = places
        self.resets = [guards.reset_name(pattern) for pattern in places]
        self.guards: dict[str, list[guards.Guard]] = {}
        self.unplaced: list[str] = []
        for pattern, place in places.items():
            bound = guards.bind(pattern, place, schema)
            for table, guard in bound:
                self.guards.setdefault(table.name, []).append(guard)
            if not bound:
                self.unplaced.append(pattern)
        self._patience = _SOON / 2
        self.confirm(now)

    def confirm(self, now: float) -> None:
        self._patience = min(2 * self._patience, _REVIEW_EVERY)
        self._earliest = now + self._patience
        self.until = now + _REVIEW_EVERY

    def doubt(self) -> None:
        """A statement was not understood, perhaps because its table is new. Look again, less often each time."""
        self.until = min(self.until, self._earliest)


class Knowledge:
    def __init__(self, wiring: Wiring, places: dict[str, str]) -> None:
        self.wiring = wiring
        self.engine = wiring.engine
        self.era = next(_eras)  # changes whenever the schema may have
        # By the name of a database of MySQL, and under "" for the one that connections begin in.
        self.layouts: dict[str, Layout] = {}
        self.has_met = False
        self.filters = Filters(wiring, places)
        self._announced: dict[str, str] = {}  # by how the announcements for a database begin
        self._told: set[str] = set()  # of a change to the schema, by whoever made it
        self._reading: dict[str, Signal] = {}
        self._alike: dict[tuple[str, bool], Layout] = {}  # one for all the tenants' databases with a fingerprint
        self._forgot_at = 0  # the ledger's tick
        self.engine.reader.listeners.append(self._hear)

    def run(self, link: Link, job: Steps[T]) -> T:
        if link.wait is None:
            return self.wiring.blocking.run(job)
        return link.wait(self.wiring.aio.run(job))  # type: ignore[no-any-return]

    def meet(self, link: Link) -> None:
        """The first word from Redis voids all that came before it, so have it before anything is worked out."""
        if not self.has_met and not self.engine.reader.epoch:
            with contextlib.suppress(RedisError):
                self.run(link, self.engine.reader.catch_up())
        self.has_met = True

    def resets(self, link: Link) -> list[str]:
        """The names that drop every Bloom filter."""
        return list(map(guards.reset_name, self.all_filters(link)))

    def all_filters(self, link: Link) -> dict[str, str | None]:
        """Each pattern with its place, after asking Redis for those of other processes."""
        self.run(link, self.filters.ask())
        return self.filters.places()

    def current(self, link: Link, began: Moment | None = None, database: str = "") -> Layout:
        """The layout, read again if it is due. `began` is when the connection's transaction did."""
        if database not in self.layouts and (reading := self._reading.get(database)) is not None:
            self.run(link, self._wait_for(reading))  # single-flight: with many schemas, each reading is slow
        layout, engine = self.layouts.get(database), self.engine
        if layout is not None and layout.places == self.filters.places():
            if engine.now() < layout.until:
                return layout
            layout.until = engine.now() + _SOON  # other connections go on with it meanwhile
        reading = self._reading[database] = Signal()
        try:
            return self._read(link, began, database, layout)
        finally:
            self._reading.pop(database, None)
            reading.fire()

    def _wait_for(self, reading: Signal) -> Steps[None]:
        yield Wait([reading], self.engine.now() + _LONGEST_WAIT)

    def _read(self, link: Link, began: Moment | None, database: str, layout: Layout | None) -> Layout:
        engine = self.engine
        self.meet(link)
        if database:  # to hear of another fingerprint while we read
            self._announced.setdefault(_prefix(digest(database, 6)), "")
        era = self.era
        places, schema = self.all_filters(link), catalog.read(link, database)
        if (
            layout is not None
            and layout.era == era
            and (layout.places, layout.schema.fingerprint) == (places, schema.fingerprint)
        ):
            layout.confirm(engine.now())
            layout.schema.has_tenants = schema.has_tenants
        else:
            layout = self._lay_out(schema, link.dialect, places, era, is_shared=bool(database))
            if began is not None and began.tick < self._forgot_at and link.dialect != "mysql":
                # Its snapshot of the catalog may be from before the change, so no write may rely on this.
                layout.era, layout.until = -1, engine.now() + _SOON
            else:
                era = layout.era = self._announce(link, schema, era)
        with engine.lock:
            if era == self.era:
                self.layouts[database] = layout
        return layout

    def _lay_out(
        self, schema: Schema, dialect: str, places: dict[str, str | None], era: int, *, is_shared: bool
    ) -> Layout:
        if not is_shared:
            return Layout(schema, dialect, places, era, self.engine.now())
        alike = self._alike.get((schema.fingerprint, schema.exact))
        if alike is None or alike.places != places:
            schema.qualifiers.clear()  # its plans must hold in the other databases too
            alike = self._alike[schema.fingerprint, schema.exact] = Layout(schema, dialect, places, era, 0)
        layout = copy.copy(alike)
        layout.confirm(self.engine.now())
        return layout

    def unplaced(self, layout: Layout) -> list[str]:
        """Our own patterns that no table fits. Another process's may well be about another database."""
        return list(filter(self.filters.is_declared, layout.unplaced))

    def warn_of_unplaced(self, layout: Layout) -> None:
        for pattern in self.unplaced(layout):
            self.engine.warn_once(
                f"unplaced {pattern}",
                f"No table of this database fits the guard {pattern!r}, so new rows do not reach it by themselves. "
                f"If it stands for one, say which: guards={{{pattern!r}: 'TABLE'}}.",
            )

    def doubt_reads(self, link: Link) -> None:
        self.run(link, invalidate(self.engine, [EVERY_READ], wait=False))

    def forget(self) -> None:
        self.era, self._forgot_at = next(_eras), self.engine.ledger.tick
        self.layouts, self._alike = {}, {}

    def _announce(self, link: Link, schema: Schema, era: int) -> int:
        """Returns the era that this schema belongs to."""
        with self.engine.lock:
            prefix = _prefix(schema.database)
            former, name = self._announced.get(prefix, ""), prefix + schema.fingerprint
            # Writes since a change that nobody told of may have missed a new cascade or trigger.
            names = [name, EVERY_READ] if former and prefix not in self._told else [name]
            self._announced[prefix] = name
            self._told.discard(prefix)
            if former not in ("", name) and era == self.era:
                era = self.era = next(_eras)
                self.layouts = {}
        if former != name:
            self.run(link, invalidate(self.engine, names, wait=False))
        return era

    def _hear(self, names: Sequence[str]) -> None:
        for name in names:
            if name in (SCHEMA, EVERYTHING):
                self.forget()
                self._told = set(self._announced)
            elif name.startswith(NEW_GUARD):
                self.filters.add([name.removeprefix(NEW_GUARD)])
            elif name.startswith(SCHEMA):
                # Until we have read a catalog, any database may turn out to be ours.
                ours = self._announced.get(name[: name.rindex(":") + 1], name) if self._announced else ""
                if ours != name:
                    self.forget()


def _prefix(database: str) -> str:
    return f"{SCHEMA}{database}:"
