"""Reading what all the processes of a namespace have reported."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from seawall.errors import ConfigError
from seawall.ext.inspection import Counts
from seawall.ext.toolkit import Duration, Steps, seconds
from seawall.ops.agent import Agent
from seawall.ops.observing.reporter import HOT_BUCKET, HOT_KEPT, HOT_WINDOW, METRICS
from seawall.ops.observing.reports import BOUNDS, Event, Process, counter
from seawall.ops.switching import canaries, edits
from seawall.ops.switching.switches import Switches, unpack

_OVERDUE = 7.0  # seconds after a missed heartbeat at which a process counts as gone


@dataclass(frozen=True, slots=True)
class Histogram:
    buckets: tuple[int, ...]
    """How many took up to each of `reports.BOUNDS` and more than the one before, and then how many took longer."""
    seconds: float

    @property
    def count(self) -> int:
        return sum(self.buckets)

    def quantile(self, share: float) -> float | None:
        """A bound that this share of them stayed within. It is 10 s at most."""
        seen = 0
        for bound, count in zip((*BOUNDS, BOUNDS[-1]), self.buckets, strict=True):
            seen += count
            if seen and seen >= share * self.count:
                return bound
        return None

    def since(self, earlier: Histogram) -> Histogram:
        buckets = tuple(max(now - then, 0) for now, then in zip(self.buckets, earlier.buckets, strict=True))
        return Histogram(buckets, max(self.seconds - earlier.seconds, 0))


@dataclass(frozen=True, slots=True)
class Fleet:
    """A snapshot of a namespace. Counts include the processes that have ended, and lag by about a second."""

    time: float
    """On Redis's clock, as all its times are."""
    functions: dict[str, Counts]
    load_times: dict[str, Histogram]
    invalidations: int
    confirmations: Histogram
    processes: list[Process]
    """One that is killed stays listed for 10 seconds, or for up to 37 if it was idle."""
    events: list[Event]
    """The latest mismatches, slow confirmations and changes of the switches, newest first."""
    switches: Switches
    canaries: dict[str, canaries.Comparison]
    redis_bytes: int
    redis_fullness: float
    """The share of `maxmemory` in use, on the fullest primary. 0 where there is no limit."""

    @property
    def total(self) -> Counts:
        return Counts.sum(self.functions.values())

    def local_bytes(self, function: str) -> int:
        return sum(process.function_bytes.get(function, 0) for process in self.processes)

    def settings(self) -> list[str]:
        """The rules and rehearsals in force, in words."""
        rules, rehearsals = self.switches.rules.items(), self.switches.rehearsals
        return [
            *(f"{scope or 'namespace'}: {edits.describe_rule(rule)}" for scope, rule in sorted(rules)),
            *(edits.describe_rehearsal(r, self.time) for r in rehearsals if r.until > self.time),
            *(f"{p.label}: {p.override}, by SEAWALL_MODE" for p in self.processes if p.override),
        ]


@dataclass(frozen=True, slots=True)
class HotKey:
    name: str
    calls: int
    per_second: float


def read(agent: Agent, *, with_switches: bool = True) -> Steps[Fleet]:
    yield from _report_first(agent)
    posted = yield from agent.store.read()
    switches = unpack((yield from agent.switches.stored.read()) if with_switches else b"")
    memory = yield from agent.inspector.redis_memory()
    totals, now = posted.totals, agent.inspector.time()

    def histogram(metric: str, total: str, function: str = "") -> Histogram:
        buckets = [int(totals.get(counter(f"{metric}.{i}", function), 0)) for i in range(len(BOUNDS) + 1)]
        return Histogram(tuple(buckets), totals.get(counter(total, function), 0.0))

    def counts(function: str) -> Counts:
        values: dict[str, Any] = {metric: totals.get(counter(metric, function), 0.0) for metric in METRICS}
        return Counts(**{m: value if m.endswith("seconds") else int(value) for m, value in values.items()})

    functions = sorted({name.partition(" ")[2] for name in totals} - {""})
    return Fleet(
        now,
        {function: counts(function) for function in functions},
        {function: histogram("loads", "load_seconds", function) for function in functions},
        int(totals.get(counter("invalidations"), 0)),
        histogram("confirmations", "confirmation_seconds"),
        sorted((p for p in posted.processes if now < p.heard + p.heartbeat + _OVERDUE), key=lambda p: (p.label, p.id)),
        sorted(posted.events, key=lambda event: -event.time),
        switches,
        {scope: canaries.compare(canary, totals, now) for scope, canary in switches.canaries.items()},
        sum(used for used, _ in memory),
        max((used / most for used, most in memory if most), default=0.0),
    )


def top(agent: Agent, count: int, window: Duration) -> Steps[list[HotKey]]:
    length = seconds(window, "window")
    if length > HOT_WINDOW:
        raise ConfigError(f"window={window!r} must be at most {HOT_WINDOW // 60} minutes.")
    if type(count) is not int or not 0 < count <= HOT_KEPT:
        raise ConfigError(f"count={count!r} must be a whole number from 1 to {HOT_KEPT}.")
    yield from _report_first(agent)
    calls, covered = yield from recent_calls(agent, length)
    return [HotKey(name, int(n), n / covered) for name, n in calls.most_common(count)]


def recent_calls(agent: Agent, window: float) -> Steps[tuple[Counter[str], float]]:
    """The calls of the hot keys, and the seconds that they cover."""
    now, calls = agent.inspector.time(), Counter[str]()
    first, last = int((now - window) // HOT_BUCKET), int(now // HOT_BUCKET)
    for bucket in (yield from agent.store.ranked([f"hot:{i}" for i in range(first, last + 1)], HOT_KEPT)):
        calls.update({name.decode(errors="replace"): count for name, count in bucket.items()})
    return calls, now - first * HOT_BUCKET


def _report_first(agent: Agent) -> Steps[None]:
    agent.process.start()
    yield from agent.process.catch_up()  # which also sets our clock by Redis's
    if agent.process.redis is None:
        agent.inspector.local.count_hits()
    yield from agent.reporter.flush()
