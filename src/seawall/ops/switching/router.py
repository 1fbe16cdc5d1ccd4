"""Sends each call the way that the switches say: to the cache, to the source, or to both."""

from __future__ import annotations

from collections.abc import Sequence

from seawall.ext import Lookup, Moment, Process, Request, Result, Wrapper, running_load
from seawall.ext.functions import declared_outage_ttl, declared_ttl
from seawall.ext.inspection import NONE, Entry
from seawall.ext.toolkit import Steps
from seawall.ops.switching.checks import Checks, RoutedCall
from seawall.ops.switching.live import LiveSwitches


class ModeRouter(Wrapper):
    """It applies only to the `functions` that have a switch, so all others keep their fast paths."""

    def __init__(self, process: Process, switches: LiveSwitches, checks: Checks) -> None:
        self._process = process
        self._switches = switches
        self._checks = checks
        self.needs_redis = switches.override != "off"
        self.functions: set[str] = set()

    def applies_to(self, function: str) -> bool:
        applies = self._switches.affect(function)
        (self.functions.add if applies else self.functions.discard)(function)
        return applies

    def allows_fast_hits(self, request: Request, entry: Entry) -> bool:
        route = self._switches.route(request.function, request.name)
        return route.mode == "on" and not route.outage and entry.loaded >= route.cutoff

    def ttl(self, request: Request, payload: bytes, ttl: float) -> float:
        if not (wanted := self._switches.route(request.function, request.name).ttl):
            return ttl
        if payload == NONE or not declared_ttl(request):  # a ttl function may know when its value stops being true
            return min(ttl, wanted)
        return wanted * min(ttl / declared_ttl(request), 1)  # with its jitter

    def lookup(self, requests: Sequence[Request], inner: Lookup) -> Steps[list[Result]]:
        started = self._process.moment()
        calls = [self._routed(request, started) for request in requests]
        try:
            yield from self._answer(calls, inner)
        finally:
            for call in calls:
                if call.route.canary is not None:
                    self._checks.count_for_canary(call, (started.now() - started.time) / len(calls))
        return [call.result for call in calls if call.result is not None]

    def _routed(self, request: Request, started: Moment) -> RoutedCall:
        route = self._switches.route(request.function, request.name)
        cutoff = route.cutoff
        if route.outage:
            ttl = declared_outage_ttl(request)
            cutoff = max(cutoff, started.time - (self._process.outage_ttl if ttl is None else ttl))
        if route.outage or cutoff > request.loaded_after:
            cutoff = max(cutoff, request.loaded_after)
            request = request.changed(loaded_after=cutoff, offline=request.offline or route.outage)
        return RoutedCall(request, route, started)

    def _answer(self, calls: list[RoutedCall], inner: Lookup) -> Steps[None]:
        # Apart, since one call that is cut off from Redis takes the rest of its `many` with it.
        for outage in (False, True):
            if group := [call for call in calls if call.route.mode != "off" and call.route.outage == outage]:
                for call, result in zip(group, (yield from inner.get([c.request for c in group])), strict=True):
                    call.cached = result
                    call.result = None if call.route.mode == "shadow" and call.has_cached_answer() else result
        for mode in ("off", "shadow"):
            if group := [call for call in calls if call.route.mode == mode and call.result is None]:
                loaded = yield from inner.load([call.request for call in group], are_misses=mode == "off")
                for call, result in zip(group, loaded, strict=True):
                    call.result = result
                    if mode == "shadow" and result.source == "load":
                        self._compare(call, result, inner)
        for call in calls:
            if call.cached is None or not self._checks.wants_sample(call):
                continue
            # If the load fails or would have to wait, the caller keeps the cached value.
            if (fresh := (yield from inner.sample(call.request))) is not None:
                call.result = Result(fresh.value, call.cached.source)  # it counts as the hit that it was
                self._compare(call, fresh, inner)

    def _compare(self, call: RoutedCall, fresh: Result, inner: Lookup) -> None:
        if not self._checks.compare(call, fresh.value, inner) and (outer := running_load()) is not None:
            outer.do_not_share()  # it has the stamps of the cached value, but is built on another
