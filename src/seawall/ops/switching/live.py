"""The switches as one process knows them, and how a change reaches every process.

A change is stored, and then logged as a notice that holds all the switches. A reader applies that before it
acknowledges it, and gets the stored switches with each lease, so a change is confirmed as an invalidation is.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from seawall.core.calls import Function
from seawall.core.engine import log
from seawall.core.errors import ConfigError, SeawallError
from seawall.core.invalidation import Receipt, invalidate
from seawall.core.names import NOTICE
from seawall.core.ports import READER_LEASE
from seawall.core.steps import Steps
from seawall.ops.observing.reports import Event
from seawall.ops.switching.switches import MODES, Mode, Route, Switches, unpack

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher

SWITCHES = NOTICE + "="
MOST_BYTES = 64 * 1024  # they travel with every renewal of every lease


class LiveSwitches:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._engine = watcher.engine
        self.current = Switches()
        self.override = _override()
        self.known_until = -math.inf  # a process that takes no lease asks again after this time
        self._data = b""
        self._lost = False
        self._next_end = math.inf

    def route(self, function: Function, name: str) -> Route:
        """With its `cutoff` on this process's clock."""
        route = self.current.route(function.name[1:], name, self._watcher.time())
        route.cutoff -= self._engine.reader.clock_offset
        if self.override:
            route.mode, route.canary = self.override, None
        return route

    def heard(self, switches: bytes, sent: float) -> None:
        self.known_until = max(self.known_until, sent + READER_LEASE)
        if switches != self._data and self._watcher.wiring.redis is not None:
            self._lost = not self.take(switches)

    def take(self, data: bytes) -> bool:
        """Apply these switches, and return False if they are older than ours. Call it under the lock."""
        try:
            switches = unpack(data)
        except SeawallError as error:
            self._engine.warn_once("switches", f"{error} This process keeps those that it had.")
            return True
        if switches.revision <= self.current.revision:
            return switches.revision == self.current.revision
        before, self.current, self._data = self.current, switches, data
        for function in self._watcher.wiring.functions:
            self.review(function)
            if function.is_steered and _concerning(before, function) != _concerning(switches, function):
                function.index.clear()  # its entries come back on their next hit, if their route allows
        now = self._watcher.time()
        self._next_end = min((r.until for r in switches.rehearsals if r.until > now), default=math.inf)
        return True

    def review(self, function: Function) -> None:
        touched = self.current.touch(function.name[1:], self._watcher.time())
        function.is_steered = touched or self.override in ("off", "shadow")

    def change(self, edit: Callable[[Switches, float], str | None], *, wait: bool = True) -> Steps[Receipt]:
        """`edit` changes the switches in place and says what it did, or None. Raises `RedisError`."""
        watcher = self._watcher
        watcher.wake()
        yield from self._engine.reader.catch_up()
        while True:
            stored = yield from watcher.store.switches()
            switches, now = unpack(stored), watcher.time()
            if switches.revision < self.current.revision:
                switches = unpack(self._data)
            switches.rehearsals = [rehearsal for rehearsal in switches.rehearsals if rehearsal.until > now]
            if (text := edit(switches, now)) is None:
                return Receipt(confirmed=True, sent=True)
            # By the clock, so that a change made after Redis has lost the switches still outranks them.
            switches.revision = max(switches.revision + 1, int(now * 1000))
            if len(data := switches.pack()) > MOST_BYTES:
                raise ConfigError('Too many functions have switches of their own. Set some back to "default".')
            if (yield from watcher.store.swap_switches(stored, data)):
                break
        log.info("%s", text)
        watcher.reporter.tell(Event("switch", now, watcher.reporter.label, text))
        return (yield from invalidate(self._engine, [SWITCHES + data.decode()], wait=wait))

    def chore(self) -> Steps[None]:
        watcher = self._watcher
        if (now := watcher.time()) >= self._next_end:
            with self._engine.lock:
                self._next_end = min((r.until for r in self.current.rehearsals if r.until > now), default=math.inf)
                for function in watcher.wiring.functions:
                    self.review(function)
        if self._lost:
            # A flush or a failover must not turn a cache back on for the workers that start next.
            self._lost, data, revision = False, self._data, self.current.revision
            stored = yield from watcher.store.switches()
            if not stored or _revision(stored) < revision:
                yield from watcher.store.swap_switches(stored, data)


def _revision(data: bytes) -> float:
    try:
        return unpack(data).revision
    except SeawallError:
        return math.inf


def _concerning(switches: Switches, function: Function) -> object:
    scopes = ("", function.name[1:])
    rehearsals = [rehearsal for rehearsal in switches.rehearsals if rehearsal.function in scopes]
    return [(switches.rules.get(scope), switches.canaries.get(scope)) for scope in scopes], rehearsals


def _override() -> Mode | None:
    mode = os.environ.get("SEAWALL_MODE", "").strip().lower()
    if mode and mode not in MODES:
        raise ConfigError(f"SEAWALL_MODE={mode!r} must be on, shadow or off, or empty.")
    return cast(Mode, mode) or None
