"""A held lock, and the thread that renews it.

A lease counts on this process's clock from before its request was sent, so it ends here before it ends in Redis.
"""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

from seawall.atomics.errors import Conflict, LockLost
from seawall.atomics.store import MICROSECONDS, YES, Store, pack_number, script
from seawall.core.engine import log
from seawall.core.errors import RedisError
from seawall.core.steps import Signal, Steps, Wait
from seawall.core.units import LONGEST
from seawall.wiring import Wiring

if TYPE_CHECKING:
    from seawall.atomics.lock import Lock

LOCK = script("lock")
_TRUSTED = 0.99  # our clock and Redis's may run at slightly different rates


class Held:
    """One holding of a lock."""

    token: int
    """The fencing token: higher than that of every earlier holder. It needs a 64-bit column."""

    def __init__(self, lock: Lock, store: Store) -> None:
        self._lock = lock
        self._store = store
        self._now = store.wiring.engine.now
        self._owner = os.urandom(16)
        self._pid = os.getpid()
        # In memory a holder cannot die apart from its store, and a sandbox's clock jumps past any renewal.
        self._lease = LONGEST if lock.renew and store.router is None else lock.ttl
        self._until = 0.0
        self._due = math.inf  # when the renewer has to look at it
        self._lost = False
        self._ended = False
        self._unreleased = False

    def __repr__(self) -> str:
        return f"<Held {self._lock.name!r}, token {self.token}>"

    @property
    def lost(self) -> bool:
        """Whether someone else may hold the lock, or have held it. Once true, it stays true. It asks no server."""
        if not self._ended and (self._now() >= self._until or self._pid != os.getpid()):
            self._lost = True
        return self._lost

    def check(self) -> None:
        """Raise `LockLost` unless the lock is still held."""
        if self.lost:
            raise LockLost(f"The lock {self._lock.name!r} was lost while it was held, so another holder may have run.")
        if self._ended:
            raise LockLost(f"The lock {self._lock.name!r} has been released.")

    def extend(self) -> None:
        """Start the lease anew, for a lock that is not renewed by itself. Raises `LockLost`."""
        self._lock._block(self._extend)

    async def aextend(self) -> None:
        """Like `extend`."""
        await self._lock._await(self._extend)

    def release(self) -> None:
        """Free the lock, if it is still ours. Raises `LockLost` if it was not. A second call does nothing."""
        self._lock._block(self._release)

    async def arelease(self) -> None:
        """Like `release`."""
        await self._lock._await(self._release)

    def _send(self, store: Store, action: bytes) -> Steps[bytes]:
        return store.write(LOCK, self._lock._key, action, pack_number(self._lease * MICROSECONDS), self._owner)

    def _begin(self, token: int, sent: float) -> bool:
        """False if the lease ran out while the reply was on its way."""
        self.token = token
        self._renewed(sent)
        if self._now() >= self._until:
            return False
        if self._lock.renew or self._lock.on_lost is not None:
            self._renewer().watch(self)
        return True

    def _renewed(self, sent: float) -> None:
        self._until = max(self._until, sent + self._lease * _TRUSTED)
        self._due = sent + self._lease / 3 if self._lock.renew else self._until

    def _extend(self, store: Store) -> Steps[None]:
        self.check()
        sent = self._now()
        if (yield from self._send(store, b"e"))[0] == YES:
            self._renewed(sent)
        elif not self._ended:  # or else the release overtook this renewal
            self._lost = True
        self.check()

    def _release(self, store: Store) -> Steps[None]:
        if self._ended or self._pid != os.getpid():  # a forked child leaves its parent's lock alone
            return
        lost, self._ended = self.lost, True
        if self._lock.renew or self._lock.on_lost is not None:
            self._renewer().forget(self)
        try:
            self._lost = (yield from self._send(store, b"r"))[0] != YES or lost
        except BaseException as error:
            self._abandon()
            if not (lost and isinstance(error, RedisError)):
                raise
        if self._lost:
            self.check()

    def _abandon(self) -> None:
        """Leave the release to the renewer, which tries for as long as the lease could last."""
        self._ended = self._unreleased = True
        self._due, self._until = self._now(), self._now() + self._lease
        self._renewer().watch(self)

    def _renewer(self) -> Renewer:
        return self._store.wiring.part(Renewer, Renewer)

    def _tend(self) -> Steps[bool]:
        """Do what is due. False once nothing more will be."""
        try:
            if self._unreleased:
                if self._now() < self._until:
                    yield from self._send(self._store, b"r")
                return False
            if self._lock.renew:
                yield from self._extend(self._store)
            self.check()
        except RedisError:
            self._due = min(self._now() + min(self._lease / 10, 0.25), self._until)
        except (LockLost, Conflict):
            if not self._ended:
                self._lost = True
                log.warning("The lock %r was lost while it was held.", self._lock.name)
                if self._lock.on_lost is not None:
                    self._lock.on_lost()
            return False
        return True


class Renewer:
    """One thread for all of a process's locks, so that a busy event loop loses none."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._watched: set[Held] = set()
        self._wake = Signal()
        self._sleeps_until = math.inf
        wiring.spawn(self._run(), "locks")

    def watch(self, held: Held) -> None:
        self._watched.add(held)
        if held._due < self._sleeps_until:  # most locks are released before they are due, and wake nobody
            self._wake.fire()

    def forget(self, held: Held) -> None:
        self._watched.discard(held)

    def _run(self) -> Steps[None]:
        now, closing = self._wiring.engine.now, self._wiring.closing
        while not closing.fired:
            self._sleeps_until = math.inf  # from here on, each new lock rings
            self._wake = wake = Signal()
            for held in self._watched.copy():
                if held._due <= now():
                    yield from self._tend(held)
            # At least once a second, since a sandbox's clock can jump while we sleep.
            self._sleeps_until = until = min([now() + 1.0, *(held._due for held in self._watched.copy())])
            yield Wait([wake, closing], until)

    def _tend(self, held: Held) -> Steps[None]:
        was_unreleased, more = held._unreleased, False
        try:
            more = yield from held._tend()
        except Exception:
            log.exception("on_lost of the lock %r failed.", held._lock.name)
        if not more and held._unreleased == was_unreleased:
            self.forget(held)
