"""Elastic local memory: the tier grows while that buys hits, and shrinks when idle or near the container's limit.

To know what more memory would buy, it remembers a sample of the keys that it fetched lately, as many as the largest
tier would hold. Fetching one again while its value is still good is a regret: only the lack of room explains it.
"""

from __future__ import annotations

from collections import OrderedDict
from pathlib import Path

from seawall.ext import Answered, LocalHits, Moment
from seawall.ext.toolkit import Steps, at_once
from seawall.ops.observing.reporter import Reporter
from seawall.ops.tuning.tuners import Tuner

_SAMPLED = 8  # one key in so many
_INTERVAL = 1.0
_ENOUGH_CALLS = 400
_WORTH_IT = 0.005  # the share of calls that must be regrets
_GROWTH = 1.25
_IDLE = 60.0  # seconds with under a call a second
_TIGHT, _ROOMY = 0.9, 0.8  # shares of the container's limit: shrink above the first, and grow up to the second


def container_memory(root: Path = Path("/")) -> tuple[int, int] | None:
    """The bytes in use and the limit, of whichever control group above this process has the least room."""
    found = []
    try:
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                top, names = root / "sys/fs/cgroup", ("memory.current", "memory.max", "inactive_file")
            elif "memory" in controllers.split(","):
                top = root / "sys/fs/cgroup/memory"
                names = ("memory.usage_in_bytes", "memory.limit_in_bytes", "total_inactive_file")
            else:
                continue
            own = Path(path.lstrip("/"))
            for folder in (top / part for part in (own, *own.parents)):
                if (folder / names[1]).exists() and (limit := (folder / names[1]).read_text().strip()) != "max":
                    stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    # The kernel gives up cold file pages before it kills anything.
                    found.append((int((folder / names[0]).read_text()) - int(stat.get(names[2], 0)), int(limit)))
    except (OSError, ValueError):
        return None
    return min(found, key=lambda group: group[1] - group[0], default=None)


class ElasticMemory(Tuner):
    watches_calls = True

    def __init__(self, reporter: Reporter, least: int, most: int) -> None:
        self._reporter = reporter
        self._process, self._local = reporter.process, reporter.inspector.local
        self._least, self._most = least, most
        self._container = container_memory
        # Until when each is good, when it was fetched, and a hash of its stamps.
        self._fetched: OrderedDict[str, tuple[float, Moment, int]] = OrderedDict()
        self._calls = self._regrets = 0
        self._reviewed = self._busy = self._process.now()
        self._calls_since_busy = 0
        self._reason = "it has had no reason to change"
        self._resize(self._local.capacity)

    def on_answered(self, event: Answered) -> None:
        if event.result.source == "local":
            return
        self._calls += 1
        key, local, now = event.request.key, self._local, self._process.moment()
        if hash(key) % _SAMPLED or (entry := event.result.entry) is None:
            return
        # An invalidation that this process was not told of shows in the stamps. memory:// has none, and tells of all.
        stamps = hash((entry.stamp, *entry.needs.values()))
        until, fetched, earlier_stamps = self._fetched.pop(key, (0.0, now, 0))
        self._regrets += now.time < until and stamps == earlier_stamps and not fetched.changed(entry.names())
        self._fetched[key] = local.refresh_time(key) or entry.expires, now, stamps
        would_fit = self._most * len(local) // max(local.size, 1)
        while len(self._fetched) > would_fit // _SAMPLED + 16:
            self._fetched.popitem(last=False)

    def on_local_hits(self, hits: LocalHits) -> None:
        self._calls += hits.count

    def maintain(self) -> Steps[None]:
        if (now := self._process.now()) >= self._reviewed + _INTERVAL:
            self._reviewed = now
            self._review(now)
        return at_once(None)

    def explain(self, function: str, name: str) -> list[str]:
        least, size, most = (f"{n / 2**20:.4g} MB" for n in (self._least, self._local.capacity, self._most))
        label = self._reporter.label
        return [f"The local tier of {label} tunes itself from {least} to {most}, and has {size}: {self._reason}."]

    def _review(self, now: float) -> None:
        local, calls, regrets = self._local, self._calls, self._regrets * _SAMPLED
        if calls - self._calls_since_busy >= _IDLE:
            self._busy, self._calls_since_busy = now, calls
        if is_enough := calls >= _ENOUGH_CALLS:
            self._calls = self._regrets = self._calls_since_busy = 0
        used, limit = self._container() or (0, 0)
        if used > _TIGHT * limit:
            self._resize(min(local.capacity, local.size) / _GROWTH, "the container is near its memory limit")
        elif now >= self._busy + _IDLE:
            self._busy, self._calls_since_busy = now, self._calls
            self._resize(local.capacity / 2, "it was idle")
        elif is_enough and regrets > _WORTH_IT * calls and local.size > local.capacity / _GROWTH:
            room = max(_ROOMY * limit - used, 0) if limit else self._most
            reason = f"{min(regrets / calls, 1):.1%} of calls would have been hits with more room"
            self._resize(min(local.capacity * _GROWTH, local.capacity + room), reason)

    def _resize(self, wanted: float, reason: str = "") -> None:
        local, capacity = self._local, min(max(int(wanted), self._least), self._most)
        if capacity != local.capacity and reason:
            self._reason = reason
        local.resize(capacity)
