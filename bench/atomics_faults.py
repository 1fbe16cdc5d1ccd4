"""Quotas and counters through a proxy that drops replies, and a lock whose holders are paused and killed."""

import argparse

from bench.support import table
from seawall.testing import RedisServer
from verify.atomics import fight_for_a_lock, share_a_limit


def limits(server, limit):
    for kind in ("quota", "counter"):
        grants, lost = share_a_limit(server, kind, limit)
        serials = [number for own in grants for number in own]
        unseen = len(set(range(1, limit + 1)).difference(serials))
        yield [kind, *(f"{number:,}" for number in (limit, lost, len(serials), unseen))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=200)
    options = parser.parse_args()
    with RedisServer() as server:
        header = ["8 processes on one", "Limit", "Replies dropped", "Granted", "Charged but not granted"]
        table(header, limits(server, options.limit))
        counts = fight_for_a_lock(server, options.faults)
        rows = {
            "Pauses": "pauses",
            "Kills": "kills",
            "Writes tried": "writes",
            "Refused for their token": "refused",
            "Refused, and the holder got no `LockLost`": "not told",
            "Stale writes accepted, checking tokens": "fenced stale",
            "Stale writes accepted, ignoring tokens": "unfenced stale",
        }
        table(["4 processes on one lock", "Count"], ([label, f"{counts.get(n, 0):,}"] for label, n in rows.items()))


if __name__ == "__main__":
    main()
