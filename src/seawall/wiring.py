"""Puts a cache together for one process, starts its threads on first use, and takes it down again."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from seawall.core.calls import Function
from seawall.core.engine import Engine, Settings, log
from seawall.core.errors import RedisError
from seawall.core.fills import tend_leases
from seawall.core.invalidation import deliver_backlog, queue
from seawall.core.policy import chance
from seawall.core.steps import Signal, Steps, or_else
from seawall.guards.limit import LoadLimit
from seawall.ops.attach import attach
from seawall.runtime import workers
from seawall.runtime.aio import AsyncDriver
from seawall.runtime.blocking import BlockingDriver
from seawall.runtime.forks import ALIVE, new_gate
from seawall.runtime.owed import Owed
from seawall.runtime.router import Router
from seawall.runtime.scout import Scout
from seawall.runtime.url import Endpoint
from seawall.tiers.epochs import Epochs
from seawall.tiers.host import Host
from seawall.tiers.local import Local
from seawall.tiers.redis import RedisTier
from seawall.tiers.solitary import Solitary

T = TypeVar("T")

LOADS_WITHOUT_REDIS = 16
DEFAULT_MEMORY = 64 * 1024 * 1024

_all: weakref.WeakSet[Wiring] = weakref.WeakSet()
# A child never frees what it inherited: closing a transport would take the parent's socket off the shared epoll.
_inherited: list[Wiring] = []


class Wiring:
    """All that belongs to one cache in one process. Building it does no I/O and starts nothing."""

    def __init__(self, settings: Settings, endpoint: Endpoint, now: Callable[[], float] = time.monotonic) -> None:
        self.endpoint = endpoint
        self.gate = new_gate()
        # Without Redis, as in a sandbox, the local tier has to hold what Redis would.
        self.local = Local(settings.local_memory or (DEFAULT_MEMORY if endpoint.topology == "memory" else 0))
        self.engine = engine = Engine(settings, now, self.gate, self.local, LoadLimit(LOADS_WITHOUT_REDIS))
        self.blocking = BlockingDriver(now, self.gate)
        self.aio = AsyncDriver(now, self.gate)
        self.functions: list[Function] = []
        self.chores: list[workers.Chore] = [lambda: deliver_backlog(engine), lambda: tend_leases(engine)]
        self.farewells: list[workers.Chore] = []  # run once, as the cache closes
        self.closing = Signal()
        self.redis: RedisTier | None = None
        self.scout: Scout | None = None
        if endpoint.topology == "memory":
            engine.shared = Solitary(engine)
        else:
            engine.shared = self.redis = RedisTier(engine, Router(endpoint, self.start))
            if settings.host_memory:
                engine.host, engine.reader.holds = Host(engine, self.redis, settings.host_memory), True
            self.scout = Scout(self.redis.router, Epochs(self.redis.keys), self._surveyed)
        self._pid = os.getpid()
        self._threads: list[threading.Thread] = []
        self._parts: dict[object, Any] = {}
        self._successor: dict[None, Wiring] = {}
        self._started = False
        self._roles: dict[str, object] = {}
        self._keeper: threading.Thread | None = None
        self.on_function: list[Callable[[Function], None]] = []  # told of each function, before its first call
        engine.on_queued = self._see_delivered
        attach(self)
        _all.add(self)

    def part(self, owner: object, build: Callable[[Wiring], T]) -> T:
        """State that `owner` keeps per process. It is built once, and anew after a fork or a close."""
        if owner not in self._parts:
            with self.engine.lock:
                if owner not in self._parts:
                    self._parts[owner] = build(self)
        return self._parts[owner]  # type: ignore[no-any-return]

    def successor(self) -> Wiring:
        """The wiring to use now that this one is closed, or is the parent's. It takes no lock, as one may be held."""
        fresh = Wiring(self.engine.settings, self.endpoint, self.engine.now)
        if self._pid == os.getpid():
            fresh.engine.backlog = self.engine.backlog
        else:
            _inherited.append(self)
            chance.seed()  # or all workers would refresh and retry in step
        return self._successor.setdefault(None, fresh)

    def start(self) -> None:
        with self.engine.lock:
            if self._started or self.closing.fired or not self.gate[ALIVE]:
                return
            self._started = True  # first: under gevent, starting a thread may let other greenlets in here
            try:
                self._start_once("keeper", self._keep)
                if (scout := self.scout) is not None:
                    self._start_once("follower", lambda: workers.follow(self.engine, self.closing))
                    self._start_once("scout", lambda: scout.watch(self.closing))  # last: calls ask until it runs
            except BaseException as error:
                if type(error) is not RuntimeError:
                    self._started = False
                    raise
                # The interpreter is exiting, and starts no more threads.
                if self.scout is not None and len(self._threads) < 2:
                    self.blocking.run(self.scout.survey(thorough=True))
                    self.closing.fire()
                return
        for starter in self.engine.settings.starters:
            starter(self)
        if (multiprocessing := sys.modules.get("multiprocessing.util")) is not None:
            # Its children skip `atexit`.
            multiprocessing.Finalize(self, _close, args=(weakref.ref(self),), exitpriority=0)

    def _start_once(self, role: str, job: Callable[[], Steps[None]]) -> None:
        """An interrupted start may or may not have made its thread, so of two for one role the second ends at once."""

        def alone() -> Steps[None]:
            if self._roles.setdefault(role, alone) is alone:
                yield from job()

        thread = self.blocking.spawn(alone(), role)
        if role == "keeper":
            self._keeper = self._keeper or thread
        else:
            self._threads.append(thread)

    def spawn(self, job: Steps[None], role: str) -> None:
        """Run a job on a thread of its own. It must end once `closing` has fired."""
        self.start()
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            self._threads.append(self.blocking.spawn(job, role))

    def owing(self, names: Sequence[str], job: Steps[T], called: str) -> Coroutine[Any, Any, T]:
        """A coroutine for a job that invalidates `names`. If it is dropped before it runs, they are queued.

        The write is committed by then, so neither a forgotten `await` nor an early `cancel` may lose them.
        """
        if names:
            job = or_else(job, lambda: queue(self.engine, names))
        pending = self.aio.run(job)
        pending.__qualname__ = called  # type: ignore[attr-defined]  # for Python's warning of a forgotten await
        return Owed(pending, job) if names else pending

    def close(self, *, wait: bool = True) -> None:
        """The keeper does the work, so that a finaliser can ask for it from any thread and at any moment."""
        if not self.gate[ALIVE]:
            for successor in list(self._successor.values()):
                successor.close(wait=wait)
            return
        self.closing.fire()
        if self._keeper is None:
            self._retire()
        # A signal's handler may have interrupted this thread while it holds the lock, which the keeper needs.
        elif wait and self._keeper is not threading.current_thread() and not self.engine.lock._is_owned():  # type: ignore[attr-defined]
            self._keeper.join()

    def _see_delivered(self) -> None:
        """What is queued after a close passes to the successor, which has to run to deliver it."""
        wiring = self
        while not wiring.gate[ALIVE] and self._pid == os.getpid():
            wiring = wiring.successor()
        wiring.start()

    def _keep(self) -> Steps[None]:
        engine, given_up = self.engine, None
        yield from workers.keep(engine, self.chores, self.closing)
        try:
            engine.reader.holds = False
            engine.reader.surrender()
            if self.redis is not None:
                self.redis.router.closing = True
            self._end_threads(0.1)
            with contextlib.suppress(RedisError):
                if engine.backlog.names and self.scout is not None:
                    yield from self.scout.survey(thorough=True)
                yield from deliver_backlog(engine)
                if engine.reader.epoch:
                    yield from engine.shared.leave()
                    for farewell in self.farewells:
                        yield from farewell()
            if given_up := engine.backlog.names.copy():
                log.error(
                    "%d invalidations never reached Redis, so old values may be served.", len(engine.backlog.names)
                )
        finally:
            self._retire()
            self._end_threads(min(self.endpoint.timeout, 1.0))
            self.blocking.close()
        if engine.backlog.names not in ({}, given_up):  # more came while we were closing
            self._see_delivered()

    def _end_threads(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                self.blocking.interrupt()  # each time, as it may have been just about to listen
                thread.join(0.005)

    def _retire(self) -> None:
        self.engine.reader.surrender()
        self.gate[ALIVE] = 0.0
        self.aio.close()
        self.engine.host = None  # which closes its file

    def _surveyed(self, epoch: bytes, replaced: bool) -> None:
        engine = self.engine
        with engine.lock:
            if engine.reader.epoch not in (b"", epoch):
                engine.reader.restart()
            if replaced:
                engine.backlog.repeat_recent(engine.now())


class Holder:
    """A cache's present wiring. It is apart from the `Cache`, so that it can be closed once that is collected."""

    def __init__(self, settings: Settings, endpoint: Endpoint) -> None:
        self.settings = settings
        self.endpoint = endpoint
        self.wiring = Wiring(settings, endpoint)
        holders.add(self)
        for adopt in adopters[-1:]:
            adopt(self)

    def live(self) -> Wiring:
        wiring = self.wiring
        while not wiring.gate[ALIVE]:
            wiring = self.wiring = wiring.successor()
        return wiring

    def abandon(self) -> None:
        self.wiring.close(wait=False)


# How `seawall.testing` reaches the caches that exist, and those that are made during a test.
holders: weakref.WeakSet[Holder] = weakref.WeakSet()
adopters: list[Callable[[Holder], None]] = []


def _close(reference: weakref.ref[Wiring]) -> None:
    if (wiring := reference()) is not None:
        wiring.close()


@atexit.register
def _close_all() -> None:
    wirings = list(_all)
    for wait in (False, True):  # all at once, in case each has to wait for a timeout
        for wiring in wirings:
            wiring.close(wait=wait)


def _after_fork() -> None:
    """A child that was forked inside a loader finishes that call with its parent's engine, whose lock may be held.

    Under gevent it also has its parent's greenlets, which must not read the parent's replies.
    """
    for wiring in list(_all):
        wiring.engine.lock = threading.RLock()
        wiring.blocking.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
