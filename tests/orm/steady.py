"""Takes the machine's speed out of these tests. Django's cases load it as a plugin."""

import contextlib
import math

import pytest

from seawall._base.steps import at_once
from seawall._core import invalidation
from seawall._core.notifications import Confirmation
from seawall.ops.agent import Agent
from seawall.orm import standing
from tests.support.staging import results, start
from verify.servers.rigs import eventually


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    monkeypatch.setattr(invalidation, "_LEAST_PATIENCE", 10.0)  # or a commit may go ahead with no open change
    monkeypatch.setattr(standing, "_IN_A_ROW", math.inf)  # or quick writes keep a table's first load from being stored
    monkeypatch.setattr(Agent, "_on_slow_load", lambda *_: None)  # or its warning stands in a log that should be empty


class Stuck:
    """A reader that acknowledges only when the test says so."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def begin(self):
        """Returns a list that gets each commit's confirmation, once the wait for that has turned out slow."""

        def expect(confirmation, leases, unsettled, now, plain=Confirmation.expect):
            plain(confirmation, {**leases, "stuck": 20} if not waits else leases, unsettled, now)

        def wait(confirmation, now, slow_from, until, plain=Confirmation.wait):
            if until > slow_from:
                waits.append(confirmation)
            return plain(confirmation, now, slow_from, until)

        waits = []
        self._monkeypatch.setattr(Confirmation, "expect", expect)
        self._monkeypatch.setattr(Confirmation, "wait", wait)
        return waits

    @contextlib.contextmanager
    def during(self, function, *args):
        """The block runs while the function's first commit waits for this reader."""
        waits, running = self.begin(), start(function, *args)
        eventually(lambda: waits or running.done())
        try:
            assert not running.done(), running.result()
            yield running
        finally:
            for each in waits[:1]:
                each.acknowledge("stuck")
            results([running])


@pytest.fixture
def stuck(monkeypatch):
    return Stuck(monkeypatch)


@pytest.fixture
def slow(monkeypatch):
    """Every wait for readers counts as slow."""
    monkeypatch.setattr(invalidation.Invalidation, "is_prompt", lambda _: at_once(False))
