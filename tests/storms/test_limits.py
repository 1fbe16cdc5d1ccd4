"""The load limits: a fixed one holds inside other loads too, and the other follows the source."""

import asyncio
import heapq

import pytest

from seawall import Cache
from seawall._core.limits import FIRST_LIMIT, AdaptiveLimit
from tests.core.test_invalidation import product_in
from tests.support.staging import engine_of, function_of, results, start, until_waiting
from verify.servers.rigs import eventually


def simulate(seconds_of, callers=500, loads=4000, limit=None):
    """Callers that load without pause, on a simulated clock. Returns how many loads ran at a time, load by load."""
    limit, now, running, waiting, widths = limit or AdaptiveLimit(), 0.0, [], [], []
    for number in range(loads):
        while len(running) + len(waiting) < callers:
            waiting.append(permit := limit.permit())
            limit._ask(permit, blocking=False, borrows=False)
        while waiting and waiting[0] in limit._held:
            seconds = seconds_of(len(running) + 1, number)
            heapq.heappush(running, (now + seconds, id(waiting[0]), seconds, waiting.pop(0)))
        now, _, seconds, permit = heapq.heappop(running)
        widths.append(len(running) + 1)
        limit.observe(seconds, now, was_limited=True)
        permit.release()
    return widths


def test_it_widens_while_load_times_hold():
    assert simulate(lambda running, _: 1.0)[600] == 500


@pytest.mark.parametrize("cores", [2, 8, 50])
def test_it_stays_near_what_the_source_can_run_at_once(cores):
    limit = AdaptiveLimit()
    limit.observe(0.05, 0.0, was_limited=False)
    widths = simulate(lambda running, _: 0.05 * max(running / cores, 1), limit=limit)
    assert cores <= sum(widths[2000:]) / 2000 <= 3 * cores


def test_it_narrows_when_the_source_slows_and_widens_when_that_is_over():
    widths = simulate(lambda running, number: 0.05 * (running if 1000 < number < 3000 else 1), loads=6000)
    assert (widths[999], widths[-1]) == (500, 500) and max(widths[2700:3000]) < FIRST_LIMIT


def test_it_starts_from_what_the_source_has_been_taking():
    limit = AdaptiveLimit()
    for number in range(1200):
        limit.observe(1.0, number / 60, was_limited=False)
    assert 60 < simulate(lambda *_: 1.0, loads=1, limit=limit)[0] < 150


def test_the_key_that_callers_wait_for_goes_first(own_rig, connect, source):
    cache = connect(own_rig)
    product = product_in(cache, source)
    own_rig.server.kill()
    holds, calls = [source.hold_next() for _ in range(FIRST_LIMIT + 3)], []
    for id in range(FIRST_LIMIT):
        calls.append(start(product, id))
        holds[id].reached()
    limit = function_of(cache, "product:{id}").adaptive_limit
    for number, id in enumerate([100, 101, 102], 1):
        calls.append(start(product, id))
        eventually(lambda number=number: len(limit._waiting) == number)
    calls.append(start(product, 102))
    until_waiting(cache, 1)
    holds[0].release()
    eventually(lambda: 102 in source.reads)
    assert 101 not in source.reads  # the limit may have widened by one
    for hold in holds:
        hold.release()
    results(calls)


def test_it_paces_the_loads_after_a_flush(own_rig, connect, source):
    cache = connect(own_rig)
    product = product_in(cache, source)
    product(0)
    epoch = engine_of(cache).reader.epoch
    own_rig.at("").flushall()
    eventually(lambda: cache.invalidate("other", wait=False) is not None and engine_of(cache).reader.epoch != epoch)
    holds = [source.hold_next() for _ in range(FIRST_LIMIT)]
    calls = [start(product, id) for id in range(1, FIRST_LIMIT + 5)]
    eventually(lambda: len(function_of(cache, "product:{id}").adaptive_limit._waiting) == 4)
    for hold in holds:
        hold.release()
    results(calls)


@pytest.mark.parametrize("outer_limit", [None, 3])
def test_an_inner_limit_holds_within_other_loads(own_rig, namespace, outer_limit):
    own_rig.server.kill()
    running, most = set(), []

    async def main(cache):
        @cache.cached("row:{id}", ttl="5m", max_concurrent_loads=2)
        async def row(id):
            running.add(id)
            most.append(len(running))
            await asyncio.sleep(0)
            running.remove(id)
            return id

        @cache.cached("page:{id}", ttl="5m", max_concurrent_loads=outer_limit)
        async def page(id):
            return await asyncio.gather(*(row(id * 10 + n) for n in range(20)))  # pages overlap

        return await asyncio.gather(*map(page, range(20)))

    with Cache(own_rig.url, namespace=namespace) as cache:
        assert asyncio.run(main(cache)) == [list(range(id * 10, id * 10 + 20)) for id in range(20)]
    assert max(most) == 2


def test_two_limited_functions_that_call_each_other_do_not_deadlock(memory, source):
    @memory.cached("left:{id}", ttl="5m", max_concurrent_loads=1)
    def left(id):
        return source.read(id), id == 1 and right(3)

    @memory.cached("right:{id}", ttl="5m", max_concurrent_loads=1)
    def right(id):
        return source.read(id), id == 2 and left(3)

    holds, calls = [source.hold_next(), source.hold_next()], []
    for hold, (function, id) in zip(holds, [(left, 1), (right, 2)], strict=True):
        calls.append(start(function, id))
        hold.reached()
    holds[0].release()
    eventually(lambda: function_of(memory, "right:{id}").limit._waiting)
    holds[1].release()
    assert results(calls) == [("v1", ("three", False)), ("two", ("three", False))]


def test_a_permit_is_lent_along_a_chain_of_waits(memory, source):
    @memory.cached("node:{id}", ttl="5m", max_concurrent_loads=1, timeout="10s")
    def node(id):
        return source.read(id), id == 1 and page()

    @memory.cached("page", ttl="5m")
    def page():
        return node(2)

    hold = source.hold_next()
    calls = [start(node, 1)]
    hold.reached()
    calls.append(start(node, 2))
    eventually(lambda: function_of(memory, "node:{id}").limit._waiting)
    calls.append(start(page))
    until_waiting(memory, 1)
    hold.release()
    assert results(calls) == [("v1", ("two", False)), ("two", False), ("two", False)]


def test_a_function_that_calls_itself_through_one_that_is_switched_off_does_not_deadlock(namespace):
    async def main(cache):
        @cache.cached("node:{id}", ttl="5m", max_concurrent_loads=1, timeout="5s")
        async def node(id):
            return id == 1 and await page()

        @cache.cached("page", ttl="5m")
        async def page():
            return [await node(2)]

        await cache.aset_mode("off", "page")
        return await node(1)

    with Cache("memory://", namespace=namespace) as cache:
        assert asyncio.run(main(cache)) == [False]
