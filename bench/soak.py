"""Ever-new keys and tags for a long time: does memory level off, in the process and in Redis?

Redis has no `maxmemory` here, so only expiry and trimming can bound it. The directory drops a generation every two
minutes, so each row shows peaks, and a run of less than eight minutes is too short to judge.
"""

import argparse
import asyncio
import itertools
import os
import tempfile
import time

import psutil

from bench.memory import directory_size
from bench.support import table
from seawall import Cache, depends_on
from verify.servers.rigs import Single

ROUNDS_A_SECOND = 10
SAMPLES = 6
ALLOWED_GROWTH = 1.05


def service(cache, ttl):
    """One round of a service's work. No id ever comes back."""

    @cache.cached("item:{id}", ttl=ttl, tags=["group:{id}"])
    def item(id):
        depends_on(f"late:{id}")
        if id % 50 == 7:
            raise LookupError(id)
        return None if id % 5 == 0 else {"id": id, "text": "x" * 200}

    @cache.cached("page:{id}", ttl=ttl, stale_ttl=ttl, store_if=lambda page: page[0] % 50 != 3)
    def page(id):
        return id, item(id)

    @cache.cached("row:{id}", ttl=ttl)
    async def row(id):
        return [id]

    @row.batch
    async def rows(ids):
        return {id: [id] for id in ids}

    async def work(ids):
        for id in ids:
            try:
                page(id)
                page(id)
            except LookupError:
                pass
            cache.get_or_load(f"named:{id}", list, ttl=ttl, tags=[f"owner:{id}:{n}" for n in range(14)])
        await row.many(ids)

    return work


async def soak(rig, options):
    """Yield the seconds, the ids used, the keys in Redis, and the peak bytes of process, Redis and directory."""
    client, process = rig.client(rig.server), psutil.Process()
    ids = itertools.count()
    settings = {"namespace": "soak", "local_memory": options.memory, "host_memory": options.memory}
    with Cache(rig.url, **settings) as one, Cache(rig.url, **settings) as other:
        works = [service(cache, options.ttl) for cache in (one, other)]
        started, rounds = time.monotonic(), 0
        for sample in range(1, SAMPLES + 1):
            sizes = []
            while (now := time.monotonic()) < started + options.minutes * 60 * sample / SAMPLES:
                batch = list(itertools.islice(ids, options.rate // ROUNDS_A_SECOND))
                for work in works:
                    await work(batch)
                await one.ainvalidate(f"group:{batch[0]}", *(f"{kind}:{id}" for id in batch for kind in range(10)))
                rounds += 1
                if rounds % ROUNDS_A_SECOND == 0 or not sizes:
                    used = client.info("memory")["used_memory"]
                    sizes.append((process.memory_info().rss, used, directory_size(client, "soak", samples=1000)))
                await asyncio.sleep(started + rounds / ROUNDS_A_SECOND - time.monotonic())
            yield now - started, batch[-1], client.dbsize(), [max(column) for column in zip(*sizes, strict=True)]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=12)
    parser.add_argument("--rate", type=int, default=50, help="new ids a second; each makes 20 names and voids 10")
    parser.add_argument("--ttl", default="5s")
    parser.add_argument("--memory", default="4MB", help="of each local tier, and of the host tier")
    options = parser.parse_args()
    samples = []
    table(["minute", "ids so far", "keys in Redis", "process, resident", "Redis, used", "of that, the directory"], [])
    with Single() as rig, tempfile.TemporaryDirectory() as os.environ["SEAWALL_HOST_DIR"]:
        async for seconds, ids, keys, peaks in soak(rig, options):
            samples.append(peaks)
            sizes = " | ".join(f"{size / 1e6:.1f} MB" for size in peaks)
            print(f"| {seconds / 60:.1f} | {ids:,} | {keys:,} | {sizes} |", flush=True)
    growth = [max(column[-2:]) / max(column[:-2]) for column in zip(*samples, strict=True)]
    print(
        "\nThe last third's peak over the peak before: process {:.3f}, Redis {:.3f}, directory {:.3f}.".format(*growth)
    )
    if ids < 0.95 * options.rate * seconds:
        print("The machine did not keep up with the rate, so this run proves little.")
    return int(max(growth) > ALLOWED_GROWTH)


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
