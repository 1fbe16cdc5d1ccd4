"""One reading of the catalog, with the plans and the guards that go by it."""

from __future__ import annotations

from collections.abc import Sequence

from seawall.ext.guards import reset_name
from seawall.orm import catalog, guards
from seawall.orm.exclusions import Excluded
from seawall.orm.reads import Read
from seawall.orm.schema import Schema, Table
from seawall.orm.statements import Control, Plans
from seawall.orm.writes import Write

REVIEW_EVERY = 300.0  # for changes that nobody announces, such as a cascade added in a console
SOON = 2.0


class Layout(Plans):
    """Where a database has several schemas, this is an `Outline` or one of its variants."""

    schema: catalog.Catalog

    def __init__(
        self,
        schema: catalog.Catalog,
        dialect: str,
        places: dict[str, str | None],
        generation: int,
        now: float,
        exclude: Sequence[str],
    ) -> None:
        super().__init__(schema, dialect)
        self.generation = generation
        self.excluded = Excluded(exclude, schema)
        self.places = places
        self.resets = [reset_name(pattern) for pattern in places]
        self.guards: dict[str, list[guards.Guard]] = {}
        for pattern, place in places.items():
            for table, guard in guards.bind(pattern, place, schema.tables):
                self.guards.setdefault(table.name, []).append(guard)
        names = {name.lower(): Table(name.lower(), name) for _, name, _ in schema.facts.names} if places else {}
        self.unplaced = [pattern for pattern, place in places.items() if not guards.bind(pattern, place, names)]
        self._review_gap = SOON / 2
        self.confirm(now)

    def confirm(self, now: float) -> None:
        """The catalog was read again, and has not changed."""
        self._review_gap = min(2 * self._review_gap, REVIEW_EVERY)
        self._earliest = now + self._review_gap
        self.until = now + REVIEW_EVERY

    def review_soon(self) -> None:
        """A statement was not understood, perhaps because its table is new. Look again, less often each time."""
        self.until = min(self.until, self._earliest)

    def is_untracked(self, write: Write) -> bool:
        written = self.excluded.covering(write.sweep()) if self.excluded else set()
        # A Bloom filter that missed new rows would hide them, so its table's writes are followed in any case.
        return bool(written) and written.isdisjoint(self.guards)

    def is_home(self, home: str, table: Table) -> bool:
        """Whether this schema is known to have the table."""
        return False

    def widest(self) -> Layout:
        """The one with all the tables that were read so far."""
        return self

    def for_past(self, sql: str, style: str) -> Layout | None:
        """The one for a read that was made earlier, in any schema. None if that would take a query."""
        return self

    def _parse(self, sql: str, style: str, schema: Schema) -> Read | Write | Control:
        plan = super()._parse(sql, style, schema)
        return Control.UNTRACKED if isinstance(plan, Write) and self.is_untracked(plan) else plan
