"""What stands in for Redis on `memory://`: a shared tier that stores nothing, for a process that is alone."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from seawall.core.calls import Call
from seawall.core.engine import Engine
from seawall.core.entry import Entry
from seawall.core.errors import Unreachable
from seawall.core.names import EVERYTHING
from seawall.core.ports import Claim, News, Signed, Ticket
from seawall.core.steps import Steps, at_once

_EPOCH = _STAMP = b"memory"
_MARK_MARGIN = 120.0


class Solitary:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._marks: OrderedDict[str, float] = OrderedDict()  # for `replica_lag`
        self.is_down = False  # `seawall.testing` stages outages with this

    def is_recovering(self) -> bool:
        return False

    def read(self, keys: Sequence[str], names: Sequence[str]) -> Steps[list[Any]]:
        return at_once([self._failure() if self.is_down else None] * (len(keys) + len(names)))

    def claim(self, call: Call, names: Sequence[str], keep: float) -> Steps[Claim]:
        signed = yield from self.sign([call.name, *names], keep)
        return Claim(signed, signed.stamps.pop(call.name), kept_until=float("inf"))

    def sign(self, names: Sequence[str], keep: float) -> Steps[Signed]:
        lag_ends = max(self._marks.get(name, 0.0) for name in (EVERYTHING, *names)) if self._marks else 0.0
        return self._answer(Signed(dict.fromkeys(names, _STAMP), lag_ends))

    def fill(self, call: Call, claim: Claim, entry: Entry, keep: float) -> Steps[bool]:
        return self._answer(True)

    def release(self, call: Call, lease: bytes, *, passed: bool) -> Steps[None]:
        return self._answer(None)

    def extend(self, leases: Sequence[tuple[Call, bytes]]) -> Steps[None]:
        return self._answer(None)

    def announce(self, names: Sequence[str], bell: str) -> Steps[Ticket]:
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

    def leave(self) -> Steps[None]:
        return at_once(None)

    def _answer(self, result: Any) -> Steps[Any]:
        if self.is_down:
            raise self._failure()
        return (yield from at_once(result))

    def _failure(self) -> Unreachable:
        return Unreachable("an outage is staged")
