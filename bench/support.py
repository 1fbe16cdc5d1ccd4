"""Timing and reporting that all benchmarks share."""

import lzma
import struct
import time
from pathlib import Path

from verify.tables import table as table


def race(contenders, rounds=7):
    """Time each `name: run`, where `run()` does some operations and returns how many. Gives seconds per operation.

    They take turns, and each keeps its best round, so that a noisy moment does not fall on one of them alone.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            started = time.perf_counter()
            operations = run()
            best[name] = min(best[name], (time.perf_counter() - started) / operations)
    return best


def repeated(statement, times, *, loop=None, **names):
    """A `run` for `race` that executes the statement in a bare loop. With `loop`, the statement may await."""
    scope = dict(names)
    exec(f"{'async ' if loop else ''}def run():\n for _ in range({times}):\n  {statement}\n return {times}", scope)
    return (lambda: loop.run_until_complete(scope["run"]())) if loop else scope["run"]


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= size:
            return f"{seconds / size:,.{0 if seconds >= 100 * size else 1}f} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def rate(seconds):
    return f"{1 / seconds:,.0f}/s"


def versus(label, times, show=duration):
    """A table row: Seawall, the fastest of the others, and how many times as fast Seawall is."""
    peers = {name: seconds for name, seconds in times.items() if name != "Seawall"}
    best = min(peers, key=peers.get)
    return [label, show(times["Seawall"]), f"{best} {show(peers[best])}", f"{peers[best] / times['Seawall']:.1f}x"]


def read_trace(path):
    """An xz file of big-endian 32-bit keys, as in Caffeine's simulator."""
    data = lzma.decompress(Path(path).read_bytes())
    return [key for (key,) in struct.iter_unpack(">i", data)]
