"""Quota decisions a second beside limits and throttled-py, and the other atomics beside plain redis-py."""

import asyncio
import gc
import itertools

import limits
import limits.aio.storage
import limits.aio.strategies
import redis.asyncio
import throttled
import throttled.asyncio

from bench.support import duration, race, rate, repeated, table, versus
from seawall import Cache
from seawall.testing import RedisServer

LIMIT = 10**9  # every request is granted, which is the costlier case for Seawall
TASKS = 64


def deciders(cache, url, smooth, awaited):
    """For each library, a function of the subject. `limits` has no GCRA, so its sliding window stands in."""
    quota = cache.quota("bench", limit=LIMIT, per="1h", smooth=smooth)
    item = limits.RateLimitItemPerHour(LIMIT)
    if awaited:
        storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation="redispy")
    else:
        storage = limits.storage.RedisStorage(url)
    strategies = limits.aio.strategies if awaited else limits.strategies
    limiter = (strategies.SlidingWindowCounterRateLimiter if smooth else strategies.FixedWindowRateLimiter)(storage)
    library = throttled.asyncio if awaited else throttled
    throttle = library.Throttled(
        using="gcra" if smooth else "fixed_window", quota=library.per_hour(LIMIT), store=library.RedisStore(server=url)
    )
    return {
        "Seawall": quota.atake if awaited else quota.take,
        "limits": lambda subject: limiter.hit(item, subject),
        "throttled-py": throttle.limit,
    }


def with_tasks(loop, decide, subjects, each=25):
    async def caller():
        for _ in range(each):
            await decide(next(subjects))

    async def callers():
        await asyncio.gather(*(caller() for _ in range(TASKS)))
        return TASKS * each

    return lambda: loop.run_until_complete(callers())


def decisions(cache, url, loop):
    for smooth in (False, True):
        mode = "smooth" if smooth else "fixed window"
        plain, awaited = deciders(cache, url, smooth, False), deciders(cache, url, smooth, True)
        for count in (1, 1000):
            subjects = itertools.cycle([f"user{number}" for number in range(count)])
            label = f"{mode}, {count:,} subject{'s' * (count > 1)}"
            runs = {name: repeated("f(next(s))", 1000, f=f, s=subjects) for name, f in plain.items()}
            yield versus(f"{label}, one caller", race(runs, 5), rate)
            runs = {name: repeated("await f(next(s))", 1000, loop=loop, f=f, s=subjects) for name, f in awaited.items()}
            yield versus(f"{label}, one task", race(runs, 5), rate)
            runs = {name: with_tasks(loop, f, subjects) for name, f in awaited.items()}
            yield versus(f"{label}, {TASKS} tasks", race(runs, 5), rate)


def others(cache, client):
    def watched(pipeline):
        value = int(pipeline.get("value") or 0)
        pipeline.multi()
        pipeline.set("value", value + 1, keepttl=True)

    names = {"cache": cache, "client": client, "watched": watched, "ids": itertools.count()}
    names |= {"counter": cache.counter("n"), "lock": cache.lock("l"), "value": cache.atomic("v")}
    for label, ours, peer, theirs in [
        ("`counter.add()`", "counter.add()", "`INCR`", "client.incr('n')"),
        ("`counter.add(request_id=...)`", "counter.add(1, next(ids))", "`INCR`", "client.incr('n')"),
        ("`with lock:`", "with lock: pass", "`Lock`", "with client.lock('l', timeout=10): pass"),
        ("`update(fn)`", "value.update(lambda n: n + 1, default=0)", "`WATCH`", "client.transaction(watched, 'value')"),
    ]:
        runs = {"Seawall": repeated(ours, 500, **names), f"redis-py {peer}": repeated(theirs, 500, **names)}
        yield versus(label, race(runs, 5), duration)


def main():
    with RedisServer() as server, Cache(server.url, namespace="bench") as cache, asyncio.Runner() as runner:
        table(["Decisions", "Seawall", "Faster peer", "Ratio"], decisions(cache, server.url, runner.get_loop()))
        table(["Operation", "Seawall", "Peer", "Ratio"], others(cache, redis.Redis.from_url(server.url)))
        for pool in [each for each in gc.get_objects() if isinstance(each, redis.asyncio.ConnectionPool)]:
            runner.run(pool.disconnect())  # the peers have no way to close theirs


if __name__ == "__main__":
    main()
