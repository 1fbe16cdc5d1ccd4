"""The one object through which the core shows operations what it does, and by which they steer it."""

from __future__ import annotations

import contextlib
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from seawall.core.calls import Call, Function
from seawall.core.engine import log
from seawall.core.entry import Entry
from seawall.core.errors import RedisError
from seawall.core.names import NOTICE
from seawall.core.ports import Ticket
from seawall.core.steps import Run, Signal, Steps, at_once
from seawall.core.values import NONE
from seawall.ops.observing.local_hits import LocalHits
from seawall.ops.observing.reporter import Reporter
from seawall.ops.observing.reports import BOUNDS
from seawall.ops.observing.slow_readers import SlowReaders
from seawall.ops.plans import Plans, Tuner
from seawall.ops.store import MemoryStore, RedisStore
from seawall.ops.switching.checks import Checks
from seawall.ops.switching.live import SWITCHES, LiveSwitches
from seawall.ops.switching.steering import Steering

if TYPE_CHECKING:
    from seawall.wiring import Wiring

QUESTION = NOTICE + "?"

_READING = 0.003  # seconds of CPU in each of the keeper's rounds, so about 1% of a core at most
_SAMPLES = 16
_SLOW_LOG_GAP = 10.0


class Watcher:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.engine = engine = wiring.engine
        self.plans = Plans.of(engine.settings)
        self.store = MemoryStore(engine.now) if wiring.redis is None else RedisStore(wiring.redis)
        self.switches = LiveSwitches(self)
        self.reporter = Reporter(self)
        self.checks = Checks(self)
        self.slow_readers = SlowReaders(self)
        self.tuners: dict[tuple[str, str], Tuner] = {}
        self.ttls: dict[str, float] = {}  # as the code declares them, by function, for `explain`
        self.hits = LocalHits(engine.lock, self._hit)
        self._samples = 0
        self._awake = wiring.redis is not None  # without Redis, nothing else starts the keeper
        self._questions: list[str] = []
        self._slow: dict[Function, tuple[float, int]] = {}  # when one was last logged, and how many came since
        self.dropped, self.count_hits, self.heard = self.hits.remove, self.hits.read_all, self.switches.heard
        for key, build in self.plans.tuners.items():
            self.tuners[key] = build(self)

    def time(self) -> float:
        """The time on Redis's clock."""
        return self.engine.now() + self.engine.reader.clock_offset

    def wake(self) -> None:
        self._awake = True
        self.wiring.start()

    def tune(self, key: tuple[str, str], build: Callable[[Watcher], Tuner]) -> None:
        self.tuners = {**self.tuners, key: build(self)}
        self.plans.tuners[key] = build

    def adopt(self, function: Function) -> None:
        steering = Steering(self, function)
        function.lookup, function.lookup_many = steering.lookup, steering.lookup_many
        function.is_unsteered, function.note_calls = steering.is_unsteered, self.reporter.called.extend
        self.switches.review(function)

    def listen(self, names: Sequence[str]) -> None:
        """Notices come alone."""
        if len(names) == 1 and names[0].startswith(NOTICE):
            if names[0].startswith(SWITCHES):
                self.switches.take(names[0].removeprefix(SWITCHES).encode())
            elif names[0].startswith(QUESTION):
                self._questions = [*self._questions[-19:], names[0].removeprefix(QUESTION)]

    def called(self, calls: Sequence[Call]) -> None:
        """Calls that the index did not answer have ended."""
        self.reporter.called.extend([call.name for call in calls if not call.is_local])
        if self._samples > 0 and calls[0].is_local and calls[0].entry is not None:
            self._samples -= 1
            self.hits.favour(calls[0].entry)
            self.engine.reader.gate[0] = 0.0  # the next hit comes this way too
        if self.tuners and not self._awake:
            self.wake()
        for tuner in self.tuners.values():
            for call in calls:
                tuner.called(call)

    def opened(self, call: Call, entry: Entry) -> bool:
        marks = [tuner.mark(call) for tuner in self.tuners.values()] if self.tuners else ()
        self.hits.add(entry, next(filter(None, marks), None) if marks else None)
        if not call.function.is_steered:
            return True
        route = self.switches.route(call.function, call.name)
        return route.mode == "on" and not route.outage and entry.expires - entry.life >= route.cutoff

    def load(self, call: Call, step: Run) -> Steps[Any]:
        started = self.engine.now()
        try:
            if self.plans.observer is None:
                return (yield step)
            with self.plans.observer.loading(call):
                return (yield step)
        finally:
            seconds = self.engine.now() - started
            self.reporter.add(_LOAD_BUCKETS[bisect_left(BOUNDS, seconds)], call.function.name[1:])
            if seconds > self.plans.slow_load:
                self._log_slow(call, seconds)

    def life(self, call: Call, payload: bytes, life: float) -> float:
        declared = self.ttls[call.function.name] = call.recipe.policy.ttl
        if call.function.is_steered and (ttl := self.switches.route(call.function, call.name).ttl):
            if payload == NONE or not declared:  # a ttl function may know when its value stops being true
                return min(life, ttl)
            return ttl * min(life / declared, 1)  # with its jitter
        for tuner in self.tuners.values():
            life = tuner.life(call, payload, life)
        return life

    def await_readers(self, ticket: Ticket, bell: Signal, until: float) -> Steps[None]:
        return self.slow_readers.wait(ticket, bell, until)

    def invalidated(self, names: Sequence[str], seconds: float | None) -> None:
        if names[0].startswith(NOTICE):
            return
        self.reporter.add("invalidations", "", len(names))
        if seconds is not None:
            self.reporter.add("confirmation_seconds", "", seconds)
            self.reporter.add(f"confirmations.{bisect_left(BOUNDS, seconds)}", "")
        if self.plans.observer is not None:
            self.plans.observer.invalidated(len(names), seconds)

    def chore(self) -> Steps[None]:
        self._samples = 0 if self.hits.read_some(_READING) else _SAMPLES
        jobs = [self.switches.chore, self._answer, self.checks.settle, self.slow_readers.chore, self.reporter.chore]
        yield from _each([*jobs, *(tuner.chore for tuner in self.tuners.values())])

    def farewell(self) -> Steps[None]:
        self.count_hits()
        tuners = [tuner.farewell for tuner in self.tuners.values()]
        yield from _each([self.slow_readers.chore, self.reporter.farewell, *tuners])

    def _hit(self, entry: Entry, hits: int, mark: bytes | None) -> None:
        self.reporter.hot.add(entry.name, hits)
        if entry.function.is_steered:
            self.checks.hit(entry, hits, self.switches.route(entry.function, entry.name))
        for tuner in self.tuners.values():
            tuner.hit(entry, hits, mark)

    def _answer(self) -> Steps[None]:
        if not self._questions:
            return at_once(None)
        from seawall.ops.observing.copies import answer

        questions, self._questions = self._questions, []
        return answer(self, questions)

    def _log_slow(self, call: Call, seconds: float) -> None:
        now = self.engine.now()
        logged, unlogged = self._slow.get(call.function, (-math.inf, 0))
        if now < logged + _SLOW_LOG_GAP:
            self._slow[call.function] = logged, unlogged + 1
            return
        self._slow[call.function] = now, 0
        others = f" Since the last such message, {unlogged} more of its function were slow." if unlogged else ""
        log.warning("The load of %r was slow: %.3f s.%s", call.name, seconds, others)


_LOAD_BUCKETS = [f"loads.{bucket}" for bucket in range(len(BOUNDS) + 1)]


def _each(jobs: Sequence[Callable[[], Steps[None]]]) -> Steps[None]:
    for job in jobs:
        with contextlib.suppress(RedisError):  # calls report Redis's faults, and each job can wait for its return
            yield from job()
