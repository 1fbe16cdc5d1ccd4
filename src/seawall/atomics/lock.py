"""Locks: taking one, and using it as a context manager. `leases` has what happens while it is held."""

from __future__ import annotations

import asyncio
import inspect
import struct
import threading
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from seawall.atomics.awaiting import needs_await
from seawall.atomics.errors import LockLost, LockTimeout
from seawall.atomics.leases import LOCK, Held
from seawall.atomics.store import MICROSECONDS, YES, Store, Stored, checked_name, key_prefix, pack_number, spelt
from seawall.core.errors import ConfigError, RedisError, Unreachable
from seawall.core.policy import backoff
from seawall.core.steps import Steps, Wait
from seawall.core.units import Duration, seconds

if TYPE_CHECKING:
    from seawall.atomics.api import Atomics

_unpack_reply = struct.Struct(">Bd").unpack


class Lock(Stored):
    """See `Cache.lock`. Threads and tasks may share one, and then take turns. It is not reentrant."""

    def __init__(
        self,
        cache: Atomics,
        name: str,
        ttl: Duration,
        timeout: Duration,
        renew: bool,
        on_lost: Callable[[], object] | None,
    ) -> None:
        super().__init__(cache)
        self.name = checked_name(name, "lock")
        self.ttl = seconds(ttl, "ttl")
        self.timeout = seconds(timeout, "timeout", zero=True)
        self.renew = renew
        if on_lost is not None and (not callable(on_lost) or inspect.iscoroutinefunction(on_lost)):
            raise ConfigError("on_lost must be a plain function. It is called on another thread, and not awaited.")
        self.on_lost = on_lost
        self._key = key_prefix(self._holder.settings.namespace, "lock") + spelt(name, "name")
        # More than one only if a holder has lost the lock and is still in its block.
        self._entered: dict[Held, object] = {}

    def __repr__(self) -> str:
        return f"<Lock {self.name!r}>"

    def acquire(self) -> Held:
        """Wait for the lock, and raise `LockTimeout` at the deadline. Prefer `with`, which also releases it."""
        return self._block(self._acquire)

    @needs_await
    async def aacquire(self) -> Held:
        """Like `acquire`."""
        return await self._await(self._acquire)

    def locked(self) -> bool:
        """Whether anyone holds it at this moment."""
        return self._block(self._locked)

    @needs_await
    async def alocked(self) -> bool:
        """Like `locked`."""
        return await self._await(self._locked)

    def __enter__(self) -> Held:
        self._entered[held := self.acquire()] = threading.get_ident()
        return held

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._block(self._leave, threading.get_ident(), error)

    async def __aenter__(self) -> Held:
        self._entered[held := await self.aacquire()] = asyncio.current_task()
        return held

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._await(self._leave, asyncio.current_task(), error)

    def _acquire(self, store: Store) -> Steps[Held]:
        now, held = store.wiring.engine.now, Held(self, store)
        deadline = now() + self.timeout
        for attempt in count():
            sent = now()
            try:
                verdict, number = _unpack_reply((yield from held._send(store, b"a")))
            except BaseException as error:
                if not isinstance(error, Exception) or (isinstance(error, Unreachable) and error.outcome_unknown):
                    held._abandon()  # we may own it, and others should not have to wait for its lease
                raise
            if verdict == YES and held._begin(int(number), sent):
                break
            if now() >= deadline:
                cause = (
                    f"Redis took longer to answer than its ttl of {self.ttl:g} s" if verdict == YES else "it is held"
                )
                raise LockTimeout(f"The lock {self.name!r} was not acquired within {self.timeout:g} s: {cause}.")
            if verdict != YES:
                yield Wait([], min(now() + min(backoff(attempt, 0.001, 0.1), number / MICROSECONDS), deadline))
        return held

    def _locked(self, store: Store) -> Steps[bool]:
        (reply,) = yield from store.read(LOCK, (self._key,), b"p", pack_number(0), b"")
        return bool(_unpack_reply(reply)[1])

    def _leave(self, store: Store, caller: object, error: BaseException | None) -> Steps[None]:
        # Frameworks may leave a block on another thread or task than the one that entered it.
        entered = self._entered.copy()
        held = next((held for held in reversed(entered) if entered[held] == caller), None) or next(iter(entered))
        del self._entered[held]
        try:
            yield from held._release(store)
        except (LockLost, RedisError) as failure:
            if error is None:
                raise
            if not isinstance(error, LockLost):
                error.add_note(str(failure))
