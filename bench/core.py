"""The headline figures, each beside its best peer: bench/run core [--trace FILE]"""

import argparse
import asyncio
import contextlib
import functools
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
from verify.servers.rigs import Single, eventually

SPAWN = multiprocessing.get_context("spawn")
LIBRARIES = ("Seawall", "cachekit", "cashews")
PATIENCE = 8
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
    os.setsid()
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
        return self.answer()

    def answer(self):
        if not self.pipe.poll(PATIENCE):
            raise TimeoutError
        return self.pipe.recv()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


class Race:
    """One library on a server of its own. Each scene has new processes."""

    def __init__(self, library, url):
        self._library, self._url = library, url
        self.database = redis.Redis.from_url(url, db=1)
        self._workers = []
        (self.writer,) = self.start(1)
        self.writer.ask("invalidate", "warm")
        self._workers = []

    def start(self, count, busy=False):
        workers = [Worker(self._library, self._url, busy) for _ in range(count)]
        self._workers += workers
        for worker in workers:
            worker.tell("get", "warm")
            worker.pipe.recv()
        return workers

    def play(self, scene):
        try:
            return scene(self)
        except TimeoutError:
            return f"no answer in {PATIENCE} s"
        finally:
            while self._workers:
                self._workers.pop().kill()

    def begin_load(self, worker, key, delay):
        self.database.set(f"delay:{key}", delay)
        worker.tell("get", key)
        eventually(lambda: self.database.get(f"loads:{key}"))

    def crowd(self):
        workers = [self.writer, *self.start(3)]
        self.database.set("delay:cold", 0.2)
        for worker in workers:
            worker.tell("crowd", "cold")
        last = max(worker.answer() for worker in workers)
        loads, loaded = self.database.mget("loads:cold", "loaded:cold")
        return f"{int(loads)} load(s); last answer {duration(last - float(loaded))} later"

    def killed(self):
        doomed, heir = self.start(2)
        self.begin_load(doomed, "killed", 600)
        doomed.kill()
        started = time.monotonic()
        return "an error" if heir.ask("get", "killed") == "failed" else duration(time.monotonic() - started)

    def stale(self, state, rounds):
        (reader,), answers = self.start(1, busy=state == "busy"), []
        for name in (f"{state}{number}" for number in range(rounds)):
            for _ in range(3):
                reader.ask("get", name)
            if state == "paused":
                os.kill(reader.process.pid, signal.SIGSTOP)
            elif state == "forked":
                reader.ask("fork", name)
            self.database.set(name, 1)
            self.writer.ask("invalidate", name)
            reader.tell("get", name)
            os.kill(reader.process.pid, signal.SIGCONT)
            answers.append(reader.answer())
        failed = answers.count("failed")
        return f"{answers.count(0)} in {rounds}" + f", and {failed} failed" * bool(failed)

    def overlap(self):
        (reader,) = self.start(1)
        self.begin_load(reader, "overlap", 0.3)
        self.database.set("overlap", 1)
        self.writer.ask("invalidate", "overlap")
        reader.answer()
        return "kept" if 0 in (reader.ask("get", "overlap"), self.writer.ask("get", "overlap")) else "not kept"


SCENES = {
    "200 callers in 4 processes, one cold key": Race.crowd,
    "Loader's process killed: a value after": Race.killed,
    **{
        f"Stale reads right after invalidating, reader {state}": functools.partial(
            Race.stale, state=state, rounds=rounds
        )
        for state, rounds in (("idle", 300), ("busy", 10), ("paused", 5), ("forked", 5))
    },
    "A load that overlaps an invalidation": Race.overlap,
}


def races():
    with contextlib.ExitStack() as stack:
        entrants = [Race(library, stack.enter_context(Single()).url) for library in LIBRARIES]
        for label, scene in SCENES.items():
            yield label, *(entrant.play(scene) for entrant in entrants)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="a trace to replay through the shop: xz of big-endian 32-bit ids")
    options = parser.parse_args()
    with Single() as rig, asyncio.Runner() as runner:
        table(HEADER, speeds(rig, runner.get_loop()))
    table(["", *LIBRARIES], races())
    if options.trace:
        shop.report(options.trace)
