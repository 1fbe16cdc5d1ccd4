"""The load limit: a first-come, first-served semaphore that threads and tasks share."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence

from seawall.core.steps import Signal, Steps, Wait


class LoadLimit:
    def __init__(self, permits: int) -> None:
        self._free = permits
        self._lock = threading.RLock()
        self._waiting: OrderedDict[Signal, int] = OrderedDict()
        self._held: Counter[int] = Counter()  # by thread

    def acquire(self, until: float, *, blocking: bool, lent: Sequence[Signal] = ()) -> Steps[bool]:
        """False if no turn came in time. One of `lent` fires when a permit's holder waits for this very load."""
        thread, turn = threading.get_ident(), Signal()
        with self._lock:
            # Tasks of this thread cannot finish, or take a turn, while a blocking call waits on their loop.
            if self._free > 0 or (blocking and (self._held[thread] or thread in self._waiting.values())):
                self._take(thread)
                return True
            self._waiting[turn] = thread
        try:
            yield Wait([turn, *lent], until)
        except BaseException:
            if self._withdraw(turn):
                self.release()
            raise
        with self._lock:
            if self._withdraw(turn):
                return True
            if borrows := any(signal.fired for signal in lent):
                self._take(thread)
            return borrows

    def release(self) -> None:
        thread = threading.get_ident()
        with self._lock:
            self._held[thread] -= 1
            if self._held[thread] <= 0:
                del self._held[thread]
            self._free += 1
            if self._free > 0 and self._waiting:
                turn, thread = self._waiting.popitem(last=False)
                self._take(thread)
                turn.fire()

    def _take(self, thread: int) -> None:
        self._free -= 1
        self._held[thread] += 1

    def _withdraw(self, turn: Signal) -> bool:
        """Stop waiting. True if the permit had already been handed over."""
        with self._lock:
            self._waiting.pop(turn, None)
            return turn.fired
