"""Statements whose rows are not followed: those that begin or end a transaction, DDL, scripts and procedures."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from seawall.ext import running_load
from seawall.orm import findings, named_rows, reach
from seawall.orm.changes import Changes
from seawall.orm.connection import Connection
from seawall.orm.named_rows import Rows
from seawall.orm.outlines import Outline
from seawall.orm.reach import Reach
from seawall.orm.replay import Finished, Replay
from seawall.orm.schema import ANY_WRITE, EVERY_READ, SCHEMA
from seawall.orm.schema_cache import Layout
from seawall.orm.statements import Control, chains, is_script, may_begin_or_end, verb_of
from seawall.orm.temporary import is_local
from seawall.orm.writes import Sweep

_MAY_COMMIT = (Control.MAY_COMMIT, Control.LOCK, Control.ALTER, Control.UNKNOWN)  # on MySQL


def _may_give_rows(write: str) -> bool:
    """The cursor would not tell, as it may show the result of a preamble."""
    last = write.rstrip("; \t\r\n").rpartition(";")[2]
    return verb_of(last) not in ("insert", "update", "delete", "replace") or "returning" in write.lower()


def _spoil_load() -> None:
    if (load := running_load(even_untracked=True)) is not None:
        load.do_not_share()


class Controls(Connection):
    """The part of a `Tracker` that runs them."""

    _locks_tables = False  # it has used MySQL's LOCK TABLES, so a BEGIN might release them
    _statement: str | None = None  # the last one that it ran

    def add(self, names: Iterable[str | Rows]) -> None:
        """Invalidate these too when the transaction commits, or now if there is none."""
        self.schemas, self._statement = self.watcher.schema_cache(), None
        names, layout = list(names), None
        if (tables := named_rows.tables_among(names)) and not self._has_voided_everything():
            if type(layout := self._layout()) is Outline:
                layout = self._choice(layout).for_names(tables)
            self._go_by(layout)
        self._record(named_rows.changes_of(names, layout))
        if not self.is_open():
            self.commit()

    def end(self) -> None:
        self._statement = None
        super().end()

    def _record(self, changes: Changes, *, durably: bool = True) -> None:
        if EVERY_READ in changes and self._statement is not None and not self._has_voided_everything():
            findings.report_everything(
                self.schemas.process, self._statement, self.link.dialect, alters=SCHEMA in changes
            )
        super()._record(changes, durably=durably)

    def _has_voided_everything(self) -> bool:
        return self._changes is not None and EVERY_READ in self._changes

    def _control(self, kind: Control, sql: str, cursor: Any, run: Callable[[], Any]) -> Replay | None:
        if self.link.dialect == "sqlite" and verb_of(sql) in ("begin", "savepoint") and not self.link.in_transaction():
            self.schemas.current(self.link)  # a transaction that has read, if only the catalog, does not wait to write
        self.isolation.note_statement(sql, in_transaction=self.is_open())
        replay, script = None, sql if kind in (Control.ALTER, Control.UNKNOWN, Control.QUIET) and is_script(sql) else ""
        if kind is Control.COMMIT:
            self.commit(run)
        else:
            with self._controlled(kind, sql, script):
                run()
                if self.link.dialect == "mysql" and (script or kind is Control.CALL):
                    replay = Finished(self.link, cursor)
        # A loader may count its views in an excluded table, as long as it takes no rows from there.
        if kind is Control.UNTRACKED and (_may_give_rows(sql) or self.has_own_state(sql)):
            _spoil_load()
        if kind in (Control.COMMIT, Control.ROLLBACK) and chains(sql):
            self._explicit = True
        return replay

    def _unseen(self, sql: str) -> contextlib.AbstractContextManager[None]:
        self._statement = sql
        return self._controlled(Control.UNKNOWN if verb_of(sql) == "copy" else Control.CALL, sql)

    @contextlib.contextmanager
    def _controlled(self, kind: Control, sql: str, script: str = "") -> Iterator[None]:
        dialect, changes, begins_or_ends = self.link.dialect, Changes(), bool(script) and may_begin_or_end(script)
        # These may commit a part of their work, and then fail.
        early = dialect == "mysql" and (kind is Control.CALL or bool(script))
        if kind in (Control.ALTER, Control.CALL, Control.UNKNOWN):
            self.isolation.forget()
            changes = self._changes_of(kind, sql, script)
        if changes:
            self._record(changes, durably=False)
            if early:
                self._put_in_outbox(changes)
        elif kind in (Control.ALTER, Control.UNKNOWN):
            _spoil_load()  # it may read, or leave something on the connection
        self._locks_tables |= kind is Control.LOCK and dialect == "mysql"
        if self._changes and (begins_or_ends or self._may_commit(kind)):
            self.open_change()
        try:
            try:
                yield
            finally:
                if dialect == "mysql" and (begins_or_ends or (self._explicit and kind in _MAY_COMMIT)):
                    self._explicit = self.link.keeps_savepoints()
            if kind is Control.BEGIN:
                self._explicit = True
                self._begin()
            elif changes and (not early or kind is Control.ALTER):
                self._put_in_outbox(changes)
        finally:
            if kind is Control.ROLLBACK:
                self.end()
            elif self._changes is None and self._began is None:
                pass
            elif not self.is_open():
                self.commit()
            elif begins_or_ends:
                self._send()  # it may have committed, and begun again
            elif dialect == "sqlite" and kind is not Control.QUIET and not self.link.in_transaction():
                self._send()  # a RELEASE, or a statement for which the driver begins no transaction
            elif dialect == "mysql" and self._may_commit(kind):
                self._send(holds_locks=kind in (Control.CALL, Control.UNKNOWN, Control.LOCK))
            else:
                self._withdraw()

    def _changes_of(self, kind: Control, sql: str, script: str) -> Changes:
        """What a statement with no plan invalidates: the tables that it can reach, or else every read."""
        if kind is not Control.CALL and not self._has_voided_everything():
            found = reach.of(sql, self.link.dialect, self.link.style)
            if found is not None and (changes := self._changes_within(found, sql)) is not None:
                return changes
            if found is not None and not (found.altered or found.dropped or found.dropped_if_there):
                return self._everything()
        self._temporary.distrust(sql)
        return self._everything(SCHEMA) if kind is Control.ALTER or script else self._everything()

    def _changes_within(self, found: Reach, sql: str) -> Changes | None:
        temporary = self._temporary
        if not all(temporary.is_plain(path) or path in found.created for path in found.altered | found.dropped):
            return None
        # A migration must not read the catalog for each table that it drops, and a failed transaction cannot.
        if found.dropped_if_there or may_begin_or_end(sql):
            layout = self.schemas.layouts.get(self.settings.database)  # type: ignore[arg-type]
            if (
                layout is None
                or self.schemas.process.now() >= layout.until
                or "database" in self.settings.usual.changed
            ):
                return None
        else:
            layout = self._layout(ask="database" in self.settings.usual.changed)
        reshaped = found.altered | found.dropped | found.dropped_if_there
        if type(layout) is Outline:
            # These may end a failed transaction, or have to come before any query of a new one.
            if verb_of(sql) in ("commit", "end", "rollback") or (self.is_open() and "isolation" in sql.lower()):
                return None
            paths = reshaped | found.written | layout.effects_of(sql)[0].writes
            layout = self._choice(layout).for_script(sql, self.link.style, {path[-1] for path in paths if path})
        if any(not is_local(path) or path[-1] in layout.schema.tables for path in reshaped) or temporary.has_triggers():
            return None
        for path in filter(None, found.created | found.altered):
            temporary.add(path[-1], self._is_plain_table(sql))
        # A table that the catalog lacks may be a new one, and reads of those depend on any write.
        changes = Changes([] if all(map(temporary.is_plain, found.dropped_if_there)) else [ANY_WRITE])
        if isinstance(sweep := self._sweep_of(layout, sql, found.written), Sweep):
            if not sweep.tables:
                layout.review_soon()
                return None
            self._go_by(layout)
            changes.sweep(layout, sweep)
        return changes

    def _go_by(self, layout: Layout) -> None:
        """The transaction's changes hold only as long as this layout does."""
        self._generation = layout.generation if self._generation is None else min(self._generation, layout.generation)
        self._note_filters(layout.places)

    def _may_commit(self, kind: Control) -> bool:
        """Whether such a statement may commit without being asked. MySQL does so before many."""
        if kind in (Control.QUIET, Control.UNTRACKED, Control.RELEASE, Control.ROLLBACK):
            return False
        if self.link.dialect == "sqlite" and kind in (Control.ALTER, Control.CALL):
            return not self.link.in_transaction()  # the driver begins none for these
        return self.link.dialect == "mysql" or not self.is_open()

    def _put_in_outbox(self, changes: Changes) -> None:
        # The statement may be a migration that runs before the outbox exists, or that has just dropped it.
        if self.watcher.options.outbox and self.watcher.outbox.exists(self.link):
            was_open = self.link.dialect != "sqlite" or self.link.in_transaction()
            self._record(changes)
            if not was_open and self.link.in_transaction():
                self.link.query("COMMIT")  # the driver began a transaction for our row alone
