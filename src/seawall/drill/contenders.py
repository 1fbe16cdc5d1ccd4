"""Three ways to read a product. Each is a context that gives a function for that, and one to invalidate it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import Any, TypeAlias

from seawall import Cache, LoadOptions, SeawallError
from seawall.drill.database import PRODUCTS, Database
from seawall.drill.storms import Storm
from seawall.ext.servers import AsyncConnection
from seawall.ext.toolkit import milliseconds

Read: TypeAlias = Callable[[int], Awaitable[str | None]]
Invalidate: TypeAlias = Callable[[int], Awaitable[object]]
Service: TypeAlias = tuple[Read, Invalidate]


@asynccontextmanager
async def no_cache(database: Database, url: str, storm: Storm, ttl: float) -> AsyncIterator[Service]:
    yield database.product, lambda _: asyncio.sleep(0)


@asynccontextmanager
async def cache_aside(database: Database, url: str, storm: Storm, ttl: float) -> AsyncIterator[Service]:
    """GET, and on a miss query and SET. It caches "not found" too, and takes a failure of Redis for a miss."""
    redis = AsyncConnection(url)

    async def product(id: int) -> Any:
        if isinstance(stored := await redis.ask("GET", f"product:{id}"), bytes):
            return json.loads(stored)
        value = await database.product(id)
        await redis.ask("SET", f"product:{id}", json.dumps(value), "PX", milliseconds(ttl))
        return value

    with closing(redis):
        yield product, lambda id: redis.ask("DEL", f"product:{id}")


@asynccontextmanager
async def with_seawall(database: Database, url: str, storm: Storm, ttl: float) -> AsyncIterator[Service]:
    async with Cache(url, namespace="drill") as cache:
        guard = cache.bloom("product:{id}", source=database.ids, capacity=PRODUCTS) if storm.junk else None
        if guard is not None and not await guard.await_ready():
            raise SeawallError("The drill's Bloom filter was not built in time.")
        options: LoadOptions = {} if storm.jitter is None else {"jitter": storm.jitter}

        @cache.cached("product:{id}", ttl=ttl, guard=guard, **options)
        async def product(id: int) -> str | None:
            return await database.product(id)

        yield product, product.invalidate


CONTENDERS: dict[str, Callable[[Database, str, Storm, float], AbstractAsyncContextManager[Service]]] = {
    "No cache": no_cache,
    "Cache-aside": cache_aside,
    "Seawall": with_seawall,
}
