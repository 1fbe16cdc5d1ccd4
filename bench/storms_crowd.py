"""The storms that need real time: callers in processes of their own, against Seawall and its peers at once."""

import asyncio
import contextlib
import contextvars
import logging
import multiprocessing
import os
import random
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from bench import peers
from bench.support import duration, table
from seawall import Cache
from seawall.testing import RedisServer

caller = contextvars.ContextVar("caller", default=None)


@dataclass
class Plan:
    url: str
    ttl: float
    keys: int
    load_time: float
    callers: int  # in each process
    pause: float  # between one caller's calls
    seconds: float


@dataclass
class Call:
    began: float
    ended: float | None = None
    failed: bool = False
    loaded: bool = False  # it ran the loader itself


@dataclass
class Record:
    calls: list = field(default_factory=list)
    loads: list = field(default_factory=list)  # when each began


def decorator(name, plan):
    """A peer has its stampede protection on where the name says so, and its defaults otherwise."""
    if name.startswith("Seawall"):
        return Cache(plan.url, namespace="async" if "async" in name else "def").cached("product:{id}", ttl=plan.ttl)
    if name.startswith("cashews"):
        import cashews

        cache = cashews.Cache()
        cache.setup(plan.url)
        if "early" in name:
            return cache.early(ttl=plan.ttl, early_ttl=plan.ttl * 0.75, key="early:{id}")
        return cache(ttl=plan.ttl, key="plain:{id}", lock="lock" in name)
    if name.startswith("aiocache"):
        import aiocache

        place = {"cache": aiocache.Cache.REDIS, "endpoint": "127.0.0.1", "port": urlsplit(plan.url).port}
        how = aiocache.cached_stampede if "stampede" in name else aiocache.cached
        return how(ttl=plan.ttl, namespace=name, **place)
    if name.startswith("dogpile"):
        peers.TTL = plan.ttl
        return peers.dogpile(plan.url, locks="lock" in name)
    return peers.cachekit(plan.url)


def contend(name, plan, record, ready, go):
    """Fill the keys, tell `ready`, wait for `go`, and call until the process ends."""
    is_async = name.startswith(("Seawall, `async", "cashews", "aiocache"))

    def note_load():
        record.loads.append(time.monotonic())
        if (call := caller.get()) is not None:
            call.loaded = True

    def blocking(id):
        note_load()
        time.sleep(plan.load_time)
        return id

    async def awaited(id):
        note_load()
        await asyncio.sleep(plan.load_time)
        return id

    @contextlib.contextmanager
    def timed():
        record.calls.append(call := Call(time.monotonic()))
        caller.set(call)
        try:
            yield random.randrange(plan.keys)
        except Exception:
            call.failed = True
        call.ended = time.monotonic()

    def thread():
        while True:
            time.sleep(random.uniform(0, 2 * plan.pause))
            with timed() as id:
                assert product(id) == id

    async def task():
        while True:
            await asyncio.sleep(random.uniform(0, 2 * plan.pause))
            with timed() as id:
                assert await product(id) == id

    async def tasks():
        for id in range(plan.keys):
            await product(id)
        ready.release()
        await asyncio.to_thread(go.wait)
        await asyncio.gather(*(task() for _ in range(plan.callers)))

    product = decorator(name, plan)(awaited if is_async else blocking)
    if is_async:
        asyncio.run(tasks())
    for id in range(plan.keys):
        product(id)
    ready.release()
    go.wait()
    for _ in range(plan.callers):
        threading.Thread(target=thread, daemon=True).start()


def process(names, plan, ready, go, pipe):
    logging.disable()
    records = {name: Record() for name in names}
    for name, record in records.items():
        threading.Thread(target=contend, args=(name, plan, record, ready, go), daemon=True).start()
    go.wait()
    time.sleep(plan.seconds)
    pipe.send({name: Record(record.calls[:], record.loads[:]) for name, record in records.items()})
    os._exit(0)  # some callers never come back


def crowd(groups, plan, after_a_second=lambda: None):
    """Run one process for each group of contenders. Gives their records from then on, that time, and the end."""
    spawn = multiprocessing.get_context("spawn")
    ready, go, pipes = spawn.Semaphore(0), spawn.Event(), []
    for names in groups:
        ours, theirs = spawn.Pipe()
        spawn.Process(target=process, args=(names, plan, ready, go, theirs), daemon=True).start()
        pipes.append(ours)
    assert all(ready.acquire(timeout=60) for names in groups for _ in names)
    go.set()
    end = time.monotonic() + plan.seconds
    time.sleep(1)
    after_a_second()
    start, records = time.monotonic(), {}
    for pipe in pipes:
        for name, part in pipe.recv().items():
            record = records.setdefault(name, Record())
            record.calls += [call for call in part.calls if (call.ended or end) >= start]
            record.loads += [began for began in part.loads if began >= start]
    return records, start, end


def hot():
    names = "Seawall, `def`", "Seawall, `async def`", "dogpile.cache, lock", "cashews, lock", "cashews, early"
    names += "aiocache, stampede", "aiocache"
    with RedisServer() as server:
        plan = Plan(server.url, ttl=2, keys=1, load_time=0.2, callers=4, pause=0.02, seconds=25)
        records, _, _ = crowd([names[:2], names[2:]] * 4, plan)  # apart, since a peer may spin while it waits

    def row(name):
        renewals = []  # loads that overlap are one renewal of the value
        for began in sorted(records[name].loads):
            if not renewals or began > renewals[-1][-1] + 2 * plan.load_time:
                renewals.append([])
            renewals[-1].append(began)
        renewals = renewals[:10]
        calls = [call for call in records[name].calls if call.ended and call.began < renewals[-1][-1] + plan.load_time]
        others = [call.ended - call.began for call in calls if not call.loaded]
        waited = sum(took > plan.load_time / 2 for took in others)
        return name, len(renewals), sum(map(len, renewals)), f"{len(calls):,}", waited, duration(max(others))

    table(("", "expiries", "loads", "calls", "others that waited 100 ms", "their longest"), map(row, names))


def outage():
    names = "Seawall, `def`", "Seawall, `async def`", "cashews", "aiocache", "dogpile.cache", "cachekit"

    def rows(how):
        with RedisServer() as server:
            plan = Plan(server.url, ttl=300, keys=20, load_time=0.005, callers=16, pause=0.02, seconds=8)
            records, start, end = crowd([[name] for name in names], plan, getattr(server, how))
        for name in names:
            calls, loads = records[name].calls, len(records[name].loads) / plan.keys / (end - start)
            longest = max(calls, key=lambda call: (call.ended or end) - call.began)
            took = duration(longest.ended - longest.began) if longest.ended else f"over {duration(end - longest.began)}"
            answered = sum(bool(call.ended) and not call.failed for call in calls)
            yield name, f"{answered:,}", f"{sum(call.failed for call in calls):,}", took, f"{loads:.1f}"

    for title, how in ("Redis killed", "kill"), ("Redis hung", "pause"):
        table((title, "answered", "errors", "longest call", "loads per key and second"), rows(how))
