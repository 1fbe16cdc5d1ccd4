"""What the console shows. It samples the fleet once a second, however many pages are open."""

from __future__ import annotations

from collections import deque
from dataclasses import asdict
from typing import Any

from seawall.errors import SeawallError
from seawall.ext.inspection import Counts, display_name
from seawall.ops.agent import agent_of
from seawall.ops.api import Operations
from seawall.ops.observing import fleet, views
from seawall.ops.observing.alerts import Alert, alerts

_PLOTTED = 300
_LISTED = 8
_RECENT = 30  # the samples that rates and alerts are judged over
_SMOOTHED = 3  # processes report at their own times, so a single second's growth is ragged


class State:
    def __init__(self, cache: Operations) -> None:
        self._cache = cache
        self._recent: deque[fleet.Fleet] = deque(maxlen=_RECENT + 1)
        self._points: deque[dict[str, float | None]] = deque(maxlen=_PLOTTED)
        self.view: dict[str, Any] = {"namespace": cache.namespace, "alerts": []}

    def sample(self) -> None:
        try:
            now = self._cache.fleet()
            hot, invalidations = self._cache.top(_LISTED), self._invalidations(now)
        except SeawallError as error:
            self.view = {**self.view, "alerts": [asdict(Alert("Outage", f"{error}. What is shown is out of date."))]}
            return
        self._recent.append(now)
        if len(self._recent) > 1:
            self._points.append(_point(now, self._recent[max(len(self._recent) - 1 - _SMOOTHED, 0)]))
        earlier, view = self._recent[0], views.overview(now)
        for name, counts in now.functions.items():
            view["functions"][name]["recent"] = views.counts(counts.since(earlier.functions.get(name, Counts())))
        self.view = {
            **view,
            "namespace": self._cache.namespace,
            "recent": views.counts(now.total.since(earlier.total)),
            "recent_seconds": now.time - earlier.time,
            "recent_confirmations": views.times(now.confirmations.since(earlier.confirmations)),
            "points": list(self._points),
            "hot": list(map(asdict, hot)),
            "recent_invalidations": invalidations,
            "alerts": list(map(asdict, alerts(now, earlier))),
        }

    def _invalidations(self, now: fleet.Fleet) -> list[dict[str, Any]]:
        agent, labels = agent_of(self._cache), {process.id: process.label for process in now.processes}
        latest = agent.process.run(agent.inspector.recent_invalidations(20))[0][:_LISTED]
        return [
            {"name": display_name(max(names, key=len)), "count": len(names), "time": time, "by": labels.get(writer)}
            for names, time, writer in latest
        ]


def _point(now: fleet.Fleet, earlier: fleet.Fleet) -> dict[str, float | None]:
    counts, seconds = now.total.since(earlier.total), max(now.time - earlier.time, 0.5)
    rates = ("local_hits", "host_hits", "redis_hits", "loads")
    return {
        "time": now.time,
        **{field: getattr(counts, field) / seconds for field in rates},
        "invalidations": max(now.invalidations - earlier.invalidations, 0) / seconds,
        "hit_rate": counts.hit_rate,
    }
