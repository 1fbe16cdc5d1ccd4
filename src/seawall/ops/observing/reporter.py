"""Telling the fleet what this process has counted."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import sys
from collections import Counter, defaultdict, deque
from dataclasses import fields
from functools import cached_property
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from seawall.errors import Refused
from seawall.ext import Process
from seawall.ext.inspection import Counts, Inspector
from seawall.ext.toolkit import Signal, Steps, Wait
from seawall.ops.observing import reports
from seawall.ops.observing.reports import HEARTBEAT, IDLE_HEARTBEAT, Event, EventKind, Progress, counter
from seawall.ops.observing.top_counts import TopCounts
from seawall.ops.store import MemoryStore, RedisStore, Report
from seawall.ops.switching.switches import Mode

METRICS = tuple(field.name for field in fields(Counts))
HOT_BUCKET = 2  # seconds
HOT_WINDOW = 120
HOT_KEPT = 1000  # keys in each bucket

_INTERVAL = 0.7
_HOT_SENT = 300
_HOT_COUNTED = 8000
_values = attrgetter(*METRICS)
_ZEROS = _values(Counts())


class Reporter:
    """Any thread may add counts and events. The maintenance thread posts them, and so does whoever reads the fleet."""

    def __init__(self, process: Process, override: Mode | None) -> None:
        self.process = process
        self.override = override
        self.inspector = Inspector(process)
        self.store = MemoryStore(process.now) if process.redis is None else RedisStore(process.redis)
        self.hot: TopCounts[str] = TopCounts(_HOT_COUNTED)
        self._started = process.now()
        self._warming: dict[str, Progress] = {}
        # Beside each function's `Counts`. They only grow.
        self._counters: dict[tuple[str, str], float] = defaultdict(int)
        self._counters_sent: dict[tuple[str, str], float] = {}
        self._counts_sent: dict[int, tuple[float, ...]] = {}  # by place in the list of functions
        self._events: deque[Event] = deque(maxlen=50)
        self._unsent: Report | None = None
        self._number = 0
        self._tried = self._heartbeat_due = -math.inf
        self._busy: dict[None, Signal] = {}

    @cached_property
    def label(self) -> str:
        program = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] not in ("", "-c", "-") else "python"
        if program == "__main__.py":
            program = os.path.basename(os.path.dirname(sys.argv[0]))
        return f"{program} {os.getpid()} on {socket.gethostname()}".encode(errors="replace").decode()

    def add(self, metric: str, function: str, growth: float = 1) -> None:
        self._counters[metric, function] += growth  # with no call in it, so no other thread can come between

    def add_event(self, kind: EventKind, text: str, **details: Any) -> None:
        self._events.append(Event(kind, text=text, **{"time": self.inspector.time(), "process": self.label, **details}))

    def show_progress(self, progress: Progress) -> None:
        self._warming[progress.function] = progress

    def describe(self) -> reports.Process:
        inspector, sizes = self.inspector, Counter[str]()
        for usage in inspector.functions():
            sizes[usage.function] += usage.local_bytes
        return reports.Process(
            self.store.id,
            self.label,
            self._started + inspector.clock_offset,
            len(inspector.local),
            inspector.local.size,
            inspector.local.capacity,
            dict(sizes),
            inspector.queued_invalidations,
            self.override or "",
            [replace(progress, error="") for progress in list(self._warming.values())],
            self.process.replica_lag,
        )

    def maintain(self) -> Steps[None]:
        self._count_calls()
        self.hot.trim()
        if self.process.now() >= self._tried + _INTERVAL and not self._busy:
            yield from self.flush()

    def close(self) -> Steps[None]:
        return self.flush(leaving=True)

    def flush(self, *, leaving: bool = False) -> Steps[None]:
        """Post all that is new. Raises `RedisError`, and loses no count by it."""
        turn = Signal()
        while (other := self._busy.setdefault(None, turn)) is not turn:
            yield Wait([other], self.process.now() + 1)
            if not other.fired:  # its caller may be on the thread that we block
                return
        try:
            yield from self._flush(leaving)
        finally:
            self._busy.clear()
            turn.fire()

    def _flush(self, leaving: bool) -> Steps[None]:
        now = self._tried = self.process.now()
        if not self.process.has_heard_from_redis:
            return  # we have yet to learn its time
        is_member = bool(self.inspector.functions())  # a tool that only looks on is no part of the fleet
        description = self.describe() if is_member and not leaving else None
        if self._unsent is not None:
            yield from self._post(self._unsent, description, now)
        report = self._unsent = self._report()
        if not report.is_empty or (is_member and (leaving or now >= self._heartbeat_due)):
            yield from self._post(report, description, now)
        self._unsent = None
        self._count_calls()
        if hot := {name.encode(): count for name, count in self.hot.take(_HOT_SENT).items()}:
            if not report.growth:
                self.hot.clear()  # the rest are from calls that have stopped
            bucket = f"hot:{int(self.inspector.time() // HOT_BUCKET)}"
            with contextlib.suppress(Refused):  # a full Redis has no room for hot keys
                yield from self.store.rank(bucket, hot, HOT_KEPT, HOT_WINDOW + 2 * HOT_BUCKET)

    def _post(self, report: Report, description: reports.Process | None, now: float) -> Steps[None]:
        if description is not None:
            is_at_work = description.queued_invalidations or not all(each.finished for each in description.warming)
            description.heartbeat = IDLE_HEARTBEAT if report.is_empty and not is_at_work else HEARTBEAT
        was_known = yield from self.store.post(report, description, self.inspector.time())
        is_forgotten = not was_known and self._heartbeat_due > -math.inf
        if description is not None:
            self._heartbeat_due = now + description.heartbeat
            if is_forgotten:  # an idle process has no other sign of a flush, after which it has the switches to restore
                yield from self.process.catch_up()

    def _count_calls(self) -> None:
        for name, count in self.inspector.take_calls().items():
            self.hot.add(name, count)

    def _report(self) -> Report:
        growth: dict[str, float] = {}
        for place, usage in enumerate(self.inspector.functions()):
            values, before = _values(usage.counts), self._counts_sent.get(place, _ZEROS)
            if values != before:
                self._counts_sent[place] = values
                for metric, value, sent in zip(METRICS, values, before, strict=True):
                    if value != sent:
                        name = counter(metric, usage.function)
                        growth[name] = growth.get(name, 0) + value - sent
        counters = self._counters.copy()
        for key, value in counters.items() - self._counters_sent.items():
            growth[counter(*key)] = value - self._counters_sent.get(key, 0)
        self._counters_sent = counters
        self._number += 1
        return Report(self._number, growth, [self._events.popleft() for _ in range(len(self._events))])
