"""Follows one connection's statements: gives its reads to the running load, and its writes to the transaction."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from seawall.ext import Load, running_load
from seawall.orm import joins, loads, policies, preambles, tenants
from seawall.orm.changes import Changes, swept
from seawall.orm.controls import Controls
from seawall.orm.effects import ANY_SETTING, NONE
from seawall.orm.link import described
from seawall.orm.reads import UNCLEAR, Read
from seawall.orm.replay import Replay, Resumed
from seawall.orm.rows import Statement, Writing
from seawall.orm.schema import ANY_WRITE, EVERY_READ, MOST_MET
from seawall.orm.schema_cache import Layout
from seawall.orm.settings import TRANSLATION
from seawall.orm.shapes import Declared, Shapes
from seawall.orm.standing import StandingChanges
from seawall.orm.statements import Control, control, is_select, verb_of
from seawall.orm.watcher import read_unwatched
from seawall.orm.writes import Insert, Sweep, Write

MOST_PAST_READS = 200
# A query of ours must not come between these and the statement that they ask about.
_ABOUT_LAST_STATEMENT = re.compile(
    r"\s*select\s+(?:(?:found_rows|row_count)\(\)|@@\w+_count)(?:\s+as\s+\w+)?[\s;]*", re.IGNORECASE
)
_OF_ANOTHER_CACHE = "Its loader reads a database that another Cache watches, whose invalidations would not reach it."

PastReads = list[tuple[str, Any]]


def _is_by_place(row: object) -> bool:
    """A row factory may give something else than the drivers' own tuples, or asyncpg's records."""
    return isinstance(row, tuple) or type(row).__module__.startswith("asyncpg.")


class Tracker(Controls):
    """An ORM's adapter makes one for each connection, and calls `reads`, `execute`, `commit` and `end` as it works."""

    past_reads: PastReads | None = None  # collects the reads, for a session that keeps their results
    awaits_rows: Callable[[Any], None] | None = None

    def reads(self, sql: str | None, parameters: Any, gives_rows: bool = False) -> bool:
        """Call it before each statement, with None for one that is sure to write. If it says no, call `execute`.

        With `gives_rows`, the caller runs the statement through `read` if `awaits_rows` is set afterwards.
        """
        schemas, settings = self.schemas, self.settings
        if not schemas.process.is_alive:
            schemas = self.schemas = self.watcher.schema_cache()
        if (self._changes is not None or self._is_locking) and not self.is_open():
            self.commit()  # it ended on the driver's own connection
        if self._began is None and self.is_open():
            self._begin()
        if self._is_locking or self._locks.bypass is not None or settings.changes:
            self._share_state()
        if sql is None:
            return False
        if self._changes is not None:
            self._skip_cache()
            if EVERY_READ in self._changes:  # its view of the catalog may be its own, and is not for the others
                return is_select(sql) and self._effects(sql) is NONE
        layout = schemas.layouts.get(settings.database)  # type: ignore[arg-type]
        if layout is None or schemas.process.now() >= layout.until:
            if control(sql) is not None:
                return False
            layout = self._layout()
        effects, only_reads = layout.effects_of(sql)
        if not only_reads and type(layout.get(sql, self._style(parameters))) is not Read:
            return False
        if (past_reads := self.past_reads) is not None and len(past_reads) <= MOST_PAST_READS:
            past_reads.append((sql, parameters))
        if effects is not NONE or not only_reads:
            if effects.changes_session_locks():
                return False  # its result tells whether it got them
            self._note_effects(sql, parameters, effects)
        running = running_load(even_untracked=True)
        if (self.session is not None or running is not None) and self.isolation.is_dirty():
            self._note_dirty_read()
        if running is not None and (load := running_load()) is not None:
            if not load.belongs_to(self.watcher.cache):
                read_unwatched(_OF_ANOTHER_CACHE)
            elif not self._add_dependencies(load, layout, sql, parameters, gives_rows=gives_rows):
                return False
        return True

    def read(self, cursor: Any, run: Callable[[], Any]) -> Replay:
        """Call `run`, which executes the query on the cursor. Returns a cursor to read in its place."""
        depend, self.awaits_rows, rows = self.awaits_rows, None, None
        assert depend is not None
        try:
            run()
            ahead = cursor.fetchmany(MOST_MET + 1) if cursor.description else ()
            if cursor.description and len(ahead) <= MOST_MET and all(map(_is_by_place, ahead[:1])):
                rows = ahead
        finally:
            depend(rows)
        return Resumed(cursor, ahead)

    def _add_dependencies(self, load: Load, layout: Layout, sql: str, parameters: Any, *, gives_rows: bool) -> bool:
        """Make the load depend on the statement. False if that turns out not to be a read."""
        settings, style, values = self.settings, self._style(parameters), None
        if self.link.dialect != "mysql" or not _ABOUT_LAST_STATEMENT.fullmatch(sql):
            former = settings.database
            may_search = bool(settings.usual.changed) and layout.may_search(sql, style)
            values = settings.ask(layout.schema, layout.effects_of(sql)[0].sees, may_search=may_search)
            if settings.database != former:  # it was chosen on the driver's own cursor
                layout = self._layout()
                values = settings.ask(layout.schema, layout.effects_of(sql)[0].sees, may_search=may_search)
        layout, plan, database = self._plan(layout, sql, style, (values or {}).get("search_path"))
        if type(plan) is not Read:
            return False
        self._check_read(load, layout, sql, plan)
        if values is not None:
            settings.check(load, values, layout.schema)
            settings.check_engine(load, values, layout.schema, plan)
            if not layout.effects_of(sql)[0].sets:
                plan = policies.confined(plan, self.link, values)
        if ANY_WRITE in plan.fixed:  # it was not understood
            layout.review_soon()
        elif plan.is_shared or database:
            plan = tenants.placed(layout, plan, database, (values or {}).get("search_path", ()))
        if self._locks.bypass is not None:
            self._locks.verify(self.link, self.schemas.process.now())
        if self._began is not None:
            load.backdate(self._began)
        if self._held:
            load.backdate(self._held[0])
        if self.session is not None:
            self.session.note_load(load)
        joined = None
        if plan.has_joins and load.is_stored and not self.isolation.locks_what_it_reads():
            joined = joins.follow(self.link, plan, parameters, style)
        depend = functools.partial(loads.depend, load, Shapes.of(self.schemas.process), plan, parameters, joined)
        if gives_rows and plan.wants_rows and load.is_stored:
            self.awaits_rows = depend
        else:
            depend(None)
        return True

    def _note_dirty_read(self) -> None:
        if self.session is not None:
            self.session.saw_uncommitted()
        if (load := running_load(even_untracked=True)) is not None:
            load.do_not_share(
                "Its loader reads at the isolation level READ UNCOMMITTED. "
                "Give loaders connections at READ COMMITTED or above."
            )

    def depend_on_past(self, load: Load, past_reads: PastReads) -> None:
        """Make a load depend on reads that were made before it. It runs no query."""
        self._check_past(load, past_reads, is_complete=len(past_reads) <= MOST_PAST_READS)
        layout = self.schemas.layouts.get("")
        if layout is None or len(past_reads) > MOST_PAST_READS or "database" in self.settings.usual.changed:
            loads.depend_on_all(load)
            sees = frozenset({ANY_SETTING})
            if layout is not None:
                self.settings.check_engine(load, self.settings.usual.values or {}, layout.schema, UNCLEAR)
            homes = [name.lower() for name in list(self.schemas.layouts) if name]
            if (homes := homes or list(layout.schema.tenants if layout else ())) or layout is None:
                self.settings.check_origin(load, homes)
        else:
            sees, shapes = frozenset(), Shapes.of(self.schemas.process)
            for sql, parameters in past_reads:
                if (known := layout.for_past(sql, style := self._style(parameters))) is None and layout.schema.tenants:
                    self.settings.check_origin(load, layout.schema.tenants)
                plan = UNCLEAR if known is None else known.get(sql, style)
                read = plan if isinstance(plan, Read) else UNCLEAR
                # The search path may have been another one then.
                loads.depend(load, shapes, tenants.placed(layout, read, "", ()) if read.is_shared else read, parameters)
                sees |= layout.effects_of(sql)[0].sees
                self.settings.check_engine(load, self.settings.usual.values or {}, layout.schema, read)
                for table, qualifier in read.tables if read.is_shared else ():
                    if table.has_namesakes and (not qualifier or TRANSLATION in self.settings.usual.changed):
                        self.settings.check_origin(load, [qualifier] if qualifier else layout.schema.tenants)
        if self.settings.changes:
            self.settings.check(load, self.settings.noted(sees), self._schema())

    def execute(self, statement: Statement) -> Replay | None:
        """Run it. The result may be a new cursor to read."""
        self._statement, sql, sets, cursor = statement.sql, statement.sql, statement.sets, statement.cursor
        try:
            replay = self._execute(statement)
        finally:
            # Afterwards, as it may have begun the transaction. Even if it failed, a part of a script may have run.
            self._note_effects(sql, sets[0] if sets else None, effects := self._effects(sql))
        if effects.changes_session_locks():
            columns, returned = described(cursor) if replay is None else ([], [()])
            self._locks.count(sql, effects, returned)
            replay = Replay(cursor, returned) if columns else replay
        if self.link.dialect == "mysql" and control(sql) is not None:
            self._locks.note_table_locks(sql)
        return replay

    def _execute(self, statement: Statement) -> Replay | None:
        sql, sets = statement.sql, statement.sets
        plan: Read | Write | Control | None = control(sql)
        if plan is None and self._changes is not None and EVERY_READ in self._changes:
            plan = Control.UNKNOWN
        if plan is None:
            layout = self._layout(ask="database" in self.settings.usual.changed)
            style = "" if sets and sets[0] is None else self.link.style
            layout, plan, database = self._plan(layout, sql, style)
            if isinstance(plan, Write) and sets:
                write = Sweep() if self._temporary.has_triggers() else plan
                with self._committing(layout, write) if self._commits_itself(sql) else contextlib.nullcontext():
                    is_covered = StandingChanges.of(self.schemas).would_cover(layout, write)
                    homes = None if is_covered else self._homes(layout, write, database)
                    follow = functools.partial(self._write, layout, write, homes)
                    count = layout.preamble_of(sql, style)
                    return preambles.follow(self.link, statement, count, follow) if count else follow(statement)
        return self._control(plan if isinstance(plan, Control) else Control.QUIET, sql, statement.cursor, statement.run)

    def unseen(self, sql: str = "") -> contextlib.AbstractContextManager[None]:
        """For a block that runs SQL in some other way. Give the statement if there is one, as for a COPY."""
        self.reads(None, None)
        return self._unseen(sql)

    def _commits_itself(self, sql: str) -> bool:
        if self.link.dialect == "sqlite" and not self.link.in_transaction() and verb_of(sql) == "with":
            return True  # the driver goes by the first word, and begins no transaction for this one
        return not self.is_open()

    def _committing(self, layout: Layout, write: Write) -> contextlib.AbstractContextManager[None]:
        """What goes round a write that commits by itself."""
        if isinstance(write, Sweep) or self.watcher.options.outbox or self.link.dialect == "sqlite":
            return self._own_transaction()
        table = write.table
        reaches_further = table.triggers or table.on_delete or table.on_update or table.name in layout.guards
        if reaches_further:
            return self._own_transaction()
        if self._join_standing(swept(layout, write)):
            return self._as_it_is()
        # MySQL locks a row and its index entries in either order, so holding them any longer makes deadlocks likelier.
        if self.link.dialect != "mysql" or isinstance(write, Insert) or self._may_be_read(table.name):
            return self._own_transaction()
        self._go_by(layout)
        self._record(swept(layout, write), durably=False)
        self.open_change()
        return self._as_it_is()

    def _may_be_read(self, table: str) -> bool:
        self._declared()
        return Shapes.of(self.schemas.process).is_read(table)

    def _declared(self) -> Declared:
        shapes = Shapes.of(self.schemas.process)
        if shapes.is_due():
            self.schemas.run(self.link, shapes.ask())
        return shapes.declared() or {}

    @contextlib.contextmanager
    def _as_it_is(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.commit()

    @contextlib.contextmanager
    def _own_transaction(self) -> Iterator[None]:
        """A transaction for one statement, so that its change opens ahead of the commit and the outbox goes along."""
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

    def _write(self, layout: Layout, write: Write, homes: list[str] | None, statement: Statement) -> Replay | None:
        """With None for `homes`, no reader is expected to care which rows it changes."""
        self._go_by(layout)
        if isinstance(write, Insert):
            self.schemas.warn_of_unplaced(layout)
        elif isinstance(write, Sweep) and not write.tables:
            layout.review_soon()
        declared = None if homes is None else self._declared()
        statement.is_flush = self.session is not None and self.session.is_flushing()
        writing = Writing(self.link, layout, statement, homes or ())
        # No rollback takes a write to MyISAM back, so the statement is its own commit.
        is_final = self.link.dialect == "mysql" and isinstance(write, Sweep) and not write.is_transactional()
        if is_final:
            changes = Changes(homes=homes or ())
            changes.sweep(layout, write.sweep())
            self._record(changes, durably=False)
            self.open_change()
        try:
            replay = writing.run(write, declared)
            self._record(writing.changes)
        except BaseException as error:
            # A single statement that is followed row by row is all or nothing.
            if (
                writing.has_run
                or len(statement.sets) > 1
                or isinstance(write, Sweep)
                or not isinstance(error, Exception)
            ):
                with contextlib.suppress(Exception):  # PostgreSQL takes no more statements, and will not commit
                    self._record(swept(layout, write), durably=isinstance(error, Exception))
            raise
        finally:
            if is_final:
                self._send(holds_locks=True)
        return replay
