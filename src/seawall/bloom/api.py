"""The Bloom filter that `Cache.bloom` returns, to pass as `guard=`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from seawall._base.options import text_list
from seawall._base.steps import Steps, Wait
from seawall._base.units import Duration, seconds
from seawall._keys.names import Template, function_name, parse
from seawall._runtime.refs import RuntimeRef
from seawall._runtime.runtime import Runtime
from seawall.bloom.filter import BloomGuard, Design, Replica
from seawall.bloom.snapshots import RedisSnapshots
from seawall.bloom.upkeep import Upkeep
from seawall.errors import ConfigError

MAX_CAPACITY = 100_000_000
_LEAST_ERROR_RATE = 1e-6


class FilterSpec:
    """A filter as it is in every process."""

    def __init__(
        self,
        ref: RuntimeRef,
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
        self.ref = ref
        # A language or a time zone changes how a row is shown, but not whether it exists.
        self.shared_by = {*text_list(shared_by, "shared_by"), *(ref.settings.request_contexts - {"tenant"})}
        template, interval = Template(pattern, parameters, "the Bloom filter"), seconds(rebuild_every, "rebuild_every")
        self.design = Design(function_name(f"bloom {pattern}"), template, source, capacity, error_rate, interval)

    def guard(self, runtime: Runtime, pattern: Template) -> BloomGuard:
        running = self.running(runtime)
        return BloomGuard(running.replica, pattern, running.touch)

    def running(self, runtime: Runtime) -> _Running:
        return runtime.part(self.design.pattern, lambda _: _Running(runtime, self.design))


class Bloom:
    """Knows which ids exist, so that calls for the others reach neither Redis nor the source."""

    def __init__(self, spec: FilterSpec) -> None:
        self._spec = spec

    @property
    def ready(self) -> bool:
        """Whether this process has the filter. Until then, every call goes through."""
        return self._spec.running(self._spec.ref.live()).replica.filter is not None

    def wait_ready(self, timeout: Duration = 60) -> bool:
        """Start to fetch or build the filter, which otherwise begins with the first call, and wait for it."""
        runtime = self._spec.ref.live()
        return runtime.blocking.run(self._wait(runtime, timeout))

    async def await_ready(self, timeout: Duration = 60) -> bool:
        """Like `wait_ready`."""
        runtime = self._spec.ref.live()
        return await runtime.aio.run(self._wait(runtime, timeout))

    def _wait(self, runtime: Runtime, timeout: Duration) -> Steps[bool]:
        running = self._spec.running(runtime)
        running.touch()
        installed = running.replica.installed
        yield Wait([installed], runtime.engine.now() + seconds(timeout, "timeout"))
        return installed.fired


def spec_of(guard: object, ref: RuntimeRef) -> FilterSpec:
    if not isinstance(guard, Bloom) or guard._spec.ref is not ref:
        raise ConfigError("guard must be a filter from this cache's bloom().")
    return guard._spec


class _Running:
    """A filter in one process. Its thread starts with the first call."""

    def __init__(self, runtime: Runtime, design: Design) -> None:
        self.replica = Replica(design, runtime.engine)
        snapshots = None if runtime.redis is None else RedisSnapshots(runtime.engine, runtime.redis, design)
        self.upkeep = Upkeep(self.replica, snapshots, runtime.closing)
        self._unstarted = [runtime]

    def touch(self) -> None:
        self.upkeep.note_loop(asyncio._get_running_loop())
        if self._unstarted:
            with self.replica.engine.lock:
                if self._unstarted:
                    runtime = self._unstarted.pop()
                    runtime.add_periodic(self.upkeep.keep_lock)
                    runtime.spawn(self.upkeep.run(), "bloom")
