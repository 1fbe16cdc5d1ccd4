"""Recording which calls of a function are popular, by the hour, to predict those that a cold cache will get."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any

from seawall.core.calls import Call
from seawall.core.errors import Refused, UnsupportedValue
from seawall.core.names import digest
from seawall.core.packing import TooBig
from seawall.core.steps import Steps
from seawall.core.values import Unreadable
from seawall.ops.observing.top_counts import TopCounts

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher

HOUR = 3600
# By how many hours ago: what was just asked for, and what was asked for at this time yesterday and soon after.
WEIGHTS = {0: 1.0, 1: 0.5, 2: 0.25, 23: 0.5, 24: 1.0}

_INTERVAL = 10.0
_SENT = 5000
_HEADROOM = 8  # more keys are counted than predicted, or one that is asked for steadily but seldom would never climb
_LONGEST_ARGUMENTS = 256
_KEPT = 26 * HOUR


class Popularity:
    def __init__(self, watcher: Watcher, function: str, most: int) -> None:
        self._watcher = watcher
        self._function = function
        self._most = most
        self._counts: TopCounts[bytes] = TopCounts(_HEADROOM * most)
        self._sent = watcher.engine.now()
        self.add = self._counts.add

    def mark(self, call: Call) -> bytes | None:
        """The call's arguments, as they are recorded. Secrets are not."""
        if call.recipe.template.hides(call.arguments):
            return None
        try:
            data = call.engine.codec.encode(call.arguments, self._function)
        except (UnsupportedValue, TooBig):
            return None
        return data if len(data) <= _LONGEST_ARGUMENTS else None

    def chore(self) -> Steps[None]:
        self._counts.trim()
        if self._watcher.engine.now() >= self._sent + _INTERVAL:
            yield from self.send(_SENT)

    def send(self, most: int | None = None) -> Steps[None]:
        self._sent, store = self._watcher.engine.now(), self._watcher.store
        if counts := self._counts.take(most or len(self._counts)):
            yield from store.rank(self._ranking(0), counts, _HEADROOM * self._most, _KEPT)
            yield from store.rank(self._ranking(1), {}, self._most, _KEPT)

    def predict(self) -> Steps[list[tuple[Any, ...]]]:
        """The arguments of the likeliest calls, likeliest first."""
        with contextlib.suppress(Refused):  # Redis is full
            yield from self.send()
        scores: Counter[bytes] = Counter()
        for ago, weight in WEIGHTS.items():
            (hour,) = yield from self._watcher.store.ranked([self._ranking(ago)], self._most)
            scores.update({mark: count * weight for mark, count in hour.items()})
        predicted = []
        for mark, _ in scores.most_common(self._most):
            try:
                predicted.append(self._watcher.engine.codec.decode(mark, self._function))
            except Unreadable:  # of a class that has changed
                continue
        return predicted

    def _ranking(self, hours_ago: int) -> str:
        return f"popular:{digest(self._function, 9)}:{int(self._watcher.time() // HOUR) - hours_ago}"
