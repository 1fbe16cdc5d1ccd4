"""A process that reads, writes and records. It forks for each line on its input, and ends when that closes."""

import asyncio
import contextvars
import dataclasses
import itertools
import logging
import math
import os
import pkgutil
import random
import signal
import socket
import sys
import threading
import time
import traceback
from time import monotonic

import msgspec

from verify.history.records import FLOOD, IDS, Failure, Hello, History, Load, Outage, Reads, Shared, Stall, Tally, Write
from verify.rules import without
from verify.service import READS, Damaged, Service, finish, row_of

BEAT = 0.05
_STALL = 0.25
_WINDOW, _NEW_ID_EVERY = 4, 1.5  # all processes move on to a new id together, and miss it together
_FLOOD_SIZE = 40
_KEYS_A_BURST = 8
_MADE_UP, _REPEATING = 2.0, 0.05  # seconds, at most
_asked = contextvars.ContextVar("asked", default=0.0)


class Role(msgspec.Struct):
    folder: str
    url: str
    started: float
    slot: int
    writers: int  # the slots below this one write
    subject: str | None  # "module:Class" of another cache behind the interface of `Service`
    reads: list[str]
    rate: float  # reads a second, for each caller
    blocking: bool
    options: dict
    detours: dict[int, int]  # the port of the proxy in front of each server
    without: str | None


class Worker(logging.Handler):
    """It is the service's source, and listens to its log."""

    last_load = 0.0

    def __init__(self, role):
        super().__init__(logging.WARNING)
        self.role = role
        self.shared = Shared(role.folder)
        if role.subject is not None:
            self.service = pkgutil.resolve_name(role.subject)(role.url)
        else:
            self.service = Service(role.url, blocking=role.blocking, brief_ttl="600ms", **role.options)
        self.service.source = self
        self._begin()

    def _begin(self):
        self.history, self.is_out = History(self.role.folder), False
        self.history.add(Hello(self.role.slot, self.role.options.get("outage_ttl", 1.0)))

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            self.history.add(Failure(self.format(record)))
        elif (is_over := "answers again" in record.msg) or "is unreachable" in record.msg:
            self.is_out = not is_over
            self.history.add(Outage(monotonic(), is_over))

    async def read(self, kind, id):
        began, version = monotonic(), self.shared.version(kind, id)
        await self._sleep(0.03 if id >= FLOOD or random.random() < 0.1 else random.uniform(0, 0.002))
        ended = self.last_load = monotonic()
        self.history.add(Load(began, ended, kind, id, _asked.get()))
        return row_of(kind, id), version, ended

    def users(self):
        return [id for id in range(IDS) if self.shared.version("user", id)]

    def is_flaky(self):
        return random.random() < 0.1

    def serve(self):
        jobs = [self._call_until(float("inf")) for _ in range(2)]
        if self.role.slot < self.role.writers:
            jobs.append(self._write())
        if not self.role.blocking:
            jobs = [self._together(self._flood(), *jobs)]
        for job in jobs:
            threading.Thread(target=self._run, args=(job,), daemon=True).start()
        threading.Thread(target=self._beat, args=(self.shared.healthy_beats,), daemon=True).start()
        threading.excepthook = lambda end: self.history.add(Failure("".join(traceback.format_exception(end.exc_value))))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while os.read(0, 1):
            if os.fork() == 0:
                self._be_child()
        os._exit(0)

    def _be_child(self):
        try:
            self._begin()
            threading.Thread(target=self._beat, args=({self.role.slot: 0},), daemon=True).start()
            self._run(self._call_until(monotonic() + 1.5))
            if random.random() < 0.5:
                self.service.cache.close()
        finally:
            os._exit(0)

    def _run(self, job):
        try:
            (finish if self.role.blocking else asyncio.run)(job)
        except BaseException:
            self.history.add(Failure(traceback.format_exc()))

    async def _together(self, *jobs):
        await asyncio.gather(*jobs)

    async def _sleep(self, seconds):
        if self.role.blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    def _ids(self):
        first = int((monotonic() - self.role.started) / _NEW_ID_EVERY)
        return range(first, first + _WINDOW)

    async def _call_until(self, end):
        """A caller that was held up makes up for it, so a run has much the same size on a busy machine."""
        names, last = self.role.reads, monotonic()
        weights = [0.1 if name == "fragile" else 1 for name in names]  # an error is never cached, so each call loads
        while (now := monotonic()) < end:
            times, last = math.ceil(self.role.rate * min(now - last, _MADE_UP) / _KEYS_A_BURST), now
            for name in random.choices(names, weights, k=_KEYS_A_BURST):
                await self._call(name, random.choice(self._ids()), times)
            await self._sleep(random.uniform(0, 0.06))

    async def _call(self, name, id, times):
        """Repeats that turn out to be slow, as in an outage, are cut short."""
        read, done = self.service.reads[name], []
        _asked.set(monotonic())
        for _ in range(times):
            began = monotonic()
            if done and began > done[0][1] + _REPEATING:
                break
            try:
                seen = await read(id)
            except Damaged as error:
                seen = error.args[0]
            except Exception:
                self.history.add(Failure(traceback.format_exc()))
                break
            done.append((began, monotonic(), name, id, seen))
        self.history.add(Reads(done))

    async def _flood(self):
        ids = itertools.count(FLOOD * os.getpid())
        while True:
            if self.shared.flooding[0]:
                await asyncio.gather(*(self._call("item", next(ids), 1) for _ in range(_FLOOD_SIZE)))
            await asyncio.sleep(0.25)

    async def _write(self):
        role, kinds = self.role, sorted({kind for name in self.role.reads for kind in READS[name]})
        while True:
            await self._sleep(random.uniform(0, 0.25))
            rows = [(kind, id) for kind in kinds for id in self._ids()]
            rows = {self.shared.place(*row): row for row in rows}
            kind, id = random.choice([row for place, row in rows.items() if place % role.writers == role.slot])
            luck = random.uniform(0, 0.15) if len(kinds) > 1 and random.random() < 0.02 else random.uniform(0.15, 1)
            began, version = monotonic(), self.shared.commit(kind, id)
            confirmed = bool(await self.service.invalidate(kind, id, luck))
            self.history.add(Write(began, monotonic(), row_of(kind, id), version, confirmed, luck < 0.15))

    def _beat(self, healthy_beats):
        last, cache = monotonic(), getattr(self.service, "cache", None)
        for beat in itertools.count():
            time.sleep(BEAT)
            before, last = last, monotonic()
            if last - before > _STALL:
                self.history.add(Stall(before, last))
            if not self.is_out and not (cache and cache._runtime_ref.live().engine.backlog.names):
                healthy_beats[self.role.slot] += 1
            if cache and beat % 10 == 0:
                counts = dataclasses.asdict(cache.stats().total)
                self.history.add(Tally({name: count for name, count in counts.items() if type(count) is int}))


def take_detours(detours):
    """Sentinel and Cluster tell clients where the servers are, so the proxies cannot be put in the URL."""
    connect = socket.socket.connect
    socket.socket.connect = lambda self, place: connect(self, (place[0], detours.get(place[1], place[1])))


if __name__ == "__main__":
    role = msgspec.json.decode(sys.argv[1], type=Role)
    os.environ["SEAWALL_HOST_DIR"] = role.folder
    take_detours(role.detours)
    worker = Worker(role)
    logging.getLogger("seawall").addHandler(worker)
    with without(role.without):
        worker.serve()
