"""The service under test: a cached function for each way in which a value can depend on a name.

A row is named after the name that its writer invalidates. A value lists the rows that it was made from, each with
its version and the time at which it was read, so a stale value shows by itself.
"""

import functools
from unittest.mock import patch

from seawall import Cache, depends_on
from seawall._codec import definitions

# Each way to call the service, with the kinds of row that are written behind it.
READS = {
    "item": ("item",),
    "tagged": ("tagged", "group"),
    "late": ("late", "maker"),
    "by_result": ("maker",),
    "named": ("named", "group"),
    "page": ("item",),
    "shelf": ("item", "maker", "stock"),
    "stock": ("stock", "group"),
    "stocks": ("stock", "group"),
    "user": ("user",),
    "profile": ("user",),
    "brief": ("brief", "maker"),
    "eager": ("eager", "item"),
    "fragile": ("fragile",),
    "forgiving": ("fragile",),
}


class Damaged(Exception):
    """What a loader raises now and then. Its argument is what it read."""


def row_of(kind, id):
    return f"{kind}:0" if kind in ("group", "maker") else f"{kind}:{id}"


def finish(coroutine):
    """Run a coroutine that blocks instead of suspending."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it suspended")


def _blocking(body):
    return functools.wraps(body)(lambda *args: finish(body(*args)))


class _Blocking:
    """Gives the blocking interface of a cache or a cached function the look of the awaitable one."""

    def __init__(self, target):
        self._target = target

    async def __call__(self, *args, **options):
        return self._target(*args, **options)

    def __getattr__(self, name):
        return _Blocking(getattr(self._target, name.removeprefix("a")))

    def cached(self, *args, **options):
        return lambda body: _Blocking(self._target.cached(*args, **options)(_blocking(body)))

    def batch(self, body):
        self._target.batch(_blocking(body))
        return body

    def aget_or_load(self, name, body, **options):
        return self.get_or_load(name, _blocking(body), **options)


class Service:
    """Set `source`. It has `await read(kind, id)`, `last_load`, `is_flaky()`, and `users()`: the ids that exist."""

    source = None

    # A function's code is part of its entries' keys, and the blocking services have to share theirs with the others.
    @patch.object(definitions, "of_function", lambda function: "")
    def __init__(self, url, *, blocking=False, brief_ttl="40ms", **options):
        self.cache = Cache(url, namespace="proof", **options)
        self._cache = cache = _Blocking(self.cache) if blocking else self.cache
        users = self.cache.bloom("user:{id}", source=lambda: self.source.users(), capacity=1000)

        async def read(kind, id):
            return (await self.source.read(kind, id),)

        @cache.cached("item:{id}", ttl="1h", max_concurrent_loads=16)
        async def item(id):
            return await read("item", id)

        @cache.cached("tagged:{id}", ttl="1h", tags=["group:0"])
        async def tagged(id):
            return await read("tagged", id) + await read("group", id)

        @cache.cached("late:{id}", ttl="1h")
        async def late(id):
            seen = await read("late", id) + await read("maker", id)
            depends_on("maker:0")
            return seen

        @cache.cached("by_result:{id}", ttl=lambda seen: 3600, tags=lambda seen: [row for row, *_ in seen])
        async def by_result(id):
            return await read("maker", id)

        async def named(id):
            async def load():
                return await read("named", id) + await read("group", id)

            return await cache.aget_or_load(f"named:{id}", load, ttl="1h", tags=["group:0"])

        @cache.cached("page:{id}", ttl="1h")
        async def page(id):
            return await item(id) + await read("page", id)

        @cache.cached("shelf:{id}", ttl="1h")
        async def shelf(id):
            return await page(id) + await by_result(id) + await stocks(id) + await read("shelf", id)

        @cache.cached("stock:{id}", ttl="1h")
        async def stock(id):
            return (await stock_batch([id]))[id]

        @stock.batch
        async def stock_batch(ids):
            depends_on("group:0")
            rows = {id: await read("stock", id) for id in ids}
            group = await read("group", 0)
            return {id: row + group for id, row in rows.items()}

        async def stocks(id):
            return sum(await stock.many([id, id ^ 1]), ())

        @cache.cached("user:{id}", ttl="1h", guard=users)
        async def guarded(id):
            seen = await read("user", id)
            return seen if seen[0][1] else None

        async def user(id):
            return await guarded(id) or ((f"user:{id}", 0, self.source.last_load),)

        @cache.cached("profile:{id}", ttl="1h")
        async def profile(id):
            return await user(id) + await read("profile", id)

        @cache.cached("brief:{id}", ttl=brief_ttl, stale_ttl="1h")
        async def brief(id):
            depends_on("maker:0")
            seen = await read("brief", id) + await read("maker", id)
            if self.source.is_flaky():
                raise Damaged(seen)
            return seen

        @cache.cached("eager:{id}", ttl=brief_ttl, stale_ttl="1h", background=True)
        async def eager(id):
            return await item(id) + await read("eager", id)

        @cache.cached("fragile:{id}", ttl="1h")
        async def fragile(id):
            seen = await read("fragile", id)
            if seen[0][1] % 2 == 0:
                raise Damaged(seen)
            return seen

        @cache.cached("forgiving:{id}", ttl="1h")
        async def forgiving(id):
            try:
                seen = await fragile(id)
            except Damaged as error:
                seen = error.args[0]
            return seen + await read("forgiving", id)

        defined = locals()
        self.reads = {name: defined[name] for name in READS}
        # The function that alone reads each kind of row, and can therefore invalidate it.
        self._owners = {"item": item, "tagged": tagged, "late": late, "stock": stock, "user": guarded, "brief": brief}

    async def invalidate(self, kind, id, luck):
        """True once it is confirmed. A `luck` below 0.15 takes more with it than the row's name."""
        if luck < 0.05:
            return await self._cache.aclear()
        if luck < 0.15 and kind in self._owners:
            return await self._owners[kind].invalidate_all()
        return await self._cache.ainvalidate(row_of(kind, id), *(["other:1", "other:2"] if luck > 0.9 else []))

    async def change(self, kind, id, commit):
        """Await `commit(change)` within a change of the row. True once that is confirmed."""
        change = self.cache.changing(row_of(kind, id))
        if self._cache is self.cache:
            async with change:
                await commit(change)
        else:
            with change:
                await commit(change)
        return change.receipt
