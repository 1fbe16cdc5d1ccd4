"""The headline figures, each beside its best peer: bench/run core [--trace FILE]"""

import argparse
import asyncio
import inspect
import multiprocessing
import os
import signal
import threading
import time

import redis

from bench import peers, shop
from bench.speed import HEADER, concurrent, contest, function, in_memory, in_redis, ours, row
from bench.support import duration, race, rate, table, versus
from seawall import Cache
from tests.support.rigs import Single

SPAWN = multiprocessing.get_context("spawn")
LIBRARIES = ("Seawall", "cachekit", "cashews")
FLAT = dict(list(row(1).items())[:10])


def speeds(rig, loop):
    with Cache(rig.url, namespace="speed") as cache, Cache(rig.url, namespace="speed", local_memory=0) as bare:
        yield contest("Local hit, immutable value", in_memory(cache, "text"))
        yield contest("Local hit, flat 10-field dict, copied", in_memory(cache, FLAT, copies="shallow"))
        decorators = {"Seawall": ours(cache, "id"), "cachekit": peers.cachekit(rig.url)}
        yield contest("The same against a two-tier cache, def", {n: d(function(FLAT)) for n, d in decorators.items()})
        decorators = {**decorators, "Seawall": ours(cache, "id"), "cashews": peers.cashews(rig.url)(ttl=peers.TTL)}
        functions = {name: decorate(function(FLAT, loop=loop)) for name, decorate in decorators.items()}
        yield contest("The same, async def", functions, loop=loop)
        runs = {name: concurrent(f, loop, 64, 50) for name, f in in_redis(bare, rig.url, FLAT, loop).items()}
        yield versus("Redis hits, 64 tasks, local tier off", race(runs), rate)


def define(library, url, load):
    """`get(key)` and `invalidate(key)` for a loader, with the library's lock against stampedes."""

    async def value(key):
        return await load(key)

    if library == "Seawall":
        cached = Cache(url, namespace="races").cached("value:{key}", ttl=peers.TTL)(value)
        return cached, cached.invalidate
    if library == "cachekit":
        cached = peers.cachekit(url)(value)
        return cached, cached.ainvalidate_cache
    cache = peers.cashews(url)
    return cache(ttl=peers.TTL, key="value:{key}", lock=True)(value), lambda key: cache.delete(f"value:{key}")


def serve(library, url, pipe, busy):
    """A process that does what the pipe says. Its database is a Redis key, which no cache knows of."""
    database = redis.Redis.from_url(url, db=1)

    async def load(key):
        version = int(database.get(key) or 0)
        database.incr(f"loads:{key}")
        await asyncio.sleep(float(database.getdel(f"delay:{key}") or 0))
        database.set(f"loaded:{key}", time.monotonic())
        return version

    async def main():
        get, invalidate = define(library, url, load)
        while True:
            command, key = await asyncio.to_thread(pipe.recv)
            if command == "crowd":
                await asyncio.gather(*(get(key) for _ in range(50)))
                pipe.send(time.monotonic())
            elif command == "fork":
                if os.fork() == 0:
                    # A thread of its own, since this one is inside the parent's loop.
                    child = threading.Thread(target=asyncio.run, args=(answer(get, key),))
                    child.start()
                    child.join()
                    os._exit(0)
                os.wait()
            else:
                try:
                    result = (invalidate if command == "invalidate" else get)(key)
                    result = await result if inspect.isawaitable(result) else result
                except Exception:
                    result = "failed"
                pipe.send(result if command == "get" else None)

    async def answer(get, key):
        pipe.send("forked")
        pipe.recv()
        try:
            pipe.send(await asyncio.wait_for(get(key), 2))
        except Exception:
            pipe.send("failed")

    def spin():
        while True:
            pass

    if busy:
        threading.Thread(target=spin, daemon=True).start()
    asyncio.run(main())


class Worker:
    def __init__(self, library, url, busy=False):
        self.pipe, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=serve, args=(library, url, theirs, busy), daemon=True)
        self.process.start()

    def tell(self, command, key):
        self.pipe.send((command, key))

    def ask(self, command, key):
        self.tell(command, key)
        return self.pipe.recv()


def races(library):
    with Single() as rig:
        database = redis.Redis.from_url(rig.url, db=1)
        workers = [Worker(library, rig.url) for _ in range(4)]
        writer, reader, doomed, _ = workers
        for worker in workers:
            worker.ask("get", "warm")
        writer.ask("invalidate", "warm")

        database.set("delay:cold", 0.2)
        for worker in workers:
            worker.tell("crowd", "cold")
        last = max(worker.pipe.recv() for worker in workers)
        loads, loaded = database.mget("loads:cold", "loaded:cold")
        yield f"{int(loads)} load(s); last answer {duration(last - float(loaded))} later"

        def begin_load(worker, key, delay):
            database.set(f"delay:{key}", delay)
            worker.tell("get", key)
            while not database.get(f"loads:{key}"):
                time.sleep(0.001)

        begin_load(doomed, "killed", 600)
        doomed.process.kill()
        started = time.monotonic()
        reader.tell("get", "killed")
        if reader.pipe.poll(8):
            yield "an error" if reader.pipe.recv() == "failed" else duration(time.monotonic() - started)
        else:
            yield "over 8 s"
            reader.process.kill()
            workers.append(reader := Worker(library, rig.url))

        def stale(worker, key, rounds, before=lambda: None, after=lambda: None):
            answers = []
            for number in range(rounds):
                name = f"{key}{number}"
                worker.ask("get", name), worker.ask("get", name), worker.ask("get", name)
                before(name) if key == "forked" else before()
                database.set(name, 1)
                writer.ask("invalidate", name)
                worker.tell("get", name)
                after()
                answers.append(worker.pipe.recv())
            failed = answers.count("failed")
            return f"{answers.count(0)} in {rounds}" + f", and {failed} failed" * bool(failed)

        yield stale(reader, "idle", 300)
        workers.append(busy := Worker(library, rig.url, busy=True))
        yield stale(busy, "busy", 30)
        busy.process.kill()
        pid = reader.process.pid
        yield stale(reader, "paused", 5, lambda: os.kill(pid, signal.SIGSTOP), lambda: os.kill(pid, signal.SIGCONT))
        yield stale(reader, "forked", 10, lambda name: reader.ask("fork", name))

        begin_load(reader, "overlap", 0.3)
        database.set("overlap", 1)
        writer.ask("invalidate", "overlap")
        reader.pipe.recv()
        yield "kept" if 0 in (reader.ask("get", "overlap"), writer.ask("get", "overlap")) else "not kept"
        for worker in workers:
            worker.process.kill()


RACES = [
    "200 callers in 4 processes, one cold key",
    "Loader's process killed: a value after",
    *(f"Stale reads right after invalidating, reader {state}" for state in ("idle", "busy", "paused", "forked")),
    "A load that overlaps an invalidation",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="a trace to replay through the shop: xz of big-endian 32-bit ids")
    options = parser.parse_args()
    with Single() as rig, asyncio.Runner() as runner:
        table(HEADER, speeds(rig, runner.get_loop()))
    table(["", *LIBRARIES], zip(RACES, *[list(races(library)) for library in LIBRARIES], strict=True))
    if options.trace:
        shop.report(options.trace)
