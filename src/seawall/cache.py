"""`Cache`: the object that users hold."""

from __future__ import annotations

import asyncio
import os
import re
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from seawall.atomics.api import Atomics
from seawall.cached import Cached, checked_limit
from seawall.core import scope
from seawall.core.contexts import Vary, checked_contexts
from seawall.core.counts import Counts, Stats
from seawall.core.engine import Settings
from seawall.core.errors import ConfigError
from seawall.core.invalidation import Receipt, invalidate
from seawall.core.names import EVERYTHING, checked
from seawall.core.policy import LoadOptions, Policy, text_list
from seawall.core.units import Duration, seconds, size
from seawall.core.values import Codec
from seawall.methods import ClassMethod, Method
from seawall.named import Named, alias_of
from seawall.ops.api import Operations
from seawall.recipes import Registry, is_in_class, make_recipe, receiver_of
from seawall.runtime import url as urls
from seawall.signatures import ABSENT, Signature, returns_coroutine
from seawall.tiers.host import SMALLEST
from seawall.typed import Decorator, IgnoringDecorator
from seawall.wiring import DEFAULT_MEMORY, Holder

if TYPE_CHECKING:
    from seawall.bloom import Bloom

T = TypeVar("T")

_NAMESPACE = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_SHORTEST_SECRET = 16


