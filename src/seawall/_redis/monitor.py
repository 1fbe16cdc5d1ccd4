"""The topology monitor: finds the primaries, learns whether any has lost writes, and only then lets calls through."""

from __future__ import annotations

import time
from collections.abc import Callable

from seawall._base.chance import backoff
from seawall._base.log import log
from seawall._base.steps import Signal, Steps, Wait
from seawall._redis.epochs import Epochs
from seawall._redis.layouts import Finder, Layout, Primary
from seawall._redis.nodes import INFO, Node, identity, pack, parse_info
from seawall._redis.purge import Doubt, Outcome, Purger
from seawall._redis.router import SLOTS, Router, slot_of
from seawall._redis.url import Address, show
from seawall.errors import Refused, Unreachable

# A deposed primary gives no sign, so these have to be asked.
_PERIODS = {"single": 3600.0, "sentinel": 0.25, "cluster": 0.5}
# An idle process stops asking, once it has no recent invalidation that a failover would make it send again.
_IDLE = 16.0
# How long a process that is about to end waits for a purge, so that it can deliver its invalidations.
_LAST_WAIT = 3.0
# Refused like any write while the server is loading, cannot save, or is a replica.
_WRITABLE = pack(("EVAL", "#!lua flags=allow-oom\nreturn 1", 0))


