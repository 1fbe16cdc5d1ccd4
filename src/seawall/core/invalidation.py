"""Invalidate: announce, delete, announce again, and wait until every reader knows or has lost its lease."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from seawall.core.engine import Engine, log
from seawall.core.errors import RedisError
from seawall.core.names import hidden_twins
from seawall.core.ports import READER_LEASE, Ticket
from seawall.core.steps import Signal, Steps, Wait

_PER_EVENT = 1000  # names; one script should not hold Redis up for more than a few milliseconds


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
    topic, bell = os.urandom(8).hex() if wait else "", Signal()
    started = engine.now()
    if wait:
        engine.bells[topic] = bell
    try:
        try:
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
            yield from wait_for_readers(engine, ticket, bell)
        engine.watcher.invalidated(names, engine.now() - started if wait else None)
        return Receipt(confirmed=wait, sent=True)
    finally:
        engine.bells.pop(topic, None)


def wait_for_readers(engine: Engine, ticket: Ticket, bell: Signal) -> Steps[None]:
    announced = engine.now()
    if ticket.awaited:
        # With no word from Redis, one lease is enough: any lease granted since then includes the event.
        yield from engine.watcher.await_readers(ticket, bell, announced + READER_LEASE)
    if ticket.unsettled:
        yield Wait([], announced + ticket.unsettled)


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
    ticket = yield from engine.shared.announce(sent, topic)
    yield from apply_own(engine, ticket, sent)
    if not known.issuperset(ticket.hiding):
        engine.learn_hiding(ticket.hiding)
        if hidden_twins(set(ticket.hiding) - known, names):
            yield from invalidate(engine, names, wait=bool(topic))
    return ticket


def apply_own(engine: Engine, ticket: Ticket, names: Sequence[str]) -> Steps[None]:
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
