"""Where operations join a process's wiring."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from seawall.core.steps import Steps, Wait
from seawall.ops.hitlist import HitList

if TYPE_CHECKING:
    from seawall.wiring import Wiring


class _Counting:
    def __init__(self, wiring: Wiring) -> None:
        self._hits = HitList(wiring.engine.lock, lambda *_: None)
        self.dropped, self.count_hits = self._hits.remove, self._hits.read_all

    def opened(self, call: Any, entry: Any) -> bool:
        self._hits.add(entry, None)
        return True

    def load(self, call: Any, step: Any) -> Steps[Any]:
        return (yield step)

    def life(self, call: Any, payload: bytes, life: float) -> float:
        return life

    def await_readers(self, ticket: Any, bell: Any, until: float) -> Steps[None]:
        yield Wait([bell], until)

    def invalidated(self, names: Any, seconds: float | None) -> None:
        pass

    def heard(self, switches: bytes, sent: float) -> None:
        pass


def attach(wiring: Wiring) -> None:
    """Called once for each new wiring. It must do no I/O."""
    wiring.engine.watcher = _Counting(wiring)
