"""A hot key runs out: early refresh, stale values, background loads, timeouts, and options that see the result."""

import contextvars

import pytest

from seawall import Cache, ConfigError, Overloaded
from tests.core.test_invalidation import product_in
from tests.support.staging import PATIENCE, engine_of, results, start, until_waiting, until_waiting_elsewhere
from verify.servers.rigs import eventually


def expiring(cache, source, **options):
    """The first version has expired by the time it is read again."""
    return product_in(cache, source, ttl=lambda row: "1ms" if row == "v1" else "5m", stale_ttl="5m", **options)


def until_expired(cache):
    later = engine_of(cache).now() + 0.05
    eventually(lambda: engine_of(cache).now() > later)


@pytest.mark.parametrize(("state", "local_memory"), [("due", "1MB"), ("expired", "1MB"), ("expired", 0)])
def test_one_caller_refreshes_and_nobody_else_waits(process, source, monkeypatch, state, local_memory):
    caches = [process(local_memory=local_memory) for _ in range(2)]
    if state == "due":
        monkeypatch.setattr("seawall._core.load.refresh_time", lambda expires, life, _: 0 if life < 200 else expires)
        here, there = (product_in(cache, source, ttl=lambda row: 100 if row == "v1" else 300) for cache in caches)
    else:
        here, there = (expiring(cache, source) for cache in caches)
    assert here(1) == "v1"
    until_expired(caches[0])
    source.rows[1] = "v2"
    hold = source.hold_next()
    refreshing = start(here, 1)
    hold.reached()
    assert [product(1) for product in (here, there) * 3] == ["v1"] * 6
    hold.release()
    assert refreshing.result() == "v2"
    eventually(lambda: there(1) == "v2")
    assert source.reads == [1, 1]
    assert bool(caches[1].stats().total.stale_serves) == (state == "expired")


def test_a_hot_key_is_refreshed_before_it_expires_and_earlier_if_its_load_is_slow(clock, alone):
    ages = {}
    for cost in 0.01, 5:

        def load(cost=cost):
            clock.advance(cost)
            return engine_of(alone).now()

        first = alone.get_or_load(f"cost {cost}", load, ttl=100, jitter=0)
        while (second := alone.get_or_load(f"cost {cost}", load, ttl=100, jitter=0)) == first:
            clock.advance(0.02 if engine_of(alone).now() > first + 99 else 0.5)
        ages[cost] = second - cost - first
    assert 49 < ages[5] < 94 and ages[0.01] > 99
    assert alone.stats().total.loads == 4


def test_a_failed_early_refresh_is_not_the_callers_error(clock, alone, source, monkeypatch):
    monkeypatch.setattr("seawall._core.load.refresh_time", lambda expires, *_: expires - 50)
    product = product_in(alone, source, ttl=100, jitter=0)
    product(1)
    source.error = OSError("down")
    clock.advance(60)
    assert product(1) == "v1" and len(source.reads) == 2
    clock.advance(41)
    with pytest.raises(OSError, match="down"):
        product(1)


def test_keys_that_are_filled_together_do_not_expire_together(clock, alone, source):
    product = product_in(alone, source, ttl="1000m", missing_ttl="1000m")
    product.warm(range(1000))
    clock.advance("899m")
    reloads = []
    for _ in range(11):
        before = clock.loads()
        product.warm(range(1000))
        reloads.append(clock.loads() - before)
        clock.advance("10.1m")
    assert reloads[0] == 0 and max(reloads) < 160 and sum(reloads) == 1000


def test_a_failing_source_is_asked_less_and_less_until_the_stale_time_ends(clock, alone, source):
    product = product_in(alone, source, ttl=10, stale_ttl=1000, jitter=0)
    product(1)
    source.error = OSError("down")
    clock.advance(11)
    asked = []
    for _ in range(3):
        before = len(source.reads)
        for _ in range(100):
            assert product(1) == "v1"
            clock.advance(0.1)
        asked.append(len(source.reads) - before)
    assert 4 <= asked[0] <= 8 and asked[2] <= 2
    clock.advance(1000)
    with pytest.raises(OSError, match="down"):
        product(1)
    source.error, source.rows[1] = None, "v2"
    assert product(1) == "v2"


def test_a_source_that_fails_for_every_key_is_one_line_in_the_log(clock, alone, source, caplog):
    product = product_in(alone, source, ttl=10, stale_ttl=1000)
    product.warm([1, 2, 3])
    source.error = OSError("down")
    for passed, lines in (11, 1), (11, 1), (60, 2):
        clock.advance(passed)
        assert product.many([1, 2, 3]) == ["v1", "two", "three"] and len(caplog.records) == lines


def test_a_new_process_serves_the_stale_value_while_the_source_fails(process, source):
    first = process()
    expiring(first, source)(1)
    until_expired(first)
    source.error = OSError("down")
    assert expiring(process(), source)(1) == "v1"


