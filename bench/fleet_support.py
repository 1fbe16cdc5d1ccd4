"""A Redis server and a fleet of forked processes that serve calls from it, for `fleet` and `confirm`."""

import argparse
import contextlib
import gc
import multiprocessing
import os
import random
import statistics
import time
from collections import Counter

import psutil
import redis

from bench.support import duration
from seawall import Cache
from seawall.testing import RedisServer

NAMESPACE = "fleet"
PROCESS_SIZE = 16 << 20  # what a forked process comes to own, generously
_forking = multiprocessing.get_context("fork")


class Service:
    """One process of an application. Between jobs it serves a call of its own item twice a second."""

    def __init__(self, url):
        self.cache = Cache(url, namespace=NAMESPACE)
        self.item = self.cache.cached("item:{id}", ttl="1h")(lambda id: {"id": id, "text": "x" * 200})
        self.is_computing = False
        self._own = f"own-{os.getpid()}"

    def serve(self):
        self.item(self._own)

    def invalidate(self, *ids):
        """The seconds until it was confirmed."""
        names = [f"item:{id}" for id in ids]
        started = time.perf_counter()
        if not self.cache.invalidate(*names):
            raise RuntimeError("An invalidation was not confirmed.")
        return time.perf_counter() - started


def hold(service, ids):
    """A job. The second round makes sure of the hold for values that the first found in Redis."""
    for _ in range(2):
        service.item.many(ids)


def _count_renewals(cache, renewals):
    """Redis's statistics do not tell one script from another."""
    backend = cache._runtime_ref.live().engine.backend
    follow = backend.follow

    def counted(*arguments):
        renewals.value += 1
        return follow(*arguments)

    backend.follow = counted


def _give_way():
    """Run only on a core that is otherwise idle. With `nice` alone, hundreds of processes still outweigh one."""
    if hasattr(os, "SCHED_IDLE"):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    else:
        os.nice(19)


def _work(url, pipe, is_crowd, renewals):
    if is_crowd:
        _give_way()
    service = Service(url)
    _count_renewals(service.cache, renewals)
    service.serve()
    pipe.send(None)
    pipe.recv()
    while True:
        service.serve()
        if service.is_computing:
            sum(n * n for n in range(500_000))
        if pipe.poll(0 if service.is_computing else random.uniform(0.4, 0.6)):
            job, arguments = pipe.recv()
            pipe.send(job(service, *arguments))


class Worker:
    def __init__(self, url, is_crowd):
        self._pipe, theirs = _forking.Pipe()
        self.renewals = _forking.RawValue("q")
        self.process = _forking.Process(target=_work, args=(url, theirs, is_crowd, self.renewals), daemon=True)
        self.process.start()
        theirs.close()
        self.result()

    def start_serving(self):
        self._pipe.send(None)

    def begin(self, job, *arguments):
        """Have it call `job(service, *arguments)`."""
        self._pipe.send((job, arguments))

    def result(self):
        return self._pipe.recv()

    def run(self, job, *arguments):
        self.begin(job, *arguments)
        return self.result()


class Fleet:
    """This process opens no cache, so that it has no threads when it forks."""

    def __init__(self):
        self.server = RedisServer()
        self.client = redis.Redis("127.0.0.1", self.server.port, protocol=2)
        self._workers = []

    def add(self, count, *, is_crowd=False):
        """A crowd runs at a lower priority, or it would take the cores from Redis and the processes that are timed."""
        if count * PROCESS_SIZE > psutil.virtual_memory().available * 0.6:
            raise SystemExit(f"{count} more processes would not leave enough free memory. Pass fewer --processes.")
        gc.freeze()  # or each child's collector would copy the pages that it shares with us
        is_first = not self._workers
        # The long timeout keeps a process that waits for a core from taking that for an outage.
        for _ in range(count):
            self._workers.append(Worker(f"{self.server.url}?timeout=10", is_crowd))
        if is_first:
            time.sleep(1.1)  # writers wait out the first second of a new namespace
        added = self._workers[len(self._workers) - count :]
        for worker in added:  # only now, or the first would leave the last no CPU to start with
            worker.start_serving()
        return added

    def usage(self):
        """Redis's `cpu`, the `seconds`, the lease `renewals` and the calls of each command. Subtract two of these."""
        info = self.client.info("all")
        calls = {name[8:]: stats["calls"] for name, stats in info.items() if name.startswith("cmdstat_")}
        return Counter(
            calls,
            cpu=info["used_cpu_sys"] + info["used_cpu_user"],
            seconds=time.perf_counter(),
            renewals=sum(worker.renewals.value for worker in self._workers),
        )

    def close(self):
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.join()
        self.client.close()
        self.server.close()


def new_fleet():
    return contextlib.closing(Fleet())


def paced(rate, seconds):
    """Count at that rate. A caller that falls behind catches up if it can, and stops on time in any case."""
    started, count = time.perf_counter(), 0
    while (now := time.perf_counter() - started) < seconds and count < rate * seconds:
        if count / rate > now:
            time.sleep(count / rate - now)
        yield count
        count += 1


def run_all(workers, job, *arguments):
    for worker in workers:
        worker.begin(job, *arguments)
    return [worker.result() for worker in workers]


def invalidate_each(service, ids):
    """A job. Returns the time that each invalidation took."""
    return [service.invalidate(id) for id in ids]


def invalidate_unheld(service, rate, seconds):
    return [service.invalidate(f"unheld-{count}") for count in paced(rate, seconds)]


def percentile(times, which):
    return statistics.quantiles(times, n=100, method="inclusive")[which - 1]


def spread(times):
    """The median, the 99th percentile and the longest."""
    return [duration(each) for each in (statistics.median(times), percentile(times, 99), max(times))]


def run_chosen(description, benchmarks, add_options=lambda parser: None):
    """Run the benchmarks that the command line names, or all. Each is called with the options."""
    parser = argparse.ArgumentParser(description=description)
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(by_name)}")
    add_options(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - set(by_name):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    for name in options.names or by_name:
        print(f"\n{name}, from a load average of {os.getloadavg()[0]:.1f}")
        by_name[name](options)
