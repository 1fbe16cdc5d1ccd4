"""A process's memory of invalidations.

It answers one question: was any of these names invalidated after a given tick? When it cannot know, it says yes.
A tick counts the invalidations that this process has applied, from the log or, with Redis away, on its own.
Changes are made under the engine's lock; reads need none.
"""

from collections import OrderedDict
from collections.abc import Iterable

# Enough to cover a read from Redis, which is too short to be worth a pin.
_ALWAYS_KEPT = 5_000
# A load that outlasts this many invalidated names is refused, so that a hung loader cannot fill the memory.
MOST_KEPT = 500_000


class Ledger:
    def __init__(self) -> None:
        self.tick = 0
        self.floor = 0  # nothing is known of the ticks up to this one
        self.pins: dict[object, int] = {}  # the tick that each running load will ask about
        self._last: OrderedDict[str, int] = OrderedDict()
        self._review_at = 2 * _ALWAYS_KEPT

    def changed(self, names: Iterable[str], since: int) -> bool:
        if since == self.tick:
            return False
        last = self._last.get
        # The floor comes second: it rises before a name is forgotten.
        return any(last(name, 0) > since for name in names) or since < self.floor

    def record(self, names: Iterable[str]) -> None:
        tick, last = self.tick + 1, self._last
        for name in names:
            last[name] = tick
            last.move_to_end(name)
        self.tick = tick
        if len(last) > self._review_at:
            self._forget()

    def record_everything(self) -> None:
        self.floor = self.tick + 1
        self.tick += 1

    def _forget(self) -> None:
        last = self._last
        needed = max(self.floor, min(self.pins.copy().values(), default=self.tick))
        # A bounded share at a time, so that the end of a long load does not hold up the follower.
        for _ in range(min(len(last) - _ALWAYS_KEPT, 2 * _ALWAYS_KEPT)):
            name, tick = next(iter(last.items()))
            if tick > needed and len(last) <= MOST_KEPT:
                break
            self.floor = max(self.floor, tick)
            del last[name]
        self._review_at = len(last) + _ALWAYS_KEPT
