"""What the command line and the console show, as data that JSON can hold."""

from __future__ import annotations

from typing import Any

import msgspec

from seawall.ext.inspection import Counts
from seawall.ops.observing.explain import Explanation
from seawall.ops.observing.fleet import Fleet, Histogram
from seawall.ops.switching.canaries import Side


def counts(of: Counts) -> dict[str, Any]:
    return {**msgspec.to_builtins(of), "calls": of.calls, "hit_rate": of.hit_rate, "consistency": of.consistency}


def times(histogram: Histogram) -> dict[str, Any]:
    mean = histogram.seconds / histogram.count if histogram.count else None
    return {"count": histogram.count, "mean": mean, "p95": histogram.quantile(0.95), "p99": histogram.quantile(0.99)}


def switches(fleet: Fleet) -> dict[str, Any]:
    return {"settings": fleet.settings(), "switches": msgspec.to_builtins(fleet.switches), "canaries": canaries(fleet)}


def canaries(fleet: Fleet) -> list[dict[str, Any]]:
    return [
        {"function": scope, "trying": c.trying, "age": c.age, "canary": _side(c.canary), "control": _side(c.control)}
        for scope, c in fleet.canaries.items()
    ]


def overview(fleet: Fleet) -> dict[str, Any]:
    return {
        "time": fleet.time,
        "total": counts(fleet.total),
        "functions": {
            name: {**counts(own), "load_time": times(fleet.load_times[name]), "local_bytes": fleet.local_bytes(name)}
            for name, own in fleet.functions.items()
        },
        "invalidations": fleet.invalidations,
        "confirmation_time": times(fleet.confirmations),
        "redis_bytes": fleet.redis_bytes,
        "redis_fullness": fleet.redis_fullness,
        "processes": msgspec.to_builtins(fleet.processes),
        "events": msgspec.to_builtins(fleet.events),
        **switches(fleet),
    }


def explanation(of: Explanation) -> dict[str, Any]:
    return {**msgspec.to_builtins(of), "tiers": of.tiers, "rows": of.rows()}


def _side(side: Side) -> dict[str, Any]:
    mean = side.seconds / side.calls if side.calls else None
    return {**msgspec.to_builtins(side), "hit_rate": side.hit_rate, "mean": mean}
