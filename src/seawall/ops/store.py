"""Where a namespace's processes post what they have seen. In Redis, after `seawall:{NS}:ops1:`, that is:

totals             hash: the fleet's counters
processes, heard   hash and sorted set: each process's description, and when it was last heard of
events:KIND        list: the latest of each kind
rank:NAME          sorted set: hot keys for two seconds, or a function's arguments for an hour
turn:NAME          string: some process is seeing to this scheduled job
answers:TOKEN      list: what the processes hold of a name that is being explained
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from seawall.ext.redis import Redis, Script, checked, pack
from seawall.ext.toolkit import Steps, at_once, milliseconds
from seawall.ops.observing.reports import EVENT_KINDS, Event, Process, decoded

_RANK, _REPORT = (Script(Path(__file__).parent / "lua" / f"{n}.lua") for n in ("rank", "report"))
_RANKED_AT_ONCE = 1000
_encode = msgspec.json.encode


@dataclass(slots=True)
class Report:
    """What has happened in one process since its last report."""

    number: int
    growth: dict[str, float]
    events: list[Event]

    @property
    def is_empty(self) -> bool:
        return not (self.growth or self.events)


@dataclass(slots=True)
class Posted:
    totals: dict[str, float] = field(default_factory=dict)
    processes: list[Process] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


class RedisStore:
    """Every method raises `RedisError`."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self.id = redis.process_id
        self._prefix = redis.home + b"ops1:"
        self._totals, self._processes, self._heard = map(self.key, ("totals", "processes", "heard"))

    def key(self, name: str) -> bytes:
        return self._prefix + name.encode()

    def send(self, *commands: bytes, is_use: bool = True) -> Steps[list[Any]]:
        """Run commands in the slot of the namespace's state."""
        return checked((yield from self._redis.send([self._totals] * len(commands), commands, is_use=is_use)))

    def post(self, report: Report, process: Process | None, now: float) -> Steps[bool]:
        """False if Redis has no earlier report of this process."""
        keys = (self._totals, self._processes, self._heard, *(self.key(f"events:{e.kind}") for e in report.events))
        growth: list[Any] = [*chain.from_iterable(report.growth.items())]
        description = _encode(process) if process else b""
        command = _REPORT(keys, self.id, report.number, now, description, *map(_encode, report.events), *growth)
        return bool((yield from self.send(command, is_use=not report.is_empty))[0])

    def totals(self, counters: Sequence[str]) -> Steps[list[float]]:
        (values,) = yield from self.send(pack(("HMGET", self._totals, *counters)))
        return [float(value or 0) for value in values]

    def forget(self, counters: Sequence[str]) -> Steps[None]:
        yield from self.send(pack(("HDEL", self._totals, *counters)))

    def processes(self, ids: Sequence[str]) -> Steps[list[Process]]:
        (found,) = yield from self.send(pack(("HMGET", self._processes, *(f"d{id}" for id in ids))))
        return decoded(filter(None, found), Process)

    def read(self) -> Steps[Posted]:
        totals, processes, heard, *events = yield from self.send(
            pack(("HGETALL", self._totals)),
            pack(("HGETALL", self._processes)),
            pack(("ZRANGE", self._heard, 0, -1, "WITHSCORES")),
            *(pack(("LRANGE", self.key(f"events:{kind}"), 0, -1)) for kind in EVENT_KINDS),
        )
        posted = Posted(
            {name.decode(errors="replace"): float(value) for name, value in _pairs(totals)},
            decoded((data for name, data in _pairs(processes) if name.startswith(b"d")), Process),
            decoded(chain.from_iterable(events), Event),
        )
        times = dict(_pairs(heard))
        for process in posted.processes:
            process.heard = float(times.get(process.id.encode(), 0))
        return posted

    def rank(self, ranking: str, counts: dict[bytes, int], most: int, ttl: int) -> Steps[None]:
        items: list[Any] = [*chain.from_iterable(counts.items())]
        for start in range(0, len(items) or 1, 2 * _RANKED_AT_ONCE):
            chunk = items[start : start + 2 * _RANKED_AT_ONCE]
            yield from self.send(_RANK((self.key(f"rank:{ranking}"),), most, ttl, *chunk))

    def ranked(self, ranking: Sequence[str], most: int) -> Steps[list[dict[bytes, float]]]:
        commands = [pack(("ZRANGE", self.key(f"rank:{name}"), 0, most - 1, "REV", "WITHSCORES")) for name in ranking]
        return [{member: float(n) for member, n in _pairs(reply)} for reply in (yield from self.send(*commands))]

    def take_turn(self, job: str, seconds: float) -> Steps[float]:
        """0 if the turn is ours for that long. Otherwise, how long it is until the next."""
        key = self.key(f"turn:{job}")
        won, left = yield from self.send(
            pack(("SET", key, self.id, "NX", "PX", milliseconds(seconds))), pack(("PTTL", key))
        )
        return 0.0 if won else max(int(left), 1) / 1000

    def extend_turn(self, job: str, seconds: float) -> Steps[None]:
        yield from self.send(pack(("PEXPIRE", self.key(f"turn:{job}"), milliseconds(seconds), "GT")))


class MemoryStore:
    """The same for `memory://`, where the fleet is one process."""

    id = "self"

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._totals: dict[str, float] = {}
        self._process: list[Process] = []
        self._events: dict[str, deque[Event]] = {kind: deque(maxlen=50) for kind in EVENT_KINDS}
        self._rankings: dict[str, tuple[float, Counter[bytes]]] = {}

    def post(self, report: Report, process: Process | None, now: float) -> Steps[bool]:
        for name, growth in report.growth.items():
            self._totals[name] = self._totals.get(name, 0) + growth
        for event in report.events:
            self._events[event.kind].appendleft(event)
        self._process = [msgspec.structs.replace(process, heard=now)] if process else []
        return at_once(True)

    def totals(self, counters: Sequence[str]) -> Steps[list[float]]:
        return at_once([self._totals.get(name, 0) for name in counters])

    def forget(self, counters: Sequence[str]) -> Steps[None]:
        for name in counters:
            self._totals.pop(name, None)
        return at_once(None)

    def read(self) -> Steps[Posted]:
        events = [event for kind in self._events.values() for event in list(kind)]
        return at_once(Posted(self._totals.copy(), self._process, events))

    def rank(self, ranking: str, counts: dict[bytes, int], most: int, ttl: int) -> Steps[None]:
        now = self._now()
        rankings = {name: kept for name, kept in self._rankings.items() if kept[0] > now}
        expires, members = rankings.get(ranking, (now + ttl, Counter()))
        rankings[ranking] = expires, Counter(dict((members + Counter(counts)).most_common(most)))
        self._rankings = rankings
        return at_once(None)

    def ranked(self, ranking: Sequence[str], most: int) -> Steps[list[dict[bytes, float]]]:
        return at_once([dict(self._rankings.get(name, (0, Counter()))[1].most_common(most)) for name in ranking])

    def take_turn(self, job: str, seconds: float) -> Steps[float]:
        return at_once(0.0)

    def extend_turn(self, job: str, seconds: float) -> Steps[None]:
        return at_once(None)


def _pairs(flat: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(flat[::2], flat[1::2], strict=True))
