"""What a fleet costs Redis: an invalidation among many processes, mixed traffic, and a name that all of them hold."""

import itertools
import random
import statistics
import time
from collections import Counter

from bench.fleet_support import hold, invalidate_each, new_fleet, paced, run_all, run_chosen, spread
from bench.support import duration, table

NAMES = 100_000
SKEW = 0.99  # of Zipf's law, as in YCSB
_ROUNDS = 3
_HELD = 4000
_WINDOW = 4.0  # seconds. Processes report to the console in a burst every 2, so each window has as many of those
_PROBES = 50  # a second


def cost(options):
    """Redis's CPU for a name with one holder, less what the fleet's lease renewals took in the same time."""

    def one_round(fleet, writer, holder, ids):
        holder.run(hold, ids)
        start = fleet.usage()
        time.sleep(_WINDOW)
        middle = fleet.usage()
        times = writer.run(invalidate_each, ids)
        time.sleep((middle["seconds"] - time.perf_counter()) % _WINDOW)
        quiet, busy = middle - start, fleet.usage() - middle
        each = (busy["cpu"] - quiet["cpu"] * busy["renewals"] / quiet["renewals"]) / len(ids)
        return each, statistics.median(times), quiet["cpu"] / quiet["seconds"], quiet["renewals"] / quiet["seconds"]

    def rows(fleet):
        writer, holder = fleet.add(2)
        for fewer, size in itertools.pairwise([2, *sorted({4, min(64, options.processes), options.processes})]):
            fleet.add(size - fewer, is_crowd=True)
            rounds = [one_round(fleet, writer, holder, range(_HELD)) for _ in range(_ROUNDS)]
            each, confirmed, background, renewals = map(statistics.median, zip(*rounds, strict=True))
            extremes = f"{min(rounds)[0] * 1e6:.0f} to {max(rounds)[0] * 1e6:.0f} µs"
            yield size, duration(each), extremes, duration(confirmed), f"{renewals:,.0f}", f"{background:.1%}"

    with new_fleet() as fleet:
        header = ["Redis's CPU per invalidation", "range", "confirmed in", "renewals a second", "their share of a core"]
        table(["processes", *header], rows(fleet))


def play(service, ids, writes, rate):
    """A job: the calls come at random times, and this process makes one at a time."""
    before, times, calls = service.cache.stats().total, [], 0
    due = started = time.perf_counter()
    for id in ids:
        due += random.expovariate(rate)
        if max(due, now := time.perf_counter()) > started + len(ids) / rate:
            break
        time.sleep(max(due - now, 0))
        if random.random() < writes:
            times.append(service.invalidate(id))
        else:
            service.item(id)
        calls += 1
    after = service.cache.stats().total
    return Counter(calls=calls, local=after.local_hits - before.local_hits, loads=after.loads - before.loads), times


def warm(service):
    """A job. Closing gives up what this process holds, so that it is not told of the run's invalidations."""
    service.item.warm(range(NAMES))
    service.cache.close()


def mixed(options):
    """Skewed reads and invalidations. Redis starts with all the values, and the processes with a run's worth."""
    weights = list(itertools.accumulate(rank**-SKEW for rank in range(1, NAMES + 1)))
    rate = options.rate / options.processes

    def run(fleet, workers, writes):
        calls = [random.choices(range(NAMES), cum_weights=weights, k=int(rate * options.seconds)) for _ in workers]
        start = fleet.usage()
        for worker, ids in zip(workers, calls, strict=True):
            worker.begin(play, ids, writes, rate)
        counts, times = zip(*(worker.result() for worker in workers), strict=True)
        return fleet.usage() - start, sum(counts, Counter()), list(itertools.chain(*times))

    def rows(fleet):
        (loader,) = fleet.add(1)
        loader.run(warm)
        workers = fleet.add(options.processes, is_crowd=True)
        run(fleet, workers, 0)
        for writes in options.writes:
            used, counts, times = run(fleet, workers, writes)
            calls, seconds = counts["calls"], used["seconds"]
            yield [
                f"{writes:.0%}",
                f"{calls / seconds:,.0f}",
                f"{counts['local'] / calls:.0%}",
                f"{counts['loads'] / calls:.0%}",
                f"{used['renewals'] / seconds:,.0f}",
                f"{used['cpu'] / seconds:.2f}",
                duration(used["cpu"] / calls),
                *(spread(times)[:2] if len(times) > 1 else ("", "")),
            ]
        print(f"\n{fleet.client.info('clients')['connected_clients'] - 1:,} connections.")

    with new_fleet() as fleet:
        header = ["calls a second", "local hits", "loads", "renewals a second", "cores of Redis", "per call"]
        table(["invalidations", *header, "confirmed in: median", "99th percentile"], rows(fleet))


