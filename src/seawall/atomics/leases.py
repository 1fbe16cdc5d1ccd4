"""The lease behind a held lock, and the thread that renews it.

A lease counts on this process's clock from before its request was sent, so it ends here before it ends in Redis.
It refers to neither the `Lock` nor the `Held`, so that renewing it does not keep those from being collected.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass

from seawall.atomics.errors import Conflict, LockLost
from seawall.atomics.holders import Holder
from seawall.atomics.redaction import redacted
from seawall.atomics.store import MICROSECONDS, YES, Store, pack_number, script
from seawall.errors import RedisError
from seawall.ext import Process
from seawall.ext.toolkit import LONGEST, Signal, Steps, Wait, log

LOCK = script("lock")
unpack_reply = struct.Struct(">Bd").unpack
_TRUSTED = 0.99  # our clock and Redis's may run at slightly different rates


@dataclass(slots=True)
class LockSpec:
    name: str
    key: bytes
    ttl: float
    renew: bool
    on_lost: Callable[[], object] | None

    def __str__(self) -> str:
        return repr(redacted(self.name))


class Lease:
    """One claim to a lock in Redis. Its `Held` and the `Renewer` call its methods, and only those change it."""

    token: int

    def __init__(self, spec: LockSpec, store: Store, holder: Holder) -> None:
        self.spec = spec
        self.due = math.inf  # when the renewer has to look at it
        self.until = 0.0
        self._store = store
        self._holder = holder
        self._now = store.process.now
        self._owner = os.urandom(16)
        self._pid = os.getpid()
        # A sandbox's clock jumps past any renewal, so in memory a renewed lock lasts until it is released.
        self._length = LONGEST if spec.renew and store.redis is None else spec.ttl
        self._lost = False
        self._ended = False
        self._unreleased = False
        self._holder_was_gone = False

    @property
    def lost(self) -> bool:
        if not self._ended and (self._now() >= self.until or self._pid != os.getpid()):
            self._lost = True
        return self._lost

    @property
    def is_orphaned(self) -> bool:
        """Whether its `with` block is over, and did not release it."""
        return self._holder_was_gone and self._unreleased and self._holder.has_left_block()

    def check(self) -> None:
        if self.lost:
            raise LockLost(f"The lock {self.spec} was lost while it was held, so another holder may have run.")
        if self._ended:
            raise LockLost(f"The lock {self.spec} has been released.")

    def request(self) -> Steps[float | None]:
        """Try once. None if the lock is now ours, or else the seconds for which someone else has it.

        That is 0 if it was granted, but the lease ran out while the reply was on its way.
        """
        sent = self._now()
        verdict, number = unpack_reply((yield from self._send(self._store, b"a")))
        if verdict != YES:
            return max(float(number), 1.0) / MICROSECONDS
        self.token = int(number)
        self._renewed(sent)
        if self._now() >= self.until:
            return 0.0
        if self.spec.renew or self.spec.on_lost is not None:
            self._renewer().watch(self)
        return None

    def extend(self, store: Store) -> Steps[None]:
        self.check()
        sent = self._now()
        if (yield from self._send(store, b"e"))[0] == YES:
            self._renewed(sent)
        elif not self._ended:  # or else the release overtook this renewal
            self._lost = True
        self.check()

    def release(self, store: Store) -> Steps[None]:
        if self._ended or self._pid != os.getpid():  # a forked child leaves its parent's lock alone
            return
        lost = self.lost
        try:
            self._ended = True
            if self.spec.renew or self.spec.on_lost is not None:
                self._renewer().forget(self)
            self._lost = (yield from self._send(store, b"r"))[0] != YES or lost
        except BaseException as error:
            self.abandon()
            if not (lost and isinstance(error, RedisError)):
                raise
        if self._lost:
            self.check()

    def abandon(self) -> None:
        """Leave the release to the renewer, which tries for as long as the lease could last."""
        if self._pid == os.getpid():
            self._unreleased = self._ended = True
            self.due, self.until = self._now(), self._now() + self._length
            self._renewer().watch(self)

    def run_due(self, renewer: Renewer) -> Steps[None]:
        """On the renewer's thread: renew it, release it for a holder that could not, or report its loss."""
        try:
            if self._unreleased:
                if self._now() < self.until:
                    yield from self._send(self._store, b"r")
                renewer.forget(self)
            elif not self.spec.renew:
                self.check()
            elif not self._holder.is_gone():
                yield from self.extend(self._store)
            elif not self._holder_was_gone:
                # A `with` block that is just ending looks the same, so wait to see whether it releases the lock.
                self._holder_was_gone, self.due = True, self._now() + self.spec.ttl / 3
            elif not self._ended:
                log.warning("The lock %s is freed, as its holder has ended without releasing it.", self.spec)
                self._lost = True
                self.abandon()
                self._call_on_lost()
        except RedisError:
            self.due = min(self._now() + min(self._length / 10, 0.25), self.until)
        except (LockLost, Conflict) as error:
            renewer.forget(self)
            if not self._ended:
                self._lost = True
                log.warning("The lock %s was lost while it was held.", self.spec)
                self._call_on_lost()
            elif self._unreleased and isinstance(error, LockLost):  # it was abandoned during this renewal
                renewer.watch(self)

    def _send(self, store: Store, action: bytes) -> Steps[bytes]:
        return store.write(LOCK, self.spec.key, action, pack_number(self._length * MICROSECONDS), self._owner)

    def _renewed(self, sent: float) -> None:
        self.until = max(self.until, sent + self._length * _TRUSTED)
        if not self._unreleased:
            self.due = sent + self.spec.ttl / 3 if self.spec.renew else self.until

    def _call_on_lost(self) -> None:
        try:
            if self.spec.on_lost is not None:
                self.spec.on_lost()
        except Exception:
            log.exception("on_lost of the lock %s failed.", self.spec)

    def _renewer(self) -> Renewer:
        return self._store.process.state(Renewer, Renewer)


class Renewer:
    """One thread for all of a process's locks, so that a busy event loop loses none."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._watched: set[Lease] = set()
        self._wake = Signal()
        self._sleeps_until = math.inf
        process.spawn(self._run(), "locks")

    def watch(self, lease: Lease) -> None:
        self._watched.add(lease)
        if lease.due < self._sleeps_until:  # most locks are released before they are due, and wake nobody
            self._wake.fire()

    def forget(self, lease: Lease) -> None:
        self._watched.discard(lease)

    def _run(self) -> Steps[None]:
        now, closing = self._process.now, self._process.closing
        while not closing.fired:
            self._sleeps_until = math.inf  # from here on, each new lock wakes this thread
            self._wake = wake = Signal()
            for lease in self._watched.copy():
                if lease.due <= now():
                    yield from lease.run_due(self)
            # At least once a second, since a sandbox's clock can jump while we sleep.
            self._sleeps_until = until = min([now() + 1.0, *(lease.due for lease in self._watched.copy())])
            yield Wait([wake, closing], until)
