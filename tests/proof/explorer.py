"""Plays schedules, with every source of chance and time in Seawall replaced by the seed's."""

import contextlib
import itertools
import logging
import os
import random
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import seawall.bloom  # noqa: F401 (it is imported on first use, and its clock has to be replaced too)
from seawall.core import policy
from seawall.core.flights import Flight
from seawall.testing import RedisServer
from tests.proof.schedule import Plan, Schedule, Violation
from tests.proof.service import Service
from tests.proof.shards import REDIS_CLOCK, Server

_URLS = {"single": "redis://shard0.invalid", "cluster": "redis+cluster://shard0.invalid"}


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
        self._services = {}  # decorating takes longer than a schedule, so a service is reused with a new wiring
        self._schedule = self._numbers = None
        self._errors = []
        self._bytes = random.Random()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        enter = self._stack.enter_context
        self._server = enter(contextlib.closing(Server(enter(RedisServer()).port)))
        clock = SimpleNamespace(**vars(time))
        clock.monotonic, clock.time, clock.sleep = self._now, lambda: self._now() + REDIS_CLOCK, lambda _: None
        for name, module in list(sys.modules.items()):
            if name.startswith("seawall.") and getattr(module, "time", None) is time:
                enter(patch.object(module, "time", clock))
        enter(patch.object(os, "urandom", self._bytes.randbytes))
        # Sets of flights would otherwise be ordered by address.
        enter(patch.object(Flight, "__hash__", lambda flight: vars(flight).setdefault("number", next(self._numbers))))
        enter(patch.object(logging.getLogger("seawall"), "handlers", [self]))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def emit(self, record):
        self._errors.append(self.format(record))

    def play(self, seed):
        self._seed, self._numbers, self._errors = seed, itertools.count(), []
        policy.chance.seed(seed)
        self._schedule = schedule = Schedule(random.Random(seed), self._server, self._service_for)
        try:
            schedule.play()
        except Violation as violation:
            self._errors.append(
                "".join(traceback.format_exception(violation)) if violation.__cause__ else str(violation)
            )
        except Exception:
            self._errors.append(traceback.format_exc())
        return Outcome(schedule.plan, schedule.counts, schedule.scheduler.trace, "\n".join(self._errors) or None)

    def _now(self):
        return self._schedule.scheduler.now

    def _service_for(self, number, topology, options):
        key = number, topology, *options.values()
        if key not in self._services:
            self._services[key] = Service(_URLS[topology], **options)
        self._bytes.seed(f"{self._seed} {number}")  # making a service may have drawn some
        return self._services[key]
