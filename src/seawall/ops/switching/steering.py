"""The front of a function's lookups: it counts each call, and sends it the way that the switches say."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from seawall.core import source
from seawall.core.batches import NoTurn
from seawall.core.calls import Call, Function
from seawall.core.frames import Frame
from seawall.core.interruptions import raise_if_interruption
from seawall.core.ports import READER_LEASE
from seawall.core.steps import Steps
from seawall.core.together import together
from seawall.ops.switching.switches import Route

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher


class Steering:
    def __init__(self, watcher: Watcher, function: Function) -> None:
        self._watcher = watcher
        self._engine = watcher.engine
        self._reader = watcher.engine.reader
        self._switches = watcher.switches
        self._function = function
        self._now, self._local = watcher.engine.now, watcher.engine.local.get
        self._called = watcher.reporter.called
        self._plain, self._plain_many = function.lookup, function.lookup_many

    def is_unsteered(self) -> bool:
        """Whether a call needs nothing of this front but to be counted."""
        reader = self._reader
        known_until = reader.gate[0] if reader.holds else self._switches.known_until
        return self._now() < known_until and not self._function.is_steered and not self._watcher.tuners

    def lookup(self, call: Call) -> Steps[Any]:
        """With nothing to do but count, this stays out of the call's way: it makes no generator of its own."""
        if not self.is_unsteered():
            return self._lookup(call)
        if not self._reader.holds or self._local(call.key) is None:  # or else the entry counts it
            self._called.append(call.name)
        return self._plain(call)

    def _lookup(self, call: Call) -> Steps[Any]:
        try:
            if not self._knows_switches():
                yield from self._learn_switches((call,))
            if not self._function.is_steered or _is_bypassed(call):
                return (yield from self._plain(call))
            yield from self._steer((call,), single=True)
            return call.value
        finally:
            self._watcher.called((call,))

    def lookup_many(self, calls: Sequence[Call]) -> Steps[None]:
        try:
            if not self._knows_switches():
                yield from self._learn_switches(calls)
            if not self._function.is_steered or _is_bypassed(calls[0]):
                yield from self._plain_many(calls)
            else:
                yield from self._steer(calls, single=False)
        finally:
            self._watcher.called(calls)

    def _knows_switches(self) -> bool:
        if self._switches.override == "off":
            return True
        reader = self._reader
        return reader.is_trusted() if reader.holds else self._engine.now() < self._switches.known_until

    def _learn_switches(self, calls: Sequence[Call]) -> Steps[None]:
        if _is_bypassed(calls[0]) or (failure := (yield from self._reader.renew())) is None:
            return
        if self._reader.holds or not self._reader.epoch:
            for call in calls:
                call.cut_off = True
                self._engine.fail(call, failure)
        else:  # it needs no log to read Redis, where the other shards of a Cluster may be well
            self._switches.known_until = self._engine.now() + READER_LEASE

    def _steer(self, calls: Sequence[Call], *, single: bool) -> Steps[None]:
        engine, checks = self._engine, self._watcher.checks
        born, started = engine.ledger.tick, engine.now()
        routes = [(call, self._switches.route(self._function, call.name)) for call in calls]
        for call, route in routes:
            call.cutoff = max(call.cutoff, route.cutoff)
            if route.outage:
                ttl = call.recipe.policy.outage_ttl
                call.cutoff = max(call.cutoff, started - (engine.settings.outage_ttl if ttl is None else ttl))
                call.offline = True
        try:
            # Apart, since one call that is cut off from Redis takes the rest of its `many` with it.
            for outage in (False, True):
                if group := [call for call, route in routes if route.mode != "off" and route.outage == outage]:
                    yield from self._plain(group[0]) if single else self._plain_many(group)
            direct = [(call, route) for call, route in routes if route.mode != "on" or checks.wants(call, route)]
            batches: dict[Any, Any] | None = calls[0].batches if single else {}
            jobs = [self._from_source(call, route, born, batches) for call, route in direct if not call.loaded]
            if len(jobs) > 1 and calls[0].recipe.batch is not None:
                yield from together(jobs, engine.now)
            else:
                for job in jobs:
                    yield from job
        finally:
            for call, route in routes:
                if route.canary is not None:
                    checks.compare_sides(call, route, (engine.now() - started) / len(calls))

    def _from_source(self, call: Call, route: Route, born: int, batches: dict[Any, Any] | None) -> Steps[None]:
        """Answer from the source. If the cache has answered already, compare the two."""
        engine, is_sample = self._engine, route.mode == "on"
        twin = copy.copy(call)
        # A sample waits neither for a batch nor for a turn to load.
        twin.held, twin.batches, twin.answered = None, None if is_sample else batches, False
        twin.deadline = 0.0 if is_sample else engine.now() + call.recipe.policy.timeout
        frame = Frame(engine, call.scope.running() if call.scope else None, frozenset())
        was_answered, call.answered = call.answered, False
        self._function.counts.misses += not was_answered
        try:
            value = yield from source.load(twin, frame)
        except Exception as error:
            raise_if_interruption(error)
            if is_sample:  # the caller asked for no load, and has its value
                call.answered = True
                return
            if not isinstance(error, NoTurn):
                raise
            if (yield from source.give_up(twin, or_raise=True)):
                call.answered, call.value = True, twin.value
            else:  # it was the leader of its batch that ran out of time
                yield from self._from_source(call, route, born, None)
            return
        finally:
            if call.outer is not None and not is_sample:
                call.leave_trace()
                call.outer.absorb(frame)
        differs = was_answered and not self._watcher.checks.compare(call, value, route, born)
        call.answer_unkept(value, spoils=differs or not _pass_on(call, value))
        call.loaded = not is_sample


def _is_bypassed(call: Call) -> bool:
    return call.scope is not None and call.scope.skips(call)


def _pass_on(call: Call, value: Any) -> bool:
    """Give the outer load the tags and the life that the value would have had. False if it must not be kept."""
    if call.outer is None:
        return True
    policy = call.recipe.policy
    if policy.store_if is not None and not policy.store_if(value):
        return False
    call.outer.late.update(policy.tags_of(value))
    call.outer.expires = min(call.outer.expires, call.engine.now() + policy.life(value))
    return True
