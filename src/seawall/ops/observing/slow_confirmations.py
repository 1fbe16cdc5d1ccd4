"""Naming the process that a slow confirmation waited for."""

from __future__ import annotations

from collections import deque

from seawall.ext import SlowConfirmation
from seawall.ext.toolkit import Steps, log
from seawall.ops.observing.reporter import Reporter
from seawall.ops.store import RedisStore

_LOGGED_FROM = 0.1  # half a reader lease, which is the longest that a writer usually waits
_LOG_GAP = 60.0


class SlowConfirmations:
    """The writer only notes the processes' ids. Their labels are in Redis, and the maintenance thread reads those."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._found: deque[tuple[SlowConfirmation, float]] = deque(maxlen=10)
        reporter.process.subscribe(lambda slow: self._found.append((slow, reporter.inspector.time())), SlowConfirmation)

    def report(self) -> Steps[None]:
        reporter = self._reporter
        while self._found and isinstance(reporter.store, RedisStore):
            slow, time = self._found.popleft()
            labels = {process.id: process.label for process in (yield from reporter.store.processes(slow.processes))}
            for id in slow.processes:
                label = labels.get(id, f"the reader {id}")
                text = f"A confirmation waited {slow.seconds * 1000:.0f} ms for {label}, which is busy, paused or dead."
                reporter.add_event("straggler", text, time=time, process=label, seconds=slow.seconds)
                if slow.seconds >= _LOGGED_FROM and reporter.inspector.is_due("slow confirmation", _LOG_GAP):
                    log.info("%s", text)
