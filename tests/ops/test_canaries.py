"""Canaries and rehearsals."""

import pytest

from seawall import ConfigError
from seawall.testing import Sandbox
from tests.ops.support import PRODUCT, among, product_in, report, settle_checks
from tests.support.staging import Source
from verify.servers.rigs import eventually

IDS = range(60)


@pytest.fixture
def source():
    return Source(dict.fromkeys(IDS, "row"))


def loaded(product, source):
    source.reads.clear()
    for id in IDS:
        product(id)
    return list(source.reads)


def test_a_ttl_is_tried_compared_and_promoted(memory, source):
    product, tried = product_in(memory, source, ttl=60), among(IDS, 0.3, "canary")
    with Sandbox() as sandbox:
        assert memory.canary(product, ttl="1h", share=0.3, check=0)
        loaded(product, source)
        sandbox.advance(61)
        assert loaded(product, source) == [id for id in IDS if id not in tried]
        comparison = memory.fleet().canaries[PRODUCT]
        assert (comparison.canary.calls, comparison.canary.hit_rate) == (2 * len(tried), 0.5)
        assert (comparison.control.calls, comparison.control.hit_rate) == (2 * (60 - len(tried)), 0)
        assert "its canary sets a ttl of 1 h" in memory.explain(f"product:{tried[0]}").expiry
        assert memory.promote(product)
        sandbox.advance(61)
        loaded(product, source)
        sandbox.advance(1800)
        assert loaded(product, source) == [] and not memory.fleet().canaries


def test_a_ttl_only_shortens_what_a_ttl_function_says(memory, source):
    """Such a function knows when its value stops being true, as with a token that expires."""
    product = product_in(memory, source, ttl=lambda seconds: seconds)
    short, long = among(IDS, 0.5, "canary")[:2]
    source.rows.update({short: 10, long: 86400})
    with Sandbox() as sandbox:
        memory.canary(product, ttl="1h", share=0.5, check=0)
        for wait in 10, 3600, 0:
            product(short), product(long)
            sandbox.advance(wait)
        assert source.reads == [short, long, short, short, long]
        assert "its ttl function said so" in memory.explain(f"product:{short}").expiry


@pytest.mark.parametrize("scope", [None, PRODUCT])
def test_switching_off_ends_a_canary_that_would_go_on_serving(memory, source, scope):
    product = product_in(memory, source)
    memory.set_mode("shadow", scope)
    memory.canary(scope, mode="on", share=0.5, check=0)
    loaded(product, source)
    assert memory.set_mode("off", scope)
    assert loaded(product, source) == list(IDS)
    assert "Rolled back its canary" in memory.fleet().events[0].text


def test_default_ends_a_canary_too(memory):
    memory.canary(PRODUCT, ttl="1d")
    memory.set_mode("default", PRODUCT)
    assert not memory.fleet().canaries


def test_a_rollback_voids_what_the_canary_loaded_and_nothing_else(process, source):
    operator, products = process(), [product_in(process(), source) for _ in range(2)]
    operator.canary(PRODUCT, ttl="1d", share=0.3, check=0)
    for product in products * 3:
        loaded(product, source)
    assert operator.roll_back(PRODUCT)
    assert loaded(products[0], source) == among(IDS, 0.3, "canary")
    assert loaded(products[1], source) == loaded(products[0], source) == []
    name = f"product:{among(IDS, 0.3, 'canary')[0]}"
    assert all(copy.expires - copy.loaded <= 300 for copy in operator.explain(name).copies)


def test_sides_add_up_across_processes(process, source):
    caches = [process(), process()]
    caches[0].set_mode("off", PRODUCT)
    caches[0].canary(PRODUCT, mode="on", share=0.5, check=0)
    for cache in caches:
        product = product_in(cache, source)
        for _ in range(3):
            loaded(product, source)
    report(*caches)
    comparison, tried = caches[0].fleet().canaries[PRODUCT], len(among(IDS, 0.5, "canary"))
    assert (comparison.canary.calls, comparison.canary.loads) == (6 * tried, tried)
    assert comparison.control.calls == comparison.control.loads == 6 * (60 - tried)