class TopologyMonitor:
    def __init__(self, router: Router, epochs: Epochs, report: Callable[[bytes, bool], None]) -> None:
        self._router = router
        self._epochs = epochs
        # Is told the epoch, or none if the process must drop what it holds, and whether a primary was replaced.
        self._report = report
        self._finder = Finder(router.endpoint)
        self._layout: Layout | None = None
        self._purger = Purger(self._finder, epochs.keys)
        self._outcome: Outcome | None = None  # of our purge, until the roster has it
        self._purged: set[tuple[str, str]] = set()
        self._doubts: list[Doubt] = []
        self._in_use: set[Address] = set()  # the primaries with slots that the last refresh let calls through to

    def watch(self, closing: Signal) -> Steps[None]:
        router, failures, used = self._router, 0, time.monotonic()
        while not closing.fired:
            is_wanted, done = router.begin_refresh()
            try:
                try:
                    whole = yield from self._refresh(thorough=is_wanted or failures > 0)
                finally:
                    router.set_dormant(False)
                    done.fire()
                if (yield from self._purge()):
                    failures = 0
                    continue
            except Exception:
                log.exception("Seawall failed to find the primaries.")
                whole = False
            failures = 0 if whole else failures + 1
            pause = _PERIODS[router.endpoint.topology] if whole else backoff(failures, 0.025, 0.25)
            used = time.monotonic() if router.take_use() or not whole else used
            if time.monotonic() > used + _IDLE and pause < _PERIODS["single"]:
                router.set_dormant(True)
                pause = _PERIODS["single"]
            yield Wait([router.refresh_wanted, closing], time.monotonic() + pause)

    def refresh(self, *, thorough: bool) -> Steps[None]:
        """In place of `watch`, for a process that is about to end."""
        deadline = time.monotonic() + _LAST_WAIT
        yield from self._refresh(thorough=thorough)
        while self._doubts and time.monotonic() < deadline:
            if not (yield from self._purge()):
                yield Wait([], time.monotonic() + 0.05)
            yield from self._refresh(thorough=False)

    def _purge(self) -> Steps[bool]:
        """Take a short turn at a purge, if one is needed. True if there is more to do at once."""
        for doubt in self._doubts:
            progress = yield from self._purger.take_turn(doubt)
            if isinstance(progress, Outcome):
                self._outcome = progress
            if progress:
                return True
        return False

    def _refresh(self, *, thorough: bool) -> Steps[bool]:
        """True if every key has a primary that answers."""
        router = self._router
        is_purging, self._doubts = bool(self._doubts), []
        if thorough:
            self._finder.reconnect()
        try:
            layout = yield from self._finder.find()
            if thorough or is_purging or layout != self._layout:
                yield from self._inspect(layout)
        except Unreachable as failure:
            for node in [router.nowhere, *router.nodes.values()]:
                router.take_out(node, failure)
        return router.review()

    def _inspect(self, layout: Layout) -> Steps[None]:
        primaries = list(layout.primaries)
        found: dict[Primary, dict[str, str] | None] = {}
        failures: dict[Primary, Unreachable] = {}
        outcome = yield from self._finder.ask([primary.address for primary in primaries], [INFO])
        for primary, (reply,) in zip(primaries, outcome, strict=True):
            found[primary] = info = parse_info(reply)
            if failure := reply if isinstance(reply, Unreachable) else self._objection(primary, info):
                found[primary], failures[primary] = None, failure
        if answering := [primary for primary in primaries if primary not in failures]:
            outcome = yield from self._finder.ask([primary.address for primary in answering], [_WRITABLE])
            for primary, (reply,) in zip(answering, outcome, strict=True):
                if isinstance(reply, Unreachable):
                    found[primary], failures[primary] = None, reply
        slot = slot_of(self._epochs.keys.state)
        home = next((p for p in primaries if any(slot in slots for slots in p.slots)), None)
        if home is None or home in failures:
            raise failures[home] if home else Unreachable("no primary of the Cluster serves the namespace's home slot")
        if not self._router.is_sharded:
            yield from self._look_for_shards(home.address)
        verified = yield from self._epochs.verify_epoch(self._finder, home, found, layout.replicas, self._outcome)
        self._outcome = None
        for primary, member in verified.members.items():
            if member.purge:
                self._doubts.append(Doubt(primary.address, member, home.address, primaries))
                reason = f"{show(primary.address)} may have lost deletes, so its cached values are being removed"
                found[primary], failures[primary] = None, Unreachable(reason)
        before = {primary.address for primary in self._layout.primaries if primary.slots} if self._layout else set()
        owners = {primary.address for primary in primaries if primary.slots}
        in_use = owners - {primary.address for primary in failures}
        # If a whole purge has passed while we used a primary that is now gone, we may have read from it what others
        # had deleted from its successor. A dormant process has read nothing.
        is_late = self._in_use - in_use and verified.purged - self._purged and not self._router.is_dormant
        if is_late:
            yield from self._epochs.disown_reads(self._finder, home)
        self._report(b"" if is_late else verified.epoch, not before <= owners)
        self._publish(found, failures)
        self._layout, self._in_use, self._purged = layout, in_use, verified.purged

    def _look_for_shards(self, address: Address) -> Steps[None]:
        """Redis Enterprise and its kin say that they are one server, and refuse a script whose keys span slots."""
        keys = self._epochs.keys
        try:
            yield from self._finder.call(address, [pack(("EVAL", "return 1", 2, keys.state, keys.names))])
        except Refused as error:
            if error.code == "CROSSSLOT":
                self._router.note_sharded()

    def _objection(self, primary: Primary, info: dict[str, str]) -> Unreachable | None:
        place, version = show(primary.address), info.get("redis_version", "0")
        mode = info.get("redis_mode") or info.get("server_mode")
        if mode == "sentinel":
            return Unreachable(f"{place} is a Sentinel. Write redis+sentinel://{place}/SERVICE")
        if mode == "cluster" and self._router.endpoint.topology != "cluster":
            return Unreachable(f"{place} is part of a Cluster. Write redis+cluster://{place}")
        if not (major := version.partition(".")[0]).isdigit() or int(major) < 7:
            return Unreachable(f"{place} runs Redis {version}, and Seawall needs Redis 7 or later, or Valkey")
        if info.get("role") != "master":
            return Unreachable(f"{place} is a replica, and Seawall needs the primary")
        return None

    def _publish(self, found: dict[Primary, dict[str, str] | None], failures: dict[Primary, Unreachable]) -> None:
        router, endpoint = self._router, self._router.endpoint
        nodes, slots = {}, [router.nowhere] * SLOTS
        for primary, info in found.items():
            node = router.nodes.get(primary.address) or Node(endpoint, primary.address, endpoint.login)
            nodes[primary.address] = node
            for owned in primary.slots:
                slots[owned.start : owned.stop] = [node] * len(owned)
            if info is None:
                if primary.slots:
                    router.take_out(node, failures[primary])
                continue
            router.put_back(node, identity(info))
        router.set_layout(nodes, slots)
