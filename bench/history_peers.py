"""Other caches behind the interface of `Service`. They get its simplest part: one function, invalidated by key."""

from bench import peers


class Cashews:
    """With client-side caching, and the lock that its docs offer against a stampede."""

    def __init__(self, url):
        self._cache = peers.cashews(url)

        @self._cache(ttl="1h", key="item:{id}", lock=True)
        async def item(id):
            return (await self.source.read("item", id),)

        self.reads = {"item": item}

    async def invalidate(self, kind, id, luck):
        await self._cache.delete(f"item:{id}")
        return True


class Cachekit:
    """With its listener for other processes' invalidations. Only its async functions take a lock in Redis."""

    def __init__(self, url):
        @peers.cachekit(url)
        async def item(id):
            return [await self.source.read("item", id)]

        self.reads = {"item": item}

    async def invalidate(self, kind, id, luck):
        await self.reads["item"].ainvalidate_cache(id)
        return True


PEERS = {"cashews": f"{__name__}:Cashews", "cachekit": f"{__name__}:Cachekit"}
