"""Invalidate: announce, delete, announce again, and wait until every reader knows or has lost its lease."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from seawall._base.log import log
from seawall._base.steps import Signal, Steps, Wait
from seawall._core.engine import Engine
from seawall._core.events import Invalidated, SlowConfirmation
from seawall._core.ports import READER_LEASE, Ticket
from seawall._keys.names import NOTICE, hidden_twins
from seawall.errors import RedisError

_PER_EVENT = 1000  # names; one script should not hold Redis up for more than a few milliseconds
_LOOKS = (0.015, 0.1, 0.5)  # seconds into a wait, at which it looks whom it is waiting for
_LOOK_GAP = 0.5  # between the waits that look, so that a busy writer adds little work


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


def invalidate(engine: Engine, names: Sequence[str], *, wait: bool = True) -> Steps[Receipt]:
    if not names:
        return Receipt(confirmed=True, sent=True)
    names = list(dict.fromkeys(names))
    topic, started = os.urandom(8).hex() if wait else "", engine.now()
    try:
        try:
            confirmed = engine.notifications.expect(topic)
            with engine.lock:
                engine.backlog.note_sent(names, engine.now())
            for start in range(0, len(names), _PER_EVENT):
                last = start + _PER_EVENT >= len(names)
                ticket = yield from _announce(engine, names[start : start + _PER_EVENT], topic if last else "")
        except BaseException as error:
            # Also when the caller is cancelled: its write is committed, so the invalidation must not be lost.
            is_first = queue(engine, names)
            if not isinstance(error, RedisError):
                raise
            if is_first:
                log.warning(
                    "Invalidations are queued, and other processes will not see them until Redis is back: %s", error
                )
            return Receipt(confirmed=False, sent=False)
        if wait:
            yield from wait_for_readers(engine, ticket, confirmed)
        if Invalidated in engine.listeners.wanted and not names[0].startswith(NOTICE):
            engine.listeners.emit(Invalidated(names, engine.now() - started if wait else None))
        return Receipt(confirmed=wait, sent=True)
    finally:
        engine.notifications.forget(topic, None)


def invalidate_through(
    engine: Engine, names: Sequence[str], send: Callable[[str], Steps[Ticket | None]]
) -> Steps[None]:
    """For a script that logs the names in one step with a write of its own. `send` gives None if it logged nothing."""
    topic = os.urandom(8).hex()
    try:
        confirmed = engine.notifications.expect(topic)
        if (ticket := (yield from send(topic))) is not None:
            yield from _apply_own(engine, ticket, names)
            yield from wait_for_readers(engine, ticket, confirmed)
    finally:
        engine.notifications.forget(topic, None)


def wait_for_readers(engine: Engine, ticket: Ticket, confirmed: Signal) -> Steps[None]:
    """The wait of promise 1."""
    started = engine.now()
    if ticket.awaited:
        # With no word from Redis, one lease is enough: any lease granted since then includes the event.
        until, behind = started + READER_LEASE, list[str]()
        for look in _LOOKS if SlowConfirmation in engine.listeners.wanted else ():
            yield Wait([confirmed], started + look)
            if confirmed.fired:
                break
            if engine.is_due(("look", look), _LOOK_GAP):
                with contextlib.suppress(RedisError):
                    behind = (yield from engine.backend.readers_behind(ticket.position)) or behind
        if not confirmed.fired:
            yield Wait([confirmed], until)
        if behind:
            engine.listeners.emit(SlowConfirmation(behind, engine.now() - started))
    if ticket.unsettled:
        yield Wait([], started + ticket.unsettled)


def deliver_backlog(engine: Engine) -> Steps[None]:
    """Raises `RedisError`."""
    while engine.backlog.names:
        with engine.lock:
            names = engine.backlog.first(_PER_EVENT)
        yield from _announce(engine, list(names), "")
        with engine.lock:
            engine.backlog.delivered(names)
            if not engine.backlog.names:
                log.info("The queued invalidations have been delivered.")


def _announce(engine: Engine, names: Sequence[str], topic: str) -> Steps[Ticket]:
    known = engine.hiding
    sent = [*names, *hidden_twins(known, names)] if known else names
    ticket = yield from engine.backend.announce(sent, topic)
    yield from _apply_own(engine, ticket, sent)
    if not known.issuperset(ticket.hiding):
        engine.learn_hiding(ticket.hiding)
        if hidden_twins(set(ticket.hiding) - known, names):
            yield from invalidate(engine, names, wait=bool(topic))
    return ticket


def _apply_own(engine: Engine, ticket: Ticket, names: Sequence[str]) -> Steps[None]:
    """Apply our event now. Left to the follower, it would land on the caller's next load and refuse it."""
    with engine.lock:
        applied = ticket.epoch == engine.reader.epoch and engine.reader.apply(ticket.position, names)
    if not applied:
        yield from engine.reader.catch_up()


def queue(engine: Engine, names: Sequence[str]) -> bool:
    """Apply the names here, and have them delivered later. True if nothing was queued before."""
    with engine.lock:
        is_first = not engine.backlog.names
        engine.backlog.add(names)
        engine.reader.void([*names, *hidden_twins(engine.hiding, names)])
    engine.on_queued()
    return is_first
