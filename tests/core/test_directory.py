"""A write costs what its readers hold: it tells the holders of its names, waits for them, and for nobody else."""

import pytest

from seawall._core.events import SlowConfirmation
from seawall._core.ports import HOLD, LONGEST_LEASE
from seawall.errors import RedisError
from seawall.testing.server import free_port
from tests.core.test_invalidation import product_in
from tests.support.staging import engine_of, redis_of, results, start
from verify.servers.proxy import Proxy
from verify.servers.rigs import eventually


def awaited_by(writer, *names):
    """Invalidate, and return the processes that the writer would have to wait for."""
    runtime = writer._runtime_ref.live()
    ticket = runtime.blocking.run(runtime.redis.invalidate(names, "0" * 16))
    if ticket.to_post:
        runtime.blocking.run(runtime.redis.post(ticket.to_post, 0.0))
    return {reader[:-1].encode() for reader in ticket.awaited}


def extend_lease(rig, cache):
    """So that a test need not hurry."""
    runtime, reader = cache._runtime_ref.live(), engine_of(cache).reader
    runtime.blocking.run(runtime.redis.follow(reader.epoch, reader.broadcast, reader.inbox, 60.0))


def inbox_length(rig, cache):
    inbox = redis_of(cache).keys.inbox + redis_of(cache).holder
    return rig.at(inbox).xlen(inbox)


@pytest.fixture
def overheard(own_rig, connect):
    """A writer behind a proxy, the proxy, and the writer's requests with a key of "nobody". Reports have the name."""
    with Proxy(own_rig.server.port) as proxy:
        connect(own_rig)
        writer, requests = connect(proxy, local_memory=0), []
        assert writer.invalidate("first")
        proxy.loses_reply = lambda request: requests.append(request) if b"::nobody" in request else False
        yield writer, proxy, requests
        proxy.delay = 0
        writer.close()


def test_only_the_holders_of_a_name_are_told_and_awaited(rig, process, source):
    writer, one, two = process(), process(), process()
    product_in(one, source, tags=["all"])(1), product_in(two, source, tags=["all"])(2)
    extend_lease(rig, one), extend_lease(rig, two)
    with engine_of(one).lock, engine_of(two).lock:  # neither can acknowledge
        assert awaited_by(writer, "product:3", "other") == set()
        assert (inbox_length(rig, one), inbox_length(rig, two)) == (0, 0)
        assert awaited_by(writer, "product:1") == {redis_of(one).id}
        assert (inbox_length(rig, one), inbox_length(rig, two)) == (1, 0)
        assert awaited_by(writer, "all") == {redis_of(one).id, redis_of(two).id}


def test_a_second_writer_waits_for_a_holder_that_has_not_applied_the_first_notice(rig, process, source):
    writer, reader = process(), process()
    product_in(reader, source)(1)
    extend_lease(rig, reader)
    with engine_of(reader).lock:
        assert awaited_by(writer, "product:1") == awaited_by(writer, "product:1") == {redis_of(reader).id}
    assert writer.invalidate("product:1")
    eventually(lambda: awaited_by(writer, "product:1") == set())


def test_a_paused_holder_delays_a_writer_until_its_lease_ends_and_once(own_rig, connect, source):
    reader, writer, slow = connect(own_rig), connect(own_rig), []
    writer.subscribe(slow.append, SlowConfirmation)
    product, engine = product_in(reader, source), engine_of(reader)
    product.many([1, 2])
    with engine.lock:
        source.rows = {1: "v2", 2: "v2"}
        assert writer.invalidate("product:1")
        assert engine.now() > engine.reader.lease
        # A renewal may have been on its way when the reader stopped.
        eventually(lambda: awaited_by(writer, "product:1") == set(), timeout=LONGEST_LEASE * 10)
        assert awaited_by(writer, "product:2") == set()
    assert product.many([1, 2]) == ["v2", "v2"]
    assert all(event.processes == [redis_of(reader).id.decode()] for event in slow)


def test_the_first_acknowledgement_that_a_server_gets_is_passed_on_at_once(own_rig, connect, source):
    reader, writer = connect(own_rig), connect(own_rig)
    product_in(reader, source)(1)
    assert writer.invalidate("product:1")
    wake = redis_of(writer).keys.wake + redis_of(writer).id
    eventually(lambda: own_rig.at(wake).exists(wake), timeout=10)  # sooner than the reader's XREAD ends


def test_a_name_that_nobody_holds_takes_one_round_trip(overheard):
    writer, _, requests = overheard
    assert writer.invalidate("nobody:1", "nobody:2")
    assert [request.count(b"EVALSHA") for request in requests] == [1]


def test_a_miss_on_one_primary_takes_two_scripts(overheard, source):
    cache, _, requests = overheard
    cache.get_or_load("somebody", list, ttl="5m")  # Redis learns the scripts
    assert cache.get_or_load("nobody", lambda: source.read(1), ttl="5m", tags=["a", "b"]) == "v1"
    assert [count for request in requests if (count := request.count(b"EVAL"))] == [1, 1]


