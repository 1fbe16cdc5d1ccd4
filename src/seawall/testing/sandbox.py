"""Putting every `Cache` of the process somewhere empty, for the length of a test."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from seawall.core.errors import ConfigError
from seawall.core.invalidation import deliver_backlog
from seawall.core.units import Duration, seconds
from seawall.runtime import url as urls
from seawall.tiers.solitary import Solitary
from seawall.wiring import Holder, Wiring, adopters, holders


class _Staged(Wiring):
    """A cache that is closed during a test, as by an application's shutdown, reopens inside the same sandbox."""

    rewire: Callable[[], Wiring]

    def successor(self) -> Wiring:
        return self._successor.setdefault(None, self.rewire())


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
        self._adopted: dict[Holder, Wiring] = {}  # each with the closed wiring to go back to
        self._wirings: list[tuple[Holder, Wiring]] = []  # those that were closed too, as they hold counts

    def __enter__(self) -> Self:
        for holder in list(holders):
            self._adopt(holder)
        adopters.append(self._adopt)
        return self

    def __exit__(self, *_: object) -> None:
        adopters.remove(self._adopt)
        for holder, former in self._adopted.items():
            holder.wiring.close()
            holder.wiring = former
            for adopt in adopters[-1:]:  # an outer sandbox does not know the caches that were made in this one
                adopt(holder)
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
        wirings = [holder.live() for holder in list(self._adopted)]
        for wiring in wirings:
            wiring.blocking.run(wiring.engine.reader.catch_up())
        self._set_down(True)
        for wiring in wirings:
            wiring.engine.reader.surrender()
        try:
            yield
        finally:
            self._set_down(False)
            for holder in list(self._adopted):
                wiring = holder.live()
                wiring.blocking.run(deliver_backlog(wiring.engine))

    def loads(self, function: Any = None) -> int:
        """How many values were asked of the source: by this cached function, or by all."""
        site = getattr(function, "_seawall", None)
        if function is not None and site is None:
            raise TypeError(f"{function!r} is not a cached function.")
        return sum(
            f.counts.loads
            for holder, wiring in self._wirings
            for f in wiring.functions
            if site is None or (holder is site.cache._holder and f.name == site.name)
        )

    def _adopt(self, holder: Holder) -> None:
        holder.wiring.close()
        self._adopted.setdefault(holder, holder.wiring)
        holder.wiring = self._wire(holder)

    def _wire(self, holder: Holder) -> Wiring:
        wiring = _Staged(holder.settings, self._endpoint, self._now)
        wiring.rewire = lambda: self._wire(holder)
        self._wirings.append((holder, wiring))
        self._set_down(self._down)
        return wiring

    def _now(self) -> float:
        return time.monotonic() + self._ahead

    def _set_down(self, down: bool) -> None:
        self._down = down
        for _, wiring in self._wirings:
            if isinstance(wiring.engine.shared, Solitary):
                wiring.engine.shared.is_down = down

    def _require_memory(self, method: str) -> None:
        if self._endpoint.topology != "memory":
            raise ConfigError(f"{method}() cannot act on a real server. Use the seawall_sandbox fixture.")
