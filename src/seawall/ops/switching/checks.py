"""Comparing what the cache gave with what the source says.

A difference proves nothing at first: a writer commits before it invalidates. It becomes a mismatch once the grace
has passed and the log still shows no invalidation of anything that the value depends on.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from seawall.core.calls import Call, Function
from seawall.core.engine import log
from seawall.core.entry import Entry
from seawall.core.interruptions import raise_if_interruption
from seawall.core.policy import chance
from seawall.core.steps import Steps
from seawall.ops.observing.reports import Event
from seawall.ops.switching.switches import Canary, Route

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher

_MOST = 10_000
_EVENT_GAP = 10.0


@dataclass(slots=True, eq=False)
class _Suspect:
    function: Function
    name: str
    names: tuple[str, ...]
    born: int
    found: float
    route: Route
    times: int = 1


class Checks:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._engine = watcher.engine
        self._due: set[str] = set()  # keys whose next local hit is checked
        self._suspects: dict[tuple[str, int], _Suspect] = {}
        self._wrong: set[str] = set()
        self._told: dict[object, float] = {}
        self._doubted: dict[str, Canary] = {}

    def hit(self, entry: Entry, hits: int, route: Route) -> None:
        """Local hits cannot be sampled as they happen, so their number decides whether the next one is."""
        if route.canary is not None:
            self._watcher.reporter.add(route.side + "calls", "", hits)
        if route.mode == "on" and chance.random() < hits * route.check:
            if len(self._due) >= _MOST:
                self._due.clear()
            self._due.add(entry.key)
            if entry.types is not None and entry.function.index.get(entry.alias) is entry:
                del entry.function.index[entry.alias]

    def wants(self, call: Call, route: Route) -> bool:
        if not route.check or not _is_comparable(call):
            return False
        if not call.is_local:
            return chance.random() < route.check
        is_due = call.key in self._due
        self._due.discard(call.key)
        return is_due

    def compare(self, call: Call, fresh: Any, route: Route, born: int) -> bool:
        """Whether the cache gave `call` the same value. `born` is the ledger's tick from before it was asked."""
        same = _same(call, fresh)
        if not _is_comparable(call):
            return same
        if same:
            self._count(call.function, route, 1, 0)
            return True
        names = call.entry.names() if call.entry else (call.name, *call.tags())
        if call.entry is None and call.function.guard is not None:
            names += tuple(call.function.guard.names(call.arguments))
        with self._engine.lock:
            if (suspect := self._suspects.get((call.key, born))) is not None:
                suspect.times += 1
            elif len(self._suspects) < _MOST:
                suspect = _Suspect(call.function, call.name, names, born, self._engine.now(), route)
                self._suspects[call.key, born] = suspect
                self._engine.ledger.pins[suspect] = born
        self._watcher.wake()
        return False

    def compare_sides(self, call: Call, route: Route, seconds: float) -> None:
        add, side = self._watcher.reporter.add, route.side
        if not call.is_local:  # `hit` counts those
            add(side + "calls", "")
        add(side + "seconds", "", seconds)
        if call.loaded or not call.answered:
            add(side + ("loads" if call.answered else "errors"), "")

    def settle(self) -> Steps[None]:
        engine = self._engine
        grace = self._watcher.switches.current.grace + engine.settings.replica_lag
        latest = engine.now() - grace
        with engine.lock:  # they stand in the order in which they were found
            keys = list(takewhile(lambda key: self._suspects[key].found <= latest, self._suspects))
            ripe = [self._suspects.pop(key) for key in keys]
        if ripe:
            try:
                yield from engine.reader.catch_up()
                for suspect in ripe:
                    if not engine.ledger.changed(suspect.names, suspect.born):
                        self._convict(suspect)
            finally:  # without Redis there is no telling, now or later: invalidations may be queued elsewhere
                for suspect in ripe:
                    del engine.ledger.pins[suspect]
        if self._doubted:
            from seawall.ops.switching.canaries import judge

            for canary in list(self._doubted.values()):
                yield from judge(self._watcher, canary)
                self._doubted.pop(canary.id, None)

    def _convict(self, suspect: _Suspect) -> None:
        route, function = suspect.route, suspect.function.name[1:]
        self._count(suspect.function, route, suspect.times, suspect.times)
        # A canary that answers from the source has done no harm, and what it would go back to may.
        if route.canary is not None and route.is_canary and route.mode == "on":
            self._doubted[route.canary.id] = route.canary
        through = next((name for name in suspect.names[1:] if name in self._wrong), "")
        if len(self._wrong) >= _MOST:
            self._wrong.clear()
        self._wrong.add(suspect.name)
        now, topic = self._engine.now(), (function, bool(through))
        if topic in self._told and now < self._told[topic] + _EVENT_GAP:
            return
        self._told[topic] = now
        if through:
            text = f"{suspect.name!r} differs from its source, as does {through!r}, which it is built on."
        else:
            text = (
                f"{suspect.name!r} differs from its source, and nothing invalidated it. "
                f"Some write to what {function!r} reads lacks its invalidation."
            )
            log.warning("%s", text)
        reporter = self._watcher.reporter
        reporter.tell(Event("mismatch", self._watcher.time(), reporter.label, text, function, suspect.name, through))

    def _count(self, function: Function, route: Route, checks: int, mismatches: int) -> None:
        function.counts.checks += checks
        function.counts.mismatches += mismatches
        if route.canary is not None:
            self._watcher.reporter.add(route.side + "checks", "", checks)
            self._watcher.reporter.add(route.side + "mismatches", "", mismatches)


def _is_comparable(call: Call) -> bool:
    """Whether the cache claimed that its answer is current. A stale value or a fallback makes no such claim."""
    if call.loaded or call.offline:
        return False
    if call.entry is not None:
        return not call.entry.provisional
    # With neither an entry nor a wait for a load, it was the guard that answered.
    return call.function.guard is not None and call.value is None and not call.deadline


def _same(call: Call, fresh: Any) -> bool:
    encode = call.engine.codec.encode
    try:
        # The bytes settle NaN and classes without `==`; `==` settles the order of a set.
        if encode(call.value, call.key) == encode(fresh, call.key):
            return True
        return type(call.value) is type(fresh) and (call.value == fresh) is True
    except Exception as error:
        raise_if_interruption(error)
        return False