@pytest.mark.parametrize("local_memory", ["1MB", 0])
def test_a_stale_value_that_is_invalidated_during_its_refresh_is_gone(process, source, local_memory):
    cache, writer = process(local_memory=local_memory), process()
    product = expiring(cache, source, tags=["all"])
    product(1)
    until_expired(cache)
    hold = source.hold_next()
    refreshing = start(product, 1)
    hold.reached()
    assert writer.invalidate("all")
    source.error = OSError("down")
    late = start(product, 1)
    if local_memory:
        assert late.exception(PATIENCE) is source.error
    else:  # it holds nothing and is not told, so it learns of the change when the refresh ends
        until_waiting(cache, 1)
    hold.release()
    assert refreshing.exception() is late.exception() is source.error


def test_a_value_built_on_a_stale_one_is_not_kept(clock, alone, source):
    product = product_in(alone, source, ttl=10, stale_ttl=1000)

    @alone.cached("page:{id}", ttl="1h")
    def page(id):
        return f"<{product(id)}>"

    product(1)
    clock.advance(11)
    source.error = OSError("down")
    assert page(1) == "<v1>"
    source.error, source.rows[1] = None, "v2"
    clock.advance(1)
    assert page(1) == "<v2>"


def test_a_background_refresh_keeps_nobody_waiting_and_has_no_callers_context(cache, source):
    request, seen = contextvars.ContextVar("request", default=None), []

    @cache.cached("product:{id}", ttl=lambda row: "1ms" if row == "v1" else "5m", stale_ttl="5m", background=True)
    def product(id):
        seen.append(request.get())
        return source.read(id)

    request.set("mine")
    product(1)
    until_expired(cache)
    source.rows[1] = "v2"
    hold = source.hold_next()
    assert [product(1) for _ in range(5)] == ["v1"] * 5
    hold.reached()
    hold.release()
    eventually(lambda: product(1) == "v2")
    assert seen == ["mine", None]


def test_a_background_refresh_that_overlaps_an_invalidation_is_not_kept(process, source):
    cache = process()
    product = expiring(cache, source, background=True)
    product(1)
    until_expired(cache)
    source.rows[1] = "v2"
    hold = source.hold_next()
    product(1)
    hold.reached()
    source.rows[1] = "v3"
    assert process().invalidate("product:1")
    hold.release()
    eventually(lambda: not engine_of(cache).flights.in_background)
    assert product(1) == "v3"


def test_a_failed_background_refresh_is_logged(clock, alone, source, caplog):
    product = product_in(alone, source, ttl=10, stale_ttl=1000, background=True)
    product(1)
    clock.advance(11)
    source.error = OSError("down")
    assert product(1) == "v1"
    eventually(lambda: "refresh of 'product:1' failed" in caplog.text)


def test_background_refreshes_are_bounded(clock, alone, source):
    product = product_in(alone, source, ttl=10, missing_ttl=10, stale_ttl=1000, background=True)
    product.warm(range(100))
    clock.advance(11)
    holds = [source.hold_next() for _ in range(100)]
    product.warm(range(100))
    eventually(lambda: len(source.reads) >= 116)
    assert len(engine_of(alone).flights.in_background) == 16
    for hold in holds:
        hold.release()


@pytest.mark.parametrize(
    ("fallback", "expected"),
    [({"fallback": ["later"]}, ["later"]), ({"fallback": lambda id: f"no {id}"}, "no 1"), ({}, "v1")],
)
def test_past_its_timeout_a_waiter_gets_the_fallback_or_loads_for_itself(process, source, fallback, expected):
    here, there = (product_in(process(), source, timeout="30ms", **fallback) for _ in range(2))
    hold = source.hold_next()
    slow = start(here, 1)
    hold.reached()
    assert (there(1), here(1)) == (expected, expected)
    hold.release()
    assert slow.result() == here(1) == there(1) == "v1"  # the inline load has no timeout, and no fallback is stored


def test_a_fallback_is_each_callers_own_and_is_not_built_into_other_values(memory, source):
    product = product_in(memory, source, timeout="1ms", fallback=[])

    @memory.cached("page:{id}", ttl="5m")
    def page(id):
        return f"<{product(id)}>"

    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    product(1).append("changed")
    assert page(1) == "<[]>"
    hold.release()
    slow.result()
    assert page(1) == "<v1>" and memory.stats().total.timeouts == 2


def test_a_fallback_does_not_hide_an_error(memory, source):
    source.error = OSError("down")
    with pytest.raises(OSError, match="down"):
        product_in(memory, source, fallback="later")(1)


