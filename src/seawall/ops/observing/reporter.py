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
from itertools import repeat, starmap
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from seawall.core.calls import Function
from seawall.core.counts import Counts
from seawall.core.errors import Refused
from seawall.core.steps import Signal, Steps, Wait
from seawall.ops.observing.reports import Event, Process, counter
from seawall.ops.observing.top_counts import TopCounts
from seawall.ops.store import Report

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher

METRICS = tuple(field.name for field in fields(Counts))
HEARTBEAT = 3.0
HOT_BUCKET = 2  # seconds
HOT_WINDOW = 120
HOT_KEPT = 1000  # keys in each bucket

_INTERVAL = 0.7
_HOT_SENT = 300
_HOT_COUNTED = 8000
_MOST_CALLED = 65536  # more than a process can make in one of the keeper's rounds
_values = attrgetter(*METRICS)
_ZEROS = _values(Counts())


class Reporter:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._engine = watcher.engine
        self._started = watcher.engine.now()
        self.hot: TopCounts[str] = TopCounts(_HOT_COUNTED)
        # The names of calls that were no local hit. Appending is all that a caller has time for.
        self.called: deque[str] = deque(maxlen=_MOST_CALLED if watcher.wiring.redis else _MOST_CALLED // 8)
        # Beside each function's `Counts`. They only grow.
        self._counters: dict[tuple[str, str], float] = defaultdict(int)
        self._counters_sent: dict[tuple[str, str], float] = {}
        self._counts_sent: dict[Function, tuple[float, ...]] = {}
        self._events: deque[Event] = deque(maxlen=50)
        self._unsent: Report | None = None
        self._number = 0
        self._tried = self._posted = -math.inf
        self._busy: dict[None, Signal] = {}

    @cached_property
    def label(self) -> str:
        program = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] not in ("", "-c", "-") else "python"
        if program == "__main__.py":
            program = os.path.basename(os.path.dirname(sys.argv[0]))
        return f"{program} {os.getpid()} on {socket.gethostname()}".encode(errors="replace").decode()

    def add(self, metric: str, function: str, growth: float = 1) -> None:
        self._counters[metric, function] += growth  # with no call in it, so no other thread can come between

    def tell(self, event: Event) -> None:
        self._events.append(event)

    def describe(self) -> Process:
        watcher, local = self._watcher, self._watcher.wiring.local
        sizes: dict[str, int] = {}
        for function in list(watcher.wiring.functions):
            sizes[function.name[1:]] = sizes.get(function.name[1:], 0) + function.local_bytes
        return Process(
            watcher.store.id,
            self.label,
            self._started + self._engine.reader.clock_offset,
            len(local),
            local.size,
            local.capacity,
            sizes,
            len(self._engine.backlog.names),
            watcher.switches.override or "",
            [replace(tuner.progress, error="") for tuner in watcher.tuners.values() if tuner.progress is not None],
            self._engine.settings.replica_lag,
        )

    def chore(self) -> Steps[None]:
        self._count_called()
        self.hot.trim()
        if self._engine.now() >= self._tried + _INTERVAL and not self._busy:
            yield from self.flush()

    def farewell(self) -> Steps[None]:
        return self.flush(leaving=True)

    def flush(self, *, leaving: bool = False) -> Steps[None]:
        """Post all that is new. Raises `RedisError`, and loses no count by it."""
        turn = Signal()
        while (other := self._busy.setdefault(None, turn)) is not turn:
            yield Wait([other], self._engine.now() + 1)
            if not other.fired:  # its caller may be on the thread that we block
                return
        try:
            yield from self._flush(leaving)
        finally:
            self._busy.clear()
            turn.fire()

    def _flush(self, leaving: bool) -> Steps[None]:
        watcher = self._watcher
        now = self._tried = self._engine.now()
        if not self._engine.reader.epoch:
            return  # we have yet to reach Redis, and to learn its time
        # A tool that only looks on is no part of the fleet.
        process = self.describe() if watcher.wiring.functions and not leaving else None
        if self._unsent is not None:
            yield from watcher.store.post(self._unsent, process, watcher.time())
        report = self._unsent = self._report()
        if (
            report.growth
            or report.events
            or (watcher.wiring.functions and (leaving or now >= self._posted + HEARTBEAT))
        ):
            yield from watcher.store.post(report, process, watcher.time())
            self._posted = now
        self._unsent = None
        self._count_called()
        if hot := {name.encode(): count for name, count in self.hot.take(_HOT_SENT).items()}:
            if not report.growth:
                self.hot.clear()  # the rest are from calls that have stopped
            bucket = f"hot:{int(watcher.time() // HOT_BUCKET)}"
            with contextlib.suppress(Refused):  # a full Redis has no room for hot keys
                yield from watcher.store.rank(bucket, hot, HOT_KEPT, HOT_WINDOW + 2 * HOT_BUCKET)

    def _count_called(self) -> None:
        counts: Counter[str] = Counter()
        with contextlib.suppress(IndexError):  # another thread took some
            counts.update(starmap(self.called.popleft, repeat((), len(self.called))))
        for name, count in counts.items():
            self.hot.add(name, count)

    def _report(self) -> Report:
        growth: dict[str, float] = {}
        for function in list(self._watcher.wiring.functions):
            values, before = _values(function.counts), self._counts_sent.get(function, _ZEROS)
            if values != before:
                self._counts_sent[function] = values
                for metric, value, sent in zip(METRICS, values, before, strict=True):
                    if value != sent:
                        name = counter(metric, function.name[1:])
                        growth[name] = growth.get(name, 0) + value - sent
        counters = self._counters.copy()
        for key, value in counters.items() - self._counters_sent.items():
            growth[counter(*key)] = value - self._counters_sent.get(key, 0)
        self._counters_sent = counters
        self._number += 1
        return Report(self._number, growth, [self._events.popleft() for _ in range(len(self._events))])
