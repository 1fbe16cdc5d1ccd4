"""The Bloom filter that `Cache.bloom` returns, to pass as `guard=`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from seawall.core.errors import ConfigError
from seawall.core.names import Template, function_name, parse
from seawall.core.policy import text_list
from seawall.core.steps import Steps, Wait
from seawall.core.units import Duration, seconds
from seawall.guards.bloom import BloomGuard, Design, Replica
from seawall.guards.bloom_upkeep import Upkeep
from seawall.tiers.snapshots import RedisSnapshots
from seawall.wiring import Holder, Wiring

MAX_CAPACITY = 100_000_000
_LEAST_ERROR_RATE = 1e-6


class Bloom:
    """Knows which ids exist, so that calls for the others reach neither Redis nor the source."""

    def __init__(
        self,
        holder: Holder,
        pattern: str,
        source: Callable[[], Any],
        capacity: int,
        error_rate: float,
        rebuild_every: Duration,
        shared_by: Sequence[str],
    ) -> None:
        parameters = list(dict.fromkeys(field.partition(".")[0] for field in parse(pattern)[1]))
        if not parameters:
            raise ConfigError(f'The pattern {pattern!r} has no field. Write one such as "product:{{id}}".')
        if not callable(source):
            raise ConfigError("source must be a function that gives all ids, so that the filter can be rebuilt.")
        if type(capacity) is not int or not 0 < capacity <= MAX_CAPACITY:
            raise ConfigError(f"capacity={capacity!r} must be a whole number from 1 to {MAX_CAPACITY:,}.")
        if not isinstance(error_rate, float) or not _LEAST_ERROR_RATE <= error_rate <= 0.5:
            raise ConfigError(f"error_rate={error_rate!r} must be from {_LEAST_ERROR_RATE:f} to 0.5, such as 0.001.")
        self._holder = holder
        # A language or a time zone changes how a row is shown, but not whether it exists.
        self._shared_by = {*text_list(shared_by, "shared_by"), *(holder.settings.request_contexts - {"tenant"})}
        self._design = Design(
            function_name(f"bloom {pattern}"),
            Template(pattern, parameters, "the Bloom filter"),
            source,
            capacity,
            error_rate,
            seconds(rebuild_every, "rebuild_every"),
        )

    @property
    def ready(self) -> bool:
        """Whether this process has the filter. Until then, every call goes through."""
        return self._running(self._holder.live()).replica.filter is not None

    def wait_ready(self, timeout: Duration = 60) -> bool:
        """Start to fetch or build the filter, which otherwise begins with the first call, and wait for it."""
        wiring = self._holder.live()
        return wiring.blocking.run(self._wait(wiring, timeout))

    async def await_ready(self, timeout: Duration = 60) -> bool:
        """Like `wait_ready`."""
        wiring = self._holder.live()
        return await wiring.aio.run(self._wait(wiring, timeout))

    def _wait(self, wiring: Wiring, timeout: Duration) -> Steps[bool]:
        running = self._running(wiring)
        running.touch()
        installed = running.replica.installed
        yield Wait([installed], wiring.engine.now() + seconds(timeout, "timeout"))
        return installed.fired

    def _guard(self, wiring: Wiring, pattern: Template) -> BloomGuard:
        running = self._running(wiring)
        return BloomGuard(running.replica, pattern, running.touch)

    def _running(self, wiring: Wiring) -> _Running:
        return wiring.part(self, lambda _: _Running(wiring, self._design))


class _Running:
    def __init__(self, wiring: Wiring, design: Design) -> None:
        self.replica = Replica(design, wiring.engine)
        snapshots = None if wiring.redis is None else RedisSnapshots(wiring.engine, wiring.redis, design)
        self.upkeep = Upkeep(self.replica, snapshots, wiring.closing)
        self._unstarted = [wiring]

    def touch(self) -> None:
        self.upkeep.loop = asyncio._get_running_loop() or self.upkeep.loop
        if self._unstarted:
            with self.replica.engine.lock:
                if self._unstarted:
                    wiring = self._unstarted.pop()
                    wiring.chores.append(self.upkeep.keep_lock)
                    wiring.spawn(self.upkeep.run(), "bloom")
