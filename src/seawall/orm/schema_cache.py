"""What one process knows of a database's schema, and how it learns that it is out of date.

A process that hears of a migration, or of a fingerprint other than its own, reads the catalog again. A transaction
whose changes it worked out from the old one invalidates every read.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from seawall.ext import Moment, Process
from seawall.ext.guards import reset_name
from seawall.ext.toolkit import Signal, Steps, Wait, digest
from seawall.orm import catalog, probes
from seawall.orm.announcements import Announcements
from seawall.orm.columns import Part
from seawall.orm.exclusions import Excluded
from seawall.orm.filters import Filters
from seawall.orm.layouts import SOON
from seawall.orm.layouts import Layout as Layout
from seawall.orm.link import Link
from seawall.orm.moments import Moments
from seawall.orm.outlines import Outline, Scope
from seawall.orm.schema import EVERY_READ, SCHEMA

T = TypeVar("T")

_generations = itertools.count()

_LONGEST_WAIT = 10.0  # for another connection's reading of the catalog


class SchemaCache:
    """The layouts of one database in one process. All connections share it, and only its own methods change it."""

    def __init__(self, process: Process, places: dict[str, str], exclude: Sequence[str] = ()) -> None:
        self.process = process
        self._exclude = exclude
        self.generation = next(_generations)  # changes whenever the schema may have
        # By the name of a database of MySQL, and under "" for the one that connections begin in.
        self.layouts: dict[str, Layout] = {}
        self.moments = Moments.of(process)
        self.filters = Filters(process, places)
        self._reading: dict[object, Signal] = {}
        self._alike: dict[object, Layout] = {}  # one for all the tenants' databases with a fingerprint
        self._written: set[Scope] = set()
        self._unreviewed: set[Scope] = set()
        self._forgot_at: Moment | None = None
        self._announcements = Announcements(process, self.forget)
        self._options = places, exclude
        self._owner: Callable[[], object] = lambda: None

    @staticmethod
    def of(process: Process, owner: object, places: dict[str, str], exclude: Sequence[str]) -> SchemaCache:
        """The owner's own. The process keeps each one, as it listens and may have work left.

        So it must not keep its owner, or an engine that the application has dropped would never close its connections.
        And it passes to a later owner, or an application that makes an engine for each job would pile them up.
        """
        with process.lock:
            made: list[SchemaCache] = process.state(SchemaCache, lambda _: [])
            for each in made:
                if each._owner() is owner:
                    return each
            for each in made:
                if each._owner() is None and each._options == (places, exclude):
                    each._pass_to(owner)
                    return each
            made.append(new := SchemaCache(process, places, exclude))
            new._owner = weakref.ref(owner)
            return new

    def _pass_to(self, owner: object) -> None:
        """Its database may be another one."""
        self.forget()
        self._announcements.forget()
        self._written, self._unreviewed = set(), set()
        self._owner = weakref.ref(owner)

    def run(self, link: Link, job: Steps[T]) -> T:
        """Carry out the job in the way that suits the connection: by blocking, or on its event loop."""
        if link.wait is None:
            return self.process.run(job)
        return link.wait(self.process.arun(job))  # type: ignore[no-any-return]

    def as_sent(self, names: Sequence[str]) -> Sequence[str]:
        """Nobody holds `SCHEMA` and every process must hear of it, so it travels as a message."""
        if SCHEMA not in names:
            return names
        return [*(name for name in names if name != SCHEMA), self._announcements.name_of_ddl()]

    def invalidate(self, link: Link, names: Sequence[str]) -> bool:
        """Whether the invalidation has reached Redis. It waits for no reader."""
        return self.run(link, self.process.invalidate(self.as_sent(names), wait=False)).sent

    def invalidate_all(self, link: Link) -> bool:
        """The same for every read and every Bloom filter."""
        return self.invalidate(link, [EVERY_READ, *map(reset_name, self.all_filters(link))])

    def moment(self, link: Link) -> Moment:
        return self.moments.present(functools.partial(self.run, link))

    def all_filters(self, link: Link) -> dict[str, str | None]:
        """Each pattern with its place, after asking Redis for those of other processes."""
        self.run(link, self.filters.ask())
        return self.filters.places()

    def current(self, link: Link, began: Moment | None = None, database: str = "") -> Layout:
        """The layout, read again if it is due. `began` is when the connection's transaction did."""
        process, layout = self.process, self.layouts.get(database)
        if layout is not None and layout.places == self.filters.places():
            if process.now() < layout.until:
                return layout
            layout.until = process.now() + SOON  # other connections go on with it meanwhile

        def find() -> Layout | None:
            found = self.layouts.get(database)
            is_new = found is not None and found.places == self.filters.places()
            return found if is_new and (found is not layout or database in self._reading) else None

        return self._alone(link, database, find, lambda: self._read(link, began, database))

    def part(self, link: Link, began: Moment | None, outline: Outline, scope: Scope) -> Part:
        """The outline keeps it, unless the transaction may have an old view of the catalog."""

        def read() -> Part:
            self._announcements.expect(subject := f"{outline.schema.database}/{digest(repr(tuple(scope)), 6)}")
            part = catalog.read_namesakes(link, scope.name) if scope.name else catalog.read_part(link, scope.home)
            if self.may_predate_change(link, began):
                return part
            # A change matters to our own transactions only if they may have gone by the earlier part.
            self._announce(link, subject, part.fingerprint, outline.generation if outline.had(scope) else -1)
            return outline.keep(scope, part)

        return self._alone(link, scope, lambda: outline.part(scope), read)

    def note_written(self, scopes: Iterable[Scope]) -> None:
        """A write goes by these parts. It may miss a cascade if one is out of date, so they get a review."""
        self._written.update(scopes)

    def take_unreviewed(self) -> Scope | None:
        """One of those, from before the last reading of the outline."""
        if self._unreviewed:
            with contextlib.suppress(KeyError):  # another thread was quicker
                return self._unreviewed.pop()
        return None

    def _alone(self, link: Link, key: object, find: Callable[[], T | None], read: Callable[[], T]) -> T:
        """Single-flight: one connection reads the catalog, and the others wait and then `find` what it has read."""
        deadline, mine = self.process.now() + _LONGEST_WAIT, Signal()
        while (found := find()) is None:
            if (reading := self._reading.setdefault(key, mine)) is mine:
                try:
                    return read()
                finally:
                    del self._reading[key]
                    mine.fire()
            # On SQLite, the other connection may be waiting for this one's lock.
            if self.process.now() >= deadline or (link.dialect == "sqlite" and link.in_transaction()):
                return read()
            self.run(link, _wait_for(reading, deadline))
        return found

    def may_predate_change(self, link: Link, began: Moment | None) -> bool:
        """Whether the transaction's snapshot of the catalog may be from before the last change that we heard of."""
        forgot_at = self._forgot_at
        return bool(began and forgot_at and began.serial < forgot_at.serial and link.dialect != "mysql")

    def _read(self, link: Link, began: Moment | None, database: str) -> Layout:
        process, layout = self.process, self.layouts.get(database)
        self.moment(link)  # to hear from Redis first
        if database:
            self._announcements.expect(digest(database, 6))
        generation = self.generation
        places = self.all_filters(link)
        schema = catalog.read(link, database, with_names=bool(places or self._exclude))  # which their patterns match
        if (
            layout is not None
            and layout.generation == generation
            and (layout.places, layout.schema.fingerprint) == (places, schema.fingerprint)
            and (not schema.is_outline or layout.schema.facts.names == schema.facts.names)
        ):
            layout.confirm(process.now())
            layout.schema.has_tenants = schema.has_tenants
        else:
            layout = self._lay_out(schema, link.dialect, places, generation, is_shared=bool(database))
            if self.may_predate_change(link, began):
                layout.generation, layout.until = -1, process.now() + SOON  # no write may rely on it
            else:
                generation = layout.generation = self._announce(link, schema.database, schema.fingerprint, generation)
                if isinstance(layout, Outline):  # for the objects that loaders are given, which can make no query
                    for home in probes.search_path(link):
                        self.part(link, began, layout, Scope(home))
        with process.lock:
            written, self._written = self._written, set()
            self._unreviewed |= written
            if generation == self.generation:
                self.layouts[database] = layout
        return layout

    def _lay_out(
        self, schema: catalog.Catalog, dialect: str, places: dict[str, str | None], generation: int, *, is_shared: bool
    ) -> Layout:
        if not is_shared:
            kind = Outline if schema.is_outline else Layout
            return kind(schema, dialect, places, generation, self.process.now(), self._exclude)
        likeness = schema.fingerprint, schema.exact, Excluded(self._exclude, schema).names
        alike = self._alike.get(likeness)
        if alike is None or alike.places != places:
            alike = self._alike[likeness] = Layout(schema, dialect, places, generation, 0, self._exclude)
            schema.qualifiers.clear()  # its plans must hold in the other databases too
        layout = copy.copy(alike)
        layout.confirm(self.process.now())
        return layout

    def unplaced(self, layout: Layout) -> list[str]:
        """Our own patterns that no table fits. Another process's may well be about another database."""
        return list(filter(self.filters.is_declared, layout.unplaced))

    def warn_of_unplaced(self, layout: Layout) -> None:
        for pattern in self.unplaced(layout):
            self.process.warn_once(
                f"unplaced {pattern}",
                f"No table of this database fits the guard {pattern!r}, so new rows do not reach it by themselves. "
                f"If it stands for one, say which: guards={{{pattern!r}: 'TABLE'}}.",
            )

    def forget(self) -> None:
        self.generation, self._forgot_at = next(_generations), self.process.moment()
        self.layouts, self._alike = {}, {}

    def _announce(self, link: Link, subject: str, fingerprint: str, generation: int) -> int:
        """Returns the generation that this reading belongs to."""
        with self.process.lock:
            has_changed, job = self._announcements.note(subject, fingerprint)
            if has_changed and generation == self.generation:
                generation = self.generation = next(_generations)
                self.layouts = {}
        if job is not None:
            self.run(link, job)
        return generation


def _wait_for(reading: Signal, deadline: float) -> Steps[None]:
    yield Wait([reading], deadline)
