"""Follows one connection's statements: gives its reads to the running load, and its writes to the transaction."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from seawall.core.frames import Frame
from seawall.core.scope import current
from seawall.orm import loads, rows
from seawall.orm.changes import Changes
from seawall.orm.knowledge import Layout
from seawall.orm.link import described
from seawall.orm.reads import UNCLEAR, Read
from seawall.orm.replay import Finished, Replay
from seawall.orm.schema import EVERY_READ, SCHEMA
from seawall.orm.statements import Control, chains, control, is_script, is_select, may_steer, verb_of
from seawall.orm.transaction import Transaction
from seawall.orm.writes import Insert, Sweep, Write
from seawall.outbox import table as outbox
from seawall.runtime.forks import ALIVE

_MOST_RECALLED = 200
_MAY_COMMIT = (Control.MAY_COMMIT, Control.LOCK, Control.ALTER, Control.UNKNOWN)  # on MySQL

Recalled = list[tuple[str, Any]]


class Tracker(Transaction):
    recalled: Recalled | None = None  # collects the reads, for a session that keeps their results
    _locks_tables = False  # it has used MySQL's LOCK TABLES, so a BEGIN might release them

    def reads(self, sql: str | None, parameters: Any) -> bool:
        """Call it before each statement, with None for one that is sure to write. If it says no, call `execute`."""
        known = self.known
        if not known.wiring.gate[ALIVE]:
            known = self.known = self.watcher.knowledge()
        if self._changes is not None and not self._is_open():
            self.commit()  # it ended on the driver's own connection
        if self._began is None and self._is_open():
            self._begin()
        if sql is None:
            return False
        if self._changes is not None:
            self._heed_writes()
            if EVERY_READ in self._changes:  # its view of the catalog may be its own, and is not for the others
                return is_select(sql)
        layout = known.layout
        if layout is None or known.engine.now() >= layout.until:
            if control(sql) is not None:
                return False
            layout = known.current(self.link, self._began)
        here, style = current.get(), "" if parameters is None else self.link.style
        frame = None if here is None else here.dependent()
        if frame is not None and frame.engine.settings is known.engine.settings:
            plan = layout.get(sql, style)
            if type(plan) is not Read:
                return False
            if plan is UNCLEAR:
                layout.doubt()
            if self._began is not None:
                self._began.date(frame)
            if self._held:
                self._held[0].date(frame)
            if self.session is not None:
                self.session.serve(frame)
            loads.depend(frame, plan, parameters)
        elif not layout.only_reads(sql) and type(layout.get(sql, style)) is not Read:
            return False
        if (recalled := self.recalled) is not None and len(recalled) <= _MOST_RECALLED:
            recalled.append((sql, parameters))
        if (self.session is not None or (here is not None and here.frame is not None)) and self.isolation.is_dirty():
            self._read_dirty()
        return True

    def _read_dirty(self) -> None:
        if self.session is not None:
            self.session.wrote()
        if (here := current.get()) is not None and (frame := here.running()) is not None:
            frame.spoiled = True
            self.known.engine.warn_once(
                "read uncommitted",
                "A loader reads at the isolation level READ UNCOMMITTED, so its value is not cached. "
                "Give loaders connections at READ COMMITTED or above.",
            )

    def recall(self, frame: Frame, recalled: Recalled) -> None:
        """Make a load depend on reads that were made before it."""
        layout = self.known.layout
        if layout is None or len(recalled) > _MOST_RECALLED:
            loads.depend(frame, UNCLEAR, None)
            return
        for sql, parameters in recalled:
            plan = layout.get(sql, "" if parameters is None else self.link.style)
            loads.depend(frame, plan if isinstance(plan, Read) else UNCLEAR, parameters)

    def execute(self, sql: str, sets: Sequence[Any], cursor: Any, run: Callable[[], Any]) -> Replay | None:
        """Call `run`, which executes the statement for these sets of parameters. It may return a new cursor to read."""
        plan: Read | Write | Control | None = control(sql)
        if plan is None and self._changes is not None and EVERY_READ in self._changes:
            plan = Control.UNKNOWN
        if plan is None:
            layout = self.known.current(self.link, self._began)
            style = "" if sets and sets[0] is None else self.link.style
            plan = layout.get(sql, style)
            if isinstance(plan, Write) and sets:
                with self._alone() if self._commits_itself(sql) else contextlib.nullcontext():
                    return self._write(layout, plan, sets, style, cursor, run)
        if self.link.dialect == "sqlite" and verb_of(sql) in ("begin", "savepoint") and not self.link.in_transaction():
            self.known.current(self.link)  # a transaction that has read, if only the catalog, does not wait to write
        self.isolation.heed(sql, in_transaction=self._is_open())
        replay, script = None, sql if plan in (Control.ALTER, Control.UNKNOWN) and is_script(sql) else ""
        if plan is Control.COMMIT:
            self.commit(run)
        else:
            with self._controlled(plan if isinstance(plan, Control) else Control.QUIET, script):
                run()
                if self.link.dialect == "mysql" and (script or plan is Control.CALL):
                    replay = Finished(self.link, cursor)
        if plan in (Control.COMMIT, Control.ROLLBACK) and chains(sql):
            self._explicit = True
        return replay

    def unseen(self) -> contextlib.AbstractContextManager[None]:
        """For a block that runs SQL in some other way."""
        self.reads(None, None)
        return self._controlled(Control.CALL)

    def _commits_itself(self, sql: str) -> bool:
        if self.link.dialect == "sqlite" and not self.link.in_transaction() and verb_of(sql) == "with":
            return True  # the driver goes by the first word, and begins no transaction for this one
        return not self._is_open()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """A transaction for one statement, which keeps the old rows locked and takes the outbox along."""
        link, by_switch = self.link, self._locks_tables
        try:
            link.query("SET autocommit = 0") if by_switch else link.begin()
            yield
            self.commit(lambda: link.query("SET autocommit = 1" if by_switch else "COMMIT"))
        except BaseException:
            with contextlib.suppress(Exception):
                link.query("ROLLBACK")
                if by_switch:
                    link.query("SET autocommit = 1")
            self.end()
            raise

    def _write(
        self, layout: Layout, write: Write, sets: Sequence[Any], style: str, cursor: Any, run: Callable[[], Any]
    ) -> Replay | None:
        self._era = layout.era if self._era is None else min(self._era, layout.era)
        self._go_by(layout.places)
        if isinstance(write, Insert):
            self.known.warn_of_unplaced(layout)
        elif isinstance(write, Sweep) and not write.tables:
            layout.doubt()
        old = rows.before(self.link, write, sets, style)
        may_have_written = len(sets) > 1 or isinstance(write, Sweep)  # if it fails; others are all or nothing
        try:
            run()
            may_have_written = True
            columns, returned = described(cursor)
            outcome = rows.Outcome(cursor.rowcount, getattr(cursor, "lastrowid", None), columns, returned)
            self._record(rows.after(self.link, layout, write, sets, old, outcome))
        except BaseException as error:
            if may_have_written or not isinstance(error, Exception):
                changes = Changes()
                changes.sweep(layout, write.sweep())
                with contextlib.suppress(Exception):  # PostgreSQL takes no more statements, and will not commit
                    self._record(changes, durably=isinstance(error, Exception))
            raise
        finally:
            if self.link.dialect == "mysql" and isinstance(write, Sweep) and not write.is_transactional():
                self._send()  # no rollback takes a write to MyISAM back
        return Replay(cursor, returned) if columns else None

    @contextlib.contextmanager
    def _controlled(self, kind: Control, script: str = "") -> Iterator[None]:
        dialect, changes, steers = self.link.dialect, Changes(), bool(script) and may_steer(script)
        # These may commit a part of their work, and then fail.
        early = dialect == "mysql" and (kind is Control.CALL or bool(script))
        if kind in (Control.ALTER, Control.CALL, Control.UNKNOWN):
            self.isolation.forget()
            changes = self._everything(SCHEMA) if kind is Control.ALTER else self._everything()
            self._record(changes, durably=False)
            if early:
                self._keep(changes)
        self._locks_tables |= kind is Control.LOCK and dialect == "mysql"
        try:
            try:
                yield
            finally:
                if dialect == "mysql" and (steers or (self._explicit and kind in _MAY_COMMIT)):
                    self._explicit = self.link.keeps_savepoints()
            if kind is Control.BEGIN:
                self._explicit = True
                self._begin()
            elif changes and (not early or kind is Control.ALTER):
                self._keep(changes)
        finally:
            if kind is Control.ROLLBACK:
                self.end()
            elif self._changes is None and self._began is None:
                pass
            elif not self._is_open():
                self.commit()
            elif steers:
                self._send()  # it may have committed, and begun again
            elif dialect == "sqlite" and kind is not Control.QUIET and not self.link.in_transaction():
                self._send()  # a RELEASE, or a statement for which the driver begins no transaction
            elif dialect == "mysql" and kind not in (Control.QUIET, Control.RELEASE):
                self._send()  # it commits before many statements, without being asked

    def _keep(self, changes: Changes) -> None:
        # The statement may be a migration that runs before the outbox exists, or that has just dropped it.
        if self.watcher.options.outbox and outbox.exists(self.link):
            was_open = self.link.dialect != "sqlite" or self.link.in_transaction()
            self._record(changes)
            if not was_open and self.link.in_transaction():
                self.link.query("COMMIT")  # the driver began a transaction for our row alone
