"""Methods of `Cache`. What they return lives apart from cached entries: neither `clear` nor a new epoch touches it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import seawall.atomics as atomics
from seawall.ext import BaseCache
from seawall.ext.toolkit import Duration

if TYPE_CHECKING:
    import redis
    import redis.asyncio

    from seawall.atomics import Atomic, Counter, Lock, Quota


class Atomics(BaseCache):
    def quota(
        self,
        name: str,
        *,
        limit: int,
        per: Duration,
        smooth: bool = False,
        burst: int | None = None,
        when_unreachable: Literal["raise", "admit"] = "raise",
        replay_ttl: Duration = "5m",
    ) -> Quota:
        """`limit` units in each period of `per`, for each subject. Making one does no I/O.

        Args:
            smooth: Refill evenly (GCRA), instead of in windows that start with their first request.
            burst: For a smooth quota, the most that may be taken at once. By default, `limit`.
            when_unreachable: What `take` does when Redis cannot decide.
            replay_ttl: How long a request id is remembered.
        """
        return atomics.Quota(self, name, limit, per, smooth, burst, when_unreachable, replay_ttl)

    def counter(
        self,
        name: str,
        *,
        minimum: int | None = None,
        maximum: int | None = None,
        ttl: Duration | None = None,
        replay_ttl: Duration = "5m",
    ) -> Counter:
        """A 64-bit integer that starts at 0. Making one does no I/O.

        Args:
            ttl: How long it lives from its first write. By default, for ever.
            replay_ttl: How long a request id is remembered.
        """
        return atomics.Counter(self, name, minimum, maximum, ttl, replay_ttl)

    def lock(
        self,
        name: str,
        *,
        ttl: Duration = "10s",
        timeout: Duration = "30s",
        renew: bool = True,
        on_lost: Callable[[], object] | None = None,
    ) -> Lock:
        """A lock for `with` and `async with`. A failover can give it two holders, so pass on its fencing token.

        Args:
            ttl: The lease: how long the lock outlives a holder that has died or stalled.
            timeout: How long to wait for it before `LockTimeout`. With 0 it is tried once.
            renew: Keep the lease going for as long as the lock is held.
            on_lost: Called on another thread when the lock is found lost. It must return quickly.
        """
        return atomics.Lock(self, name, ttl, timeout, renew, on_lost)

    def atomic(self, name: str, *, ttl: Duration | None = None) -> Atomic:
        """A value to read, change and write without losing another writer's change. Making one does no I/O.

        Args:
            ttl: How long it lives from its first write. By default, for ever.
        """
        return atomics.Atomic(self, name, ttl)

    def key(self, name: str) -> str:
        """The Redis key for a structure of your own: in this namespace, and apart from all that Seawall writes."""
        if not isinstance(name, str):
            raise TypeError(f'key() takes a name as text, such as "cart:42", not {type(name).__name__}.')
        return f"seawall:{self.namespace}:own:{name}"

    def client(self, **options: Any) -> redis.Redis:
        """This process's redis-py client for the cache's URL. It never repeats a command. Needs `seawall[client]`.

        On a Cluster it is a `RedisCluster`. `options`, such as `decode_responses`, go to redis-py.
        """
        from seawall.atomics.clients import shared_client

        return shared_client(self, options, blocking=True)  # type: ignore[no-any-return]

    def aclient(self, **options: Any) -> redis.asyncio.Redis:
        """Like `client`, for the running event loop."""
        from seawall.atomics.clients import shared_client

        return shared_client(self, options, blocking=False)  # type: ignore[no-any-return]
