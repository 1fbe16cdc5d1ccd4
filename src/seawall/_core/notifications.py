"""Waiting for word from another process: that a key is filled, or that an invalidation is confirmed."""

from collections.abc import Iterable

from seawall._base.steps import Signal


class Notifications:
    def __init__(self) -> None:
        self._expected: dict[str, Signal] = {}
        # Call it as `forget(topic, None)`. A signal's handler could raise at the start of a method, and leak the topic.
        self.forget = self._expected.pop

    def expect(self, topic: str) -> Signal:
        signal = self._expected[topic] = Signal()
        return signal

    def deliver(self, topics: Iterable[str]) -> None:
        for topic in topics:
            if (signal := self._expected.get(topic)) is not None:
                signal.fire()
