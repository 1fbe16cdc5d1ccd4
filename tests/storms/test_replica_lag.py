"""The loader reads a replica that gets each write late."""

import pytest

from seawall import Cache
from tests.core.test_invalidation import product_in
from tests.support.staging import key_of, start
from verify.servers.rigs import eventually

WAYS = {
    "key": lambda cache, product: product.invalidate(1),
    "tag": lambda cache, product: cache.invalidate("all"),
    "function": lambda cache, product: product.invalidate_all(),
    "clear": lambda cache, product: cache.clear(),
}


@pytest.mark.parametrize(("lag", "later"), [(0, "v1"), ("1m", "v2")])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("tags", [["all"], lambda _: ["all"]], ids=["known", "from the result"])
def test_an_old_row_from_the_replica_is_kept_only_until_the_lag_ends(clock, styled, source, lag, later, way, tags):
    cache = styled(Cache("memory://", namespace="test", replica_lag=lag))
    product = product_in(cache, source, ttl="1h", tags=tags, stale_ttl="1h", background=True)

    @cache.cached("page:{id}", ttl="1h", stale_ttl="1h", background=True)
    def page(id):
        return product(id)

    WAYS[way](cache, product)
    clock.advance("30s")
    assert page(1) == product(1) == "v1" and len(source.reads) == 1
    source.rows[1] = "v2"  # the write reaches the replica
    clock.advance("31s")
    assert page(1) == product(1) == later
    clock.advance("10m")
    assert page(1) == later and len(source.reads) == (2 if lag else 1)


def test_the_mark_reaches_other_processes_and_outlives_the_writer(process, source):
    writer, reader = process(replica_lag="1s"), process()
    source.rows = dict.fromkeys([1, 2], "old")
    product = product_in(reader, source, tags=["tag:{id}"])
    product(3)  # connected, so that the loads below begin within the lag
    assert writer.invalidate("product:1", "tag:2", wait=False).sent
    assert product.many([1, 2]) == ["old", "old"]
    writer.close()
    source.rows = dict.fromkeys([1, 2], "new")
    eventually(lambda: product.many([1, 2]) == ["new", "new"], 10)


def test_a_load_that_outlasts_the_lag_is_not_kept(clock, styled, source):
    cache = styled(Cache("memory://", namespace="test", replica_lag="1m"))
    product = product_in(cache, source, ttl="1h", tags=lambda _: ["all"])
    cache.invalidate("all")
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    source.rows[1] = "v2"
    clock.advance("61s")
    hold.release()
    assert slow.result() == "v1" and product(1) == "v2"


def test_without_redis_every_load_is_taken_to_lag(clock, styled, source):
    product = product_in(styled(Cache("memory://", namespace="test", replica_lag="1m", outage_ttl="1h")), source)
    with clock.outage():
        assert product.invalidate(1).queued and product(1) == "v1"
        source.rows[1] = "v2"
        clock.advance("61s")
        assert product(1) == "v2"


def test_a_guard_waits_for_the_replica_before_it_scans(source):
    with Cache("memory://", namespace="test", replica_lag="200ms") as cache:
        now = cache._runtime_ref.live().engine.now
        cache.invalidate("product:7")
        arrives = now() + 0.2
        bloom = cache.bloom("product:{id}", source=lambda: [1, 7] if now() >= arrives else [1], capacity=100)
        assert bloom.wait_ready(30)
        source.rows[7] = "row"
        assert product_in(cache, source, guard=bloom)(7) == "row"


def test_a_load_that_fails_leaves_the_mark_its_whole_life(rig, process, source):
    cache = process(replica_lag="10m")
    product, key = product_in(cache, source), key_of(cache, "product:1")
    product.invalidate(1)
    source.error = OSError()
    with pytest.raises(OSError):
        product(1)
    assert rig.at(key).ttl(key) > 600
