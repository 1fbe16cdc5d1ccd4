"""Invalidate: mark, delete, mark and tell, and wait until every holder has applied it or has lost its lease."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from seawall._base.log import log
from seawall._base.steps import Steps
from seawall._core.engine import Engine
from seawall._core.events import Invalidated, SlowConfirmation
from seawall._core.notifications import Confirmation
from seawall._core.ports import Ticket
from seawall._keys.names import INTERNAL, NOTICE, UNSTORED, hidden_twins
from seawall.errors import RedisError

_AT_ONCE = 500  # names; one script should not hold Redis up for more than a few milliseconds
_SLOW = 0.015  # seconds; readers that take this much longer than the network are named to operators
_LEAST_PATIENCE = 0.1  # for the opening of a change, during which the database's locks are held


@dataclass(frozen=True, slots=True)
class Receipt:
    """How far an invalidation got. It is true when confirmed."""

    confirmed: bool
    """No later call, in any process, returns what was invalidated."""
    sent: bool
    """Redis has it, and other processes are about to apply it."""

    @property
    def queued(self) -> bool:
        """Redis could not be reached. This process has applied it, and delivers it when Redis is back."""
        return not self.sent

    def __bool__(self) -> bool:
        return self.confirmed


_CONFIRMED, _SENT, _QUEUED = Receipt(True, True), Receipt(False, True), Receipt(False, False)


class Invalidation:
    """One invalidation on its way. Its last job goes through `finish`, and `end` gives it up before that.

    `send` and then `confirm` follow a commit. Or `open` goes ahead of the commit, and `close` and `confirm` follow it.
    While a change is open nothing built on its names is kept, so a writer that dies at any step leaves no old value.
    """

    def __init__(self, engine: Engine, names: Sequence[str], *, wait: bool) -> None:
        self._engine = engine
        self.names = list(dict.fromkeys(names))
        self._wait = wait
        self._started = self._waiting_since = engine.now()
        self._confirmations: list[Confirmation] = []
        self._change = ""
        self._opened: list[Sequence[str]] = []  # the names that were sent with the change, or may have been
        self._is_open = self._is_behind = False
        self._is_sent = not self.names

    @property
    def is_sent(self) -> bool:
        """After `send` or `close`: Redis has the names, and this process has applied every broadcast before them."""
        return self._is_sent

    @property
    def is_open(self) -> bool:
        """After `open`: Redis has the change."""
        return self._is_open

    def send(self) -> Steps[None]:
        """It never raises for a fault of Redis, but queues the names."""
        left = self.names
        try:
            if undeleted := (yield from self._tell(left)):
                left = list(undeleted)
                raise undeleted[left[0]]
            self._is_sent = True
        except BaseException as error:
            # Also when the caller is cancelled: its write is committed, so the invalidation must not be lost.
            is_first = queue(self._engine, left)
            if not isinstance(error, RedisError):
                raise
            if is_first:
                log.warning(
                    "Invalidations are queued, and other processes will not see them until Redis is back: %s", error
                )

    def open(self) -> Steps[None]:
        """Within a short deadline, and without waiting for any reader. If it fails, `close` makes up for that."""
        self._change = os.urandom(8).hex()
        # A function's name has no stamp that a change could keep from being used.
        if names := [name for name in self.names if not name.startswith(INTERNAL)]:
            patience = max(_LEAST_PATIENCE, round(4 * self._engine.reader.round_trip, 1))
            with contextlib.suppress(RedisError):
                self._is_open = not (yield from self._tell(names, patience)) and len(names) == len(self.names)

    def close(self) -> Steps[None]:
        """After the commit or its failure. Unless the change was open all along, this invalidates the names again.

        The reply is needed, since Redis may have lost the change with its epoch.
        """
        engine, opened, self._change, change = self._engine, self._opened, "", self._change
        self._waiting_since = engine.now()  # the commit's own time is no part of the confirmation's
        # A replica's lag counts from now.
        is_covered = self._is_open and not engine.settings.replica_lag
        try:
            for names in opened:
                if (ticket := (yield from engine.backend.close_change(names, change))) is None:
                    is_covered = False
                else:
                    self._is_behind |= not engine.reader.apply_own(ticket, names)
                    # A function that hides these names may have been used for the first time meanwhile.
                    if twins := hidden_twins(ticket.hiding, names):
                        is_covered &= set(twins) <= set().union(*opened)
            if is_covered and self._is_behind:
                yield from engine.reader.catch_up()
        except RedisError:
            is_covered = False
        except BaseException:
            queue(engine, self.names)
            raise
        if is_covered:
            self._is_sent = True
        elif self.names:
            yield from self.send()

    def finish(self, job: Steps[None]) -> Steps[Receipt]:
        """Run `send`, `send_through` or `close`, and then wait for the readers."""
        try:
            yield from job
            receipt = yield from self.confirm()
            self.end()  # not in a `finally`, where a signal's handler could cut it short for good
        except BaseException:
            self.end()
            raise
        return receipt

    def is_prompt(self) -> Steps[bool]:
        """Wait only as long as healthy readers take. If that is enough, `confirm` has nothing left to wait for."""
        return self.is_confirmed_by(self._slow_from())

    def is_confirmed_by(self, time: float) -> Steps[bool]:
        """Like `is_prompt`, with a time of your own on the process's clock."""
        for confirmation in self._confirmations:
            if not (yield from confirmation.wait(self._engine.now, self._slow_from(), time)):
                return False
        return True

    def confirm(self) -> Steps[Receipt]:
        """The wait of promise 1."""
        engine, slow = self._engine, list[str]()
        for confirmation in self._confirmations:
            yield from confirmation.wait(engine.now, self._slow_from(), math.inf)
            slow += confirmation.slow
        if not self._is_sent:
            return _QUEUED
        if self.names and engine.listeners.wanted and not self.names[0].startswith((NOTICE, UNSTORED)):
            engine.listeners.emit(Invalidated(self.names, engine.now() - self._waiting_since if self._wait else None))
        if slow:
            engine.listeners.emit(SlowConfirmation(list(dict.fromkeys(slow)), engine.now() - self._waiting_since))
        return _CONFIRMED if self._wait or not self.names else _SENT

    def send_through(self, send: Callable[[str], Steps[Ticket | None]]) -> Steps[None]:
        """In place of `send`, for a script that tells the holders in one step with a write of its own.

        `send` is given the token, and returns None if the script had nothing to tell. Raises `RedisError`.
        """
        confirmation = self._expect()
        if (ticket := (yield from send(confirmation.token))) is not None:
            yield from self._apply(ticket, self.names, confirmation)
        self._is_sent = True

    def deliver(self) -> Steps[dict[str, RedisError]]:
        """In place of `send`, for names that are queued already. Otherwise as `_tell`."""
        return self._tell(self.names)

    def end(self) -> None:
        for confirmation in self._confirmations:
            self._engine.notifications.forget_confirmation(confirmation.token, None)

    def _slow_from(self) -> float:
        return self._waiting_since + _SLOW + 2 * self._engine.reader.round_trip

    def _tell(self, names: Sequence[str], patience: float = 0.0) -> Steps[dict[str, RedisError]]:
        """Returns the names whose shard has failed. Raises `RedisError` if the directory's has."""
        engine, known, undeleted = self._engine, self._engine.hiding, {}
        sent = [*names, *hidden_twins(known, names)] if known else names
        with engine.lock:
            engine.backlog.note_sent(names, self._started)
        for start in range(0, len(sent), _AT_ONCE):
            some, confirmation = sent[start : start + _AT_ONCE], self._expect() if self._wait else None
            if self._change:
                self._opened.append(some)
            token = "" if confirmation is None else confirmation.token
            ticket = yield from engine.backend.invalidate(some, token, self._change, patience)
            yield from self._apply(ticket, some, confirmation, patience)
            undeleted.update(ticket.undeleted)
            if ticket.hiding and not engine.hiding.issuperset(ticket.hiding):
                engine.learn_hiding(ticket.hiding)
        if engine.hiding is not known and (twins := hidden_twins(engine.hiding - known, names)):
            undeleted.update((yield from self._tell(twins, patience)))
        return undeleted

    def _expect(self) -> Confirmation:
        self._confirmations.append(confirmation := Confirmation())
        self._engine.notifications.expect_confirmation(confirmation)
        return confirmation

    def _apply(
        self, ticket: Ticket, names: Sequence[str], confirmation: Confirmation | None, patience: float = 0.0
    ) -> Steps[None]:
        engine = self._engine
        if confirmation is not None:
            confirmation.expect(ticket.awaited, ticket.unsettled, engine.now())
        else:
            engine.backlog.note_unconfirmed(engine.now())
        is_whole = engine.reader.apply_own(ticket, names)
        if ticket.to_post:
            yield from engine.backend.post(ticket.to_post, patience)
        if not is_whole:
            if self._change:  # the database's locks are held, so this waits for the close
                self._is_behind = True
            else:
                yield from engine.reader.catch_up()


def invalidate(engine: Engine, names: Sequence[str], *, wait: bool = True) -> Steps[Receipt]:
    invalidation = Invalidation(engine, names, wait=wait)
    return (yield from invalidation.finish(invalidation.send()))


def deliver_backlog(engine: Engine) -> Steps[None]:
    """Raises `RedisError`."""
    while engine.backlog.names:
        with engine.lock:
            names = engine.backlog.first(_AT_ONCE, engine.backend.is_reachable)
        if not names:
            return
        undeleted = yield from Invalidation(engine, list(names), wait=False).deliver()
        with engine.lock:
            if undeleted:
                engine.backlog.add(list(undeleted))
            engine.backlog.delivered(names, engine.now())
            if undeleted:
                raise next(iter(undeleted.values()))
            if not engine.backlog.names:
                log.info("The queued invalidations have been delivered.")


def queue(engine: Engine, names: Sequence[str]) -> bool:
    """Apply the names here, and have them delivered later. True if nothing was queued before."""
    with engine.lock:
        is_first = not engine.backlog.names
        engine.backlog.add(names)
        engine.reader.void([*names, *hidden_twins(engine.hiding, names)])
    engine.on_queued()
    return is_first