def test_past_the_load_limit_calls_queue_in_order(memory, source):
    product = product_in(memory, source, max_concurrent_loads=2)
    holds, calls = [source.hold_next() for _ in range(2)], []
    for id, hold in enumerate(holds):
        calls.append(start(product, id))
        hold.reached()
    limit = memory._runtime_ref.live().functions[0].limit
    for id in range(2, 7):
        calls.append(start(product, id))
        eventually(lambda id=id: len(limit._waiting) == id - 1)
    assert source.reads == [0, 1]
    holds[0].release()
    results(calls[2:])
    assert source.reads == list(range(7))
    holds[1].release()
    results(calls)
    assert not limit._held


@pytest.mark.parametrize("fallback", [{}, {"fallback": "later"}])
def test_with_no_turn_in_time_a_call_gets_the_fallback_or_overloaded(process, source, fallback):
    product = product_in(process(), source, max_concurrent_loads=1, timeout="20ms", **fallback)
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    if fallback:
        assert product(2) == "later"
    else:
        with pytest.raises(Overloaded, match=r"'product:2' waited 0\.02 s"):
            product(2)
    assert product_in(process(), source)(2) == "two"  # it left no lease behind
    hold.release()
    assert slow.result() == "v1" and product(3) == "three"


def test_a_stale_value_is_served_instead_of_queueing(clock, alone, source):
    product = product_in(alone, source, ttl=10, stale_ttl=100, max_concurrent_loads=1)
    product(2)
    clock.advance(11)
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    assert product(2) == "two" and source.reads == [2, 1]
    hold.release()
    slow.result()


@pytest.mark.parametrize("through", ["directly", "through a function without a limit"])
def test_a_load_with_the_last_permit_can_wait_for_one_that_queues(memory, source, through):
    @memory.cached("page:{id}", ttl="5m")
    def page(id):
        return node(id)

    inner = page if through != "directly" else lambda id: node(id)

    @memory.cached("node:{id}", ttl="5m", max_concurrent_loads=1)
    def node(id):
        return (source.read(id), id == 1 and inner(2))

    hold = source.hold_next()
    outer = start(node, 1)
    hold.reached()
    queued = start(inner, 2)
    eventually(lambda: any(f.limit and f.limit._waiting for f in memory._runtime_ref.live().functions))
    hold.release()
    assert results([outer, queued]) == [("v1", ("two", False)), ("two", False)]
    assert source.reads == [1, 2]


def test_store_if_keeps_only_what_it_accepts(process, source):
    here, there = (product_in(process(), source, store_if=lambda row: row != "v1") for _ in range(2))
    assert [product(id) for id in (1, 2) for product in (here, here, there)] == ["v1"] * 3 + ["two"] * 3
    assert source.reads == [1, 1, 1, 2]


def test_the_result_decides_its_ttl_and_none_has_its_own(clock, alone, source):
    product = product_in(alone, source, ttl={"v1": "1m", "two": "1h", "three": 0}.__getitem__, missing_ttl="10m")
    for passed, loaded in [(0, [1, 2, 3, 4]), ("2m", [1, 3]), ("10m", [1, 3, 4]), ("1h", [1, 2, 3, 4])]:
        clock.advance(passed)
        source.reads.clear()
        assert [product(id) for id in (1, 2, 3, 4)] == ["v1", "two", "three", None]
        assert source.reads == loaded


def test_the_result_decides_its_tags(process, source):
    cache, other = process(), process()
    product = product_in(cache, source, tags=lambda row: [f"text:{row}"])
    product.many([1, 2, 4])
    assert other.invalidate("text:two")
    assert product.many([1, 2, 4]) == ["v1", "two", None] and source.reads == [1, 2, 4, 2]


@pytest.mark.parametrize(
    ("option", "wrong", "right"), [("ttl", lambda _: "soon", lambda _: "1m"), ("tags", lambda _: "one", lambda _: [])]
)
def test_a_wrong_answer_from_such_a_function_is_named_and_holds_nobody_up(process, source, option, wrong, right):
    cache, other = process(), process()
    hold = source.hold_next()
    product = product_in(cache, source, **{option: wrong})
    calls = [start(product, 1), start(product, 1)]
    hold.reached()
    until_waiting(cache, 1)
    elsewhere = start(product_in(other, source, **{option: right}), 1)
    until_waiting_elsewhere(other)
    hold.release()
    for call in calls:
        with pytest.raises(ConfigError, match=f"{option}.result."):
            call.result(30)
    assert elsewhere.result(30) == "v1"


@pytest.mark.parametrize(
    "wrong",
    [
        {"stale_ttl": -1},
        {"timeout": 0},
        {"jitter": 1},
        {"background": "yes"},
        {"store_if": True},
        {"outage_ttl": "long"},
        {"max_concurrent_loads": 0},
        {"background": True, "ignore": ["id"]},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(source, wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        product_in(Cache("memory://", namespace="test"), source, **wrong)
