"""The way of one query. An ORM's adapter calls `prepare`, then `find` if it has no connection yet, then `get`.

Only a caller that has its connection loads, or waits for another's load. Otherwise the waiters could hold all the
connections of the pool while the one that they wait for needs one.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from seawall.errors import ConfigError, RedisError, UnstableArgument, UnsupportedValue
from seawall.ext import Load, Moment, Process, Request, StaleEntry, StalePolicy, is_bypassed, running_load
from seawall.ext.contexts import contexts_of
from seawall.ext.named import NamedCalls
from seawall.ext.toolkit import ABSENT, Steps, digest, raise_if_interruption, seconds
from seawall.orm.demand import Demand
from seawall.orm.keys import QUERIES
from seawall.orm.queries import parameters, reasons
from seawall.orm.queries.contexts import Address, Context, Contexts
from seawall.orm.queries.loaders import MOST_ROWS, Answer, AsyncBridge, AsyncLoader, Fetch, Loader
from seawall.orm.queries.reasons import Reason
from seawall.orm.queries.shapes import Shape, Unused, shape_of
from seawall.orm.queries.volatile import Screen
from seawall.orm.schema import Schema
from seawall.orm.tracker import Tracker
from seawall.orm.watcher import DatabaseWatcher

T = TypeVar("T")

_MOST_SHAPES = 1000  # any further ones count as one
_MOST_SQL = 8_000_000  # characters of the statements that are remembered
_PATIENCE = 5.0  # seconds that a query waits for the same one of another caller
_READ = re.compile(r"(?:[\s(]|/\*.*?\*/|--[^\n]*\n)*+(?:select|with)\b", re.IGNORECASE | re.DOTALL)
_WORD = re.compile(r"\w+")
_FAILED = 3  # libpq's state of a transaction that takes no more statements

_is_reading_context = ContextVar("seawall.queries.context", default=False)


def checked_ttl(ttl: object, option: str) -> float:
    """0 for False, which turns caching off."""
    if ttl is True:
        raise ConfigError(f'{option} is how long a result may be kept, such as "1h", or False.')
    return 0.0 if ttl is False else seconds(ttl, option)


class Statement:
    """What is known of one SQL text."""

    __slots__ = ("id", "may_search", "reason", "schema", "shape", "sql", "suits_pages", "tables")

    def __init__(self, sql: str, shape: Shape) -> None:
        self.sql = sql
        self.id = digest(sql, 18)
        self.shape = shape
        self.schema: Schema | None = None  # by which it was judged
        self.reason: Reason | None = None
        self.may_search = True
        self.tables: list[str] | None = None  # those that it seems to name
        self.suits_pages = True  # until one of its results cannot be stored, which keeps the page from being stored too


class Query(NamedTuple):
    statement: Statement
    parameters: Any
    text: str  # the statement, the parameters and the ttl
    ttl: float


class _RaisesErrors(StalePolicy):
    """The ORM has to hear of a failed statement, even if the entry that it was to refresh is still good."""

    def serves_after(self, stale: StaleEntry, error: Exception) -> bool:
        return False


_STALE_POLICY = _RaisesErrors()


class QueryCache:
    """For one watched database. Any thread may call it. Where a method returns None, the caller runs the query."""

    _demand: Demand  # of the present process

    def __init__(
        self, watcher: DatabaseWatcher, *, ignored: Collection[str] = (), bridge: AsyncBridge | None = None
    ) -> None:
        """`ignored` are those of the cache's contexts that can reach a result only through its SQL."""
        self._watcher = watcher
        self._bridge = bridge
        self._vary = {name: _guarded(read) for name, read in contexts_of(watcher.cache).items() if name not in ignored}
        self._shapes: dict[str, Shape] = {}
        self._statements: dict[str, Statement] = {}
        self._sql_size = 0
        self._unused = Unused()
        self._catalogs: dict[str, tuple[Screen, Contexts]] = {}  # by MySQL's database, as the layouts are
        self._schemas: Any = None
        self._is_ahead = ContextVar("seawall.queries", default=False)  # the caller may know of commits that we do not

    def note_statement(self) -> None:
        """Call it after each statement that has reached the database, even if it failed."""
        if not self._is_ahead.get():
            self._is_ahead.set(True)

    def moment(self) -> Moment:
        """The oldest that the rows of a hit can be, if it is taken before the lookup."""
        return self._process().settled_moment()

    def is_paused(self, sql: str) -> bool:
        return (statement := self._statements.get(sql)) is not None and statement.shape.is_paused

    def prepare(self, sql: str, values: Any, ttl: float) -> Query | None:
        if self._vary and _is_reading_context.get():
            return None
        if (statement := self._statements.get(sql)) is None:
            if not _READ.match(sql):
                return None
            statement = self._add_statement(sql)
        if statement.shape.is_paused and not statement.shape.is_sampled():
            return None
        if statement.reason is not None and (screen := self._catalog("")[0]) and screen.schema is statement.schema:
            self._decline(statement, statement.reason)
            return None
        try:
            return Query(statement, values, f"{statement.id}{ttl}{parameters.spell(values)}", ttl)
        except parameters.UnknownType as error:
            cause = f"A parameter is a {error}, and there is no telling what the driver makes of that."
            self._decline(statement, Reason("parameter", cause, "To cache it, pass a plain value."))
            return None

    def find(self, query: Query, address: Address, tracker: Tracker | None) -> Answer | None:
        """A hit, with no statement. A caller that has a connection gets only a local one, as `get` has the others."""
        statement, shape, (screen, contexts) = query.statement, query.statement.shape, self._catalog("")
        if shape.is_paused or screen is None or contexts is None:
            return None
        if statement.schema is screen.schema and not statement.may_search:
            contexts = contexts.without_searches()
        if (context := contexts.known(address, tracker)) is None:
            return None
        if tracker is not None:
            if (address.may_switch and contexts.has_tenants) or not _shares_its_view(tracker, statement):
                return None
            if not contexts.reads_committed(address, tracker, context):
                return None
        name, before = _name(query, context), self._before()
        if (answer := shape.calls.peek(name)) is ABSENT:
            if tracker is not None or running_load() is not None or parameters.has_present_time(query.parameters):
                return None
            if (request := self._request(query, name, Loader(context.settings, query.ttl))) is None:
                return None
            if (result := self._run(shape.calls.find(request))) is None:
                return None
            answer = result.value
        return self._hit(query, answer, before)

    def get(self, query: Query, address: Address, tracker: Tracker, fetch: Fetch) -> Answer | None:
        """From the cache or from `fetch`, which runs the query. It may leave off after more than `MOST_ROWS`."""
        statement, shape = query.statement, query.statement.shape
        if not _shares_its_view(tracker, statement) or self._watcher.usual.values is None:
            return None
        if shape.is_paused:
            return self._while_paused(query, fetch)
        screen, all_contexts = self._catalog_of(tracker)
        style = "" if query.parameters is None else tracker.link.style
        if statement.schema is not screen.schema:
            statement.may_search = screen.layout.may_search(statement.sql, style)
        contexts = all_contexts if statement.may_search else all_contexts.without_searches()
        if address.may_switch and contexts.has_tenants and not self._vary:
            self._report(QUERIES, reasons.MAY_SWITCH)
            return None
        context = contexts.known(address, tracker) or contexts.ask(address, tracker)
        if not contexts.reads_committed(address, tracker, context):
            self._report(QUERIES, reasons.SNAPSHOT)
            return None
        if statement.schema is not screen.schema:
            layout = tracker.layout_of(statement.sql, style)
            statement.reason = screen.reason_against(statement.sql, style, tracker.link, layout)
            statement.may_search, statement.tables = layout.may_search(statement.sql, style), None
            statement.schema = screen.schema
        if statement.reason is not None:
            self._decline(statement, statement.reason)
            return None
        name, before = _name(query, context), self._before()
        if (answer := shape.calls.peek(name)) is not ABSENT:
            return self._hit(query, answer, before)
        if parameters.has_present_time(query.parameters):
            self._decline(statement, reasons.CLOCK)
            return None
        if (outer := running_load()) is not None:
            if not self._may_build_on(outer, statement, context):
                return None
            self._demand.note_value(self._tables(statement))
        self._demand.note_query(self._tables(statement))
        loader = Loader(context.settings, query.ttl, fetch)
        if not context.is_usual:  # the tracker refuses settings that are not in the key, but not their absence
            loader.is_still_so = lambda: contexts.ask(address, tracker).id == context.id
        answer = self._look_up(query, name, loader, before)
        if not loader.was_shared:
            all_contexts.forget(tracker)  # the tracker may have found other settings than we know of
        return answer

    def needs_no_connection(self, address: Address) -> bool:
        """Whether `find` can have an answer without one."""
        contexts = self._catalog("")[1]
        if contexts is None or running_load() is not None:
            return False
        return contexts.without_searches().known(address, None) is not None

    def doubt_context(self, tracker: Tracker) -> None:
        """The application may have set the connection up in ways that no statement shows."""
        for _, contexts in list(self._catalogs.values()):
            contexts.forget(tracker)

    def _look_up(self, query: Query, name: str, loader: Loader, before: Moment | None) -> Answer | None:
        statement, shape = query.statement, query.statement.shape
        if (request := self._request(query, name, loader)) is None:
            return None
        try:
            result = self._run(shape.calls.get(request))
        except UnsupportedValue as error:
            cause = "A result holds a value of a type that cannot be stored."
            reason = Reason("type", cause, str(error).partition("cannot be cached: ")[2])
            return self._unstorable(statement, loader.answer, reason)
        if loader.answer is None:
            return self._hit(query, result.value, before)
        if loader.is_huge:
            return self._unstorable(statement, loader.answer, reasons.HUGE)
        if not (result.offline or shape.calls.is_wrapped):  # an outage or a switch says nothing about the shape
            shape.note_refused() if result.entry is None else shape.note_stored(hash(query.text), loader.answer[3])
        return loader.answer

    def _hit(self, query: Query, answer: Answer, before: Moment | None) -> Answer | None:
        """A hit must not be older than what the database has shown its caller, or `get_or_create` could fail to find
        the row that it has just failed to create. A writer tells us before it commits, so it is enough to catch up.
        """
        if before is not None:
            process = self._process()
            try:
                self._run(process.catch_up())
            except RedisError:
                return None
            self._is_ahead.set(False)
            if (now := process.moment()).tick != before.tick or now.ledger is not before.ledger:
                return None
        statement = query.statement
        statement.shape.note_hit(hash(query.text))
        self._demand.note_query(statement.tables or self._tables(statement))
        return answer

    def _tables(self, statement: Statement) -> list[str]:
        if statement.tables is None:
            text = statement.sql.lower()
            words, layouts = set(_WORD.findall(text)), [screen.layout for screen, _ in list(self._catalogs.values())]
            statement.tables = [
                table.name
                for layout in layouts[-1:]
                for name, table in layout.widest().schema.tables.items()
                if name in words or (not name.isidentifier() and name in text)
            ]
        return statement.tables

    def _before(self) -> Moment | None:
        return self._process().moment() if self._is_ahead.get() else None

    def _while_paused(self, query: Query, fetch: Fetch) -> Answer:
        shape, answer = query.statement.shape, (query.ttl, *fetch())
        if len(answer[3]) <= MOST_ROWS:
            shape.note_unstored(hash(query.text), answer[3])
        if shape.is_paused:
            self._report(shape.function, reasons.PAUSED)
        else:
            self._process().withdraw_finding(shape.function, reasons.PAUSED.key)
        return answer

    def _may_build_on(self, outer: Load, statement: Statement, context: Context) -> bool:
        """A page may. A cached function reads the database, so that its own ttl and `invalidate` keep their meaning.

        The tracker has no statement by which to check the page's key against the settings, so they must not matter.
        """
        if not (statement.suits_pages and context.is_the_only_one and outer.belongs_to(self._watcher.cache)):
            return False
        return all(
            load.function.partition(":")[0] == "pages" and self._vary.keys() <= load.request.contexts.keys()
            for load in outer.lineage()
        )

    def _request(self, query: Query, name: str, loader: Loader) -> Request | None:
        call: Any = loader if self._bridge is None else AsyncLoader(loader, self._bridge)
        try:
            request = query.statement.shape.calls.request(
                name, call, blocking=self._bridge is None, tags=(), stale_policy=_STALE_POLICY, expected_ttl=query.ttl
            )
        except UnstableArgument as error:
            self._report(QUERIES, Reason("context", "A context cannot be part of a key.", str(error), logging.WARNING))
            return None
        except _NoContext:
            return None
        # Without a cache the database would have had this query anyway, so no load limit may hold it back.
        return None if is_bypassed(self._watcher.cache, request) else request.changed(is_limited=False)

    def _add_statement(self, sql: str) -> Statement:
        text = shape_of(sql)
        function = f"{QUERIES}:{digest(text, 6)}"
        if function not in self._shapes and len(self._shapes) >= _MOST_SHAPES:
            function, text = f"{QUERIES}:other", "All further queries"
        if (shape := self._shapes.get(function)) is None:
            calls = NamedCalls(self._watcher.cache, function, lifetime=_lifetime, vary=self._vary, timeout=_PATIENCE)
            shape = self._shapes.setdefault(function, Shape(function, calls, self._unused))
        self._process().describe_function(function, text)
        if self._sql_size > _MOST_SQL:
            self._statements, self._sql_size = {}, 0
        self._sql_size += len(sql) + 300
        statement = self._statements[sql] = Statement(sql, shape)
        return statement

    def _process(self) -> Process:
        if (schemas := self._schemas) is None or not schemas.process.is_alive:
            schemas = self._watcher.schema_cache()
            self._demand, self._schemas = Demand.of(schemas.process), schemas
            self._statements, self._catalogs = {}, {}  # so that the new process gets their descriptions
        return schemas.process  # type: ignore[no-any-return]

    def _catalog(self, database: str) -> tuple[Screen, Contexts] | tuple[None, None]:
        """What goes by the present reading of the catalog, if there is one."""
        schemas, found = self._schemas, self._catalogs.get(database)
        if found is None or found[0].layout is not schemas.layouts.get(database) or not schemas.process.is_alive:
            return None, None
        return found

    def _catalog_of(self, tracker: Tracker) -> tuple[Screen, Contexts]:
        settings = tracker.settings
        database = settings.ask_database() if settings.database is None else settings.database
        if (found := self._catalog(database))[0] is None:
            self._process()
            layout = self._schemas.current(tracker.link, tracker.moment(), database)
            contexts = Contexts(layout.schema, settings.usual, frozenset(settings.managed))
            found = self._catalogs[database] = Screen(layout), contexts
        return found

    def _run(self, job: Steps[T]) -> T:
        process = self._process()
        return process.run(job) if self._bridge is None else self._bridge.wait(process.arun(job))

    def _unstorable(self, statement: Statement, answer: Answer | None, reason: Reason) -> Answer | None:
        statement.suits_pages = False
        statement.shape.note_refused()
        self._decline(statement, reason)
        return answer

    def _decline(self, statement: Statement, reason: Reason) -> None:
        self._report(statement.shape.function, reason)

    def _report(self, subject: str, reason: Reason) -> None:
        self._process().report_finding(subject, reason.cause, reason.fix, key=reason.key, level=reason.level)


class _NoContext(KeyError):
    """A function of `vary` has failed, as it may outside a request. To the local hit, this is a miss."""


def _guarded(read: Callable[[], object]) -> Callable[[], object]:
    """Neither its failure nor a query of its own, such as for the current user, may keep a query from running."""

    def guarded() -> object:
        token = _is_reading_context.set(True)
        try:
            return read()
        except Exception as error:
            raise_if_interruption(error)
            raise _NoContext from None
        finally:
            _is_reading_context.reset(token)

    return guarded


def _name(query: Query, context: Context) -> str:
    return f"{query.statement.shape.function}:{digest(context.id + query.text, 18)}"


def _shares_its_view(tracker: Tracker, statement: Statement) -> bool:
    """Whether another connection with the same settings would get the same rows."""
    if tracker.has_written() or tracker.skips_cache() or tracker.has_own_state(statement.sql):
        return False
    state = getattr(tracker.link.driver, "pgconn", None) or getattr(tracker.link.driver, "info", None)
    return state is None or state.transaction_status != _FAILED


def _lifetime(answer: Answer) -> tuple[float, float]:
    return answer[0], 0.0
