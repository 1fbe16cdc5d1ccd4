"""Plays schedules, with every source of chance and time in Seawall replaced by the seed's."""

import contextlib
import inspect
import logging
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import seawall.bloom  # noqa: F401 (it is imported on first use, and its clock has to be replaced too)
from seawall._base.chance import chance as jitter
from seawall._base.steps import Signal
from seawall._core import ports
from seawall._core.flights import Flight, Flights
from seawall._core.ledger import Ledger
from seawall._core.reader import Reader
from seawall._core.stamps import CachedStamps
from seawall._redis import keys
from seawall._tiers.history import History
from seawall._tiers.host import Host
from seawall._tiers.local import Local
from seawall.bloom.filter import BloomGuard, Replica
from seawall.testing import RedisServer
from verify.explorer.schedule import Plan, Schedule, Violation
from verify.explorer.scheduler import Lock
from verify.explorer.shards import REDIS_CLOCK, Server
from verify.rules import IN_LUA, without
from verify.service import Service

_URLS = {"single": "redis://shard0.invalid", "cluster": "redis+cluster://shard0.invalid"}
_SHARED_BY_THREADS = (Ledger, Reader, Flights, Local, CachedStamps, Host, History, Replica, BloomGuard)
# In an aged schedule, holds and open changes last a second or less, and the marks remember only a few names.
_AGED_HOLD = 1.0
_AGED = (
    ("GENERATION = 120000", "GENERATION = 1200"),
    ("OPEN = 5000", "OPEN = 500"),
    ("since >= 400000", "since >= 3"),
)


@dataclass
class Outcome:
    plan: Plan
    counts: Counter
    trace: list
    failure: str | None

    def story(self):
        lines = [f"{at:.6f}  {who:<14} {' '.join(map(str, words))}" for at, who, words in self.trace]
        return "\n".join([str(self.plan), *lines, self.failure or "No promise was broken."])


class Explorer(logging.Handler):
    """It changes the whole process, which should do nothing else. Seeds replay under one `PYTHONHASHSEED`."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self._services = {}  # decorating takes longer than a schedule, so a service is reused with a new runtime
        self._schedule = self._numbers = None
        self._errors = []
        self._bytes = random.Random()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        enter = self._stack.enter_context
        self._server = enter(contextlib.closing(Server(enter(RedisServer()).port)))
        lua = "".join(path.read_text() for path in Path(keys.__file__).parent.glob("lua/*.lua"))
        for text, _ in (*_AGED, *IN_LUA.values()):
            assert lua.count(text) == 1, f"the scripts no longer have {text!r} in one place"
        modules = [module for name, module in sys.modules.items() if name.startswith("seawall.")]
        self._with_hold = [module for module in modules if getattr(module, "HOLD", None) is ports.HOLD]
        clock = SimpleNamespace(**vars(time))
        clock.monotonic, clock.time, clock.sleep = self._now, lambda: self._now() + REDIS_CLOCK, lambda _: None
        clock.perf_counter = clock.thread_time = self._now
        threads = SimpleNamespace(**vars(threading))
        threads.Lock = threads.RLock = lambda: Lock(lambda: self._schedule)
        threads.get_ident = lambda: id(self._schedule.scheduler.task)
        for module in modules:
            for real, stand_in in (time, clock), (threading, threads):
                if getattr(module, real.__name__, None) is real:
                    enter(patch.object(module, real.__name__, stand_in))
        for cls in _SHARED_BY_THREADS:
            for name, method in list(vars(cls).items()):
                if inspect.isfunction(method) and not inspect.isgeneratorfunction(method) and name[:2] != "__":
                    enter(patch.object(cls, name, self._preemptible(method)))
        enter(patch.object(os, "urandom", self._bytes.randbytes))
        for cls in Flight, Signal:  # or a set of them would be ordered by address
            enter(
                patch.object(
                    cls, "__hash__", lambda thing: self._numbers.setdefault(id(thing), (len(self._numbers), thing))[0]
                )
            )
        enter(patch.object(logging.getLogger("seawall"), "handlers", [self]))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def emit(self, record):
        self._errors.append(self.format(record))

    def play(self, seed, removed=None, **fixed):
        """`removed` is a rule to do without. `fixed` overrides parts of the seed's plan."""
        self._seed, self._numbers, self._errors = seed, {}, []
        if seed % 500 == 0:
            self._services.clear()  # each of their functions holds on to the last schedule that called it
        jitter.seed(seed)
        chance = random.Random(seed)
        plan = replace(Plan.draw(chance), **fixed)
        self._schedule = schedule = Schedule(plan, chance, self._server, self._service_for)
        self._server.edits = (*(_AGED if plan.is_aged else ()), *([IN_LUA[removed]] if removed in IN_LUA else ()))
        try:
            with contextlib.ExitStack() as stack, without(removed):
                host = stack.enter_context(tempfile.TemporaryDirectory())
                stack.enter_context(patch.dict(os.environ, SEAWALL_HOST_DIR=host))
                for module in self._with_hold if plan.is_aged else ():
                    stack.enter_context(patch.object(module, "HOLD", _AGED_HOLD))
                schedule.play()
        except Violation as violation:
            self._errors.append(
                "".join(traceback.format_exception(violation)) if violation.__cause__ else str(violation)
            )
        except Exception:
            self._errors.append(traceback.format_exc())
        return Outcome(schedule.plan, schedule.counts, schedule.scheduler.trace, "\n".join(self._errors) or None)

    def _preemptible(self, method):
        def wrapper(*args, **kwargs):
            result = method(*args, **kwargs)
            self._schedule.may_preempt(f"the end of {method.__qualname__}")
            return result

        return wrapper

    def _now(self):
        return self._schedule.scheduler.now

    def _service_for(self, number, topology, options):
        key = number, topology, *options.values()
        if key not in self._services:
            self._services[key] = Service(_URLS[topology], **options)
        self._bytes.seed(f"{self._seed} {number}")  # making a service may have drawn some
        return self._services[key]
