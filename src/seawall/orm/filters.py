"""Which Bloom filters there are. A worker that inserts rows may never import the module that has their filter."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from seawall.core.errors import RedisError
from seawall.core.invalidation import invalidate
from seawall.core.steps import Steps
from seawall.orm.guards import reset_name
from seawall.tiers.snapshots import enrolled

if TYPE_CHECKING:
    from seawall.wiring import Wiring


class Filters:
    def __init__(self, wiring: Wiring, places: dict[str, str]) -> None:
        self._engine, self._redis = wiring.engine, wiring.redis
        self._places = places
        self._elsewhere: dict[str, None] = {}  # replaced and never changed, as any thread may be reading it
        self._is_listed = wiring.redis is None
        self._unsure: set[frozenset[str]] = set()  # the patterns that commits went by while Redis was out of reach
        wiring.chores.append(self._make_sure)
        wiring.farewells.append(self._make_sure)

    def places(self) -> dict[str, str | None]:
        """Each pattern that this process knows of, with its place."""
        return {**self._elsewhere, **dict.fromkeys(self._engine.settings.guards), **self._places}

    def is_declared(self, pattern: str) -> bool:
        return pattern in self._places or pattern in self._engine.settings.guards

    def add(self, patterns: Iterable[str]) -> None:
        with self._engine.lock:
            self._elsewhere = {**self._elsewhere, **dict.fromkeys(patterns)}

    def ask(self) -> Steps[None]:
        """Learn those of the whole namespace, if Redis answers."""
        if self._redis is not None:
            try:
                self.add((yield from enrolled(self._redis)))
                self._is_listed = True
            except RedisError:
                self._is_listed = False

    def drop_missed(self, named: Collection[str], *, sent: bool, wait: bool) -> Steps[None]:
        """A commit has named its rows to these filters. Any other one may have scanned before it, and lacks them."""
        if sent and not self._is_listed:
            yield from self.ask()
        if self._redis is not None and not (sent and self._is_listed):
            with self._engine.lock:
                self._unsure.add(frozenset(named))
        yield from self._drop_others(named, wait=wait)

    def _make_sure(self) -> Steps[None]:
        with self._engine.lock:
            unsure, self._unsure = self._unsure, set()
        if unsure:
            yield from self.ask()
            if self._is_listed:
                yield from self._drop_others(frozenset.intersection(*unsure), wait=False)
            else:
                with self._engine.lock:
                    self._unsure |= unsure

    def _drop_others(self, named: Collection[str], *, wait: bool) -> Steps[None]:
        yield from invalidate(self._engine, [reset_name(p) for p in self.places() if p not in named], wait=wait)
