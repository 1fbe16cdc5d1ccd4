"""What stands in for Redis on `memory://`: a backend that stores nothing, for a process that is alone."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from seawall._base.steps import Steps, at_once
from seawall._core.engine import Engine
from seawall._core.ports import Claim, News, Stamps, Ticket
from seawall._core.requests import Request
from seawall._keys.names import EVERYTHING
from seawall.errors import Unreachable

_EPOCH = _STAMP = b"memory"
_MARK_MARGIN = 120.0


class MemoryBackend:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._marks: OrderedDict[str, float] = OrderedDict()  # for `replica_lag`
        self.is_down = False

    def stage_outage(self, is_down: bool) -> None:
        self.is_down = is_down

    def is_recovering(self) -> bool:
        return False

    def read(self, keys: Sequence[str], names: Sequence[str]) -> Steps[list[Any]]:
        return at_once([self._failure() if self.is_down else None] * (len(keys) + len(names)))

    def claim(self, request: Request, seen: bytes, keep: float) -> Steps[Claim]:
        stamps = yield from self.acquire_stamps([request.name, *request.tags], keep)
        return Claim(stamps, stamps.by_name.pop(request.name), kept_until=float("inf"))

    def acquire_stamps(self, names: Sequence[str], keep: float) -> Steps[Stamps]:
        lag_ends = max(self._marks.get(name, 0.0) for name in (EVERYTHING, *names)) if self._marks else 0.0
        return self._answer(Stamps(dict.fromkeys(names, _STAMP), lag_ends))

    def fill(self, request: Request, stamp: bytes, data: bytes, keep: float) -> Steps[bool]:
        return self._answer(True)

    def release(self, request: Request, lease: bytes, *, passed: bool) -> Steps[None]:
        return self._answer(None)

    def extend(self, leases: Sequence[tuple[Request, bytes]]) -> Steps[None]:
        return self._answer(None)

    def announce(self, names: Sequence[str], topic: str) -> Steps[Ticket]:
        engine, marks = self._engine, self._marks
        yield from self._answer(None)
        with engine.lock:
            now = engine.now()
            if engine.settings.replica_lag:
                while marks and next(iter(marks.values())) < now - _MARK_MARGIN:
                    marks.popitem(last=False)
                for name in names:
                    marks[name] = now + engine.settings.replica_lag
                    marks.move_to_end(name)
            engine.reader.void(names)
        return Ticket(_EPOCH, 0, awaited=False, unsettled=0.0)

    def follow(self, epoch: bytes, position: int, *, renew: bool, listen: bool) -> Steps[News]:
        return self._answer(News(_EPOCH, 0, [], self._engine.now()))

    def readers_behind(self, position: int) -> Steps[list[str]]:
        return at_once([])

    def events_up_to(self, epoch: bytes, position: int) -> Steps[list[tuple[int, list[str]]]]:
        return at_once([])

    def leave(self) -> Steps[None]:
        return at_once(None)

    def _answer(self, result: Any) -> Steps[Any]:
        if self.is_down:
            raise self._failure()
        return (yield from at_once(result))

    def _failure(self) -> Unreachable:
        return Unreachable("an outage is staged")
