"""Waiting for word from other processes: that a key is filled, or that they have applied an invalidation."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence

from seawall._base.steps import Signal, Steps, Wait

_TOKEN = 16  # characters


class Confirmation:
    """One writer's wait for the readers that it has told. Acknowledgements may come before it knows who they are."""

    def __init__(self) -> None:
        self.token = os.urandom(_TOKEN // 2).hex()
        self.slow: Sequence[str] = ()  # the readers that had not acknowledged by the time `slow_from`
        self._acknowledged: set[str] = set()
        self._deadlines: dict[str, float] | None = None
        self._settled = 0.0
        self._done = Signal()

    def expect(self, leases: dict[str, float], unsettled: float, now: float) -> None:
        """Any lease that is granted from now on includes the notice, so each reader has what is left of this one."""
        self._settled = now + unsettled if unsettled else 0.0
        self._deadlines = deadlines = {reader: now + left for reader, left in leases.items()}
        for reader in self._acknowledged.copy():
            deadlines.pop(reader, None)

    def acknowledge(self, reader: str) -> None:
        self._acknowledged.add(reader)
        if (deadlines := self._deadlines) is not None and deadlines.pop(reader, None) is not None and not deadlines:
            self._done.fire()

    def wait(self, now: Callable[[], float], slow_from: float, until: float) -> Steps[bool]:
        """Until every reader has acknowledged or lost its lease. False if the time `until` comes first."""
        deadlines = self._deadlines or {}
        while left := deadlines.copy():
            time = now()
            if not self.slow and time >= slow_from:
                self.slow = sorted({reader[:-1] for reader in left})
            if lapsed := [reader for reader, deadline in left.items() if deadline <= time]:
                for reader in lapsed:
                    deadlines.pop(reader, None)
            elif time >= until:
                return False
            else:
                yield Wait([self._done], min(*left.values(), until, math.inf if self.slow else slow_from))
        if self._settled:
            yield Wait([], min(self._settled, until))
        return self._settled <= until


class Notifications:
    def __init__(self) -> None:
        self._fills: dict[str, Signal] = {}
        self._confirmations: dict[str, Confirmation] = {}
        # Call these with None as a second argument. They are no methods, at whose start a signal's handler could raise.
        self.forget_fill: Callable[[str, None], Signal | None] = self._fills.pop
        self.forget_confirmation: Callable[[str, None], Confirmation | None] = self._confirmations.pop

    def expect_fill(self, key: str) -> Signal:
        signal = self._fills[key] = Signal()
        return signal

    def expect_confirmation(self, confirmation: Confirmation) -> None:
        self._confirmations[confirmation.token] = confirmation

    def deliver(self, acknowledgements: Iterable[str], fills: Iterable[str]) -> None:
        for text in acknowledgements:
            if (confirmation := self._confirmations.get(text[:_TOKEN])) is not None:
                confirmation.acknowledge(text[_TOKEN:])
        for key in fills:
            if (signal := self._fills.get(key)) is not None:
                signal.fire()
