"""Dynamic TTL: a longer ttl for values that reload unchanged, and a shorter one for those that change."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from seawall.ext import Process, Request
from seawall.ext.functions import declared_ttl
from seawall.ext.inspection import NONE
from seawall.ops.formatting import span
from seawall.ops.tuning.tuners import Tuner

MOST_NAMES = 50_000


class _Record(NamedTuple):
    digest: int
    since: float  # when this process first loaded this value
    ttl: float
    verdict: str


class DynamicTTL(Tuner):
    """Each process goes by its own loads, so this costs no round trip."""

    def __init__(self, process: Process, function: str, shortest: float, longest: float) -> None:
        self._now = process.now
        self._function = function
        self._shortest, self._longest = shortest, longest
        self._records: OrderedDict[str, _Record] = OrderedDict()

    def ttl(self, request: Request, payload: bytes, ttl: float) -> float:
        if payload == NONE:
            return ttl
        declared, digest, now = declared_ttl(request), xxh3_64_intdigest(payload), self._now()
        if (last := self._records.pop(request.name, None)) is None:
            since, tuned, verdict = now, declared, "it has no history yet"
        elif last.digest != digest:
            since, tuned, verdict = now, last.ttl / 2, "it had changed when it was last loaded"
        else:
            # By time and not by loads: a reload soon after an eviction shows little, and with many processes one of
            # them sees few of the reloads.
            since, verdict = last.since, "it was unchanged when it was last loaded"
            tuned = max(last.ttl, 2 * (now - since))
        tuned = min(max(tuned, self._shortest), self._longest)
        self._records[request.name] = _Record(digest, since, tuned, verdict)
        if len(self._records) > MOST_NAMES:
            self._records.popitem(last=False)
        return max(tuned * ttl / declared, self._shortest)  # with its jitter

    def explain(self, function: str, name: str) -> list[str]:
        if function != self._function:
            return []
        notes = [f"Its ttl tunes itself, from {span(self._shortest)} to {span(self._longest)}."]
        if (record := self._records.get(name)) is not None:
            notes.append(f"Its tuned ttl is {span(record.ttl)}: {record.verdict}.")
        return notes
