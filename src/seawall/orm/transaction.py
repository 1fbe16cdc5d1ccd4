"""A connection's open transaction: since when it may show a snapshot, and what its commit has to invalidate."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Protocol

from seawall.ext import Bypass, Load, Moment, running_load
from seawall.ext.guards import reset_name
from seawall.ext.toolkit import Steps, Wait
from seawall.orm.changes import Changes
from seawall.orm.commits import Commit, confirm_all
from seawall.orm.isolation import Isolation
from seawall.orm.link import Link
from seawall.orm.schema import EVERY_READ, SCHEMA
from seawall.orm.schema_cache import SchemaCache
from seawall.orm.shapes import Shapes
from seawall.orm.standing import StandingChange, StandingChanges
from seawall.orm.watcher import DatabaseWatcher

_SETTLING = 1.0  # how long after its connection was lost a COMMIT is expected to have ended


class Session(Protocol):
    """Something that keeps the results of the connection's reads."""

    def note_load(self, load: Load) -> None:
        """The load is about to run a query through it."""

    def saw_uncommitted(self) -> None:
        """It may have been shown what was never committed."""

    def flushed(self) -> None:
        """Its transaction has written."""

    def changed(self) -> None:
        """Its transaction skips the cache from now on."""

    def is_flushing(self) -> bool:
        """Whether the statements are those that write its objects' changes."""

    def transaction_ended(self) -> None:
        """A transaction that may have skipped the cache is over."""

    def confirms_later(self) -> list[Commit] | None:
        """If it is committing: those that it will confirm once it has given its connections back."""


