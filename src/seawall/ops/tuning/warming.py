"""Loading values before callers ask for them: at start, and on a schedule that one process of the fleet runs."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seawall.core.calls import Call
from seawall.core.engine import log
from seawall.core.entry import Entry
from seawall.core.errors import ConfigError, RedisError
from seawall.core.many import lookup_many
from seawall.core.steps import Run, Spawn, Steps, Wait
from seawall.core.units import Duration, seconds
from seawall.ops.observing.reports import Progress
from seawall.ops.plans import Tuner
from seawall.ops.tuning.popularity import Popularity
from seawall.ops.words import span

if TYPE_CHECKING:
    from seawall.cached import Cached
    from seawall.ops.watcher import Watcher

MOST_PREDICTED = 100_000
_AT_ONCE = 500
_FAILURES_IN_A_ROW = 20
_TURN_MARGIN = 2.0


@dataclass(frozen=True, slots=True)
class Plan:
    cached: Cached
    keys: list[Any] | Callable[[], Any]
    predict: int
    every: float | None
    rate: float

    @classmethod
    def make(cls, cached: Cached, keys: Any, predict: int, every: Duration | None, rate: float) -> Plan:
        name = repr(cached.name[1:])
        if cached.receiver is not None or cached._ignore:
            raise ConfigError(
                f"{name} cannot be warmed with no caller to give it {cached.receiver or min(cached._ignore)!r}. "
                "Open what it needs inside the function, or call its warm() yourself."
            )
        if isinstance(keys, str | bytes) or not (callable(keys) or isinstance(keys, Iterable)):
            raise ConfigError(f"keys={keys!r} must be a list of arguments, or a function that returns one.")
        if type(predict) is not int or not 0 <= predict <= MOST_PREDICTED:
            raise ConfigError(f"predict={predict!r} must be a number of keys, up to {MOST_PREDICTED:,}.")
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < math.inf:
            raise ConfigError(f"rate={rate!r} must be a number of loads a second, above 0.")
        if inspect.iscoroutinefunction(keys) and cached.recipe.blocking:
            raise ConfigError(f"keys can be an async function only if {name} is one too.")
        interval = None if every is None else seconds(every, "every")
        plan = cls(cached, keys if callable(keys) else list(keys), predict, interval, rate)
        if not callable(plan.keys):
            plan.arguments(plan.keys)
        return plan

    def arguments(self, keys: Iterable[Any]) -> list[tuple[Any, ...]]:
        """A key is the first argument, or a tuple of them if the function has any other number of parameters."""
        signature = self.cached._signature
        is_one = len(signature.names) == 1
        try:
            return [signature.bind(key if type(key) is tuple and not is_one else (key,), {}) for key in keys]
        except TypeError as error:
            raise ConfigError(f"The keys do not fit the parameters of {self.cached.name[1:]!r}: {error}.") from None


class Warming(Tuner):
    def __init__(self, watcher: Watcher, plan: Plan) -> None:
        self._watcher = watcher
        self._engine = watcher.engine
        self.plan = plan
        self._name = plan.cached.name
        self._popularity = Popularity(watcher, self._name[1:], plan.predict) if plan.predict else None
        self._next_turn = watcher.engine.now() + (plan.every or math.inf)
        self._is_refreshing: Callable[[], bool] = lambda: False
        self.loop: asyncio.AbstractEventLoop | None = None  # where an async function has its connections

    def called(self, call: Call) -> None:
        if not call.blocking and (self.loop is None or not self.loop.is_running()):
            self.loop = asyncio._get_running_loop()
        # Ids that do not exist are not worth loading ahead, however often they are tried.
        if self._popularity and not call.is_local and call.value is not None and (mark := self.mark(call)):
            self._popularity.add(mark, 1)

    def mark(self, call: Call) -> bytes | None:
        return self._popularity.mark(call) if self._popularity and call.function.name == self._name else None

    def hit(self, entry: Entry, hits: int, mark: bytes | None) -> None:
        if mark and self._popularity and entry.function.name == self._name and (entry.copy or entry.value is not None):
            self._popularity.add(mark, hits)

    def chore(self) -> Steps[None]:
        if self._popularity:
            yield from self._popularity.chore()
        if self.plan.every is None:
            return
        store, job, loop = self._watcher.store, f"refresh:{self._name[1:]}", self.loop
        if self._is_refreshing():
            yield from store.extend_turn(job, _TURN_MARGIN)  # a slow refresh must not be joined by the next
        elif self._engine.now() >= self._next_turn and (
            self.plan.cached.recipe.blocking or (loop and loop.is_running())
        ):
            left = yield from store.take_turn(job, self.plan.every)
            self._next_turn = self._engine.now() + (left or self.plan.every)
            if not left:
                yield from self._start_refresh(loop)

    def farewell(self) -> Steps[None]:
        if self._popularity:
            yield from self._popularity.send()

    def explain(self, function: str, name: str) -> list[str]:
        plan = self.plan
        if function != self._name[1:]:
            return []
        keys = ["the given keys" if plan.keys else "", f"up to {plan.predict:,} predicted keys" if plan.predict else ""]
        when = f"at start and every {span(plan.every)}" if plan.every else "at start"
        return [f"Its function loads {' and '.join(filter(None, keys))} {when}, at most {plan.rate:,g} a second."]

    def run(self, tell: Callable[[Progress], object] | None = None, *, refresh: bool = False) -> Steps[Progress]:
        """With `refresh`, values are loaded again, while callers go on getting those that are there."""
        engine, closing, plan = self._engine, self._watcher.wiring.closing, self.plan
        progress = self.progress = Progress(self._name[1:], refresh)
        self._watcher.wake()
        started = due = engine.now()
        try:
            yield from engine.reader.renew()  # for the switches, and Redis's clock
            calls = yield from self._calls()
            progress.total, failures = len(calls), 0
            # A tenth of a second's worth at a time, so that the rate holds over short stretches too.
            for chunk in _chunks(calls, min(max(int(plan.rate / 10), 1), _AT_ONCE)):
                yield Wait([closing], due)
                if closing.fired or failures >= _FAILURES_IN_A_ROW:
                    break
                began, failed = engine.now(), progress.failed
                asked = yield from self._load(chunk, started if refresh else -math.inf, progress)
                failures = failures + len(chunk) if progress.failed - failed == len(chunk) else 0
                due = began + asked / plan.rate
                progress.done += len(chunk)
                if tell is not None:
                    tell(progress)
        finally:
            progress.finished = True
        if progress.failed:
            log.warning("Warming %r failed for %d keys: %s", progress.function, progress.failed, progress.error)
        if tell is not None:
            tell(progress)
        return progress

    def _calls(self) -> Steps[list[tuple[Any, ...]]]:
        plan, recipe = self.plan, self.plan.cached.recipe
        given = plan.arguments((yield Run(plan.keys, (), None)) if callable(plan.keys) else plan.keys)
        if self._popularity:
            with contextlib.suppress(RedisError):
                # A deploy may have changed the parameters since they were recorded.
                count = len(plan.cached._signature.names)
                given += [a for a in (yield from self._popularity.predict()) if type(a) is tuple and len(a) == count]
        return list({recipe.identify(arguments): arguments for arguments in given}.values())

    def _load(self, chunk: list[tuple[Any, ...]], cutoff: float, progress: Progress) -> Steps[int]:
        """Returns how many values the source was asked for, by this process or by one that it waited for."""
        function, recipe, asked = self.plan.cached.bind()[1], self.plan.cached.recipe, 0
        while chunk:
            calls = []
            for call in (Call(function, recipe, arguments, None) for arguments in chunk):
                route = self._watcher.switches.route(function, call.name)
                call.cutoff = max(cutoff, route.cutoff)
                calls += [call] if route.mode != "off" and not route.outage else []
            chunk, failed = [], 0
            try:
                if calls:
                    yield from lookup_many(calls)  # not the function's own, since this is no sign of popularity
            except Exception as error:
                # Plain loads run in turn and stop at a failure. A batch fails as a whole.
                left = [call.arguments for call in calls if not call.answered]
                chunk = [] if recipe.batch else left[1:]
                failed, progress.error = len(left) - len(chunk), repr(error)
            progress.failed += failed
            progress.loaded += sum(call.loaded for call in calls)
            asked += failed + sum(call.loaded or call.waited for call in calls)
        return asked

    def _start_refresh(self, loop: asyncio.AbstractEventLoop | None) -> Steps[None]:
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def refresh() -> Steps[None]:
            try:
                yield from self.run(refresh=True)
            except Exception:
                log.warning("The scheduled refresh of %r failed.", self._name[1:], exc_info=True)
            finally:
                done.set_result(None)

        if self.plan.cached.recipe.blocking or loop is None:
            self._is_refreshing = lambda: not done.done()
            yield Spawn(refresh())
        else:
            task = asyncio.run_coroutine_threadsafe(self._watcher.wiring.aio.run(refresh()), loop)
            self._is_refreshing = lambda: not task.done() and not loop.is_closed()


def _chunks(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