@pytest.mark.parametrize("changed", [0, 248, 249, 250, 599])
@pytest.mark.parametrize("is_late", [False, True])
def test_each_of_more_names_than_one_script_takes_gets_its_own_stamp_and_hold(process, source, changed, is_late):
    tags, writer = [f"tag:{n}" for n in range(600)], process()
    for tag in tags[max(changed - 1, 0) : changed + 2]:  # stamps that are made together are alike
        writer.get_or_load(tag, list, ttl="5m")
    holder, other = (product_in(process(), source, tags=(lambda _: tags) if is_late else tags) for _ in range(2))
    assert (holder(1), other(1), source.reads) == ("v1", "v1", [1])
    source.rows[1] = "v2"
    assert writer.invalidate(tags[changed])
    assert (holder(1), other(1), source.reads) == ("v2", "v2", [1, 1])


def test_a_full_server_gives_a_claim_the_entry_that_it_has_but_no_lease(own_rig, connect, source):
    product_in(connect(own_rig), source)(1)
    product, redis = product_in(cache := connect(own_rig), source), own_rig.at("")
    product(2)  # after a miss, the next call claims at once
    redis.config_set("maxmemory", 1)
    assert (product(1), product(3), source.reads) == ("v1", "three", [1, 2, 3])
    assert not redis.exists(redis_of(cache).keys.of("product:3"))


def test_a_replica_does_not_answer_for_the_directory_even_where_nothing_is_left_to_write(own_rig, connect):
    runtime = connect(own_rig, timeout=0.2, local_memory=0)._runtime_ref.live()
    runtime.blocking.run(runtime.redis.hold(["tag"], 0, ["tag"], 600))
    own_rig.at("").replicaof("127.0.0.1", free_port())
    with pytest.raises(RedisError):
        runtime.blocking.run(runtime.redis.hold(["tag"], 0, ["tag"], 60))


def test_concurrent_invalidations_share_round_trips(overheard):
    writer, proxy, requests = overheard
    proxy.delay = 0.05
    assert all(results([start(writer.invalidate, f"nobody:{n}") for n in range(20)]))
    assert sum(request.count(b"::nobody") for request in requests) == 20 and len(requests) < 10


def test_notices_that_their_writer_never_posts_arrive_with_the_next_renewal(rig, process, source):
    writer, reader = process(), process()
    product, runtime = product_in(reader, source), writer._runtime_ref.live()
    product.many([1, 2, 3])
    with engine_of(reader).lock:
        source.rows.update({1: "v2", 2: "v2"})
        for name in "product:1", "product:2":
            runtime.blocking.run(runtime.redis.invalidate([name], ""))
        engine_of(reader).reader.surrender()
    assert product.many([1, 2, 3]) == ["v2", "v2", "three"]
    assert reader.stats().total.local_hits == 1 and inbox_length(rig, reader) == 2


def test_an_entry_from_redis_is_not_served_again_before_it_is_held(process, source, monkeypatch):
    monkeypatch.setattr("seawall._core.holds.Holds.hold_waiting", lambda _: (yield from ()))
    writer, reader = process(local_memory=0), process()
    product_in(writer, source).many([1, 2])
    product = product_in(reader, source)
    assert product.many([1, 2]) == ["v1", "two"]
    source.rows[1] = "v2"
    assert awaited_by(writer, "product:1") == set()
    assert [product(1), product(2), product(2)] == ["v2", "two", "two"]
    assert reader.stats().total.local_hits == 2


@pytest.mark.parametrize("changed", [False, True])
def test_a_hold_that_has_run_out_is_renewed_and_shows_what_it_missed(rig, process, source, changed):
    writer, reader = process(), process()
    product, keys = product_in(reader, source), redis_of(reader).keys
    assert product(1) == product(1)
    (kept,) = engine_of(reader).local.named("product:1")
    assert kept.held_until <= engine_of(reader).now() + HOLD
    engine_of(reader).local.set_held(kept, engine_of(reader).now(), kept.position)
    for generation in 0, 1:
        rig.at(keys.state).hdel(keys.own + b"directory:%d" % generation, "product:1")
    if changed:
        source.rows[1] = "v2"
        assert awaited_by(writer, "product:1") == set()
    assert product(1) == source.rows[1]
    assert len(source.reads) == 1 + changed
    extend_lease(rig, reader)
    assert awaited_by(writer, "product:1") == {redis_of(reader).id}


def test_the_directory_forgets_a_hold_after_two_generations_and_no_sooner(rig, process, source):
    reader = process()
    product, keys = product_in(reader, source), redis_of(reader).keys
    client, listed = rig.at(keys.state), []
    product(1)
    for id in 2, 3:
        client.hset(keys.state, "directory began", 0)
        product(id)
        listed.append(any(client.hexists(keys.own + b"directory:%d" % n, "product:1") for n in (0, 1)))
    assert listed == [True, False]


@pytest.mark.parametrize("lost", ["marks:0", "marks:1"])
def test_lost_marks_keep_a_running_load_from_being_stored_and_void_nothing(rig, process, source, lost):
    writer, reader = process(), process()
    product = product_in(reader, source, tags=lambda row: [f"row:{row}"])
    product(2)
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    source.rows[1] = "v2"
    assert writer.invalidate("row:v1")
    key = redis_of(writer).keys.own + lost.encode()
    assert rig.at(key).delete(key)
    hold.release()
    assert [slow.result(), product(1), product(2)] == ["v1", "v2", "two"]
    assert source.reads == [2, 1, 1]
