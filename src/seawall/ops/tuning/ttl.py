"""Dynamic TTL: a longer life for values that reload unchanged, and a shorter one for those that change."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64_intdigest

from seawall.core.calls import Call
from seawall.core.values import NONE
from seawall.ops.plans import Tuner
from seawall.ops.words import span

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher

MOST_NAMES = 50_000


class _Record(NamedTuple):
    digest: int
    since: float  # when this process first loaded this value
    ttl: float
    verdict: str


class DynamicTTL(Tuner):
    """Each process goes by its own loads, so this costs no round trip."""

    def __init__(self, watcher: Watcher, function: str, shortest: float, longest: float) -> None:
        self._engine = watcher.engine
        self._function = function
        self._shortest, self._longest = shortest, longest
        self._records: OrderedDict[str, _Record] = OrderedDict()

    def life(self, call: Call, payload: bytes, life: float) -> float:
        if call.function.name[1:] != self._function or payload == NONE:
            return life
        declared, digest, now = call.recipe.policy.ttl, xxh3_64_intdigest(payload), self._engine.now()
        with self._engine.lock:
            last = self._records.pop(call.name, None)
            if last is None:
                since, ttl, verdict = now, declared, "it has no history yet"
            elif last.digest != digest:
                since, ttl, verdict = now, last.ttl / 2, "it had changed when it was last loaded"
            else:
                # By time and not by loads: a reload soon after an eviction shows little, and with many processes
                # one of them sees few of the reloads.
                since, verdict = last.since, "it was unchanged when it was last loaded"
                ttl = max(last.ttl, 2 * (now - since))
            ttl = min(max(ttl, self._shortest), self._longest)
            self._records[call.name] = _Record(digest, since, ttl, verdict)
            if len(self._records) > MOST_NAMES:
                self._records.popitem(last=False)
        return max(ttl * life / declared, self._shortest)  # with its jitter

    def explain(self, function: str, name: str) -> list[str]:
        if function != self._function:
            return []
        notes = [f"Its ttl tunes itself, from {span(self._shortest)} to {span(self._longest)}."]
        if (record := self._records.get(name)) is not None:
            notes.append(f"Its tuned ttl is {span(record.ttl)}: {record.verdict}.")
        return notes
