"""Hit ratios of the local tier's eviction beside textbook policies: bench/run policy TRACE...

Every entry has size 1. Made-up workloads are added, so that the policy is not judged on the given traces alone.
"""

import heapq
import itertools
import random
import sys
from collections import Counter, OrderedDict
from pathlib import Path

from bench.support import read_trace, table
from seawall._tiers.eviction import S3Fifo


class Entry:
    __slots__ = ("hits", "key", "size", "spent")

    def __init__(self, key):
        self.key, self.size, self.hits, self.spent = key, 1, 0, 0


def seawall(trace, size):
    queue, entries, hits = S3Fifo(size), {}, 0
    for key in trace:
        if (entry := entries.get(key)) is not None:
            entry.hits += 1
            hits += 1
            continue
        queue.add(entries.setdefault(key, Entry(key)))
        for victim in queue.victims(size):
            queue.remove(entries.pop(victim.key))
    return hits


def lru(trace, size):
    cache, hits = OrderedDict(), 0
    for key in trace:
        if key in cache:
            cache.move_to_end(key)
            hits += 1
        else:
            cache[key] = None
            if len(cache) > size:
                cache.popitem(last=False)
    return hits


def sieve(trace, size):
    """The hand stands between two queues: those that it has passed, and those ahead of it."""
    passed, ahead, visited, hits = OrderedDict(), OrderedDict(), {}, 0
    for key in trace:
        if key in visited:
            visited[key] = True
            hits += 1
            continue
        while len(visited) >= size:
            old, _ = ahead.popitem(last=False)
            if visited.pop(old):
                visited[old] = passed[old] = False
            if not ahead:
                ahead, passed = passed, ahead
        visited[key] = ahead[key] = False
    return hits


def s3fifo(trace, size):
    small, main, ghosts, counts, hits = OrderedDict(), OrderedDict(), OrderedDict(), {}, 0
    for key in trace:
        if key in counts:
            counts[key] = min(counts[key] + 1, 3)
            hits += 1
            continue
        while len(counts) >= size:
            from_small = len(small) >= size / 10 or not main
            old, _ = (small if from_small else main).popitem(last=False)
            if counts[old] > (1 if from_small else 0):
                counts[old], main[old] = 0 if from_small else counts[old] - 1, None
                continue
            del counts[old]
            if from_small:
                ghosts[old] = None
                if len(ghosts) > size * 0.9:
                    ghosts.popitem(last=False)
        counts[key] = 0
        (main if ghosts.pop(key, False) is None else small)[key] = None
    return hits


def w_tinylfu(trace, size):
    """A window of 1% before a segmented LRU, as in the paper, with exact counts in place of its sketch."""
    window, probation, protected, counts, hits = OrderedDict(), OrderedDict(), OrderedDict(), Counter(), 0
    window_size = max(1, size // 100)
    for number, key in enumerate(trace, 1):
        counts[key] = min(counts[key] + 1, 15)
        if number % (10 * size) == 0:
            counts = Counter({each: count // 2 for each, count in counts.items() if count > 1})
        if key in window or key in protected:
            (window if key in window else protected).move_to_end(key)
            hits += 1
        elif key in probation:
            protected[key] = probation.pop(key)
            if len(protected) > 0.8 * (size - window_size):
                probation[protected.popitem(last=False)[0]] = None
            hits += 1
        else:
            window[key] = None
            if len(window) > window_size:
                candidate, _ = window.popitem(last=False)
                if len(probation) + len(protected) < size - window_size:
                    probation[candidate] = None
                elif counts[candidate] > counts[victim := next(iter(probation))]:
                    probation[candidate] = probation.pop(victim)
    return hits


def optimum(trace, size):
    """Belady's: evict what is needed last."""
    upcoming, last = [0] * len(trace), {}
    for index in range(len(trace) - 1, -1, -1):
        upcoming[index] = last.get(trace[index], len(trace) + index)
        last[trace[index]] = index
    held, heap, hits = set(), [], 0  # by the time of their next use
    for index, use in enumerate(upcoming):
        if index in held:
            held.remove(index)
            hits += 1
        held.add(use)
        heapq.heappush(heap, -use)
        if len(held) > size:
            held.remove(-heapq.heappop(heap))
        if len(heap) > 4 * size:
            heap = sorted(-each for each in held)
    return hits


def made_up():
    chance, keys, length = random.Random(1), range(50_000), 300_000
    weights = list(itertools.accumulate(1 / (rank + 1) ** 0.9 for rank in keys))
    zipf = chance.choices(keys, cum_weights=weights, k=length)
    yield "Zipf", zipf
    yield "Zipf with scans", [10**6 + n if n % 30_000 < 6000 else key for n, key in enumerate(zipf)]
    yield "Zipf that shifts", [key + n // 30_000 * 7919 for n, key in enumerate(zipf)]
    yield "recency", [n // 6 - int(chance.expovariate(1 / 400)) for n in range(length)]


POLICIES = {
    "Seawall": seawall,
    "LRU": lru,
    "SIEVE": sieve,
    "S3-FIFO": s3fifo,
    "W-TinyLFU": w_tinylfu,
    "optimum": optimum,
}


def rows(paths):
    for name, trace in itertools.chain(
        ((Path(path).name.partition(".")[0], read_trace(path)) for path in paths), made_up()
    ):
        for share in 0.01, 0.1:
            size = int(len(set(trace)) * share)
            yield name, f"{share:.0%}", *(f"{policy(trace, size) / len(trace):.1%}" for policy in POLICIES.values())


if __name__ == "__main__":
    table(["trace", "of its keys", *POLICIES], rows(sys.argv[1:]))
