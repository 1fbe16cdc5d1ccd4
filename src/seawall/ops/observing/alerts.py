"""What is wrong with a namespace. The limits are those of the Prometheus rules in `alerts.yml`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from seawall.ext.inspection import Counts
from seawall.ops.formatting import percent, span
from seawall.ops.observing.fleet import Fleet

_LEAST_HIT_RATE = 0.5
_SLOW_LOAD = 1.0
_SLOW_CONFIRMATION = 0.1
_FULL = 0.9
_ENOUGH_CALLS = 100


@dataclass(frozen=True, slots=True)
class Alert:
    name: str
    text: str


def alerts(fleet: Fleet, earlier: Fleet) -> Iterator[Alert]:
    """Rates are judged over the time between the two snapshots."""
    for function, total in fleet.functions.items():
        counts, times = total.since(earlier.functions.get(function, Counts())), fleet.load_times[function]
        if function in earlier.load_times:
            times = times.since(earlier.load_times[function])
        if counts.mismatches:
            yield Alert(
                "Mismatches", f"{function}: {counts.mismatches} of {counts.checks} checks differ from the source."
            )
        # A result that is not to be kept, such as a private page, could never have been a hit.
        misses = max(counts.misses - counts.refused_fills, 0)
        calls = counts.calls - counts.misses + misses
        if calls >= _ENOUGH_CALLS and (rate := 1 - misses / calls) < _LEAST_HIT_RATE:
            yield Alert("LowHitRate", f"{function}: the hit rate is {percent(round(rate, 3))}.")
        if (times.quantile(0.95) or 0) > _SLOW_LOAD:
            yield Alert("SlowLoads", f"{function}: more than 5% of loads take over {span(_SLOW_LOAD)}.")
    if errors := fleet.total.since(earlier.total).redis_errors:
        yield Alert("RedisErrors", f"{errors} calls went to the source because Redis failed them.")
    if fleet.redis_fullness > _FULL:
        yield Alert("RedisMemory", f"Redis uses {fleet.redis_fullness:.0%} of its maxmemory.")
    for process in fleet.processes:
        if process.queued_invalidations:
            yield Alert("UndeliveredInvalidations", f"{process.label} has {process.queued_invalidations} queued.")
    if (fleet.confirmations.since(earlier.confirmations).quantile(0.95) or 0) > _SLOW_CONFIRMATION:
        blame = next((f" {event.text}" for event in fleet.events if event.kind == "straggler"), "")
        yield Alert("SlowConfirmations", f"More than 5% of confirmations take over {span(_SLOW_CONFIRMATION)}.{blame}")
