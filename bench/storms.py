"""The storms: bench/run storms [bloom] [expiry] [many] [hot] [outage]. Without a name, all of them."""

import asyncio
import collections
import gc
import itertools
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import peers
from bench.storms_crowd import hot, outage
from bench.support import duration, race, repeated, table, versus
from seawall import Cache
from seawall._runtime.runtime import Runtime
from seawall.bloom.filter import SAMPLE_EVERY
from seawall.testing import RedisServer


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def guarded(cache, size, reached):
    bloom = cache.bloom("product:{id}", source=lambda: range(size), capacity=size)

    @cache.cached("product:{id}", ttl="5m", guard=bloom, version=size)
    def product(id):
        reached.append(id)

    return bloom, product


def get_filter(url, size):
    """In a new process: the seconds until it has the filter, and the memory that this took."""
    with Cache(url, namespace=f"bloom{size}") as cache:
        small = cache.bloom("small:{id}", source=lambda: range(1000), capacity=1000)
        assert small.wait_ready()  # threads, connections and imports are not the filter's
        bloom, _ = guarded(cache, size, [])
        before, started = resident(), time.perf_counter()
        assert bloom.wait_ready(300)
        took = time.perf_counter() - started
        time.sleep(0.5)  # for the snapshot to be published
        return took, resident() - before


def bloom():
    spawn = multiprocessing.get_context("spawn")
    with RedisServer() as server, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:

        def row(size):
            (built, builder), (fetched, fetcher) = (fresh.submit(get_filter, server.url, size).result() for _ in "12")
            with Cache(server.url, namespace=f"bloom{size}") as cache:
                bloom, product = guarded(cache, size, reached := [])
                assert bloom.wait_ready()
                collections.deque(map(product, range(size, size + 500_000)), 0)
            memory = f"{builder / 1e6:.1f} MB", f"{fetcher / 1e6:.1f} MB"
            return f"{size:,}", duration(built), duration(fetched), *memory, f"{len(reached) / 500_000:.3%}"

        header = "ids", "build", "a new worker's fetch", "memory, builder", "memory, worker", "missing ids let through"
        table(header, map(row, (1_000_000, 10_000_000)))
        table(("", "Seawall", "peer", "ratio"), rejections(server.url))


def rejections(url):
    """The times include the sample of rejections that goes to the source. Only new ids include false positives."""
    loop, cashews = asyncio.new_event_loop(), peers.cashews(url, local=False)

    @cashews.bloom(capacity=1_000_000, false_positives=0.1, name="product:{id}")
    async def theirs(id):
        return None

    with Cache(url, namespace="bloom1000000") as cache:
        bloom, product = guarded(cache, 1_000_000, reached := [])

        @cache.cached("async:{id}", ttl="5m", guard=bloom)
        async def awaited(id):
            return None

        texts = cache.bloom("user:{name}", source=lambda: map("name{}".format, range(100_000)), capacity=1_000_000)

        @cache.cached("user:{name}", ttl="5m", guard=texts)
        def user(name):
            return None

        assert bloom.wait_ready() and texts.wait_ready()
        collections.deque(map(product, tried := range(10**7, 10**7 + 50_000)), 0)
        denied = itertools.cycle(sorted(set(tried) - set(reached)))
        strangers = itertools.cycle([f"other{n}" for n in range(50_000)])
        names = {"ids": iter(range(10**8, 10**9)), "denied": denied, "strangers": strangers, "theirs": theirs}
        names |= {"product": product, "awaited": awaited, "user": user}
        period = SAMPLE_EVERY + 1  # so that each round has its one sample
        times = race(
            {
                "a rejection, `def`": repeated("product(next(denied))", period, **names),
                "a rejection, `async def`": repeated("await awaited(next(denied))", period, loop=loop, **names),
                "a rejection, `str` id": repeated("user(next(strangers))", period, **names),
                "cashews": repeated("await theirs(next(ids))", 10, loop=loop, **names),
            },
            rounds=24,
        )
        times |= race({"new ids, with those let through": repeated("product(next(ids))", 50_000, **names)})
    peer = times.pop("cashews")
    return [versus(label, {"Seawall": ours, "cashews": peer}) for label, ours in times.items()]


