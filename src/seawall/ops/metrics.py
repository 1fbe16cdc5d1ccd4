"""The counters that both Prometheus and OpenTelemetry are given. A key is never a label."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from seawall.errors import ConfigError

# By metric: what it counts, the label that tells its series apart, and the field of `Counts` behind each.
COUNTERS: dict[str, tuple[str, str, dict[str, str]]] = {
    "hits": ("Calls that a tier answered.", "tier", {t: f"{t}_hits" for t in ("local", "host", "redis")}),
    "misses": ("Calls that found no value in any tier.", "", {"": "misses"}),
    "loads": ("Values asked of the source.", "", {"": "loads"}),
    "shared_loads": ("Misses that another caller's load answered.", "", {"": "shared_loads"}),
    "rejections": ("Calls that the guard answered.", "", {"": "rejections"}),
    "stale_serves": ("Calls answered with an expired value.", "", {"": "stale_serves"}),
    "refused_fills": ("Loads whose value was not kept.", "", {"": "refused_fills"}),
    "checks": ("Cached values that were compared with the source.", "", {"": "checks"}),
    "mismatches": ("Checks that differed, with no invalidation to explain it.", "", {"": "mismatches"}),
    "errors": (
        "Failed loads, calls that Redis failed, waits that timed out, and stored entries of no use.",
        "kind",
        {
            "load": "load_errors",
            "redis": "redis_errors",
            "timeout": "timeouts",
            "corrupt": "corrupt",
            "conflict": "conflicts",
        },
    ),
}


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(f'This needs {error.name}. Install it with: pip install "seawall[{extra}]"') from None
