"""This process as a reader of the log: its position, its lease, and the stamps that it has cached.

A process trusts what it holds only while its lease holds. The lease counts from before the renewal was sent, and
starts only once every event up to that renewal is applied. So a writer that has waited for our acknowledgement,
or for our deadline, knows that we serve nothing it invalidated, however long we were paused in between.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from seawall._base.steps import Steps
from seawall._core.ledger import Ledger, Moment
from seawall._core.notifications import Notifications
from seawall._core.ports import READER_LEASE, Backend, News
from seawall._keys.names import EVERYTHING
from seawall._tiers.host import Host
from seawall._tiers.local import Local
from seawall.errors import RedisError

_TRUSTED = READER_LEASE * 0.95  # our clock and Redis's may run at slightly different rates
_GATE = 0.25  # a fast hit tells nobody that it happens, so one hit takes the general path this often
_IDLE = 2.0
_MOST_STAMPS = 20_000


class ReaderOwner(Protocol):
    """What the reader needs of its engine."""

    now: Callable[[], float]
    lock: Any
    ledger: Ledger
    local: Local
    host: Host | None
    backend: Backend
    notifications: Notifications


class Reader:
    def __init__(self, engine: ReaderOwner, gate: Any) -> None:
        self._engine = engine
        self.gate = gate  # gate[0] is the time until which the fast paths need ask nobody
        self.holds = engine.local.capacity > 0  # a process that holds nothing takes no lease
        self.epoch = b""
        self.position = 0
        self.lease = 0.0
        self.heard_until = -math.inf  # a process with no lease asks for the switches again after this time
        self.stamps: dict[str, bytes] = {}
        self.clock_offset = time.time() - engine.now()  # Redis's clock minus ours
        self._on_applied: list[Callable[[Sequence[str]], None]] = []
        self._on_switches: list[Callable[[bytes], None]] = []
        self._verified = -math.inf
        self._active = -math.inf
        self._is_recalling = False

    def on_applied(self, listener: Callable[[Sequence[str]], None]) -> None:
        """Tell it, under the lock, of each invalidation before that is acknowledged."""
        self._on_applied.append(listener)

    def on_switches(self, listener: Callable[[bytes], None]) -> None:
        """Tell it, under the lock, the switches that come with each stretch of the log."""
        self._on_switches.append(listener)

    def start_holding(self) -> None:
        """The process keeps something besides local entries, and so needs a lease."""
        self.holds = True

    def stop_holding(self) -> None:
        self.holds = False
        self.surrender()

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

    def is_current(self) -> bool:
        """Whether a call may go ahead without first asking Redis for news."""
        return self.is_trusted() if self.holds else self._engine.now() < self.heard_until

    def put_off_asking(self) -> None:
        """A process that holds nothing can read the other shards of a Cluster while the log's is away."""
        self.heard_until = self._engine.now() + READER_LEASE

    def close_gate(self) -> None:
        """Send the next hit along the general path."""
        self.gate[0] = 0.0

    def verified_at(self, verified: float) -> float:
        """When something that was loaded or read at `verified`, and is still held, was last known to be current."""
        return max(self._verified, verified)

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
        news = yield from engine.backend.follow(epoch, position, renew=renew, listen=listen)
        with engine.lock:
            # Redis read its clock at some time between our two readings.
            self.clock_offset = min(max(self.clock_offset, news.time - engine.now()), news.time - sent)
            for listener in self._on_switches:
                listener(news.switches)
            self.heard_until = max(self.heard_until, sent + READER_LEASE)
            complete = self._take(news, epoch)
            if complete:
                self._verified = max(self._verified, sent)
                if renew:
                    self.lease = max(self.lease, sent + _TRUSTED)
        engine.notifications.deliver(news.topics)
        return complete

    def renew(self) -> Steps[RedisError | None]:
        """Catch up and take the lease, where there is one to take. Returns the failure, if any."""
        self._active = self._engine.now()
        try:
            yield from self.catch_up()
        except RedisError as error:
            return error
        return None

    def recall(self, host: Host) -> Steps[None]:
        """Read a stretch of the log from before we joined it, by which the host tier can judge older entries."""
        if self._is_recalling:
            return
        try:
            self._is_recalling = True
            with self._engine.lock:
                epoch, floor = self.epoch, host.history.floor
            events = yield from self._engine.backend.events_up_to(epoch, floor)
            with self._engine.lock:
                if self.epoch == epoch:
                    host.record_earlier(floor, events)
        except RedisError:
            pass  # the call goes on to Redis, and reports the failure from there
        finally:
            self._is_recalling = False

    def apply(self, position: int, names: Sequence[str]) -> bool:
        """Apply an event, unless events before it are missing. Call it under the lock."""
        if position > self.position:
            if position - len(names) != self.position:
                return False
            if self._engine.host is not None:
                self._engine.host.record(position, names)
            self._move(self.epoch, position, names)
        return True

    def restart(self, epoch: bytes = b"", position: int = 0) -> None:
        """Give up all that we hold, since we cannot tell what was invalidated."""
        with self._engine.lock:
            self.surrender()
            if self._engine.host is not None:
                self._engine.host.restart(position)
            self._move(epoch, position, [EVERYTHING])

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
                self.close_gate()  # the functions' indexes still hold some of them
            try:
                for listener in self._on_applied:
                    listener(names)
            finally:
                # Last, as a tick is read without the lock: whoever sees the new one must find nothing that it voided.
                if everything:
                    engine.ledger.record_everything()
                else:
                    engine.ledger.record(names)

    def remember(self, stamps: dict[str, bytes], born: Moment) -> None:
        """Cache stamps that were read after that moment."""
        with self._engine.lock:
            if not born.changed(stamps):
                if len(self.stamps) > _MOST_STAMPS:
                    self.stamps.clear()
                self.stamps.update(stamps)

    def _take(self, news: News, asked_in: bytes) -> bool:
        if asked_in != self.epoch:  # another thread moved on while this reply was under way
            return news.epoch == self.epoch and self.position >= news.head
        if news.epoch != self.epoch:
            self.restart(news.epoch, news.head)
        elif not all(self.apply(*event) for event in news.events) or (self.position < news.head and not news.events):
            self.restart(news.epoch, max(news.head, self.position))  # the log was trimmed past us
        return self.position >= news.head

    def _move(self, epoch: bytes, position: int, names: Sequence[str]) -> None:
        try:
            self.epoch, self.position = epoch, position
            self.void(names)
        except BaseException:
            self.void(names)  # we were interrupted, and the event will not come again
            raise