class Transaction:
    """One object serves all of a connection's transactions in turn. It is the base of `Tracker`."""

    def __init__(self, watcher: DatabaseWatcher, link: Link) -> None:
        self.watcher = watcher
        self.link = link
        self.isolation = Isolation(link)
        self.session: Session | None = None
        self.confirm_later: list[Commit] | None = None  # set by an owner that may give the connection back first
        self._commit: Commit | None = None  # from the opening of its change to the close
        self._standing: StandingChange | None = None  # one that it has joined in place of that
        self._began: Moment | None = None
        self._held: list[Moment] = []
        self._explicit = False  # it began by a statement, on a connection that otherwise commits each one
        self._changes: Changes | None = None  # None until it writes
        self._bypass: Bypass | None = None
        self._generation: int | None = None  # of the oldest layout that the changes were named by
        self._filters: Collection[str] | None = None  # the Bloom filters that were known at the first change
        self._pin = object()
        self.schemas: SchemaCache = watcher.schema_cache()

    def __del__(self) -> None:
        self._release()  # and no more, as the collector runs in anybody's context

    def has_written(self) -> bool:
        return self._changes is not None

    def skips_cache(self) -> bool:
        return self._bypass is not None and self._bypass.active

    def expect_writes(self) -> Bypass:
        """This context owns the transaction, so it must read the writes of the tasks and threads that it starts."""
        if self._bypass is None:
            self._bypass = Bypass(self.watcher.cache, lasting=True, active=False)
        self._bypass.carry()
        return self._bypass

    def oldest(self, moment: Moment) -> Moment:
        """The oldest that anything can be which the connection has read since this moment."""
        for other in self._began, self._held[0] if self._held else None:
            if other is not None and other.time < moment.time:
                moment = other
        return moment

    def moment(self) -> Moment:
        """The oldest that anything can be which the connection reads from now on."""
        if self._began is not None:
            return self._began
        if not self.schemas.process.is_alive:
            self.schemas = self.watcher.schema_cache()
        return self.schemas.moment(self.link)

    def hold(self) -> Callable[[], object]:
        """The connection may show the present state, transaction or not, until the result is called."""
        self._held.append(moment := self.moment())
        return lambda: self._held.remove(moment)

    def recover(self) -> None:
        """The connection is to commit a transaction that another one prepared, and only that one knew its writes."""
        self.schemas = self.watcher.schema_cache()
        self._record(self._everything(), durably=False)

    def open_change(self) -> None:
        """The writes so far may be about to be committed. If we die from here on, no old value is left behind."""
        if self._changes:
            if self._commit is None and self._join_standing(self._changes) and self._is_covered():
                return
            commit = self._current_commit()
            if self._generation not in (None, commit.schemas.generation):
                self._changes.everything(())
            commit.open(self._changes.names(Shapes.of(commit.schemas.process).declared()))

    def commit(self, run: Callable[[], Any] | None = None) -> None:
        """Invalidate round `run`, which commits. Without it, the commit has happened already."""
        if run is not None:
            self.open_change()
            try:
                run()
            except BaseException as error:
                self._commit_failed(error)
                raise
        try:
            self._send()
        finally:
            self.end()

    def end(self) -> None:
        """The transaction is over. What was not sent by now was rolled back."""
        bypass = self._bypass
        self._release()
        if self._commit is not None:
            self._commit.end()
            self._commit = None
        if self._changes is not None:
            if SCHEMA in self._changes:
                self.schemas.forget()
            self._changes = self._generation = self._filters = None
        if bypass is not None:
            if self.session is not None:
                self.session.transaction_ended()
            bypass.close()

    def _release(self) -> None:
        self._explicit = False
        self.isolation.end_transaction()
        if self._standing is not None:
            self._standing.users.discard(self._pin)
            self._standing = None
        if self._began is not None:
            self._began.unpin(self._pin)
            self._began = None
        if self._bypass is not None:
            self._bypass.end()
            self._bypass = None

    def _begin(self) -> None:
        """Note the time, since from here on the connection may show a snapshot."""
        self._began = self._began or self.schemas.moment(self.link)
        self._began.pin(self._pin)

    def is_open(self) -> bool:
        return self._explicit or not self.link.is_autocommit() or self.link.in_transaction()

    def _everything(self, *names: str) -> Changes:
        """For writes that cannot be followed."""
        self._note_filters(patterns := self.schemas.all_filters(self.link))
        return Changes([*names, EVERY_READ, *map(reset_name, patterns)])

    def _note_filters(self, patterns: Collection[str]) -> None:
        if self._filters is None:
            self._filters = patterns

    def _record(self, changes: Changes, *, durably: bool = True) -> None:
        if self._changes is None:
            self._changes = Changes()
        self._changes.merge(changes)
        self._skip_cache()
        if self.session is not None:
            self.session.flushed()
        if durably and changes and self.watcher.options.outbox:
            # With each statement, as there are more ways to commit than can be seen coming.
            self.watcher.outbox.put(self.link, changes.as_json())

    def _skip_cache(self) -> None:
        """This context reads its own writes, and a load that can see them is kept from everybody else."""
        self.expect_writes().activate()
        if self.session is not None:
            self.session.changed()
        if (load := running_load(even_untracked=True)) is not None:
            load.do_not_share()

    def _join_standing(self, changes: Changes) -> bool:
        if self._standing is None:
            self._standing = StandingChanges.of(self.schemas).join(changes, self._pin)
        return self._standing is not None

    def _is_covered(self) -> bool:
        """Whether a standing change, which was open before the commit and still is, makes its names needless."""
        standing, process = self._standing, self.schemas.process
        if standing is None or self._changes is None or self._commit is not None or not process.is_alive:
            return False
        is_current = self._generation == self.schemas.generation
        return is_current and standing.covers(self._changes, self._generation, process.now())

    def _current_commit(self) -> Commit:
        if self._commit is None:
            self._commit = Commit(self.watcher.schema_cache(), self.link, wait=self.watcher.options.wait)
        return self._commit

    def _send(self, *, holds_locks: bool = False) -> None:
        """The writes so far may have been committed. With `holds_locks`, the wait is left to the final commit."""
        if not (changes := self._changes) or self._is_covered():
            return
        commit = self._current_commit()
        schemas, shapes = commit.schemas, Shapes.of(commit.schemas.process)
        is_sent = commit.close(changes.names(declared := shapes.declared()))
        # That has brought us up to date, so we may have heard of a new shape, a newer schema or a new Bloom filter.
        if self._generation not in (None, schemas.generation):
            self._generation = None
            changes.everything(map(reset_name, schemas.all_filters(self.link)))
            commit.close(changes.names(declared))
        if (latest := shapes.declared() if is_sent else None) is not declared:
            commit.close(changes.names(latest))
        if self._filters is not None and (
            missed := schemas.run(self.link, schemas.filters.missed(self._filters, sent=is_sent))
        ):
            commit.close(missed)
        if is_sent:
            StandingChanges.of(schemas).note_commit(changes)
        self._commit, later = None, self.confirm_later
        if later is None and self.session is not None:
            later = self.session.confirms_later()
        if holds_locks:
            commit.end()
        elif later is not None:
            later.append(commit)
        else:
            confirm_all([commit], None if self.link.spares is None else lambda: [self.link])

    def _withdraw(self) -> None:
        """Nothing was committed after all, so what is open is closed with no wait."""
        if (commit := self._commit) is not None:
            commit.close()
            self._commit = None
            commit.end()

    def _commit_failed(self, error: BaseException) -> None:
        if self.link.dialect == "sqlite" and self._changes is not None and self.link.in_transaction():
            self._withdraw()  # the transaction goes on, and may yet be committed
            return
        try:
            # Each driver and each ORM has a class of its own by this name.
            if "IntegrityError" in (cls.__name__ for cls in type(error).__mro__):
                self._withdraw()
            elif self._changes:
                self._send_in_doubt(self._changes.names())
        finally:
            self.end()

    def _send_in_doubt(self, names: list[str]) -> None:
        """The COMMIT gave no answer. It may have succeeded, or be about to."""
        schemas = self.watcher.schema_cache()
        process = schemas.process

        def again() -> Steps[None]:
            yield Wait([process.closing], process.now() + _SETTLING)
            yield from process.invalidate(schemas.as_sent(names), wait=False)

        process.spawn(again(), "commit")
        self._send()
