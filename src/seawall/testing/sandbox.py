"""Putting every `Cache` of the process somewhere empty, for the length of a test."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from seawall.core.errors import ConfigError
from seawall.core.invalidation import deliver_backlog
from seawall.core.units import Duration, seconds
from seawall.runtime import url as urls
from seawall.tiers.solitary import Solitary
from seawall.wiring import Holder, Wiring, adopters, holders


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
        self._adopted.clear()

    def advance(self, duration: Duration) -> None:
        """Move the caches' clock forward."""
        self._require_memory("advance")
        self._ahead += seconds(duration, "advance", zero=True)

    @contextmanager
    def outage(self) -> Iterator[None]:
        """Within this block, the caches behave as if Redis were unreachable."""
        self._require_memory("outage")
        for holder in self._adopted:
            wiring = holder.live()
            wiring.blocking.run(wiring.engine.reader.catch_up())
            wiring.engine.reader.surrender()
        self._set_down(True)
        try:
            yield
        finally:
            self._set_down(False)
            for holder in self._adopted:
                wiring = holder.live()
                wiring.blocking.run(deliver_backlog(wiring.engine))

    def loads(self, function: Any = None) -> int:
        """How many values were asked of the source: by this cached function, or by all."""
        if function is None:
            return sum(f.counts.loads for holder in self._adopted for f in holder.live().functions)
        if not hasattr(function, "_seawall"):
            raise TypeError(f"{function!r} is not a cached function.")
        return int(function._seawall.bind()[1].counts.loads)

    def _adopt(self, holder: Holder) -> None:
        holder.wiring.close()
        self._adopted[holder] = holder.wiring
        if self._endpoint.topology == "memory":
            holder.wiring = Wiring(holder.settings, self._endpoint, lambda: time.monotonic() + self._ahead)
        else:
            holder.wiring = Wiring(holder.settings, self._endpoint)
        self._set_down(self._down)

    def _set_down(self, down: bool) -> None:
        self._down = down
        for holder in self._adopted:
            if isinstance(shared := holder.live().engine.shared, Solitary):
                shared.is_down = down

    def _require_memory(self, method: str) -> None:
        if self._endpoint.topology != "memory":
            raise ConfigError(f"{method}() cannot act on a real server. Use the seawall_sandbox fixture.")
