"""A process needs few connections, and the trouble of one leaves the others working."""

import asyncio
import os
import sys

import pytest

from seawall._redis.pools import MOST_CONNECTIONS
from tests.core.test_invalidation import product_in
from tests.storms.test_avalanche import lines
from tests.support.interrupts import at_every_point
from tests.support.staging import redis_of, results, start
from verify.servers.rigs import Single, eventually

only_threads = pytest.mark.parametrize("styled", ["def"], indirect=True)


def pool_of(cache):
    return redis_of(cache).router.only.pools.calls


def clients(rig):
    return rig.at("any").info("clients")["connected_clients"]


@only_threads
def test_a_crowd_of_threads_shares_a_few_connections_and_round_trips(own_rig, connect, source):
    cache = connect(own_rig, local_memory=0)
    source.rows = {id: f"row {id}" for id in range(200)}
    product = product_in(cache, source)
    product.many(source.rows), product(0)
    before = own_rig.at("any").info("stats")
    own_rig.server.pause()
    callers = [start(product, id) for id in source.rows]
    eventually(lambda: len(pool_of(cache)._queue) >= len(callers) - MOST_CONNECTIONS)
    own_rig.server.resume()
    assert results(callers) == list(source.rows.values())
    after = own_rig.at("any").info("stats")
    assert len(source.reads) == len(callers) and cache.stats().total.redis_errors == 0
    assert after["total_connections_received"] - before["total_connections_received"] <= MOST_CONNECTIONS
    assert after["total_reads_processed"] - before["total_reads_processed"] < len(callers) / 2


@only_threads
def test_threads_that_each_need_several_shards_do_not_wait_for_each_other(shared_rig, connect, source, monkeypatch):
    monkeypatch.setattr("seawall._redis.pools.MOST_CONNECTIONS", 1)
    cache = connect(shared_rig("cluster"), local_memory=0)
    source.rows = {id: f"row {id}" for id in range(12)}
    product = product_in(cache, source)
    product.many(source.rows)
    orders = [[*range(n, 12), *range(n)] for n in range(12)] * 4
    assert results([start(product.many, ids) for ids in orders]) == [[f"row {id}" for id in ids] for ids in orders]
    assert len(source.reads) == 12 and cache.stats().total.redis_errors == 0


@only_threads
def test_a_queue_behind_a_hung_redis_goes_to_the_source(own_rig, connect, source):
    cache = connect(own_rig, timeout=0.5, local_memory=0)
    product = product_in(cache, source)
    product(0)
    own_rig.server.pause()
    assert results([start(product, id) for id in range(1, 30)]) == [source.rows.get(id) for id in range(1, 30)]
    assert not pool_of(cache)._queue
    own_rig.server.resume()


@only_threads
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_thread_that_is_interrupted_fails_none_of_those_whose_commands_it_took(own_rig, connect, monkeypatch):
    cache = connect(own_rig, local_memory=0)
    echo = cache.cached("echo:{n}", ttl=60)(lambda n: n)
    echo.many([1, 2]), echo(1)
    pool, others = pool_of(cache), []

    def attempt(interrupter):
        # Only this thread finds a connection, so it has to take the other's command along.
        take, own = type(pool)._take, interrupter

        def take_if_own(*arguments):
            return take(pool, *arguments) if sys.getprofile() == own._watch or is_over else None

        is_over = False
        monkeypatch.setattr(pool, "_take", take_if_own, raising=False)
        others.append(start(echo, 2))
        eventually(lambda: pool._queue)
        try:
            with interrupter:
                assert echo(1) == 1
        finally:
            is_over = True
            pool._wake_first()

    for place, _ in at_every_point(attempt):
        assert others[-1].result(30) == 2, place
    assert cache.stats().total.redis_errors == 0


@pytest.mark.parametrize("password", ["", "secret"])
def test_a_refused_connection_leaves_the_others_working(connect, source, caplog, password):
    with Single(f'requirepass "{password}"', password=password or None) as rig:
        rig.url = rig.url.replace("//", f"//:{password}@")
        cache = connect(rig, local_memory=0)
        product, plain = product_in(cache, source), getattr(cache, "target", cache)
        assert product(1) == "v1" and plain.invalidate("other")
        eventually(lambda: rig.at("any").info("clients")["blocked_clients"])
        rig.at("any").config_set("maxclients", clients(rig))

        async def nothing():
            return "loaded"

        assert asyncio.run(plain.aget_or_load("new loop", nothing, ttl=60)) == "loaded"
        callers = [start(lambda: (product(1), plain.invalidate("other").confirmed)) for _ in range(40)]
        assert results(callers) == [("v1", True)] * 40 and source.reads == [1]
        assert (lines(caplog, "refuses new connections"), lines(caplog, "unreachable")) == (1, 0)


@only_threads
def test_a_thread_whose_connection_is_refused_waits_for_one_that_works(own_rig, connect, source):
    cache = connect(own_rig, local_memory=0)
    product, redis = product_in(cache, source), own_rig.at("any")
    assert product(1) == "v1"
    eventually(lambda: redis.info("clients")["blocked_clients"])
    redis.config_set("maxclients", clients(own_rig))
    redis.client_pause(30_000, all=False)
    writers = [start(cache.invalidate, f"other:{n}") for n in range(10)]
    eventually(lambda: redis.info("stats")["rejected_connections"] and pool_of(cache)._queue)
    redis.client_unpause()
    assert all(results(writers))


@pytest.mark.parametrize(
    "limit", ["proto-max-bulk-len 1mb", "client-query-buffer-limit 1mb", "client-output-buffer-limit normal 1mb 0 0"]
)
def test_a_value_that_is_too_big_for_redis_harms_no_other_call(connect, source, caplog, limit):
    with Single(limit) as rig:
        cache, blob = connect(rig, local_memory=0), os.urandom(3 << 20)
        product = product_in(cache, source)
        for _ in range(3):
            assert cache.get_or_load("big", lambda: blob, ttl=60) == blob
            assert product(1) == "v1" and product.invalidate(2)
        assert source.reads == [1] and cache.stats().total.redis_errors > 0
        assert not lines(caplog, "unreachable")
