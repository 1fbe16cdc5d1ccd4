"""A Redis that answers slowly counts as out for callers, and nothing else is taken for that."""

import threading
import time

import pytest

from seawall._redis import slowness
from seawall._redis.nodes import Node
from seawall._redis.url import parse
from seawall.errors import TimedOut
from seawall.ext import Outage
from tests.core.test_invalidation import product_in
from tests.storms.test_avalanche import lines, until_shared
from tests.support.staging import redis_of
from verify.servers.proxy import Proxy
from verify.servers.rigs import eventually

TIMEOUT = 1.2  # so a reply is late after 0.3 s


@pytest.fixture
def rig(shared_rig):
    return shared_rig("single")


@pytest.fixture
def proxy(rig):
    with Proxy(rig.server.port) as proxy:
        yield proxy


def until_probed(cache):
    """Until a probe has been started, and has ended."""
    router = redis_of(cache).router
    eventually(lambda: router._probers[router.only]._probe.pools)
    eventually(lambda: not any(thread.name == "seawall-probe" for thread in threading.enumerate()))


def test_callers_leave_a_slow_redis_alone_and_invalidations_still_reach_it(rig, proxy, connect, source, caplog):
    near, far = connect(rig), connect(proxy, timeout=TIMEOUT)
    product, elsewhere, outages = product_in(far, source), product_in(near, source), []
    plain = getattr(far, "target", far)
    plain.subscribe(outages.append, Outage)
    until_shared(product, elsewhere, source)
    assert elsewhere(1) == elsewhere(1) == "v1" and elsewhere(2) == "two"
    counter = plain.counter("visits")
    assert counter.add() == 1

    proxy.delay = 0.2
    assert product(3) == "three"
    eventually(lambda: outages)
    source.reads.clear()
    assert product(2) == "two" and source.reads == [2]  # though Redis has it
    source.rows[1] = "v2"
    assert product.invalidate(1).queued
    eventually(lambda: elsewhere(1) == "v2")
    assert counter.add() == 2  # it has no source to go to

    proxy.delay = 0
    eventually(lambda: len(outages) == 2)
    until_shared(product, elsewhere, source)
    assert [outage.is_over for outage in outages] == [False, True]
    assert lines(caplog, "takes more than 0.3 s to answer") == 2  # for calls, and for invalidations


def test_one_late_reply_is_no_outage(rig, proxy, connect, source, caplog):
    """As with a large value, a fork of Redis or a busy process, the probe that follows finds Redis quick."""
    near, cache = connect(rig), connect(proxy, timeout=3, local_memory=0)
    product = product_in(cache, source)
    assert product_in(near, source).many([1, 2]) == ["v1", "two"] and product(1) == "v1"
    proxy.holds_up = lambda request: 0.9 * (b"product:2" in request)
    assert product(2) == "two"
    until_probed(cache)
    assert source.reads == [1, 2] and not lines(caplog, "unreachable")


def test_a_starved_process_does_not_find_redis_slow(rig, connect, source, caplog, monkeypatch):
    cache = connect(rig, timeout=TIMEOUT)
    assert product_in(cache, source)(1) == "v1"

    def starved(*parts):
        time.sleep(TIMEOUT / 3)
        return send(*parts)

    send = slowness.Send
    monkeypatch.setattr(slowness, "Send", starved)
    redis_of(cache).router.only.suspect()
    until_probed(cache)
    assert not lines(caplog, "unreachable")


def test_only_the_first_call_waits_for_a_redis_that_is_slow_from_the_start(proxy, connect, source, monkeypatch):
    proxy.delay = 0.15
    product = product_in(connect(proxy, timeout=0.6, settled=False), source)
    assert product(1) == "v1"
    monkeypatch.setattr("seawall._redis.router.Wait", lambda *_: pytest.fail("it waited"))
    assert product(2) == "two"
    monkeypatch.undo()


class Probed:
    """A prober whose probes take the times that the test gives."""

    def __init__(self):
        endpoint, self._jobs = parse("redis://127.0.0.1"), []
        self.node = Node(endpoint, endpoint.addresses[0], endpoint.login)
        self._prober = slowness.Prober(self.node, lambda job, _: self._jobs.append(job), lambda _: None)
        self._step = None

    def is_slow_after(self, *round_trips):
        for seconds in round_trips:
            if self._step is None:
                self._prober._suspected = float("-inf")
                self._prober.suspect()
                self._step = next(self._jobs[-1])
            reply = TimedOut("late") if seconds > self._step.parts[0][0].timeout else [b"1", b"2"]
            try:
                self._step = self._jobs[-1].send([[reply]])
                if not isinstance(self._step, slowness.Send):
                    self._step = next(self._jobs[-1])
            except StopIteration:
                self._step = None
        return self.node.slowness is not None


def test_a_redis_that_is_far_away_or_stalls_once_stays_in():
    assert not Probed().is_slow_after(0.15, 0.15, 0.24, 0.9, 0.15, 0.9, 0.001)


def test_a_slow_redis_does_not_flap():
    probed = Probed()
    assert probed.is_slow_after(0.5, 0.5)
    assert probed.is_slow_after(*[0.24] * 10)
    assert probed.is_slow_after(*[0.001, 0.001, 0.001, 0.5] * 10)
    assert not probed.is_slow_after(*[0.15] * 4)
    for quick in 8, 16, 32, 64, 64:
        assert probed.is_slow_after(0.5, 0.5, *[0.001] * (quick - 1))
        assert not probed.is_slow_after(0.001)
