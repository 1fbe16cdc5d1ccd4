"""Recording which calls of a function are popular, by the hour, to predict those that a cold cache will get."""

from __future__ import annotations

import contextlib
from collections import Counter, OrderedDict
from typing import Any

from seawall.errors import Refused, UnsupportedValue
from seawall.ext import Answered, LocalHits, Request
from seawall.ext.functions import has_secret_arguments
from seawall.ext.inspection import TooBig, Unreadable
from seawall.ext.toolkit import Steps, digest
from seawall.ops.observing.reporter import Reporter
from seawall.ops.observing.top_counts import TopCounts

HOUR = 3600
# By how many hours ago: what was just asked for, and what was asked for at this time yesterday and soon after.
WEIGHTS = {0: 1.0, 1: 0.5, 2: 0.25, 23: 0.5, 24: 1.0}

_INTERVAL = 10.0
_SENT = 5000
_HEADROOM = 8  # more keys are counted than predicted, or one that is asked for steadily but seldom would never climb
_LONGEST_ARGUMENTS = 256
_KEPT = 26 * HOUR
_MOST_MARKS = 50_000


class Popularity:
    """A call is ranked under its mark: its arguments, encoded."""

    def __init__(self, reporter: Reporter, function: str, most: int) -> None:
        self._now, self._inspector, self._store = reporter.process.now, reporter.inspector, reporter.store
        self._function = function
        self._most = most
        self._counts: TopCounts[bytes] = TopCounts(_HEADROOM * most)
        # Local hits are reported by name alone. An entry's first hit is an `Answered` too, which gives its mark.
        self._marks: OrderedDict[str, bytes] = OrderedDict()
        self._sent = self._now()

    def count_call(self, event: Answered) -> None:
        # Ids that do not exist are not worth loading ahead, however often they are tried.
        if event.result.value is None or (mark := self._mark(event.request)) is None:
            self._marks.pop(event.request.name, None)
        elif event.result.source != "local":
            self._counts.add(mark, 1)
        else:
            self._marks[event.request.name] = mark
            if len(self._marks) > _MOST_MARKS:
                self._marks.popitem(last=False)

    def count_local_hits(self, hits: LocalHits) -> None:
        if (mark := self._marks.pop(hits.name, None)) is not None:
            self._marks[hits.name] = mark  # at the end, so that the marks in use stay
            self._counts.add(mark, hits.count)

    def _mark(self, request: Request) -> bytes | None:
        if has_secret_arguments(request):
            return None
        try:
            data = self._inspector.encode(request.arguments, self._function)
        except (UnsupportedValue, TooBig):
            return None
        return data if len(data) <= _LONGEST_ARGUMENTS else None

    def maintain(self) -> Steps[None]:
        self._counts.trim()
        if self._now() >= self._sent + _INTERVAL:
            yield from self.send(_SENT)

    def send(self, most: int | None = None) -> Steps[None]:
        self._sent, store = self._now(), self._store
        if counts := self._counts.take(most or len(self._counts)):
            yield from store.rank(self._ranking(0), counts, _HEADROOM * self._most, _KEPT)
            yield from store.rank(self._ranking(1), {}, self._most, _KEPT)

    def predict(self) -> Steps[list[tuple[Any, ...]]]:
        """The arguments of the likeliest calls, likeliest first."""
        with contextlib.suppress(Refused):  # Redis is full
            yield from self.send()
        scores: Counter[bytes] = Counter()
        for ago, weight in WEIGHTS.items():
            (hour,) = yield from self._store.ranked([self._ranking(ago)], self._most)
            scores.update({mark: count * weight for mark, count in hour.items()})
        predicted = []
        for mark, _ in scores.most_common(self._most):
            try:
                predicted.append(self._inspector.decode(mark, self._function))
            except Unreadable:  # of a class that has changed
                continue
        return predicted

    def _ranking(self, hours_ago: int) -> str:
        return f"popular:{digest(self._function, 9)}:{int(self._inspector.time() // HOUR) - hours_ago}"
