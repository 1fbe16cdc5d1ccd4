"""Loads stay shared when they cannot be stored, and no caller waits for more than two."""

import pytest

from seawall.ext import running_load
from tests.core.test_invalidation import product_in
from tests.support.staging import engine_of, key_of, redis_of, results, start, until_waiting, until_waiting_elsewhere
from verify.servers.rigs import eventually


@pytest.fixture
def watched(monkeypatch):
    """`watched(cache)` gives the list of the leases whose progress that cache has asked for."""

    def watch(cache):
        backend, asked = redis_of(cache), []
        progress = backend.progress
        monkeypatch.setattr(backend, "progress", lambda request, lease: asked.append(lease) or progress(request, lease))
        return asked

    return watch


@pytest.fixture
def second_load(process, source, watched, monkeypatch):
    """A caller arrives during one load, which is invalidated. Another process then begins the next."""

    def stage(around=lambda cache, product: product, tags=(), **options):
        writer, first, second, waiting = process(), process(), process(), process(**options)
        asked, holds = watched(waiting), [source.hold_next(), source.hold_next()]
        loads = [start(product_in(first, source, tags=tags), 1)]
        holds[0].reached()
        product, is_paused, claim = around(waiting, product_in(waiting, source, tags=tags)), [], redis_of(waiting).claim

        def paused_claim(*arguments):
            while is_paused:
                is_paused.append(None)
                yield from engine_of(waiting).backend.progress(arguments[0], b"")
            return (yield from claim(*arguments))

        monkeypatch.setattr(redis_of(waiting), "claim", paused_claim)
        early = start(product, 1)
        until_waiting_elsewhere(waiting)
        is_paused.append(None)  # or it might win the next lease itself
        eventually(lambda: len(is_paused) > 1)
        source.rows[1] = "v2"
        arrived = engine_of(waiting).now()
        assert writer.invalidate("product:1")
        eventually(lambda: engine_of(waiting).now() > arrived + 0.1)  # beyond the doubt about a lease's age
        loads.append(start(product_in(second, source, tags=tags), 1))
        holds[1].reached()
        monkeypatch.setattr(redis_of(waiting), "claim", claim)
        eventually(lambda: is_paused.clear() or any(asked))
        holds[0].release()
        assert loads[0].result() == "v1"
        return writer, waiting, product, early, holds[1]

    return stage


@pytest.mark.parametrize("local_memory", ["1MB", 0])
def test_a_load_that_is_not_stored_answers_those_who_came_before_it_and_nobody_else(second_load, source, local_memory):
    writer, waiting, product, early, hold = second_load(local_memory=local_memory)
    source.rows[1] = "v3"
    assert writer.invalidate("product:1")
    late = start(product, 1)
    until_waiting(waiting, 1)
    hold.release()
    assert results([early, late]) == ["v2", "v3"]
    assert source.reads == [1, 1, 1]


def test_a_value_that_is_built_on_one_that_was_handed_over_goes_to_its_own_caller_alone(second_load, source):
    def around(cache, product):
        return cache.cached("page:{id}", ttl="5m")(lambda id: loads.append(running_load()) or product(id))

    loads = []
    writer, _, _, early, hold = second_load(around)
    assert writer.invalidate("product:1")
    hold.release()
    assert early.result() == "v2" and source.reads == [1, 1]
    assert [load.is_shared for load in loads] == [False]


def test_after_an_unconfirmed_invalidation_a_process_takes_nothing_that_may_rest_on_it(second_load, source):
    writer, waiting, _, early, hold = second_load(tags=lambda row: ["inner"])
    assert waiting.invalidate("inner", wait=False).sent and writer.invalidate("product:1")
    source.rows[1] = "v3"
    hold.release()
    assert early.result() == "v3"


def test_after_a_load_that_failed_the_waiter_loads_for_itself(second_load, source):
    writer, _, _, early, hold = second_load()
    assert writer.invalidate("product:1")
    source.error = OSError("down")
    hold.release()
    assert early.exception() is source.error and source.reads == [1, 1, 1]


def test_a_value_whose_stamp_expired_during_a_long_load_is_stored(rig, process, source, monkeypatch):
    monkeypatch.setattr("seawall._core.load.CLAIM_KEPT", 0)
    cache = process()
    product = product_in(cache, source)
    for id, is_invalidated in (1, False), (2, True):
        hold = source.hold_next()
        slow = start(product, id)
        hold.reached()
        if is_invalidated:
            assert process().invalidate(f"product:{id}")
        else:
            assert rig.at(key := key_of(cache, f"product:{id}")).delete(key)
        hold.release()
        assert slow.result() == product_in(process(), source)(id)
    assert source.reads == [1, 2, 2]


def test_a_process_that_takes_over_a_lapsed_lease_can_hold_others_up_for_no_longer(rig, process, source, monkeypatch):
    monkeypatch.setattr("seawall._redis.backend.RedisBackend.extend", lambda *_: (yield from ()))
    caches, holds = [process(), process()], [source.hold_next(), source.hold_next()]
    client, calls, lengths = rig.at(key := key_of(caches[0], "product:1")), [], []
    for cache, hold in zip(caches, holds, strict=True):
        calls.append(start(product_in(cache, source), 1))
        hold.reached()
        ((field, lease),) = [item for item in client.hgetall(key).items() if item[0].startswith(b"l")]
        deadline, began = map(int, lease.split()[0].split(b"/"))
        lengths.append(deadline - began)
        client.hset(key, field, b"1/" + lease.partition(b"/")[2])
    for hold in holds:
        hold.release()
    assert results(calls) == ["v1", "v1"] and lengths == [2000, 2000]


def test_callers_share_a_value_that_is_built_on_a_stale_one(clock, alone, source):
    product = product_in(alone, source, ttl=10, stale_ttl=1000)

    @alone.cached("page", ttl="1h")
    def page():
        return product(1), source.read(2)

    product(1)
    clock.advance(11)
    holds = [source.hold_next(), source.hold_next()]
    calls = [start(product, 1)]
    holds[0].reached()
    calls.append(start(page))
    holds[1].reached()
    calls += [start(page) for _ in range(5)]
    until_waiting(alone, 5)
    holds[1].release()
    assert results(calls[1:]) == [("v1", "two")] * 6
    holds[0].release()
    results(calls)
    assert source.reads == [1, 1, 2]
    assert page() == page() and source.reads == [1, 1, 2, 2]


def test_a_reader_that_is_far_behind_skips_what_it_cannot_fetch_in_a_few_round_trips(own_rig, connect, source):
    reader, writer, trips = connect(own_rig), connect(own_rig), []
    product, backend, runtime = product_in(reader, source), redis_of(reader), reader._runtime_ref.live()
    assert product(1) == "v1"
    follow, keys, client = backend.follow, backend.keys, own_rig.at("")
    with engine_of(reader).lock:
        source.rows[1] = "v2"
        head, notices = int(client.hget(keys.state, "broadcast")), client.pipeline()
        for position in range(head + 1, head + 20_001):
            notices.xadd(keys.broadcast, {"r": "", "p": 0, "a": 0, "n": b"\x91\xa1x"}, f"{position}-0")
        notices.hset(keys.state, "broadcast", position).execute()
        assert product_in(writer, source).invalidate_all()
        backend.follow = lambda *arguments: trips.append(arguments) or follow(*arguments)
        assert runtime.blocking.run(engine_of(reader).reader.renew()) is None
        assert len(trips) <= 5
    assert product(1) == "v2"
