"""What the self-tuning features have in common, and how the cache's events reach them."""

from __future__ import annotations

from collections.abc import Iterator

from seawall.ext import Answered, LocalHits, Process, Request, Wrapper
from seawall.ext.inspection import Entry
from seawall.ext.toolkit import Steps, at_once
from seawall.ops.switching.live import LiveSwitches


class Tuner:
    """One self-tuning feature, in one process. Each overrides what it needs."""

    watches_calls = False
    """Whether it needs the next two methods called, which costs the fast paths to the host tier and to Redis."""

    def on_answered(self, event: Answered) -> None:
        pass

    def on_local_hits(self, hits: LocalHits) -> None:
        pass

    def ttl(self, request: Request, payload: bytes, ttl: float) -> float:
        """Asked only of the tuner that stands under "ttl" and the request's function."""
        return ttl

    def maintain(self) -> Steps[None]:
        return at_once(None)

    def close(self) -> Steps[None]:
        return at_once(None)

    def explain(self, function: str, name: str) -> list[str]:
        return []


class Tuners(Wrapper):
    """A process's tuners, by feature and function. As a wrapper, it applies to the functions with a dynamic TTL."""

    def __init__(self, process: Process, switches: LiveSwitches) -> None:
        self._process = process
        self._switches = switches
        self._is_listening = self._has_started = False
        self.by_key: dict[tuple[str, str], Tuner] = {}

    def __iter__(self) -> Iterator[Tuner]:
        return iter(self.by_key.values())

    def put(self, key: tuple[str, str], tuner: Tuner) -> None:
        # On memory:// nothing else would start the maintenance thread, so the first call has to.
        if not self._is_listening and (tuner.watches_calls or self._process.redis is None):
            self._is_listening = True
            self._process.subscribe(self._on_answered, Answered)
            self._process.subscribe(self._on_local_hits, LocalHits)
        self.by_key = {**self.by_key, key: tuner}  # a new dict, as other threads may be iterating
        self._process.review_wrappers()

    def applies_to(self, function: str) -> bool:
        return ("ttl", function) in self.by_key

    def allows_fast_hits(self, request: Request, entry: Entry) -> bool:
        return True

    def ttl(self, request: Request, payload: bytes, ttl: float) -> float:
        if self._switches.route(request.function, request.name).ttl:  # an operator's ttl comes first
            return ttl
        return self.by_key["ttl", request.function].ttl(request, payload, ttl)

    def _on_answered(self, event: Answered) -> None:
        if not self._has_started and self._process.redis is None:
            self._has_started = True
            self._process.start()
        for tuner in self:
            tuner.on_answered(event)

    def _on_local_hits(self, hits: LocalHits) -> None:
        for tuner in self:
            tuner.on_local_hits(hits)