def keep_reading(service, rate, seconds):
    time.sleep(random.random() / rate)
    for _ in paced(rate, seconds):
        service.item("hot")


def keep_invalidating(service, seconds, is_broadcast):
    times, end = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < end:
        service.item.invalidate_all() if is_broadcast else service.invalidate("hot")
        times.append(time.perf_counter() - started)
    return times


def invalidate_by_turns(service, rate, seconds):
    """A job: a name that nobody holds, then one of the ids from 0 up. Returns the times of each kind."""
    times = [(service.invalidate(f"unheld-{id}"), service.invalidate(id)) for id in paced(rate, seconds)]
    return list(zip(*times, strict=True))


def storm(options):
    """All processes keep reading one name while a writer invalidates it, or its whole function, without pause."""

    def ping(client):
        started = time.perf_counter()
        client.ping()
        return time.perf_counter() - started

    def rows(fleet):
        stormer, other, holder = fleet.add(3)
        crowd = fleet.add(options.processes, is_crowd=True)
        for label in "nothing", "the name", "its function":
            holder.run(hold, range(int(_PROBES * options.seconds) + 1))
            run_all(crowd, hold, ["hot"])
            for worker in crowd:
                worker.begin(keep_reading, options.rate / options.processes, options.seconds)
            start = fleet.usage()
            stormer.begin(keep_invalidating, options.seconds * (label != "nothing"), label == "its function")
            other.begin(invalidate_by_turns, _PROBES, options.seconds)
            pings = [ping(fleet.client) for _ in paced(_PROBES, options.seconds)]
            used, times = fleet.usage() - start, stormer.result()
            own = [f"{len(times) / used['seconds']:,.0f}", duration(max(times))] if times else ["", ""]
            probes = [" / ".join(spread(each)[:2]) for each in (pings, *other.result())]
            yield [label, *own, f"{used['cpu'] / used['seconds']:.2f}", *probes]
            for worker in crowd:
                worker.result()

    with new_fleet() as fleet:
        probes = ["`PING`: median / 99th percentile", "another writer: no holder", "one holder"]
        table(["invalidated", "times a second", "longest", "cores of Redis", *probes], rows(fleet))


def load_slowly(service, seconds):
    """A job. Returns whether this process had to run the loader."""
    runs = []

    def loader():
        runs.append(None)
        time.sleep(seconds)
        return "report"

    service.cache.get_or_load("report", loader, ttl="1h", tags=["reports"])
    return bool(runs)


def invalidate_new_names(service, rate, seconds):
    batch, started = 50, time.perf_counter()
    for count in paced(rate / batch, seconds):
        service.invalidate(*range(count * batch, (count + 1) * batch))
    return (count + 1) * batch / (time.perf_counter() - started)


def long_load(options):
    """Is a slow load stored, though names that it does not depend on are invalidated all the while?"""
    with new_fleet() as fleet:
        loader, writer, other = fleet.add(3)
        writer.begin(invalidate_new_names, options.rate, options.load_seconds + 2)
        time.sleep(1)
        loader.run(load_slowly, options.load_seconds)
        kept = ["no" if worker.run(load_slowly, 0) else "yes" for worker in (other, loader)]
        row = [duration(options.load_seconds), f"{writer.result():,.0f}", *kept]
        table(["load", "unrelated names a second", "a hit in another process", "in its own"], [row])


def add_options(parser):
    parser.add_argument("--processes", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=10, help="for each row of mixed and storm")
    parser.add_argument("--rate", type=int, default=5000, help="calls a second, of the whole fleet")
    parser.add_argument("--writes", type=float, nargs="+", default=[0.01, 0.05], help="shares of the calls, in mixed")
    parser.add_argument("--load-seconds", type=float, default=60)


if __name__ == "__main__":
    run_chosen(__doc__, [cost, mixed, storm, long_load], add_options)
