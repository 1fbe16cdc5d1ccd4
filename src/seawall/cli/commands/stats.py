"""`seawall stats`: is the cache helping, and is it right?"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from dataclasses import asdict

from seawall.cli import service, terminal
from seawall.cli.options import Commands, add_command, duration
from seawall.cli.terminal import rate, size, table
from seawall.ext.toolkit import seconds
from seawall.ops.formatting import span
from seawall.ops.observing import views
from seawall.ops.observing.alerts import alerts
from seawall.ops.observing.fleet import Fleet

_COLUMNS = {
    "local": "local_hits",
    "host": "host_hits",
    "redis": "redis_hits",
    "misses": "misses",
    "loads": "loads",
    "shared": "shared_loads",
    "rejected": "rejections",
    "stale": "stale_serves",
    "refused": "refused_fills",
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "stats", "show the counts of all processes, by function and tier", run)
    parser.add_argument(
        "--check", type=duration, metavar="DURATION", help="watch for this long, and exit with 1 on an alert"
    )


def run(options: argparse.Namespace) -> int:
    watch = None if options.check is None else seconds(options.check, "--check")
    with service.reach(options) as (cache, earlier):
        fleet = earlier
        if watch:
            time.sleep(watch)
            fleet = cache.fleet()
    found = list(alerts(fleet, earlier))
    lines = [*_lines(fleet), *(f"ALERT {alert.name}: {alert.text}" for alert in found)]
    terminal.show(options, {**views.overview(fleet), "alerts": list(map(asdict, found))}, lines)
    return 1 if watch and (found or service.is_unused(fleet)) else 0


def _lines(fleet: Fleet) -> Iterator[str]:
    rows = [
        [
            name,
            rate(counts.hit_rate),
            *(f"{getattr(counts, field):,}" for field in _COLUMNS.values()),
            f"{counts.load_errors + counts.redis_errors + counts.timeouts:,}",
            terminal.time(views.times(fleet.load_times[name])["mean"]),
            size(fleet.local_bytes(name)),
            rate(counts.consistency),
        ]
        for name, counts in fleet.functions.items()
    ]
    header = ["function", "hit rate", *_COLUMNS, "errors", "load time", "memory", "consistent"]
    yield from table(header, rows) if rows else ["No call has been reported."]
    if fleet.processes:
        yield ""
        rows = [
            [
                p.label,
                f"{p.local_entries:,}",
                size(p.local_bytes),
                size(p.local_capacity),
                f"{p.queued_invalidations:,}",
            ]
            for p in fleet.processes
        ]
        yield from table(["process", "entries", "memory", "of", "queued"], rows)
    confirmations = views.times(fleet.confirmations)
    yield ""
    yield f"Redis uses {size(fleet.redis_bytes)}. {fleet.invalidations:,} names were invalidated."
    if confirmations["count"]:
        yield f"Confirmations take {span(confirmations['mean'])} on average, 99% within {span(confirmations['p99'])}."
    yield from fleet.settings()
    yield from terminal.canary_lines(views.canaries(fleet))
    for process in fleet.processes:
        for progress in (progress for progress in process.warming if not progress.finished):
            yield f"{process.label} is warming {progress.function}: {progress.done:,} of {progress.total:,}"
    # The latest word on each function and each process, so that a noisy one hides no other.
    latest = {(e.kind, e.function or e.process): e for e in reversed(fleet.events) if not e.through}
    for event in sorted(latest.values(), key=lambda event: -event.time)[:10]:
        yield f"{span(fleet.time - event.time)} ago: {event.text}"
