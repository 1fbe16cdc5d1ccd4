"""Which Bloom filters there are. A worker that inserts rows may never import the module that has their filter."""

from __future__ import annotations

from collections.abc import Collection

from seawall.errors import RedisError
from seawall.ext import Process
from seawall.ext.guards import declared_patterns, on_new_pattern, reset_name, shared_patterns
from seawall.ext.toolkit import Steps


class Filters:
    """The patterns that one process knows of. A pattern's place is the table that the user has named for it."""

    def __init__(self, process: Process, places: dict[str, str]) -> None:
        self._process = process
        self._places = places
        self._elsewhere: dict[str, None] = {}  # replaced and never changed, as any thread may be reading it
        self._is_listed = process.redis is None  # we have the patterns of the whole namespace
        self._unsure: set[frozenset[str]] = set()  # the patterns that commits went by while Redis was out of reach
        on_new_pattern(process, self._add)
        process.periodically(self._settle_unsure)
        process.on_close(self._settle_unsure)

    def places(self) -> dict[str, str | None]:
        return {**self._elsewhere, **dict.fromkeys(declared_patterns(self._process)), **self._places}

    def is_declared(self, pattern: str) -> bool:
        return pattern in self._places or pattern in declared_patterns(self._process)

    def ask(self) -> Steps[None]:
        """Learn those of the whole namespace, if Redis answers."""
        try:
            self._add(*(yield from shared_patterns(self._process)))
            self._is_listed = True
        except RedisError:
            self._is_listed = False

    def missed(self, named: Collection[str], *, sent: bool) -> Steps[list[str]]:
        """A commit has named its rows to these filters. Returns the names that drop the others, which may lack them."""
        if sent and not self._is_listed:
            yield from self.ask()
        if self._process.redis is not None and not (sent and self._is_listed):
            with self._process.lock:
                self._unsure.add(frozenset(named))
        return self._resets_of_others(named)

    def _add(self, *patterns: str) -> None:
        with self._process.lock:
            self._elsewhere = {**self._elsewhere, **dict.fromkeys(patterns)}

    def _settle_unsure(self) -> Steps[None]:
        with self._process.lock:
            unsure, self._unsure = self._unsure, set()
        if unsure:
            yield from self.ask()
            if self._is_listed:
                yield from self._process.invalidate(self._resets_of_others(frozenset.intersection(*unsure)), wait=False)
            else:
                with self._process.lock:
                    self._unsure |= unsure

    def _resets_of_others(self, named: Collection[str]) -> list[str]:
        return [reset_name(pattern) for pattern in self.places() if pattern not in named]
