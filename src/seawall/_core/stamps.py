"""The stamps that a process has cached. Each is good for as long as the process is told of its name's invalidation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from seawall._codec.entry import UNSTAMPED
from seawall._keys.names import EVERYTHING, INTERNAL

_MOST = 20_000


class CachedStamps:
    """Change it under the engine's lock. A function's stamp follows the broadcast, and any other needs a hold."""

    def __init__(self, local_memory: int) -> None:
        # They are not counted in the local tier's size, so they stay within a few percent of it.
        self._most = min(local_memory // 4096, _MOST) or _MOST
        self.by_name: dict[str, bytes] = {}
        self._functions = 0  # how many stamps were left when the held ones were last forgotten
        self.held_until = math.inf  # the first of the holds to run out

    def remember(self, stamps: Iterable[tuple[str, bytes]], held_until: float, now: float) -> None:
        if len(self.by_name) > self._most + self._functions or now >= self.held_until:
            self.forget_held()
        for name, stamp in stamps:
            if stamp != UNSTAMPED:
                self.by_name[name] = stamp
                if held_until < self.held_until and not name.startswith(INTERNAL):
                    self.held_until = held_until

    def forget(self, names: Sequence[str]) -> None:
        if EVERYTHING in names:
            self.by_name, self.held_until = {}, math.inf
        for name in names:
            self.by_name.pop(name, None)

    def forget_held(self) -> None:
        self.by_name = {name: stamp for name, stamp in self.by_name.items() if name.startswith(INTERNAL)}
        self.held_until, self._functions = math.inf, len(self.by_name)