class Cache(Atomics, Operations):
    """A cache in process memory and Redis. Making one does no I/O.

    Args:
        url: `redis://`, `valkey://`, `unix://`, `redis+sentinel://` or `redis+cluster://`, with `rediss` for TLS;
            or `memory://`, for one process alone.
        namespace: Caches with one namespace on one Redis share their values and invalidations.
        local_memory: The size of the tier in process memory; 0 turns it off. 64 MB, or 0 on AWS Lambda.
        host_memory: The size of the tier that this host's processes share; 0 turns it off.
        outage_ttl: How old a value may be when it is served while Redis is unreachable.
        replica_lag: How far the database that loaders read may lag behind the one that is written.
        secret: Lets values of any other type be stored, as pickles signed with it.
        vary: Context that is part of every key, as in `{"tenant": current_tenant}`. Each function is called with no
            arguments, in the caller's thread or task.
    """

    def __init__(
        self,
        url: str,
        *,
        namespace: str,
        local_memory: int | str | None = None,
        host_memory: int | str = 0,
        outage_ttl: Duration = "1s",
        replica_lag: Duration = 0,
        secret: str | bytes | None = None,
        vary: Mapping[str, Callable[[], object]] | None = None,
    ) -> None:
        endpoint = urls.parse(url)
        alone = endpoint.topology == "memory"
        if not isinstance(namespace, str) or not _NAMESPACE.fullmatch(namespace):
            raise ConfigError(
                f'namespace={namespace!r} must be 1 to 64 letters, digits, "_", "." or "-", such as "shop".'
            )
        if local_memory is None:
            # Lambda freezes a process between requests, and each writer would wait for its lease to run out.
            local_memory = 0 if "AWS_LAMBDA_FUNCTION_NAME" in os.environ and not alone else DEFAULT_MEMORY
        if secret is not None and (not isinstance(secret, str | bytes) or len(secret) < _SHORTEST_SECRET):
            raise ConfigError(
                f"secret must be at least {_SHORTEST_SECRET} characters, such as from secrets.token_hex()."
            )
        settings = Settings(
            namespace,
            size(local_memory, "local_memory"),
            seconds(outage_ttl, "outage_ttl", zero=True),
            seconds(replica_lag, "replica_lag", zero=True),
            Codec(namespace, secret.encode() if isinstance(secret, str) else secret),
            size(host_memory, "host_memory"),
            checked_contexts(vary),
        )
        if settings.host_memory and (alone or settings.host_memory < SMALLEST):
            raise ConfigError(
                'host_memory must be 0 or at least "1MB", and needs Redis to keep its processes coherent.'
            )
        if alone and not settings.local_memory:
            raise ConfigError("memory:// has only the local tier, so local_memory must be above 0.")
        self._holder = Holder(settings, endpoint)
        self._registry = Registry()
        self._named = Named(self)
        self._peek = self._named.peek
        weakref.finalize(self, self._holder.abandon).atexit = False

    def __repr__(self) -> str:
        return f"<Cache {self.namespace!r} on {self._holder.endpoint}>"

    @property
    def namespace(self) -> str:
        return self._holder.settings.namespace

    @overload
    def cached(
        self,
        key: str | None = None,
        *,
        ttl: Duration | Callable[[Any], Duration],
        vary: Sequence[str] | None = None,
        max_concurrent_loads: int | None = None,
        guard: Bloom | None = None,
        **options: Unpack[LoadOptions],
    ) -> Decorator: ...

    @overload
    def cached(
        self,
        key: str | None = None,
        *,
        ttl: Duration | Callable[[Any], Duration],
        ignore: Sequence[str],
        vary: Sequence[str] | None = None,
        max_concurrent_loads: int | None = None,
        guard: Bloom | None = None,
        **options: Unpack[LoadOptions],
    ) -> IgnoringDecorator: ...

    def cached(
        self,
        key: str | None = None,
        *,
        ttl: Duration | Callable[[Any], Duration] = ABSENT,
        ignore: Sequence[str] = (),
        vary: Sequence[str] | None = None,
        max_concurrent_loads: int | None = None,
        guard: Bloom | None = None,
        **options: Unpack[LoadOptions],
    ) -> Any:
        """Cache a function or method, `def` or `async def`.

        Args:
            key: A template for the name of a call, such as `"product:{id}"`. By default it is the function's module,
                qualified name and arguments.
            ttl: How long a value lives, or a function of the value that says so.
            ignore: Parameters that the result does not depend on, such as a session.
            vary: The contexts of the cache that the result depends on. By default all of them.
            max_concurrent_loads: The most loads of this function at a time, in each process.
            guard: A filter from `bloom`. Calls that it rejects return None.
            **options: See `LoadOptions`.
        """
        if ttl is ABSENT:
            raise ConfigError('cached needs a ttl. Write @cache.cached(ttl="5m").')
        if callable(key):
            raise ConfigError(
                'key is a template of parameters, such as "user:{id}" or "user:{user.id}", not a function.'
            )
        policy, ignored, most_loads = (
            Policy(ttl, options),
            text_list(ignore, "ignore"),
            checked_limit(max_concurrent_loads),
        )
        if guard is not None and getattr(guard, "_holder", None) is not self._holder:
            raise ConfigError("guard must be a filter from this cache's bloom().")

        contexts = Vary(self._holder.settings.contexts, vary)

        def decorate(target: Any) -> Any:
            function = target.__func__ if isinstance(target, classmethod | staticmethod) else target
            if not callable(function) or isinstance(function, type):
                raise ConfigError(f"cached goes directly above a def, and was given a {type(function).__name__}.")
            signature = Signature(function)
            receiver = receiver_of(target, signature)
            recipe = make_recipe(function, signature, key, policy, ignored, contexts, receiver)
            cached = Cached(self, function, signature, recipe, ignored, most_loads, guard, receiver)
            if isinstance(target, classmethod) and cached.receiver != "cls":
                raise ConfigError("The first parameter of a cached classmethod must be named cls.")
            self._registry.claim(recipe, function)
            if isinstance(target, staticmethod):
                return staticmethod(cached.hit)
            if receiver is None or not (is_in_class(function) or isinstance(target, classmethod)):
                return cached.hit
            return Method(cached) if cached.receiver == "self" else ClassMethod(cached)

        return decorate

    def get_or_load(
        self,
        name: str,
        loader: Callable[[], T],
        *,
        ttl: Duration | Callable[[T], Duration],
        **options: Unpack[LoadOptions],
    ) -> T:
        """The value under `name`, from `loader` if no tier has it. `tags` are plain names here, not templates."""
        value: T = self._peek(alias_of(name, options) if options else name)
        if value is ABSENT:
            wiring, call = self._named.call(name, loader, ttl, options, blocking=True)
            value = wiring.blocking.run(call.function.lookup(call))
        return value

    async def aget_or_load(
        self,
        name: str,
        loader: Callable[[], Awaitable[T]],
        *,
        ttl: Duration | Callable[[T], Duration],
        **options: Unpack[LoadOptions],
    ) -> T:
        """Like `get_or_load`."""
        value: T = self._peek(alias_of(name, options) if options else name)
        if value is ABSENT:
            wiring, call = self._named.call(name, loader, ttl, options, blocking=False)
            value = await wiring.aio.run(call.function.lookup(call))
        return value

    def invalidate(self, *names: str, wait: bool = True) -> Receipt:
        """Remove these names' entries and all that depends on them. Call it after the commit.

        With `wait`, it returns once no process can serve them. It never raises for a fault of Redis.
        """
        wiring = self._holder.live()
        return wiring.blocking.run(invalidate(wiring.engine, checked(names, "invalidate()"), wait=wait))

    @returns_coroutine
    def ainvalidate(self, *names: str, wait: bool = True) -> Coroutine[Any, Any, Receipt]:
        """Like `invalidate`, to be awaited."""
        wiring, ready = self._holder.live(), checked(names, "ainvalidate()")
        return wiring.owing(ready, invalidate(wiring.engine, ready, wait=wait), "Cache.ainvalidate")

    def clear(self, *, wait: bool = True) -> Receipt:
        """Invalidate every cached value of the namespace, in constant time."""
        wiring = self._holder.live()
        return wiring.blocking.run(invalidate(wiring.engine, [EVERYTHING], wait=wait))

    @returns_coroutine
    def aclear(self, *, wait: bool = True) -> Coroutine[Any, Any, Receipt]:
        """Like `clear`, to be awaited."""
        wiring = self._holder.live()
        return wiring.owing([EVERYTHING], invalidate(wiring.engine, [EVERYTHING], wait=wait), "Cache.aclear")

    def bypass(self) -> AbstractContextManager[None]:
        """Within this block, calls go straight to the source and nothing is stored."""
        return scope.bypassing(self._holder.settings)

    def bloom(
        self,
        pattern: str,
        *,
        source: Callable[[], Iterable[Any] | AsyncIterable[Any] | Awaitable[Iterable[Any] | AsyncIterable[Any]]],
        capacity: int,
        error_rate: float = 0.001,
        rebuild_every: Duration = "1h",
        shared_by: Sequence[str] = (),
    ) -> Bloom:
        """A filter of the ids that exist, to pass as `guard=`. After an insert, invalidate the new row's name.

        Args:
            pattern: The names that it holds, such as `"product:{id}"`.
            source: Gives every id, or a tuple for each if the pattern has several fields. It may be async.
            capacity: How many ids to expect. The filter grows if there are more.
            error_rate: The share of missing ids that it lets through.
            rebuild_every: How often one process reads the source again, which forgets deleted rows.
            shared_by: The contexts of `vary` in all of which these are the ids. For any other, it rejects nothing.
        """
        from seawall.bloom import Bloom

        bloom = Bloom(self._holder, pattern, source, capacity, error_rate, rebuild_every, shared_by)
        self._holder.settings.guards.append(pattern)
        return bloom

    def stats(self) -> Stats:
        """This process's counts, per function and tier."""
        wiring = self._holder.live()
        wiring.engine.watcher.count_hits()
        counts = [(f.name[1:], f.counts) for f in list(wiring.functions)]
        functions: dict[str, Counts] = {}
        for name, own in counts:
            functions[name] = Counts.sum([own, functions.get(name, Counts())])
        return Stats(functions, len(wiring.local), wiring.local.size, len(wiring.engine.backlog.names))

    def close(self) -> None:
        """Deliver what is queued, hand back the lease, and end threads and connections. A later call reopens it."""
        self._holder.wiring.close()

    async def aclose(self) -> None:
        """Like `close`."""
        wiring = self._holder.wiring
        await asyncio.to_thread(wiring.close)
        await wiring.aio.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
