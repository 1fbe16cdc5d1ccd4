"""What statements leave on a connection: its locks, its settings, its database and its temporary tables."""

from __future__ import annotations

from typing import Any

from seawall.core import scope
from seawall.core.frames import Frame
from seawall.core.scope import current
from seawall.orm import probes, tenants
from seawall.orm.assignments import Assignment, assignments
from seawall.orm.effects import NONE, Effects, own_effects
from seawall.orm.knowledge import Layout
from seawall.orm.link import Link
from seawall.orm.locks import TAKES_LOCK, SessionLocks
from seawall.orm.reads import Read
from seawall.orm.schema import ANY_WRITE, Schema
from seawall.orm.settings import TRANSLATION, Settings
from seawall.orm.statements import Control, may_assign, named_database
from seawall.orm.temporary import Temporary
from seawall.orm.transaction import Transaction
from seawall.orm.watcher import Watcher
from seawall.orm.writes import Sweep, Write


def running_load() -> Frame | None:
    return None if (here := current.get()) is None else here.running()


def _is_vague(plan: Read | Write | Control) -> bool:
    """Whether it is about any table at all."""
    return (isinstance(plan, Read) and ANY_WRITE in plan.fixed) or (isinstance(plan, Sweep) and not plan.tables)


class Connection(Transaction):
    _is_locking = False  # its transaction has taken a lock

    def __init__(self, watcher: Watcher, link: Link) -> None:
        self.settings = Settings(link, watcher.usual)
        self._locks = SessionLocks()
        self._temporary = Temporary(link)
        super().__init__(watcher, link)

    def connected(self, origin: object, *, unseen: bool) -> None:
        """The connection is set up, and no caller has had it. With `unseen`, we may have missed statements."""
        settings, self.known = self.settings, self.watcher.knowledge()
        is_first = settings.usual.origin != origin
        may_differ = settings.changes or (unseen and ((schema := self._schema()) is None or schema.has_tenants))
        if not is_first and not may_differ:
            return
        link, was_open = self.link, self.link.in_transaction()
        if is_first:
            settings.release()
            settings.database = ""
            settings.learn_usual(None if link.dialect == "sqlite" else self.known.current(link).schema, origin)
        elif not settings.confirm_usual(self._schema()):
            self.known.doubt_reads(link)  # those made with the first connection's settings
        if not was_open and link.in_transaction():
            link.roll_back()  # the driver began it for us, and the caller may want another isolation level

    def end(self, *, rolled_back: bool = True) -> None:
        self._is_locking = False
        if self.settings.changes:
            self.settings.end_transaction()
        super().end(rolled_back=rolled_back)

    def close(self) -> None:
        """The connection is gone, with all that it held."""
        self._locks.close()
        self.settings.release()
        self.end()

    def translated(self, schemas: tuple[str, ...]) -> None:
        """The next statement names these schemas in place of its tables' own, by a choice of the caller's."""
        change = self.settings.changes.get((TRANSLATION, False))
        if change is None or change.values != schemas:
            self._assign(Assignment(TRANSLATION, schemas, is_constant=False))
        if (here := current.get()) is not None and (frame := here.dependent()) is not None:
            self.settings.check(frame, {TRANSLATION: schemas}, None)

    def _style(self, parameters: Any) -> str:
        return "" if parameters is None else self.link.style

    def _layout(self, *, ask: bool = False) -> Layout:
        """The one for the database that the connection is in. With `ask`, our notes of that are not enough."""
        known, settings = self.known, self.settings
        if self.link.dialect == "mysql":
            layout = None if settings.database is None else known.layouts.get(settings.database)
            if ask or layout is None or known.engine.now() >= layout.until:
                settings.ask_database()
        layout = known.current(self.link, self._began, settings.database or "")
        if settings.usual.values is None:  # the connection was in use before its engine was watched
            settings.learn_usual(layout.schema, None)
        return layout

    def _plan(self, layout: Layout, sql: str, style: str) -> tuple[Layout, Read | Write | Control, str]:
        """A statement's plan, with the layout that it goes by, and that one's database if it is not the usual one."""
        plan = layout.get(sql, style)
        is_vague = self.link.dialect == "mysql" and _is_vague(plan) and layout.glance(sql)[0] is NONE
        if is_vague and (named := named_database(sql)) and named.lower() not in layout.schema.qualifiers:
            other = self.known.current(self.link, self._began, named)
            if other.glance(sql)[0] is NONE and not _is_vague(better := other.get(sql, style, named)):
                return other, better, named
        return layout, plan, self.settings.database or ""

    def _schema(self) -> Schema | None:
        layout = self.known.layouts.get(self.settings.database or "")
        return None if layout is None else layout.schema

    def _effects(self, sql: str) -> Effects:
        """With no query, since the transaction may have failed."""
        layout = self.known.layouts.get(self.settings.database or "")
        effects = own_effects(sql.lower(), self.link.dialect) if layout is None else layout.glance(sql)[0]
        return NONE if effects == NONE else effects

    def _heed(self, sql: str, parameters: Any, effects: Effects) -> None:
        """Note what a statement does to the connection."""
        if (effects.locks or effects.changes_session_locks()) and (frame := running_load()) is not None:
            frame.do_not_share(TAKES_LOCK)
        if effects.locks and self._is_open():
            self._is_locking = True
            self._heed_writes()
        if effects.sets or may_assign(sql):
            for made in assignments(sql, parameters, self.link.dialect, self._style(parameters), effects.sets):
                if not made.is_local or self._is_open():
                    self._assign(made)
        self._temporary.heed(sql)

    def _assign(self, made: Assignment) -> None:
        cache = self.known.engine.settings
        self.settings.note(made, self._schema(), cache, cache.contexts)

    def _heed_state(self) -> None:
        """Whoever uses the connection has its locks and its settings, whichever thread or task gave it those."""
        if self._is_locking:
            self._heed_writes()
        if self._locks.bypass is not None:
            scope.carry(self._locks.bypass)
            if (frame := running_load()) is not None:
                frame.do_not_share()
        self.settings.carry()

    def _homes(self, write: Write, database: str) -> list[str]:
        """The schemas that the written table may be in, where it has namesakes. See `tenants`."""
        tables = write.sweep().tables
        if write.qualifier is None or len(tables) != 1 or not (database or tables[0].homes):
            return []
        if database:
            return [database]
        return tenants.homes(tables[0], write.qualifier, lambda: probes.search_path(self.link))
