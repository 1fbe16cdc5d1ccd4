"""Putting every `Cache` of the process somewhere empty, for the length of a test."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from seawall._base.units import Duration, seconds
from seawall._core.invalidation import deliver_backlog
from seawall._decorator.cached import cached_of
from seawall._memory.backend import MemoryBackend
from seawall._redis import url as urls
from seawall._runtime.refs import RuntimeRef, adopters, all_refs, ref_of
from seawall._runtime.runtime import Runtime
from seawall.errors import ConfigError


class _Staged(Runtime):
    """A cache that is closed during a test, as by an application's shutdown, reopens inside the same sandbox."""

    restage: Callable[[], Runtime]

    def successor(self) -> Runtime:
        return self._successor.setdefault(None, self.restage())


class Sandbox:
    """While it is entered, every cache starts empty and never touches its own Redis.

    Names, serialisation, expiry and invalidation are the real ones.

    Args:
        url: Where the caches go instead. `advance` and `outage` need the default.
    """

    def __init__(self, url: str = "memory://") -> None:
        self.url = url
        self._endpoint = urls.parse(url)
        self._ahead = 0.0
        self._down = False
        self._adopted: dict[RuntimeRef, Runtime] = {}  # each with the closed runtime to go back to
        self._runtimes: list[tuple[RuntimeRef, Runtime]] = []  # those that were closed too, as they hold counts

    def __enter__(self) -> Self:
        for ref in list(all_refs):
            self._adopt(ref)
        adopters.append(self._adopt)
        return self

    def __exit__(self, *_: object) -> None:
        adopters.remove(self._adopt)
        for ref, former in self._adopted.items():
            ref.replace(former)
            for adopt in adopters[-1:]:  # an outer sandbox does not know the caches that were made in this one
                adopt(ref)
        self._adopted.clear()

    def advance(self, duration: Duration) -> None:
        """Move the caches' clock forward."""
        self._require_memory("advance")
        self._ahead += seconds(duration, "advance", zero=True)

    @contextmanager
    def outage(self) -> Iterator[None]:
        """Within this block, the caches behave as if Redis were unreachable."""
        self._require_memory("outage")
        if self._down:
            raise ConfigError("An outage is already staged.")
        runtimes = [ref.live() for ref in list(self._adopted)]
        for runtime in runtimes:
            runtime.blocking.run(runtime.engine.reader.catch_up())
        self._set_down(True)
        for runtime in runtimes:
            runtime.engine.reader.surrender()
        try:
            yield
        finally:
            self._set_down(False)
            for ref in list(self._adopted):
                runtime = ref.live()
                runtime.blocking.run(deliver_backlog(runtime.engine))

    def loads(self, function: Any = None) -> int:
        """How many values were asked of the source: by this cached function, or by all."""
        cached = cached_of(function)
        if function is not None and cached is None:
            raise TypeError(f"{function!r} is not a cached function.")
        return sum(
            f.counts.loads
            for ref, runtime in self._runtimes
            for f in runtime.functions
            if cached is None or (ref is ref_of(cached.cache) and f.name == cached.name)
        )

    def _adopt(self, ref: RuntimeRef) -> None:
        self._adopted.setdefault(ref, ref.runtime)
        ref.replace(self._stage(ref))

    def _stage(self, ref: RuntimeRef) -> Runtime:
        runtime = _Staged(ref.settings, self._endpoint, self._now)
        runtime.restage = lambda: self._stage(ref)
        self._runtimes.append((ref, runtime))
        self._set_down(self._down)
        return runtime

    def _now(self) -> float:
        return time.monotonic() + self._ahead

    def _set_down(self, down: bool) -> None:
        self._down = down
        for _, runtime in self._runtimes:
            if isinstance(runtime.engine.backend, MemoryBackend):
                runtime.engine.backend.stage_outage(down)

    def _require_memory(self, method: str) -> None:
        if self._endpoint.topology != "memory":
            raise ConfigError(f"{method}() cannot act on a real server. Use the seawall_sandbox fixture.")
