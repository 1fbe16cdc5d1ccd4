"""This process as a reader of the log: its position, its lease, and the stamps that it has cached.

A process trusts what it holds only while its lease holds. The lease counts from before the renewal was sent, and
starts only once every event up to that renewal is applied. So a writer that has waited for our acknowledgement,
or for our deadline, knows that we serve nothing it invalidated, however long we were paused in between.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from seawall.core.entry import Entry
from seawall.core.errors import RedisError
from seawall.core.names import EVERYTHING
from seawall.core.ports import READER_LEASE, News
from seawall.core.steps import Steps

if TYPE_CHECKING:
    from seawall.core.engine import Engine

_TRUSTED = READER_LEASE * 0.95  # our clock and Redis's may run at slightly different rates
_GATE = 0.25  # local hits tell nobody that they happen, so one of them is sent this way this often
_IDLE = 2.0
_MOST_STAMPS = 20_000


class Reader:
    def __init__(self, engine: Engine, gate: Any) -> None:
        self._engine = engine
        self.gate = gate  # gate[0] is the time until which local hits need ask nobody
        self.holds = engine.local.capacity > 0  # a process that holds nothing takes no lease
        self.epoch = b""
        self.position = 0
        self.lease = 0.0
        self.stamps: dict[str, bytes] = {}
        self.listeners: list[Callable[[Sequence[str]], None]] = []  # told of each invalidation, under the lock
        self.clock_offset = time.time() - engine.now()  # Redis's clock minus ours
        self._verified = float("-inf")
        self._active = float("-inf")

    def is_trusted(self) -> bool:
        """Whether the lease holds. Asking counts as use, and keeps the follower renewing it."""
        if not self.holds:
            return False
        now = self._engine.now()
        if now < self.gate[0]:
            return True
        with self._engine.lock:
            self._active = now
            if self._engine.local.sweep():
                self.gate[0] = min(self.lease, now + _GATE)
            return now < self.lease

    def verified_at(self, entry: Entry) -> float:
        return max(self._verified, entry.verified)

    def catch_up(self) -> Steps[None]:
        """Apply all that was logged before now. Raises `RedisError`."""
        while not (yield from self.follow(listen=False)):
            pass

    def follow(self, *, listen: bool) -> Steps[bool]:
        """Acknowledge, renew the lease if the cache is in use, and apply what is new. True if that was all."""
        engine = self._engine
        with engine.lock:
            epoch, position = self.epoch, self.position
        sent = engine.now()
        renew = self.holds and sent < self._active + _IDLE
        news = yield from engine.shared.follow(epoch, position, renew=renew, listen=listen)
        with engine.lock:
            # Redis read its clock at some time between our two readings.
            self.clock_offset = min(max(self.clock_offset, news.time - engine.now()), news.time - sent)
            engine.watcher.heard(news.switches, sent)
            complete = self._take(news, epoch)
            if complete:
                self._verified = max(self._verified, sent)
                if renew:
                    self.lease = max(self.lease, sent + _TRUSTED)
        for topic in news.bells:
            if (bell := engine.bells.get(topic)) is not None:
                bell.fire()
        return complete

    def renew(self) -> Steps[RedisError | None]:
        """Catch up and take the lease, where there is one to take. Returns the failure, if any."""
        self._active = self._engine.now()
        try:
            yield from self.catch_up()
        except RedisError as error:
            return error
        return None

    def _take(self, news: News, asked_in: bytes) -> bool:
        if asked_in != self.epoch:  # another thread moved on while this reply was under way
            return news.epoch == self.epoch and self.position >= news.head
        if news.epoch != self.epoch:
            self.restart(news.epoch, news.head)
        elif not all(self.apply(*event) for event in news.events) or (self.position < news.head and not news.events):
            self.restart(news.epoch, max(news.head, self.position))  # the log was trimmed past us
        return self.position >= news.head

    def apply(self, position: int, names: Sequence[str]) -> bool:
        """Apply an event, unless events before it are missing. Call it under the lock."""
        if position > self.position:
            if position - len(names) != self.position:
                return False
            if self._engine.host is not None:
                self._engine.host.record(position, names)
            try:
                self.position = position
                self.void(names)
            except BaseException:
                self.void(names)  # the event will not come again
                raise
        return True

    def restart(self, epoch: bytes = b"", position: int = 0) -> None:
        """Give up all that we hold, since we cannot tell what was invalidated."""
        with self._engine.lock:
            self.surrender()
            if self._engine.host is not None:
                self._engine.host.restart(position)
            try:
                self.epoch, self.position = epoch, position
                self.void([EVERYTHING])
            except BaseException:
                self.void([EVERYTHING])
                raise

    def surrender(self) -> None:
        with self._engine.lock:
            self.gate[0] = self.lease = 0.0

    def void(self, names: Sequence[str]) -> None:
        """Make this process forget what depends on the names."""
        engine = self._engine
        with engine.lock:
            everything = EVERYTHING in names
            if everything:
                self.stamps.clear()
            for name in names:
                self.stamps.pop(name, None)
            engine.local.invalidate(names)
            if not engine.local.sweep():
                self.gate[0] = 0.0  # the functions' indexes still hold some of them
            try:
                for listener in self.listeners:
                    listener(names)
            finally:
                # Last, as a tick is read without the lock: whoever sees the new one must find nothing that it voided.
                if everything:
                    engine.ledger.record_everything()
                else:
                    engine.ledger.record(names)

    def remember(self, stamps: dict[str, bytes], born: int) -> None:
        """Cache stamps that were read after the tick `born`."""
        with self._engine.lock:
            if not self._engine.ledger.changed(stamps, born):
                if len(self.stamps) > _MOST_STAMPS:
                    self.stamps.clear()
                self.stamps.update(stamps)