def expiry(keys=100_000, ttl=300):
    """On a simulated clock, every key is read once a second: first to fill it, then from before any can expire."""
    now, expires, reloads = 0.0, {}, collections.Counter()

    def textbook(id):
        if expires.get(id, 0) <= now:
            expires[id] = now + ttl
            reloads[int(now)] += 1

    def peak(read):
        nonlocal now
        for second in 0, *range(int(0.85 * ttl), ttl + 2):
            for first in range(0, keys, 100):
                now = second + first / keys
                collections.deque(map(read, range(first, first + 100)), 0)
        assert reloads.pop(0) == reloads.total() == keys
        most = max(reloads.values())
        reloads.clear()
        return most

    with Cache("memory://", namespace="expiry", local_memory="512MB") as cache:
        ref = cache._runtime_ref
        ref.runtime = Runtime(ref.settings, ref.endpoint, lambda: now)

        @cache.cached("product:{id}", ttl=ttl)
        def product(id):
            reloads[int(now)] += 1
            return id

        theirs, ours = peak(textbook), peak(product)
    table(
        ("", "Seawall", "cache-aside", "ratio"),
        [("peak reloads a second", f"{ours:,}", f"{theirs:,}", f"1/{theirs / ours:.0f}")],
    )


def row_of(id):
    return {"id": id, "name": f"Product {id}", "price": 1999, "stock": 12}


def many():
    with RedisServer() as server:
        table(
            ("`many` from Redis", "Seawall", "best peer", "ratio"),
            (r for n in (10, 100, 1000) for r in many_of(server, n)),
        )


def many_of(server, count):
    import aiocache
    from dogpile.cache import make_region

    loop, ids = asyncio.new_event_loop(), list(range(count))
    rows = {f"product:{id}": row_of(id) for id in ids}
    aio = aiocache.Cache(aiocache.Cache.REDIS, endpoint="127.0.0.1", port=server.port, namespace="aiocache")
    cashews = peers.cashews(f"{server.url}/1", local=False)
    dogpile = make_region().configure("dogpile.cache.redis", arguments={"url": f"{server.url}/2"})
    loop.run_until_complete(aio.multi_set(list(rows.items())))
    loop.run_until_complete(cashews.set_many(rows))
    dogpile.set_multi(rows)
    with Cache(server.url, namespace="many", local_memory=0) as cache:
        product = cache.cached("product:{id}", ttl="5m")(row_of)

        @cache.cached("async:{id}", ttl="5m")
        async def awaited(id):
            return row_of(id)

        keys = "[f'product:{id}' for id in ids]"
        statements = {
            "def": "product.many(ids)",
            "async def": "await awaited.many(ids)",
            "aiocache": f"await aio.multi_get({keys})",
            "cashews": f"await cashews.get_many(*{keys})",
            "dogpile.cache": f"dogpile.get_multi({keys})",
        }
        names = {"ids": ids, "product": product, "awaited": awaited, "aio": aio, "cashews": cashews, "dogpile": dogpile}

        def runner(statement, times):
            return repeated(statement, times, loop=loop if "await " in statement else None, rows=rows, **names)

        for statement in statements.values():
            runner(f"assert list({statement}) == list(rows.values())", 1)()
        times = race({name: runner(statement, -(-200 // count)) for name, statement in statements.items()}, rounds=40)
    ours = {style: times.pop(style) for style in ("def", "async def")}
    return [versus(f"{count:,} keys, `{style}`", {"Seawall": seconds, **times}) for style, seconds in ours.items()]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bloom, expiry, many, hot, outage)}
    if not parts.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
