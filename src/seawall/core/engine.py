"""The state of one cache in one process. A forked child gets a new one."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from seawall.core.backlog import Backlog
from seawall.core.errors import RedisError, Refused, TimedOut
from seawall.core.flights import Flights
from seawall.core.ledger import Ledger
from seawall.core.reader import Reader
from seawall.core.steps import Signal
from seawall.core.values import Codec

if TYPE_CHECKING:
    from seawall.core.calls import Call
    from seawall.core.frames import Frame
    from seawall.core.ports import HostTier, Limit, LocalTier, SharedTier, Watcher

log = logging.getLogger("seawall")

_MOST_WARNINGS = 1000


@dataclass(frozen=True, slots=True, eq=False)
class Settings:
    """A `Cache`'s options. The object also stands for that cache, across forks."""

    namespace: str
    local_memory: int
    outage_ttl: float
    replica_lag: float
    codec: Codec
    host_memory: int = 0
    contexts: dict[str, Callable[[], object]] = field(default_factory=dict)  # its `vary`
    request_contexts: set[str] = field(default_factory=set)  # those that a framework sets from the request
    # Called with a load and its arguments, in the loader's own thread and scope, just before the loader.
    load_hooks: list[Callable[[Frame, tuple[Any, ...]], None]] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)  # the patterns of its Bloom filters
    starters: list[Callable[[Any], None]] = field(default_factory=list)  # told of each wiring whose threads start
    tidiers: list[Callable[[], None]] = field(default_factory=list)  # run as a thread of ours leaves the user's code
    extras: dict[object, Any] = field(default_factory=dict)  # what other parts are told after the cache is made

    def tidy_thread(self) -> None:
        """Let frameworks give back the connections that they opened for this thread."""
        for tidy in self.tidiers:
            tidy()


class Engine:
    shared: SharedTier
    watcher: Watcher
    host: HostTier | None = None

    def __init__(self, settings: Settings, now: Callable[[], float], gate: Any, local: LocalTier, limit: Limit) -> None:
        self.settings = settings
        self.now = now
        self.codec = settings.codec
        self.local = local
        self.limit = limit  # for loads without Redis
        # Covers the ledger, the local tier and the lease. Reentrant, because a finaliser may use the cache.
        self.lock = threading.RLock()
        self.ledger = Ledger()
        self.reader = Reader(self, gate)
        self.flights = Flights(self)
        self.backlog = Backlog()
        self.bells: dict[str, Signal] = {}  # rung from other processes, through the follower
        self.on_queued: Callable[[], object] = tuple  # sees to it that something will deliver the backlog
        self.hiding = frozenset[str]()  # the prefixes that we know to have hidden names
        self._warned: set[str] = set()

    def learn_hiding(self, prefixes: Iterable[str]) -> None:
        with self.lock:
            self.hiding = self.hiding.union(prefixes)

    def fail(self, call: Call, error: RedisError) -> None:
        """Take a call off Redis. Outages are logged where they are detected; refusals are logged here."""
        call.cut_off |= isinstance(error, TimedOut)
        call.function.missed = False  # a full Redis refuses the claim, but would answer a read
        if call.offline:
            return
        call.offline = True
        if isinstance(error, Refused) and error.code == "WRONGTYPE":
            call.function.counts.conflicts += 1
            self.warn_once(
                f"conflict {call.function.name}",
                f"A Redis key for {call.name!r} holds data that Seawall did not write. It is left alone and the call "
                "goes to the source. Delete the key, or use another namespace.",
            )
            return
        call.function.counts.redis_errors += 1
        if isinstance(error, Refused):
            self.warn_once(error.code, f"Redis refused a command, so calls go to the source: {error}")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(topic)
            log.warning("%s", message)
