"""Loading values before callers ask for them: at start, and on a schedule that one process of the fleet runs."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from seawall.errors import ConfigError, RedisError
from seawall.ext import Answered, LocalHits, Request
from seawall.ext.functions import CachedFunction
from seawall.ext.toolkit import Duration, Run, Spawn, Steps, Wait, log, seconds
from seawall.ops.formatting import span
from seawall.ops.observing.reporter import Reporter
from seawall.ops.observing.reports import Progress
from seawall.ops.switching.live import LiveSwitches
from seawall.ops.tuning.popularity import Popularity
from seawall.ops.tuning.tuners import Tuner

MOST_PREDICTED = 100_000
_AT_ONCE = 500
_FAILURES_IN_A_ROW = 20
_TURN_MARGIN = 2.0


@dataclass(frozen=True, slots=True)
class WarmingSpec:
    """What `keep_warm` was told."""

    function: CachedFunction
    keys: list[Any] | Callable[[], Any]
    predict: int
    every: float | None
    rate: float

    @classmethod
    def make(
        cls, function: CachedFunction, keys: Any, predict: int, every: Duration | None, rate: float
    ) -> WarmingSpec:
        name = repr(function.name)
        if function.caller_parameter:
            raise ConfigError(
                f"{name} cannot be warmed with no caller to give it {function.caller_parameter!r}. "
                "Open what it needs inside the function, or call its warm() yourself."
            )
        if isinstance(keys, str | bytes) or not (callable(keys) or isinstance(keys, Iterable)):
            raise ConfigError(f"keys={keys!r} must be a list of arguments, or a function that returns one.")
        if type(predict) is not int or not 0 <= predict <= MOST_PREDICTED:
            raise ConfigError(f"predict={predict!r} must be a number of keys, up to {MOST_PREDICTED:,}.")
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < math.inf:
            raise ConfigError(f"rate={rate!r} must be a number of loads a second, above 0.")
        if inspect.iscoroutinefunction(keys) and not function.is_async:
            raise ConfigError(f"keys can be an async function only if {name} is one too.")
        interval = None if every is None else seconds(every, "every")
        spec = cls(function, keys if callable(keys) else list(keys), predict, interval, rate)
        if not callable(spec.keys):
            spec.arguments(spec.keys)
        return spec

    def arguments(self, keys: Iterable[Any]) -> list[tuple[Any, ...]]:
        """A key is the first argument, or a tuple of them if the function has any other number of parameters."""
        is_one = len(self.function.parameters) == 1
        try:
            return [self.function.bind(*(key if type(key) is tuple and not is_one else (key,))) for key in keys]
        except TypeError as error:
            raise ConfigError(f"The keys do not fit the parameters of {self.function.name!r}: {error}.") from None


class Warming(Tuner):
    def __init__(self, reporter: Reporter, switches: LiveSwitches, spec: WarmingSpec) -> None:
        self._reporter = reporter
        self._process = reporter.process
        self._switches = switches
        self._spec = spec
        self.function = spec.function
        self.progress: Progress | None = None
        # A scheduled refresh of an async function learns from the calls which event loop to run on.
        self.watches_calls = bool(spec.predict or (spec.every and spec.function.is_async))
        self._popularity = Popularity(reporter, spec.function.name, spec.predict) if spec.predict else None
        self._next_turn = self._process.now() + (spec.every or math.inf)
        self._is_refreshing: Callable[[], bool] = lambda: False
        self._loop: asyncio.AbstractEventLoop | None = None  # where an async function has its connections

    def on_answered(self, event: Answered) -> None:
        if not event.request.blocking and (self._loop is None or not self._loop.is_running()):
            self._loop = asyncio.get_running_loop()
        if self._popularity and event.request.function == self.function.name:
            self._popularity.count_call(event)

    def on_local_hits(self, hits: LocalHits) -> None:
        if self._popularity and hits.function == self.function.name:
            self._popularity.count_local_hits(hits)

    def maintain(self) -> Steps[None]:
        if self._popularity:
            yield from self._popularity.maintain()
        if self._spec.every is None:
            return
        store, job, loop = self._reporter.store, f"refresh:{self.function.name}", self._loop
        if self._is_refreshing():
            yield from store.extend_turn(job, _TURN_MARGIN)  # a slow refresh must not be joined by the next
        elif self._process.now() >= self._next_turn and (not self.function.is_async or (loop and loop.is_running())):
            left = yield from store.take_turn(job, self._spec.every)
            self._next_turn = self._process.now() + (left or self._spec.every)
            if not left:
                yield from self._start_refresh(loop)

    def close(self) -> Steps[None]:
        if self._popularity:
            yield from self._popularity.send()

    def explain(self, function: str, name: str) -> list[str]:
        spec = self._spec
        if function != self.function.name:
            return []
        keys = ["the given keys" if spec.keys else "", f"up to {spec.predict:,} predicted keys" if spec.predict else ""]
        when = f"at start and every {span(spec.every)}" if spec.every else "at start"
        return [f"Its function loads {' and '.join(filter(None, keys))} {when}, at most {spec.rate:,g} a second."]

    def run(self, on_progress: Callable[[Progress], object] | None = None, *, refresh: bool = False) -> Steps[Progress]:
        """With `refresh`, values are loaded again, while callers go on getting those that are there."""
        now, closing, spec = self._process.now, self._process.closing, self._spec
        if self.function.is_async:
            self._loop = asyncio.get_running_loop()
        progress = self.progress = Progress(self.function.name, refresh)
        self._reporter.show_progress(progress)
        self._process.start()
        started = due = now()
        try:
            yield from self._switches.stored.refresh()  # which also sets our clock by Redis's
            calls = yield from self._requests()
            progress.total, failures = len(calls), 0
            # A tenth of a second's worth at a time, so that the rate holds over short stretches too.
            for chunk in _chunks(calls, min(max(int(spec.rate / 10), 1), _AT_ONCE)):
                yield Wait([closing], due)
                if closing.fired or failures >= _FAILURES_IN_A_ROW:
                    break
                began, failed = now(), progress.failed
                asked = yield from self._load(chunk, started if refresh else -math.inf, progress)
                failures = failures + len(chunk) if progress.failed - failed == len(chunk) else 0
                due = began + asked / spec.rate
                progress.done += len(chunk)
                if on_progress is not None:
                    on_progress(progress)
        finally:
            progress.finished = True
        if progress.failed:
            log.warning("Warming %r failed for %d keys: %s", progress.function, progress.failed, progress.error)
        if on_progress is not None:
            on_progress(progress)
        return progress

    def _requests(self) -> Steps[list[Request]]:
        spec = self._spec
        given = spec.arguments((yield Run(spec.keys, ())) if callable(spec.keys) else spec.keys)
        if self._popularity:
            with contextlib.suppress(RedisError):
                # A deploy may have changed the parameters since they were recorded.
                count = len(self.function.parameters)
                given += [a for a in (yield from self._popularity.predict()) if type(a) is tuple and len(a) == count]
        return list({request.key: request for request in map(self.function.request, given)}.values())

    def _load(self, chunk: list[Request], cutoff: float, progress: Progress) -> Steps[int]:
        """Returns how many values the source was asked for, by this process or by one that it waited for."""
        requests, asked = [], 0
        for request in chunk:
            route = self._switches.route(request.function, request.name)
            if route.mode != "off" and not route.outage:
                requests.append(request.changed(loaded_after=max(cutoff, route.cutoff)))
        missing = yield from self.function.missing(requests)
        # A batch fails as a whole. Plain loads go one by one, so that a failure does not stop the rest.
        for group in _chunks(missing, len(chunk) if self.function.has_batch_loader else 1):
            try:
                sources = [result.source for result in (yield from self.function.get(group))]
            except Exception as error:
                progress.failed, progress.error = progress.failed + len(group), repr(error)
                asked += len(group)
            else:
                progress.loaded += sources.count("load")
                asked += sources.count("load") + sources.count("shared")
        return asked

    def _start_refresh(self, loop: asyncio.AbstractEventLoop | None) -> Steps[None]:
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def refresh() -> Steps[None]:
            try:
                yield from self.run(refresh=True)
            except Exception:
                log.warning("The scheduled refresh of %r failed.", self.function.name, exc_info=True)
            finally:
                done.set_result(None)

        if not self.function.is_async or loop is None:
            self._is_refreshing = lambda: not done.done()
            yield Spawn(refresh())
        else:
            task = asyncio.run_coroutine_threadsafe(self._process.arun(refresh()), loop)
            self._is_refreshing = lambda: not task.done() and not loop.is_closed()


def _chunks(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
