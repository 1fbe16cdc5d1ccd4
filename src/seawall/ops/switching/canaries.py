"""Comparing a canary with its control, and ending it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from seawall.core.engine import log
from seawall.core.errors import RedisError
from seawall.core.invalidation import Receipt
from seawall.core.steps import Steps
from seawall.ops.observing.reports import counter
from seawall.ops.switching import edits
from seawall.ops.switching.switches import Canary, Switches, side_of

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher


@dataclass(frozen=True, slots=True)
class Side:
    """What became of the calls on one side of a canary, across the fleet."""

    calls: float
    loads: float
    errors: float
    seconds: float
    """The time that the calls took in all. A hit in the index counts as none."""
    checks: float
    mismatches: float

    @property
    def hit_rate(self) -> float | None:
        return max(1 - (self.loads + self.errors) / self.calls, 0.0) if self.calls else None


@dataclass(frozen=True, slots=True)
class Comparison:
    trying: str
    age: float
    canary: Side
    control: Side


def counters(canary: Canary, is_canary: bool) -> list[str]:
    return [counter(side_of(canary, is_canary) + field.name) for field in fields(Side)]


def compare(canary: Canary, totals: dict[str, float], now: float) -> Comparison:
    sides = [Side(*(totals.get(name, 0) for name in counters(canary, which))) for which in (True, False)]
    return Comparison(edits.describe_canary(canary), now - canary.started, *sides)


def end(watcher: Watcher, scope: str, *, promote: bool) -> Steps[Receipt]:
    ended: list[Canary] = []

    def edit(switches: Switches, now: float) -> str:
        ended[:] = [edits.end_canary(switches, scope, now, promote=promote)]
        verb = "Promoted" if promote else "Rolled back"
        return f"{verb} the canary on {edits.title(scope)}: {edits.describe_canary(ended[0])}."

    receipt = yield from watcher.switches.change(edit)
    yield from _forget(watcher, ended[0])
    return receipt


def judge(watcher: Watcher, canary: Canary) -> Steps[None]:
    """This process has found a mismatch on the canary's side. Roll it back if the fleet has found too many."""
    yield from watcher.reporter.flush()
    side = Side(*(yield from watcher.store.totals(counters(canary, True))))
    if canary.tolerate and side.mismatches <= canary.tolerate * max(side.checks, 1 / canary.tolerate):
        return

    def edit(switches: Switches, now: float) -> str | None:
        for scope, running in switches.canaries.items():
            if running.id == canary.id:
                edits.end_canary(switches, scope, now, promote=False)
                text = (
                    f"The canary on {edits.title(scope)} rolled itself back: "
                    f"{side.mismatches:.0f} of its {side.checks:.0f} checks were mismatches."
                )
                log.warning("%s", text)
                return text
        return None

    # The keeper has leases to renew, so it cannot wait for the readers.
    yield from watcher.switches.change(edit, wait=False)
    yield from _forget(watcher, canary)


def _forget(watcher: Watcher, canary: Canary) -> Steps[None]:
    with contextlib.suppress(RedisError):
        yield from watcher.reporter.flush()
        yield from watcher.store.forget([*counters(canary, True), *counters(canary, False)])
