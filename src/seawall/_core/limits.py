"""Load limits: semaphores that threads and tasks share. One is fixed by the user, and the other follows the source."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from seawall._base.steps import Signal, Steps, Wait

FIRST_LIMIT = 16
_LEAST, _MOST = 2, 1024
_NOISE = 0.005  # seconds that a busy machine may add to any load
_WINDOW = 5.0  # seconds over which the usual number of running loads is averaged
_RECHECK = 0.1


class LoadLimit:
    """First come, first served."""

    def __init__(self, permits: float) -> None:
        self._permits = permits
        self._lock = threading.RLock()
        # Each with its thread.
        self._waiting: OrderedDict[Permit, int] = OrderedDict()
        self._held: dict[Permit, int] = {}

    def permit(self) -> Permit:
        return Permit(self)

    def _ask(self, permit: Permit, *, blocking: bool, borrows: bool) -> bool:
        thread = threading.get_ident()
        with self._lock:
            # Tasks of this thread cannot finish, or take a turn, while a blocking call waits on their loop.
            if (
                borrows
                or len(self._held) + 1 <= self._permits
                or (blocking and (thread in self._held.values() or thread in self._waiting.values()))
            ):
                self._held[permit] = thread
                return True
            self._waiting[permit] = thread
            return False

    def _hurry(self, permit: Permit) -> None:
        pass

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
                if len(self._held) + 1 > self._permits and first not in self._held:
                    break
                self._held[first] = self._waiting[first]
                first.granted.fire()
                del self._waiting[first]


class AdaptiveLimit(LoadLimit):
    """One function's limit for the times when the cache cannot protect its source.

    Like TCP Vegas, it takes a rise in the time of a load for a queue at the source. Keys that more callers wait for
    go first.
    """

    def __init__(self) -> None:
        super().__init__(FIRST_LIMIT)
        self._usual = self._recent = math.inf  # the seconds of a load
        self._running = self._last_end = 0.0

    def observe(self, seconds: float, now: float, *, was_limited: bool) -> None:
        """A load has ended. This takes no lock, since a lost sample does no harm."""
        recent = self._recent = seconds if self._recent == math.inf else self._recent + (seconds - self._recent) / 8
        usual = min(self._usual, recent)
        # A source that is slow even with few loads is not slowed by us.
        is_unhurried = not was_limited or len(self._held) <= _LEAST
        self._usual = usual + (seconds - usual) / 32 if is_unhurried else usual
        if not was_limited:
            # Little's law gives the loads that the source has lately been running at a time.
            self._running = self._running * math.exp((self._last_end - now) / _WINDOW) + seconds / _WINDOW
            self._last_end, self._permits = now, min(FIRST_LIMIT + 2 * self._running, _MOST)
        elif recent > 2 * usual + _NOISE:
            self._permits = max(self._permits - 0.5, _LEAST)  # which halves it within one round of loads
        elif self._waiting and max(recent, seconds) < 1.25 * usual + _NOISE / 2:
            self._permits = min(self._permits + 1, _MOST)  # which doubles it

    def _hurry(self, permit: Permit) -> None:
        with self._lock:
            if permit in self._waiting:
                self._waiting.move_to_end(permit, last=False)


class Permit:
    """One load's place in a limit. It may be released at any time, and more than once."""

    __slots__ = ("_limit", "granted")

    def __init__(self, limit: LoadLimit) -> None:
        self._limit = limit
        self.granted = Signal()

    def acquire(
        self,
        until: float,
        now: Callable[[], float],
        *,
        blocking: bool,
        is_needed: Callable[[], bool],
        lent: Sequence[Signal],
    ) -> Steps[bool]:
        """False if no turn came in time.

        It goes past the limit once `is_needed`, by a load that holds a permit which this one may be waiting for. That
        can come about only after one of `lent` has fired.
        """
        if self._limit._ask(self, blocking=blocking, borrows=is_needed()):
            return True
        while not self.granted.fired and not is_needed() and now() < until:
            quiet = [signal for signal in lent if not signal.fired]
            yield Wait([self.granted, *quiet], until if len(quiet) == len(lent) else min(until, now() + _RECHECK))
        return self._limit._stop_waiting(self, borrows=is_needed())

    def hurry(self) -> None:
        """One more caller waits for its load."""
        self._limit._hurry(self)

    def release(self) -> None:
        self._limit._release(self)
