"""What confirmed invalidation costs: its latency with more and more readers, and the names a second they can follow."""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import time

from bench.support import duration, table
from seawall import Cache
from verify.servers.rigs import Single, settle

READERS = (1, 4, 16, 64)
HELD = 1000  # entries in each reader
_processes = multiprocessing.get_context("fork")


def connect(url):
    cache = Cache(url, namespace="confirm")
    return cache, cache.cached("item:{id}", ttl="1h")(lambda id: id)


def read(url, pipe):
    """Use the cache just enough to hold a lease. The pipe says whether to compute in between, or asks for the CPU."""
    _, item = connect(url)
    item.many(range(HELD))
    busy = False
    pipe.send(None)
    while True:
        item(0)
        if busy:
            sum(n * n for n in range(500_000))
        if pipe.poll(0 if busy else 0.5):
            busy = pipe.recv()
            pipe.send(time.process_time())


class Readers:
    def __init__(self, rig):
        self._rig = rig
        self._running = []

    def grow(self, count):
        while len(self._running) < count:
            ours, theirs = _processes.Pipe()
            process = _processes.Process(target=read, args=(self._rig.url, theirs), daemon=True)
            process.start()
            self._running.append((process, ours))
            ours.recv()

    def tell(self, busy):
        """Make that many compute. Returns the CPU seconds that a reader has used, on average."""
        for number, (_, pipe) in enumerate(self._running):
            pipe.send(number < busy)
        return statistics.mean(pipe.recv() for _, pipe in self._running)

    def redis_seconds(self):
        cpu = self._rig.client(self._rig.server).info("cpu")
        return cpu["used_cpu_sys"] + cpu["used_cpu_user"]

    def close(self):
        for process, _ in self._running:
            process.kill()
            process.join()


@contextlib.contextmanager
def deployment():
    with Single() as rig, contextlib.closing(Readers(rig)) as readers, connect(rig.url)[0] as writer:
        settle(rig, writer)
        yield readers, writer


def invalidate_for(seconds, writer, names, *, pause=0.0):
    """The time that each confirmed invalidation of that many names took."""
    times, ids, end = [], itertools.count(1), time.perf_counter() + seconds
    while time.perf_counter() < end:
        batch = [f"item:{id}" for id in itertools.islice(ids, names)]
        started = time.perf_counter()
        if not writer.invalidate(*batch):
            raise SystemExit("An invalidation was not confirmed.")
        times.append(time.perf_counter() - started)
        if pause:
            time.sleep(pause)
    return times


def spread(times):
    return [duration(statistics.median(times)), duration(statistics.quantiles(times, n=100, method="inclusive")[-1])]


def costed(readers, job):
    """The job's times, and the CPU seconds that each of them cost Redis and one reader."""
    before = readers.redis_seconds(), readers.tell(0)
    times = job()
    return times, [
        (new - old) / len(times) for old, new in zip(before, (readers.redis_seconds(), readers.tell(0)), strict=True)
    ]


def latencies(seconds, costs):
    with deployment() as (readers, writer):
        for count in READERS:
            readers.grow(count)
            idle, cpu = costed(readers, lambda: invalidate_for(seconds, writer, 1, pause=0.002))
            readers.tell(1)
            busy = invalidate_for(seconds, writer, 1, pause=0.002)
            readers.tell(0)
            costs.append([count, *map(duration, (cpu[0], cpu[0] / count, cpu[1]))])
            yield [count, *spread(idle), *spread(busy)]


def throughputs(seconds):
    """The writer waits for each batch to be confirmed, so no reader can fall behind the rate."""
    with deployment() as (readers, writer):
        readers.grow(8)
        for names in 1, 10, 100, 1000:
            started = time.perf_counter()
            times, cpu = costed(readers, lambda names=names: invalidate_for(seconds, writer, names))
            rate = len(times) * names / (time.perf_counter() - started)
            yield [names, f"{rate:,.0f}", *spread(times), *(duration(each / names) for each in cpu)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each figure")
    seconds, costs = parser.parse_args().seconds, []
    table(
        ["readers", "idle: median", "99th percentile", "one CPU-bound: median", "99th percentile"],
        latencies(seconds, costs),
    )
    table(["readers", "Redis's CPU per invalidation", "per reader", "a reader's CPU"], costs)
    table(
        ["names in a batch", "names a second", "median", "99th percentile", "Redis's CPU per name", "a reader's CPU"],
        throughputs(seconds),
    )


if __name__ == "__main__":
    main()
