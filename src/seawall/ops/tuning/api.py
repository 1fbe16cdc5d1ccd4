"""Methods of `Cache`: what it may tune by itself, and within which bounds. Call them where functions are defined."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from seawall.core.errors import ConfigError
from seawall.core.units import Duration, seconds, size
from seawall.ops.attach import watcher_of
from seawall.ops.observing.reports import Progress

if TYPE_CHECKING:
    from seawall.cached import Cached
    from seawall.ops.tuning.warming import Warming
    from seawall.wiring import Holder

N = TypeVar("N", int, float)


class Tuning:
    _holder: Holder

    def keep_warm(
        self,
        function: Callable[..., Any],
        *,
        keys: Iterable[Any] | Callable[[], Iterable[Any] | Awaitable[Iterable[Any]]] = (),
        predict: int = 0,
        every: Duration | None = None,
        rate: float = 500,
    ) -> None:
        """Say what `warm_up` loads for a function. This does no I/O.

        Args:
            keys: First arguments, or tuples of arguments; or a function that gives them each time.
            predict: Record which calls are popular, and load up to this many of the likeliest too.
            every: Load them all again this often, in one process of the fleet.
            rate: The most loads a second.
        """
        from seawall.ops.tuning.warming import Plan, Warming

        plan = Plan.make(self._own(function), keys, predict, every, rate)
        if not plan.keys and not plan.predict:
            raise ConfigError("keep_warm needs keys=, predict=, or both.")
        watcher_of(self._holder).tune(("warming", plan.cached.name), lambda watcher: Warming(watcher, plan))

    def warm_up(self, progress: Callable[[Progress], object] | None = None, *, function: Any = None) -> list[Progress]:
        """Load what `keep_warm` was told and no tier has, one function after another. Failed loads are counted.

        `progress` is called as it goes. With a `function`, the others are left out.
        """
        warmings = self._warmings(function)
        if awaited := [warming for warming in warmings if not warming.plan.cached.recipe.blocking]:
            raise ConfigError(f"{awaited[0].plan.cached.name[1:]!r} is async. Write `await cache.awarm_up()`.")
        return [self._holder.live().blocking.run(warming.run(progress)) for warming in warmings]

    async def awarm_up(
        self, progress: Callable[[Progress], object] | None = None, *, function: Any = None
    ) -> list[Progress]:
        """Like `warm_up`. Functions that are not async run on a thread."""
        wiring, results = self._holder.live(), []
        for warming in self._warmings(function):
            if warming.plan.cached.recipe.blocking:
                results.append(await asyncio.to_thread(wiring.blocking.run, warming.run(progress)))
            else:
                warming.loop = asyncio.get_running_loop()
                results.append(await wiring.aio.run(warming.run(progress)))
        return results

    def tune_ttl(self, function: Callable[..., Any], shortest: Duration, longest: Duration) -> None:
        """Let each value's ttl grow while it reloads unchanged, and shrink when it changes."""
        from seawall.ops.tuning.ttl import DynamicTTL

        cached, bounds = self._own(function), _ordered(seconds(shortest, "shortest"), seconds(longest, "longest"))
        if not cached.recipe.policy.ttl:
            raise ConfigError(
                f"The ttl of {cached.name[1:]!r} is a function already. Give it a duration to start from."
            )
        watcher_of(self._holder).tune(("ttl", cached.name), lambda w: DynamicTTL(w, cached.name[1:], *bounds))

    def tune_memory(self, least: int | str, most: int | str) -> None:
        """Let the local tier grow while that buys hits, and shrink when idle or near the container's limit."""
        from seawall.ops.tuning.memory import ElasticMemory

        bounds = _ordered(size(least, "least"), size(most, "most"))
        if not bounds[0] or not self._holder.live().local.capacity:
            raise ConfigError(
                "tune_memory cannot turn the local tier on or off: least and local_memory must be above 0."
            )
        watcher_of(self._holder).tune(("memory", ""), lambda watcher: ElasticMemory(watcher, *bounds))

    def log_slow_loads(self, threshold: Duration) -> None:
        """Log a warning for a load that takes longer, at most every 10 seconds per function. 1 second at first."""
        watcher_of(self._holder).plans.slow_load = seconds(threshold, "threshold")

    def _own(self, function: object) -> Cached:
        cached: Cached | None = getattr(function, "_seawall", None)
        if cached is None or cached.cache._holder is not self._holder:
            raise ConfigError(f"{function!r} is not one of this cache's cached functions.")
        return cached

    def _warmings(self, function: object) -> list[Warming]:
        from seawall.ops.tuning.warming import Warming

        warmings = [tuner for tuner in watcher_of(self._holder).tuners.values() if isinstance(tuner, Warming)]
        return [warming for warming in warmings if function is None or warming.plan.cached is self._own(function)]


def _ordered(lower: N, upper: N) -> tuple[N, N]:
    if lower > upper:
        raise ConfigError("The lower bound comes first, and must not be above the upper one.")
    return lower, upper
