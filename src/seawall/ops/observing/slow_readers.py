"""Finding out which process a slow confirmation is waiting for."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from typing import TYPE_CHECKING

from seawall.core.engine import log
from seawall.core.errors import RedisError
from seawall.core.ports import Ticket
from seawall.core.steps import Signal, Steps, Wait
from seawall.ops.observing.reports import Event
from seawall.ops.store import RedisStore
from seawall.runtime.nodes import pack

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher

_LOOKS = (0.015, 0.1, 0.5)  # seconds into the wait
_GAP = 0.5  # between the waits that look, so that a busy writer adds little work
_LOGGED_FROM = 0.25
_LOG_GAP = 60.0


class SlowReaders:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._engine = watcher.engine
        self._found: deque[tuple[list[str], float, float]] = deque(maxlen=10)
        self._next_look = dict.fromkeys(_LOOKS, -math.inf)
        self._next_log = -math.inf

    def wait(self, ticket: Ticket, bell: Signal, until: float) -> Steps[None]:
        now, store = self._engine.now, self._watcher.store
        started = now()
        behind: list[str] = []
        for look in _LOOKS:
            yield Wait([bell], min(started + look, until))
            if bell.fired or now() >= until or not isinstance(store, RedisStore):
                break
            if now() >= self._next_look[look]:
                self._next_look[look] = now() + _GAP
                with contextlib.suppress(RedisError):
                    below = ("-inf", f"({ticket.position}", "BYSCORE", "LIMIT", 0, 4)
                    (ids,) = yield from store.send(pack(("ZRANGE", store.redis.keys.readers, *below)))
                    behind = [id.decode(errors="replace") for id in ids if id != store.redis.id] or behind
        if not bell.fired:
            yield Wait([bell], until)
        if behind:
            self._found.append((behind, now() - started, self._watcher.time()))

    def chore(self) -> Steps[None]:
        store = self._watcher.store
        while self._found and isinstance(store, RedisStore):
            ids, seconds, time = self._found.popleft()
            labels = {process.id: process.label for process in (yield from store.processes(ids))}
            for id in ids:
                label = labels.get(id, f"the reader {id}")
                text = f"A confirmation waited {seconds * 1000:.0f} ms for {label}, which is busy, paused or dead."
                self._watcher.reporter.tell(Event("straggler", time, label, text, seconds=seconds))
                if seconds >= _LOGGED_FROM and self._engine.now() >= self._next_log:
                    self._next_log = self._engine.now() + _LOG_GAP
                    log.info("%s", text)
