"""`seawall.testing`, as a user's test suite meets it."""

import socket
import subprocess
import sys

import pytest

from seawall import Cache, ConfigError, SeawallError, UnsupportedValue
from seawall.testing import RedisServer, Sandbox
from tests.core.test_invalidation import product_in
from verify.servers.rigs import eventually

SUITE = """
import pytest
from seawall import Cache

cache = Cache("{url}", namespace="shop")
rows = {{}}

@cache.cached("product:{{id}}", ttl="5m")
def product(id):
    return rows[id]

@pytest.mark.parametrize("fixture", ["seawall_sandbox", "seawall_sandbox", "seawall_redis", "seawall_redis"])
def test_it_starts_empty(request, fixture):
    request.getfixturevalue(fixture)
    rows[1] = request.node.name
    assert product(1) == product(1) == request.node.name
    assert cache.stats().total.loads == 1

@pytest.fixture
def seeded():
    yield cache.counter("stock").set(5)
    cache.counter("stock").reset()

def test_a_fixture_that_is_named_first_is_inside_too(seeded, seawall_sandbox):
    assert cache.counter("stock").get() == 5
"""


def test_the_fixtures_need_no_import_and_leave_the_real_server_alone(own_rig, tmp_path):
    (tmp_path / "test_shop.py").write_text(SUITE.format(url=own_rig.url))
    before = own_rig.at("any").info("stats")["total_connections_received"]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "5 passed" in done.stdout, done.stdout
    assert own_rig.at("any").info("stats")["total_connections_received"] == before


def test_a_cache_goes_back_to_its_own_server_with_nothing_from_the_sandbox(own_rig, connect, source):
    product = product_in(connect(own_rig), source)
    assert product(1) == product(1) == "v1"
    with Sandbox():
        source.rows[1] = "in the sandbox"
        assert product(1) == "in the sandbox" and product.invalidate(1) and product(1)
    assert product(1) == "v1"


def test_the_clock_and_the_count_of_loads(clock, alone, source):
    product = product_in(alone, source, ttl="1h")
    assert clock.loads(product) == 0
    product.many([1, 4])
    alone.get_or_load("other", lambda: 1, ttl=1)
    clock.advance("31s")
    product.many([1, 4])
    assert source.reads == [1, 4, 4]
    clock.advance("1h")
    product(1)
    assert (clock.loads(product), clock.loads()) == (4, 5)
    with pytest.raises(TypeError, match="not a cached function"):
        clock.loads(print)
    with pytest.raises(ConfigError, match="0 or more"):
        clock.advance(-1)


def test_values_are_really_serialised_and_copied(alone, source):
    source.rows = {1: object(), 2: [1]}
    product = product_in(alone, source)
    with pytest.raises(UnsupportedValue):
        product(1)
    product(2).append(2)
    assert product(2) == [1]


def test_an_outage_ends_with_its_block_even_if_that_raises(clock, alone):
    with pytest.raises(ConfigError, match="already staged"), clock.outage():
        assert alone.invalidate("a").queued and Cache("memory://", namespace="new").invalidate("a").queued
        with clock.outage():
            pass
    assert alone.stats().queued_invalidations == 0 and alone.invalidate("a")


def test_a_cache_that_the_application_closes_stays_in_the_sandbox(own_rig, clock, source):
    cache = Cache(own_rig.url, namespace="test", local_memory=0)
    product = product_in(cache, source)
    product(1)
    with clock.outage():
        cache.close()
        assert cache.invalidate("a").queued
    assert product(1) == product(1) and clock.loads(product) == 2
    assert own_rig.at("any").dbsize() == 0


def test_a_cache_that_is_made_in_an_inner_sandbox_stays_in_the_outer_one(own_rig, clock, source):
    with Sandbox():
        product = product_in(Cache(own_rig.url, namespace="test"), source)
        product(1)
    product(1)
    assert clock.loads(product) == 1 and own_rig.at("any").dbsize() == 0


def test_the_real_server_can_be_killed_and_started(seawall_redis, source):
    cache = Cache("memory://", namespace="test")
    product = product_in(cache, source)
    assert product(1) == "v1"
    seawall_redis.kill()
    assert product.invalidate(1).queued
    seawall_redis.start()
    eventually(lambda: not cache.stats().queued_invalidations)
    with pytest.raises(SeawallError, match="already running"):
        seawall_redis.start()
    with pytest.raises(ConfigError, match="seawall_sandbox"):
        Sandbox(seawall_redis.url).advance(1)


def test_a_server_leaves_no_process_or_file_even_when_paused():
    with RedisServer() as server:
        server.pause()
    assert not server.folder.exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.port))


def test_a_server_that_cannot_start_says_why(own_rig, monkeypatch):
    with pytest.raises(SeawallError, match="no-such-option"):
        RedisServer("no-such-option yes")
    with pytest.raises(SeawallError, match="already in use"):
        RedisServer(port=own_rig.server.port)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SeawallError, match="Install one"):
        RedisServer()
