"""A connection's open transaction: since when it may show a snapshot, and what its commit has to invalidate."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from seawall.core import scope
from seawall.core.frames import Frame
from seawall.core.invalidation import invalidate
from seawall.core.scope import Bypass, current
from seawall.core.steps import Steps, Wait
from seawall.orm import arguments
from seawall.orm.changes import Changes
from seawall.orm.guards import reset_name
from seawall.orm.isolation import Isolation
from seawall.orm.knowledge import Knowledge
from seawall.orm.link import Link
from seawall.orm.loads import Moment
from seawall.orm.schema import EVERY_READ, SCHEMA
from seawall.outbox import table as outbox
from seawall.runtime.forks import ALIVE

if TYPE_CHECKING:
    from seawall.orm.watcher import Watcher

_SETTLING = 1.0  # how long after its connection was lost a COMMIT is expected to have ended


class Session(Protocol):
    """Something that keeps the results of the connection's reads."""

    def serve(self, frame: Frame) -> None: ...

    def wrote(self) -> None:
        """It may have been shown what was never committed."""

    def flushed(self) -> None:
        """Its transaction has written."""

    def changed(self) -> None:
        """Its transaction skips the cache from now on."""

    def settled(self, *, rolled_back: bool) -> None:
        """That transaction has ended."""


class Transaction:
    """One object serves all of a connection's transactions in turn."""

    def __init__(self, watcher: Watcher, link: Link) -> None:
        self.watcher = watcher
        self.link = link
        self.isolation = Isolation(link)
        self.session: Session | None = None
        self._began: Moment | None = None
        self._held: list[Moment] = []
        self._explicit = False  # it began by a statement, on a connection that otherwise commits each one
        self._changes: Changes | None = None  # None until it writes
        self._bypass: Bypass | None = None
        self._era: int | None = None  # of the oldest layout that the changes go by
        self._named: Collection[str] | None = None  # the Bloom filters that the first of them goes by
        self._pin = object()
        self.known: Knowledge = watcher.knowledge()
        arguments.watch(self.known.engine.settings)

    def __del__(self) -> None:
        self._release()  # and no more, as the collector runs in anybody's context

    def has_written(self) -> bool:
        return self._changes is not None

    def skips_cache(self) -> bool:
        return self._bypass is not None and self._bypass.active

    def expect_writes(self) -> None:
        """This context owns the transaction, so it must read the writes of the tasks and threads that it starts."""
        if self._bypass is None:
            self._bypass = Bypass(self.known.engine.settings, lasting=True, active=False)
        scope.carry(self._bypass)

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
        known = self.known
        if not known.wiring.gate[ALIVE]:
            known = self.known = self.watcher.knowledge()
        if not known.has_met:
            known.meet(self.link)
        return Moment(known.engine)

    def hold(self) -> Callable[[], object]:
        """The connection may show the present state, transaction or not, until the result is called."""
        self._held.append(moment := self.moment())
        return lambda: self._held.remove(moment)

    def add(self, names: Iterable[str]) -> None:
        """Invalidate these names too when the transaction commits, or now if there is none."""
        self.known = self.watcher.knowledge()
        self._record(Changes(names))
        if not self._is_open():
            self.commit()

    def recovered(self) -> None:
        """The connection has committed a transaction that another one prepared, and only that one knew its writes."""
        self.known = self.watcher.knowledge()
        self._record(self._everything(), durably=False)
        self.commit()

    def commit(self, run: Callable[[], Any] = lambda: None) -> None:
        """Call `run`, which commits, and then invalidate."""
        try:
            run()
        except BaseException as error:
            if self.link.dialect == "sqlite" and self._changes is not None and self.link.in_transaction():
                raise  # it is still open, and may yet be committed
            try:
                # Each driver and each ORM has a class of its own by this name.
                if self._changes and "IntegrityError" not in (cls.__name__ for cls in type(error).__mro__):
                    self._send_in_doubt(self._changes.names())
            finally:
                self.end()
            raise
        try:
            self._send()
        finally:
            self.end(rolled_back=False)

    def end(self, *, rolled_back: bool = True) -> None:
        """The transaction is over. What was not sent by now was rolled back."""
        had_bypass = self._bypass is not None
        self._release()
        if self._changes is not None:
            if SCHEMA in self._changes:
                self.known.forget()
            self._changes = self._era = self._named = None
        if had_bypass:
            if self.session is not None:
                self.session.settled(rolled_back=rolled_back)
            scope.tidy()

    def _release(self) -> None:
        self._explicit = self.isolation.for_now = False
        if self._began is not None:
            self._began.engine.ledger.pins.pop(self._pin, None)
            self._began = None
        if self._bypass is not None:
            self._bypass.end()
            self._bypass = None

    def _begin(self) -> None:
        """Note the time, since from here on the connection may show a snapshot."""
        known = self.known
        began = self._began = self._began or (Moment(known.engine) if known.has_met else self.moment())
        began.engine.ledger.pins[self._pin] = began.tick

    def _is_open(self) -> bool:
        return self._explicit or not self.link.is_autocommit() or self.link.in_transaction()

    def _everything(self, *names: str) -> Changes:
        """For writes that cannot be followed."""
        self._go_by(patterns := self.known.all_filters(self.link))
        return Changes([*names, EVERY_READ, *map(reset_name, patterns)])

    def _go_by(self, patterns: Collection[str]) -> None:
        if self._named is None:
            self._named = patterns

    def _record(self, changes: Changes, *, durably: bool = True) -> None:
        if self._changes is None:
            self._changes = Changes()
        self._changes.merge(changes)
        self._heed_writes()
        if self.session is not None:
            self.session.flushed()
        if durably and changes and self.watcher.options.outbox:
            # With each statement, as there are more ways to commit than can be seen coming.
            outbox.put(self.link, self.known.engine.settings.namespace, changes.names())

    def _heed_writes(self) -> None:
        """This context reads its own writes, and a load that can see them is kept from everybody else."""
        self.expect_writes()
        assert self._bypass is not None
        self._bypass.active = True
        if self.session is not None:
            self.session.changed()
        if (here := current.get()) is not None and (frame := here.running()) is not None:
            frame.do_not_share()

    def _send(self) -> None:
        if not self._changes:
            return
        known, wait = self.watcher.knowledge(), self.watcher.options.wait
        receipt = known.run(self.link, invalidate(known.engine, self._changes.names(), wait=wait))
        # That has brought us up to date with the log, which may tell of a newer schema or of a new Bloom filter.
        if self._era is not None and known.era != self._era:
            self._era = None
            self._changes.everything(())
            known.run(self.link, invalidate(known.engine, [EVERY_READ, *known.resets(self.link)], wait=wait))
        if self._named is not None:
            known.run(self.link, known.filters.drop_missed(self._named, sent=receipt.sent, wait=wait))

    def _send_in_doubt(self, names: list[str]) -> None:
        """The COMMIT gave no answer. It may have succeeded, or be about to."""
        wiring = self.watcher.knowledge().wiring

        def again() -> Steps[None]:
            yield Wait([wiring.closing], wiring.engine.now() + _SETTLING)
            yield from invalidate(wiring.engine, names, wait=False)

        wiring.spawn(again(), "commit")
        self._send()
