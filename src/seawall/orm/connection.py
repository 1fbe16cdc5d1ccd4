"""What statements leave on a connection: its locks, its settings, its database and its temporary tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seawall.ext import Load, running_load
from seawall.orm import preambles, probes, reach, tenants
from seawall.orm.assignments import Assignment, assignments
from seawall.orm.catalog import Catalog
from seawall.orm.effects import NONE, Effects, own_effects
from seawall.orm.exclusions import refuse
from seawall.orm.link import Link
from seawall.orm.locks import TAKES_LOCK, SessionLocks
from seawall.orm.outlines import Outline
from seawall.orm.reads import UNCLEAR, Read
from seawall.orm.schema import ANY_WRITE, EVERY_READ
from seawall.orm.schema_cache import Layout
from seawall.orm.settings import TRANSLATION, ConnectionSettings
from seawall.orm.statements import Control, may_assign, named_database
from seawall.orm.targets import Path
from seawall.orm.temporary import Temporary
from seawall.orm.transaction import Transaction
from seawall.orm.variants import Choice
from seawall.orm.watcher import DatabaseWatcher
from seawall.orm.writes import Sweep, Write

_NO_TRIGGERS = (
    "Its loader reads a table that is newer than the outbox's triggers, so other programs' writes to it would go "
    "unnoticed. Run `seawall outbox --install --triggers` again."
)


def _is_vague(plan: Read | Write | Control) -> bool:
    """Whether it is about any table at all."""
    return (isinstance(plan, Read) and ANY_WRITE in plan.fixed) or (isinstance(plan, Sweep) and not plan.tables)


class Connection(Transaction):
    """The part of a `Tracker` that follows that state. Only the thread or task that has the connection calls it."""

    _is_locking = False  # its transaction has taken a lock
    _path: Sequence[str] | None = None

    def __init__(self, watcher: DatabaseWatcher, link: Link) -> None:
        self.settings = ConnectionSettings(watcher.cache, link, watcher.usual)
        self._locks = SessionLocks(watcher.cache)
        self._temporary = Temporary(link)
        super().__init__(watcher, link)

    def connected(self, origin: object, *, unseen: bool) -> None:
        """The connection is set up, and no caller has had it. With `unseen`, we may have missed statements."""
        settings, self.schemas = self.settings, self.watcher.schema_cache()
        is_first = settings.usual.origin != origin
        may_differ = settings.changes or (unseen and ((schema := self._schema()) is None or schema.has_tenants))
        if not is_first and not may_differ:
            return
        link, was_open = self.link, self.link.in_transaction()
        if is_first:
            settings.release()
            settings.database = ""
            schema = None if link.dialect == "sqlite" else self.schemas.current(link).schema
            settings.learn_usual(schema, origin)
            differs = schema is not None and settings.compare_engines(schema)
        else:
            differs = not settings.confirm_usual(self._schema())
        if differs:
            self.schemas.invalidate(link, [EVERY_READ])  # what was stored until now may be one tenant's
        if not was_open and link.in_transaction():
            link.roll_back()  # the driver began it for us, and the caller may want another isolation level

    def end(self) -> None:
        self._is_locking = False
        if self.settings.changes:
            self.settings.end_transaction()
        super().end()

    def close(self) -> None:
        """The connection is gone, with all that it held."""
        self._locks.close()
        self.settings.release()
        self.end()

    def translated(self, schemas: tuple[str, ...]) -> None:
        """The next statement names these schemas in place of its tables' own, by a choice of the caller's."""
        change = self.settings.changes.get((TRANSLATION, False))
        if change is None or change.values != schemas:
            self.settings.note(Assignment(TRANSLATION, schemas, is_constant=False), self._schema())
        if (load := running_load()) is not None:
            self.settings.check(load, {TRANSLATION: schemas}, None)

    def has_own_state(self, sql: str) -> bool:
        """Whether the connection holds session locks, or the statement mentions one of its temporary tables."""
        return self._locks.bypass is not None or (bool(self._temporary.tables) and self._temporary.is_mentioned(sql))

    def _style(self, parameters: Any) -> str:
        return "" if parameters is None else self.link.style

    def _layout(self, *, ask: bool = False) -> Layout:
        """The one for the database that the connection is in. With `ask`, our notes of that are not enough."""
        schemas, settings = self.schemas, self.settings
        if self.link.dialect == "mysql":
            layout = None if settings.database is None else schemas.layouts.get(settings.database)
            if ask or layout is None or schemas.process.now() >= layout.until:
                settings.ask_database()
        layout = schemas.current(self.link, self._began, settings.database or "")
        if settings.usual.values is None:  # the connection was in use before its engine was watched
            settings.learn_usual(layout.schema, None)
        return layout

    def _plan(
        self, layout: Layout, sql: str, style: str, search_path: Sequence[str] | None = None
    ) -> tuple[Layout, Read | Write | Control, str]:
        """A statement's plan, with the layout that it goes by, and that one's database if it is not the usual one."""
        self._path = search_path
        if type(layout) is Outline:
            layout = self._choice(layout).for_statement(sql, style, self._search_path)
        plan = layout.get(sql, style)
        if self._temporary.tables and isinstance(plan, Write) and self._temporary.is_mentioned(sql):
            found = reach.of(sql, self.link.dialect, style)
            if found is not None and any(map(self._temporary.is_plain, found.written)):
                plan = self._sweep_of(layout, sql, found.written)
        if isinstance(plan, Write) and layout.preamble_of(sql, style) and not preambles.can_follow(self.link):
            plan = Control.UNKNOWN
        if plan is Control.UNTRACKED and self._temporary.has_triggers():
            plan = Sweep()
        is_vague = self.link.dialect == "mysql" and _is_vague(plan) and layout.effects_of(sql)[0] is NONE
        if is_vague and (named := named_database(sql)) and named.lower() not in layout.schema.qualifiers:
            other = self.schemas.current(self.link, self._began, named)
            if other.effects_of(sql)[0] is NONE and not _is_vague(better := other.get(sql, style, named)):
                return other, better, named
        return layout, plan, self.settings.database or ""

    def layout_of(self, sql: str, style: str) -> Layout:
        """The one that knows the statement's tables. It may run queries."""
        self._path, layout = None, self._layout()
        return self._choice(layout).for_statement(sql, style, self._search_path) if type(layout) is Outline else layout

    def _choice(self, outline: Outline) -> Choice:
        return Choice(self.schemas, self.link, self._began, outline)

    def _search_path(self) -> Sequence[str]:
        """That of the statement which was planned last."""
        if self._path is None:
            self._path = probes.search_path(self.link)
        return self._path

    def _sweep_of(self, layout: Layout, sql: str, written: set[Path]) -> Sweep | Control:
        """The plan of a statement with these targets, some of which may be temporary tables."""
        # A temporary table may have been dropped, and no longer hide an ordinary one of its name.
        shared = {
            path
            for path in written | layout.effects_of(sql)[0].writes
            if not self._temporary.is_plain(path) or (len(path) == 1 and path[0] in layout.schema.tables)
        }
        sweep = Sweep(reach.tables(shared, layout.schema) or ())
        return Control.UNTRACKED if not shared or layout.is_untracked(sweep) else sweep

    def _check_read(self, load: Load, layout: Layout, sql: str, read: Read) -> None:
        """Keep the load from being stored if it reads rows whose changes would go unnoticed."""
        if layout.excluded and (name := layout.excluded.read_by(sql, read)):
            refuse(load, name)
        elif read.lacks_triggers:
            load.do_not_share(_NO_TRIGGERS)
        if self._temporary.tables:
            self._temporary.check(load, sql)
        if not self.settings.database:  # after USE, the setting is checked instead
            user = "".join((self.settings.usual.values or {}).get("role", ()))
            self.watcher.siblings.check_read(load, read, layout.schema, user)

    def _check_past(self, load: Load, past_reads: Sequence[tuple[str, Any]], *, is_complete: bool) -> None:
        """The same for the reads that gave a load its objects. It runs no query."""
        if not self.watcher.options.exclude:
            return
        layout = self.schemas.layouts.get(self.settings.database or "")
        if layout is None or not is_complete:
            load.do_not_share()  # there is no telling what they read
            return
        for sql, parameters in past_reads:
            plan = (layout.for_past(sql, style := self._style(parameters)) or layout).get(sql, style)
            if name := layout.excluded.read_by(sql, plan if isinstance(plan, Read) else UNCLEAR):
                refuse(load, name)

    def known_layout(self) -> Layout | None:
        """That of its database, if the process has read it."""
        return self.schemas.layouts.get(self.settings.database or "")

    def _schema(self) -> Catalog | None:
        return None if (layout := self.known_layout()) is None else layout.schema

    def _effects(self, sql: str) -> Effects:
        """With no query, since the transaction may have failed."""
        layout = self.schemas.layouts.get(self.settings.database or "")
        effects = own_effects(sql.lower(), self.link.dialect) if layout is None else layout.effects_of(sql)[0]
        return NONE if effects == NONE else effects

    def _note_effects(self, sql: str, parameters: Any, effects: Effects) -> None:
        """Note what a statement does to the connection."""
        if (effects.locks or effects.changes_session_locks()) and (
            load := running_load(even_untracked=True)
        ) is not None:
            load.do_not_share(TAKES_LOCK)
        if effects.locks and self.is_open():
            self._is_locking = True
            self._skip_cache()
        if effects.sets or may_assign(sql):
            for made in assignments(sql, parameters, self.link.dialect, self._style(parameters), effects.sets):
                if not made.is_local or self.is_open():
                    self.settings.note(made, self._schema())
        self._temporary.note_statement(sql, self._is_plain_table)

    def _is_plain_table(self, definition: str) -> bool:
        """Whether a temporary table that is created so has no default that calls a function which writes."""
        schema, text = self._schema(), definition.lower()
        copies_one = schema is None or any(name in text for name in schema.writing_defaults)
        return not self._effects(definition).writes and not ("including" in text and copies_one)

    def _share_state(self) -> None:
        """Whoever uses the connection has its locks and its settings, whichever thread or task gave it those."""
        if self._is_locking:
            self._skip_cache()
        if self._locks.bypass is not None:
            self._locks.bypass.carry()
            if (load := running_load(even_untracked=True)) is not None:
                load.do_not_share()
        self.settings.carry()

    def _homes(self, layout: Layout, write: Write, database: str) -> list[str]:
        """The schemas that the written table may be in, where it has namesakes. See `tenants`."""
        tables = write.sweep().tables
        if write.qualifier is None or len(tables) != 1 or not (database or tables[0].has_namesakes):
            return []
        if database:
            return [database]
        return tenants.homes(layout, tables[0], write.qualifier, self._search_path)