@pytest.mark.parametrize(
    ("side", "tolerate", "survives"), [("canary", 0, False), ("control", 0, True), ("canary", 0.2, True)]
)
def test_it_rolls_itself_back_on_mismatches(process, source, side, tolerate, survives):
    cache = process(local_memory=0)
    product, tried = product_in(cache, source), among(IDS, 0.5, "canary")
    cache.set_mode("on", grace="1h")
    cache.canary(product, ttl="1h", share=0.5, check=1, tolerate=tolerate)
    loaded(product, source)
    source.rows[next(id for id in IDS if (id in tried) == (side == "canary"))] = "changed"
    loaded(product, source)
    settle_checks(cache)
    fleet = cache.fleet()
    assert fleet.total.mismatches == 1 and bool(fleet.canaries) == survives
    assert any("rolled itself back" in event.text for event in fleet.events) != survives


def test_canaries_refuse_what_cannot_be_compared(memory):
    for options, message in [
        ({}, "something to try"),
        ({"ttl": 5}, "one function"),
        ({"mode": "on", "share": 1}, "below 1"),
        ({"mode": "fast"}, "must be"),
    ]:
        with pytest.raises(ConfigError, match=message):
            memory.canary(**options)
    with pytest.raises(ConfigError, match="No canary is running on the namespace"):
        memory.promote()
    memory.canary(PRODUCT, ttl=5)
    for scope in (PRODUCT, None):
        with pytest.raises(ConfigError, match="A canary is running"):
            memory.canary(scope, mode="off")


def test_a_cold_rehearsal_reloads_its_share_once_and_flushes_nothing(rig, process, source):
    operator, products = process(), [product_in(process(), source) for _ in range(2)]
    for product in products * 3:
        loaded(product, source)
    keys = operator._runtime_ref.live().redis.keys
    assert operator.rehearse("cold", share=0.5, duration="1h")
    assert rig.at("").exists(*(keys.of(f"product:{id}") for id in IDS)) == len(IDS)
    cold = among(IDS, 0.5, "rehearsal")
    source.reads.clear()
    for id in cold[1:]:
        products[0](id), products[1](id)
    assert source.reads == cold[1:]
    assert operator.end_rehearsals()
    assert loaded(products[0], source) == []


def test_an_outage_rehearsal_keeps_off_redis_but_delivers_invalidations(process, source):
    operator, cache = process(), process(outage_ttl=0)
    product, down = product_in(cache, source), among(IDS, 0.5, "rehearsal")
    for _ in range(3):
        loaded(product, source)
    operator.rehearse("outage", PRODUCT, share=0.5, duration="1h")
    assert loaded(product, source) == loaded(product, source) == down
    source.reads.clear()
    product.many(IDS)
    assert source.reads == down
    source.rows[down[0]] = "new"
    assert product.invalidate(down[0])
    operator.end_rehearsals()
    assert product(down[0]) == "new"
    assert product_in(process(), source)(down[0]) == "new"


def test_a_rehearsal_ends_by_itself(memory, source):
    product = product_in(memory, source, ttl="1h")
    with Sandbox() as sandbox:
        loaded(product, source)
        memory.rehearse("outage", share=1, duration="1m")
        sandbox.advance(2)
        assert len(loaded(product, source)) == 60 and loaded(product, source) == []  # outage_ttl still holds
        assert memory.fleet().settings()[0].startswith("100% of the keys of the namespace behave as if Redis were")
        sandbox.advance(60)
        assert loaded(product, source) == [] and memory.fleet().settings() == []
        eventually(lambda: not memory._runtime_ref.live().functions[0].wrappers)
    with pytest.raises(ConfigError, match="at most an hour"):
        memory.rehearse("cold", share=1, duration="2h")
