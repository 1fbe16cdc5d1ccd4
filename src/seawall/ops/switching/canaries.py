"""Comparing a canary with its control, and ending it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, fields

from seawall.errors import RedisError
from seawall.ext import Receipt
from seawall.ext.toolkit import Steps, log
from seawall.ops.observing.reporter import Reporter
from seawall.ops.observing.reports import counter
from seawall.ops.switching import edits
from seawall.ops.switching.live import LiveSwitches
from seawall.ops.switching.switches import Canary, Switches, side_of


@dataclass(frozen=True, slots=True)
class Side:
    """What became of the calls on one side of a canary, across the fleet."""

    calls: float
    loads: float
    errors: float
    seconds: float
    """The time that the calls took in all. A fast local hit counts as none."""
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


def end(live: LiveSwitches, reporter: Reporter, scope: str, *, promote: bool) -> Steps[Receipt]:
    ended: list[Canary] = []

    def edit(switches: Switches, now: float) -> str:
        ended[:] = [edits.end_canary(switches, scope, now, promote=promote)]
        verb = "Promoted" if promote else "Rolled back"
        return f"{verb} the canary on {edits.title(scope)}: {edits.describe_canary(ended[0])}."

    receipt = yield from live.change(edit)
    yield from _forget(reporter, ended[0])
    return receipt


def roll_back_if_failing(live: LiveSwitches, reporter: Reporter, canary: Canary) -> Steps[None]:
    """This process has found a mismatch on the canary's side. Roll it back if the fleet has found too many."""
    yield from reporter.flush()
    side = Side(*(yield from reporter.store.totals(counters(canary, True))))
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

    # The maintenance thread has leases to renew, so it cannot wait for the confirmation.
    yield from live.change(edit, wait=False)
    yield from _forget(reporter, canary)


def _forget(reporter: Reporter, canary: Canary) -> Steps[None]:
    with contextlib.suppress(RedisError):
        yield from reporter.flush()
        yield from reporter.store.forget([*counters(canary, True), *counters(canary, False)])
