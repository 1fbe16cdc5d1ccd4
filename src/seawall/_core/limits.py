"""The load limit: a first-come, first-served semaphore that threads and tasks share."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence

from seawall._base.steps import Signal, Steps, Wait


class LoadLimit:
    def __init__(self, permits: int) -> None:
        self._permits = permits
        self._lock = threading.RLock()
        # Each with its thread.
        self._waiting: OrderedDict[Permit, int] = OrderedDict()
        self._held: dict[Permit, int] = {}

    def permit(self) -> Permit:
        return Permit(self)

    def _ask(self, permit: Permit, *, blocking: bool) -> bool:
        thread = threading.get_ident()
        with self._lock:
            # Tasks of this thread cannot finish, or take a turn, while a blocking call waits on their loop.
            if len(self._held) < self._permits or (
                blocking and (thread in self._held.values() or thread in self._waiting.values())
            ):
                self._held[permit] = thread
                return True
            self._waiting[permit] = thread
            return False

    def _stop_waiting(self, permit: Permit, *, borrows: bool) -> bool:
        with self._lock:
            if (thread := self._waiting.pop(permit, None)) is not None and borrows:
                self._held[permit] = thread
            return permit in self._held

    def _release(self, permit: Permit) -> None:
        with self._lock:
            self._waiting.pop(permit, None)
            self._held.pop(permit, None)
            while self._waiting:
                first = next(iter(self._waiting))
                if len(self._held) >= self._permits and first not in self._held:
                    break
                self._held[first] = self._waiting[first]
                first.granted.fire()
                del self._waiting[first]


class Permit:
    """One load's place in a limit. It may be released at any time, and more than once."""

    __slots__ = ("_limit", "granted")

    def __init__(self, limit: LoadLimit) -> None:
        self._limit = limit
        self.granted = Signal()

    def acquire(self, until: float, *, blocking: bool, lent: Sequence[Signal] = ()) -> Steps[bool]:
        """False if no turn came in time. One of `lent` fires when a permit's holder waits for this very load."""
        if self._limit._ask(self, blocking=blocking):
            return True
        yield Wait([self.granted, *lent], until)
        return self._limit._stop_waiting(self, borrows=any(signal.fired for signal in lent))

    def release(self) -> None:
        self._limit._release(self)
