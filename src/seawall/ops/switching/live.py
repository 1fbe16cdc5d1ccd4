"""The switches as one process knows them, and how a change reaches every process.

A change is stored, and then broadcast with all the switches in it. A process applies a broadcast before it acknowledges
it, and reads the stored switches whenever it renews its lease, so a change is confirmed as an invalidation is.
"""

from __future__ import annotations

import math
import os
from typing import cast

from seawall.errors import ConfigError, SeawallError
from seawall.ext import Receipt
from seawall.ext.broadcasts import Channel, StoredSwitches
from seawall.ext.toolkit import Steps, log
from seawall.ops.observing.reporter import Reporter
from seawall.ops.switching.edits import Edit
from seawall.ops.switching.switches import MODES, Mode, Route, Switches, unpack

MOST_BYTES = 64 * 1024  # they travel with every renewal of every lease


class LiveSwitches:
    """`current` is replaced whole, under the cache's lock, and never changed in place."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._process, self._inspector = reporter.process, reporter.inspector
        self.override = reporter.override
        self.current = Switches()
        self.stored = StoredSwitches(self._process)
        self._channel = Channel(self._process, "=")
        self._data = b""
        self._redis_is_behind = False
        self._reviewed = -math.inf  # when the wrappers were last reviewed
        self.stored.on_read(self._on_read)
        self._channel.listen(lambda text: self._apply(text.encode()), may_pause=True)

    def affect(self, function: str) -> bool:
        return self.override in ("off", "shadow") or self.current.affect(function, self._inspector.time())

    def route(self, function: str, name: str) -> Route:
        """With its `cutoff` on this process's clock."""
        route = self.current.route(function, name, self._inspector.time())
        route.cutoff -= self._inspector.clock_offset
        if self.override:
            route.mode, route.canary = self.override, None
        return route

    def change(self, edit: Edit, *, wait: bool = True) -> Steps[Receipt]:
        """`edit` changes the switches in place and says what it did, or None. Raises `RedisError`."""
        self._process.start()
        yield from self._process.catch_up()
        while True:
            stored = yield from self.stored.read()
            switches, now = unpack(stored), self._inspector.time()
            if switches.revision < self.current.revision:
                switches = unpack(self._data)
            switches.rehearsals = [rehearsal for rehearsal in switches.rehearsals if rehearsal.until > now]
            if (text := edit(switches, now)) is None:
                return Receipt(confirmed=True, sent=True)
            # By the clock, so that a change made after Redis has lost the switches still outranks them.
            switches.revision = max(switches.revision + 1, int(now * 1000))
            if len(data := switches.pack()) > MOST_BYTES:
                raise ConfigError('Too many functions have switches of their own. Set some back to "default".')
            if (yield from self.stored.swap(stored, data)):
                break
        log.info("%s", text)
        self._reporter.add_event("switch", text)
        return (yield from self._channel.send(data.decode(), wait=wait))

    def maintain(self) -> Steps[None]:
        now = self._inspector.time()
        if any(self._reviewed < rehearsal.until <= now for rehearsal in self.current.rehearsals):
            self._review()
        if self._redis_is_behind:
            # A flush or a failover must not turn a cache back on for the workers that start next.
            self._redis_is_behind, data, revision = False, self._data, self.current.revision
            stored = yield from self.stored.read()
            if not stored or _revision(stored) < revision:
                yield from self.stored.swap(stored, data)

    def _on_read(self, data: bytes) -> None:
        if data != self._data:
            self._redis_is_behind = not self._apply(data)

    def _apply(self, data: bytes) -> bool:
        """False if these switches are older than ours."""
        try:
            switches = unpack(data)
        except SeawallError as error:
            self._process.warn_once("switches", f"{error} This process keeps those that it had.")
            return True
        if switches.revision <= self.current.revision:
            return switches.revision == self.current.revision
        self.current, self._data = switches, data
        self._review()
        return True

    def _review(self) -> None:
        self._reviewed = self._inspector.time()
        self._process.review_wrappers()


def _revision(data: bytes) -> float:
    try:
        return unpack(data).revision
    except SeawallError:
        return math.inf


def mode_override() -> Mode | None:
    mode = os.environ.get("SEAWALL_MODE", "").strip().lower()
    if mode and mode not in MODES:
        raise ConfigError(f"SEAWALL_MODE={mode!r} must be on, shadow or off, or empty.")
    return cast(Mode, mode) or None
