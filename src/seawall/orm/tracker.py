"""Follows one database connection: gives its reads to the running load, and its writes to the cache on commit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from seawall.core import scope
from seawall.core.invalidation import invalidate
from seawall.core.scope import Bypass, Frame, current
from seawall.core.steps import Steps, Wait
from seawall.orm import loads, rows
from seawall.orm.changes import Changes
from seawall.orm.knowledge import Knowledge, Layout
from seawall.orm.link import Link, Replay, described
from seawall.orm.loads import Moment
from seawall.orm.reads import UNCLEAR, Read
from seawall.orm.schema import EVERY_READ, SCHEMA
from seawall.orm.statements import Control, control
from seawall.orm.writes import Change, Insert, Sweep, Write
from seawall.outbox import table as outbox
from seawall.runtime.forks import ALIVE

if TYPE_CHECKING:
    from seawall.orm.watcher import Watcher

_SETTLING = 1.0  # how long after its connection was lost a COMMIT is expected to have ended
_MOST_RECALLED = 200

Recalled = list[tuple[str, Any]]


class Tracker:
    def __init__(self, watcher: Watcher, link: Link) -> None:
        self.watcher = watcher
        self.link = link
        self.known: Knowledge = watcher.knowledge()
        self.recalled: Recalled | None = None  # collects the reads, for a session that keeps their results
        self.on_write: Callable[[], None] | None = None
        self._began: Moment | None = None
        self._held: list[Moment] = []
        self._explicit = False  # it began by a statement, on a connection that otherwise commits each one
        self._changes: Changes | None = None
        self._bypass: Bypass | None = None
        self._era: int | None = None  # of the oldest layout that the changes go by
        self._pin = object()

    def __del__(self) -> None:
        self._release()

    def reads(self, sql: Any, parameters: Any) -> bool:
        """Call it before each statement. If it says no, let `execute` run the statement."""
        known = self.known
        if not known.wiring.gate[ALIVE]:
            known = self.known = self.watcher.knowledge()
        if self._began is None:
            self._begin()
        if type(sql) is not str:
            return False
        here = current.get()
        if self._changes is not None:
            self._heed_writes()
            if EVERY_READ in self._changes:  # its view of the catalog may be its own, and is not for the others
                return control(sql) is None and sql.lstrip()[:6].lower() == "select" and ";" not in sql
        layout = known.layout
        if layout is None or known.engine.now() >= layout.until:
            if control(sql) is not None:
                return False
            layout = known.current(self.link)
        frame = None if here is None else here.dependent()
        if frame is not None and frame.engine.settings is known.engine.settings:
            plan = layout.get(sql, self._style(parameters))
            if not isinstance(plan, Read):
                return False
            self._depend(frame, layout, plan, parameters)
        elif not layout.only_reads(sql) and not isinstance(layout.get(sql, self._style(parameters)), Read):
            return False
        if (recalled := self.recalled) is not None and len(recalled) <= _MOST_RECALLED:
            recalled.append((sql, parameters))
        return True

    def recall(self, frame: Frame, recalled: Recalled) -> None:
        """Make a load depend on reads that were made before it."""
        layout = self.known.layout
        for sql, parameters in recalled:
            plan = layout.get(sql, self._style(parameters)) if layout and len(recalled) <= _MOST_RECALLED else None
            loads.depend(frame, plan if isinstance(plan, Read) else UNCLEAR, parameters)

    def hold(self) -> Callable[[], object]:
        """The connection may show the present state, transaction or not, until the result is called."""
        self._held.append(moment := self.moment())
        return lambda: self._held.remove(moment)

    def _begin(self) -> None:
        """Note the time, since from here on the connection may show a snapshot."""
        if self._began is None and (self._explicit or not self.link.is_autocommit()):
            self.known.meet(self.link)
            began = self._began = Moment(self.known.engine)
            began.engine.ledger.pins[self._pin] = began.tick

    def moment(self) -> Moment:
        """The oldest that anything can be which the connection reads from now on."""
        if not self.known.wiring.gate[ALIVE]:
            self.known = self.watcher.knowledge()
        self.known.meet(self.link)
        return self._began or Moment(self.known.engine)

    def _style(self, parameters: Any) -> str:
        return "" if parameters is None else self.link.style

    def _depend(self, frame: Frame, layout: Layout, plan: Read, parameters: Any) -> None:
        if self._began is not None:
            self._began.date(frame)
        for moment in self._held[:1]:
            moment.date(frame)
        if plan is UNCLEAR:
            self.known.doubt(layout)
        loads.depend(frame, plan, parameters)

    def execute(self, sql: Any, sets: Sequence[Any], cursor: Any, run: Callable[[], Any]) -> Replay | None:
        """Call `run`, which executes the statement for these sets of parameters. It may return a new cursor to read."""
        plan = control(sql) if isinstance(sql, str) else Control.UNKNOWN
        if plan is None and self._changes is not None and EVERY_READ in self._changes:
            plan = Control.UNKNOWN
        if plan is not None:
            self._control(plan, run)
            return None
        layout, style = self.known.current(self.link), self._style(sets[0] if sets else ())
        parsed = layout.get(str.__str__(sql), style)
        if isinstance(parsed, Control):
            self._control(parsed, run)
        elif isinstance(parsed, Read) or not sets:
            if (here := current.get()) is not None and (frame := here.dependent()) is not None:
                self._depend(frame, layout, UNCLEAR, None)
            run()
        elif self._in_transaction():
            return self._write(layout, parsed, sets, style, cursor, run)
        else:
            return self._write_alone(lambda: self._write(layout, parsed, sets, style, cursor, run))
        return None

    def unknown(self) -> contextlib.AbstractContextManager[None]:
        """For a block that runs SQL which cannot be seen."""
        self.reads(None, None)
        return self._controlling(Control.UNKNOWN)

    def add(self, names: Iterable[str]) -> None:
        """Invalidate these names too when the transaction commits, or now if there is none."""
        self.known = self.watcher.knowledge()
        self._record(Changes(names))
        if not self._in_transaction():
            self.commit(lambda: None)

    def commit(self, run: Callable[[], Any]) -> None:
        if self._changes is None:
            try:
                run()
            finally:
                self._release()
            return
        try:
            run()
        except BaseException as error:
            if self.link.dialect == "sqlite" and self.link.driver.in_transaction:
                raise  # it is still open, and may yet be committed
            try:
                if "IntegrityError" not in (cls.__name__ for cls in type(error).__mro__):
                    self._send_in_doubt()
            finally:
                self.end()
            raise
        try:
            self._send()
        finally:
            self.end()

    def end(self) -> None:
        """The transaction is over. What was not sent by now was rolled back."""
        if self._changes is not None:
            if SCHEMA in self._changes:
                self.known.forget()
            self._changes = self._era = None
        carried = self._bypass is not None
        self._release()
        if carried:
            scope.tidy()

    def _release(self) -> None:
        self._explicit = False
        if self._began is not None:
            self._began.engine.ledger.pins.pop(self._pin, None)
            self._began = None
        if self._bypass is not None:
            self._bypass.active, self._bypass = False, None

    def _in_transaction(self) -> bool:
        if self._explicit or not self.link.is_autocommit():
            return True
        return self.link.dialect == "sqlite" and self.link.driver.in_transaction

    def _write_alone(self, write: Callable[[], Replay | None]) -> Replay | None:
        """In a transaction of its own, which keeps the old rows locked and takes the outbox along."""
        self.link.begin()
        try:
            replay = write()
            self.commit(lambda: self.link.query("COMMIT"))
        except BaseException:
            with contextlib.suppress(Exception):
                self.link.query("ROLLBACK")
            self.end()
            raise
        return replay

    def _write(
        self, layout: Layout, write: Write, sets: Sequence[Any], style: str, cursor: Any, run: Callable[[], Any]
    ) -> Replay | None:
        self._era = layout.era if self._era is None else min(self._era, layout.era)
        old = rows.before(self.link, write, sets, style)
        lasting = isinstance(write, Sweep) and not (write.tables and all(t.transactional for t in write.tables))
        if isinstance(write, Sweep) and not write.tables:
            self.known.doubt(layout)
        # Should anything fail from here on, the database may have kept all or a part of the write.
        worst = (
            write.sweep()
            if isinstance(write, Change)
            else Sweep((write.table,))
            if isinstance(write, Insert)
            else write
        )
        may_have_written = len(sets) > 1 or isinstance(write, Sweep)
        try:
            run()
            may_have_written = True
            columns, returned = described(cursor)
            outcome = rows.Outcome(
                cursor.rowcount,
                getattr(cursor, "lastrowid", None) if self.link.dialect != "postgresql" else None,
                [dict(zip(columns, row, strict=True)) for row in returned] if isinstance(write, Insert) else [],
            )
            self._record(rows.after(self.link, layout, write, sets, old, outcome))
        except BaseException as error:
            if may_have_written or not isinstance(error, Exception):
                changes = Changes()
                changes.sweep(layout, worst)
                with contextlib.suppress(Exception):  # PostgreSQL takes no more statements, and will not commit
                    self._record(changes, durably=isinstance(error, Exception))
            raise
        finally:
            if lasting and self.link.dialect == "mysql":
                self._send()  # no rollback takes a write to MyISAM back
        return Replay(cursor, returned) if columns else None

    def _control(self, kind: Control, run: Callable[[], Any]) -> None:
        if kind is Control.COMMIT:
            self.commit(run)
        else:
            with self._controlling(kind):
                run()

    @contextlib.contextmanager
    def _controlling(self, kind: Control) -> Iterator[None]:
        dialect = self.link.dialect
        unknown = kind in (Control.ALTER, Control.UNKNOWN)
        changes = Changes([SCHEMA] if kind is Control.ALTER else [])
        if unknown:
            changes.everything(self.known.resets())
            self._record(changes, durably=False)
        try:
            yield
            if unknown:
                self._record_unknown(changes)
            elif kind is Control.BEGIN:
                self._explicit = True
                self._begin()
        finally:
            if kind is Control.ROLLBACK:
                self.end()
            elif self._changes is None:
                pass
            elif not self._in_transaction():
                self.commit(lambda: None)
            elif dialect == "sqlite" and not self.link.driver.in_transaction:
                self._send()  # a RELEASE, or a statement for which the driver begins no transaction
            elif dialect == "mysql" and kind is not Control.QUIET:
                self._send()  # it commits before many statements, without being asked

    def _record_unknown(self, changes: Changes) -> None:
        # The statement may be a migration that runs before the outbox exists, or that has just dropped it.
        if self.watcher.options.outbox and outbox.exists(self.link):
            was_open = self.link.dialect != "sqlite" or self.link.driver.in_transaction
            self._record(changes)
            if not was_open and self.link.driver.in_transaction:
                self.link.query("COMMIT")  # the driver began a transaction for our row alone

    def _record(self, changes: Changes, *, durably: bool = True) -> None:
        if self._changes is None:
            self._changes = Changes()
        self._changes.merge(changes)
        self._heed_writes()
        if self.on_write is not None:
            self.on_write()
        if durably and changes and self.watcher.options.outbox:
            # With each statement, as there are more ways to commit than can be seen coming.
            outbox.put(self.link, self.known.engine.settings.namespace, changes.names())

    def _heed_writes(self) -> None:
        """This context reads its own writes, and a load that can see them is kept from everybody else."""
        if self._bypass is None:
            self._bypass = Bypass(self.known.engine.settings, lasting=True)
        scope.carry(self._bypass)
        if (here := current.get()) is not None and (frame := here.running()) is not None:
            frame.spoiled = True

    def _send(self) -> None:
        if not self._changes:
            return
        known, wait = self.watcher.knowledge(), self.watcher.options.wait
        known.run(self.link, invalidate(known.engine, self._changes.names(), wait=wait))
        # That has brought us up to date with the log, where another process may have announced a newer schema.
        if self._era is not None and (known is not self.known or known.era != self._era):
            self._era = None
            self._changes.everything(())
            known.run(self.link, invalidate(known.engine, [EVERY_READ], wait=wait))

    def _send_in_doubt(self) -> None:
        """The COMMIT gave no answer. It may have succeeded, or be about to."""
        assert self._changes is not None
        wiring, names = self.watcher.knowledge().wiring, self._changes.names()

        def again() -> Steps[None]:
            yield Wait([wiring.closing], wiring.engine.now() + _SETTLING)
            yield from invalidate(wiring.engine, names, wait=False)

        wiring.spawn(again(), "commit")
        self._send()
