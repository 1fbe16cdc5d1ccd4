"""Redis is dead, hung, full or refusing: calls succeed, loads are bounded, and no invalidation is lost."""

import logging
from random import Random

import pytest

from seawall._core.backlog import Backlog
from seawall._core.invalidation import deliver_backlog, queue
from seawall._keys.names import EVERYTHING
from seawall.testing.server import free_port
from tests.core.test_invalidation import product_in
from tests.support.staging import engine_of, function_of, key_of, results, start, until_waiting
from verify.servers.rigs import RIGS, Single, eventually


def lines(caplog, words):
    return sum(words in record.getMessage() for record in caplog.records)


def is_back(cache):
    runtime = cache._runtime_ref.live()
    return runtime.redis.router.review() and not runtime.engine.backlog.names


def until_shared(product, other, source):
    """Until a value that one process loads reaches the other through Redis."""
    fresh = iter(range(1000, 10**6))

    def is_shared():
        product(id := next(fresh))
        other(id)
        return source.reads.count(id) == 1

    eventually(is_shared)


@pytest.mark.parametrize("kind", RIGS)
def test_redis_hangs_and_then_dies(kind, connect, source, caplog):
    with RIGS[kind]() as rig:
        cache, other = connect(rig, timeout=0.3), connect(rig, timeout=0.3)
        product, elsewhere = product_in(cache, source), product_in(other, source)
        until_shared(product, elsewhere, source)
        assert product(1) == elsewhere(1) == "v1"
        primaries = rig.primaries()
        for server in primaries:
            server.pause()
        source.rows[1] = "v2"
        receipt = product.invalidate(1)
        assert receipt.queued and not receipt and cache.stats().queued_invalidations == 1
        assert product.many([1, 2]) == ["v2", "two"] and elsewhere(3) == "three"
        for server in primaries:
            server.resume()
        eventually(lambda: product(1) == "v2" and is_back(cache))
        eventually(lambda: elsewhere(1) == "v2")
        until_shared(product, elsewhere, source)
        for server in rig.servers:
            server.kill()
        source.rows[1] = "v3"
        assert product.refresh(1) == "v3"
        eventually(lambda: elsewhere(1) == "v3")
    assert lines(caplog, "Invalidations are queued") == 2


def test_a_service_starts_without_redis_and_logs_each_change_once(own_rig, connect, source, caplog):
    own_rig.server.kill()
    cache = connect(own_rig, settled=False)
    product = product_in(cache, source)
    for id in range(100):
        assert product(id) == source.rows.get(id)
        assert product.invalidate(id).queued
    own_rig.server.start()
    eventually(lambda: lines(caplog, "answers again") and is_back(cache))
    until_shared(product, product_in(connect(own_rig), source), source)
    warnings = [record.getMessage()[:12] for record in caplog.records if record.levelno >= logging.WARNING]
    assert warnings == ["Redis is unr", "Invalidation", "Redis at 127"]


def test_only_the_first_calls_wait_for_a_hung_redis(own_rig, connect, source, monkeypatch):
    cache = connect(own_rig, timeout=0.2)
    product, router = product_in(cache, source), cache._runtime_ref.live().redis.router
    own_rig.server.pause()
    eventually(lambda: product.refresh(1) == "v1" and router.only.failure)
    monkeypatch.setattr("seawall._redis.router.Send", lambda *_: pytest.fail("a command was sent"))
    assert [product(2), product.many([3]), product.invalidate(2).queued] == ["two", ["three"], True]
    monkeypatch.undo()
    own_rig.server.resume()


def refuse(rig, answer):
    """Bring a real server to give this answer. Returns what ends it."""
    redis = rig.at("any")
    if answer == "NOSCRIPT":
        redis.script_flush()
        return lambda: None
    if answer == "OOM":
        redis.config_set("maxmemory", 1)
        return lambda: redis.config_set("maxmemory", 0)
    if answer == "READONLY":
        redis.replicaof("127.0.0.1", free_port())
        return lambda: redis.replicaof("NO", "ONE")
    if answer == "MISCONF":
        (rig.server.folder / "dump.rdb").mkdir()
        redis.config_set("save", "3600 1")
        redis.bgsave()
        eventually(lambda: redis.info("persistence")["rdb_last_bgsave_status"] == "err")
        return lambda: redis.config_set("save", "")
    redis.mset({f"ballast {n}": bytes(range(256)) * 4 for n in range(5000)})
    redis.config_set("key-load-delay", 10_000, "loading-process-events-interval-bytes", 1024)
    reloading = start(redis.__class__("127.0.0.1", rig.server.port, socket_timeout=60).execute_command, "DEBUG RELOAD")
    eventually(lambda: redis.info("persistence")["loading"])
    return lambda: (redis.config_set("key-load-delay", 0), reloading.result(30))


@pytest.mark.parametrize("answer", ["NOSCRIPT", "OOM", "READONLY", "LOADING", "MISCONF"])
def test_whatever_redis_answers_the_call_succeeds_and_the_invalidation_arrives(connect, source, answer, caplog):
    with Single("enable-debug-command yes", "rdbcompression no") as rig:
        cache, other = connect(rig, timeout=2), connect(rig, timeout=2)
        product, elsewhere = product_in(cache, source), product_in(other, source)
        assert product(1) == elsewhere(1) == "v1"
        relent = refuse(rig, answer)
        assert [product(2), elsewhere(3), *product.many([3, 4])] == ["two", "three", "three", None]
        source.rows[1] = "v2"
        receipt = product.invalidate(1)
        assert receipt.confirmed == (answer in ("NOSCRIPT", "OOM"))
        assert product(1) == "v2" and (not receipt or elsewhere(1) == "v2")
        # The monitor may see the new role before any write is refused.
        assert f"errorstat_{answer}" in rig.at("any").info("errorstats") or lines(caplog, "is a replica")
        relent()
        eventually(lambda: is_back(cache) and is_back(other))
        until_shared(product, elsewhere, source)
        eventually(lambda: elsewhere(1) == "v2")
        assert product_in(connect(rig), source)(1) == "v2"
        assert len([record for record in caplog.records if record.levelno >= logging.WARNING]) <= 5


def test_a_full_redis_is_no_outage(own_rig, connect, source, caplog):
    cache, other = connect(own_rig, outage_ttl=0), connect(own_rig)
    product, elsewhere = product_in(cache, source), product_in(other, source)
    elsewhere.many([1, 4])
    refuse(own_rig, "OOM")
    assert [product(id) for id in (1, 2, 2, 3, 3, 2, 4)] == ["v1", "two", "two", "three", "three", "two", None]
    assert source.reads == [1, 4, 2, 3]
    source.rows[2] = "new"
    assert elsewhere.invalidate(2)
    assert product(2) == "new"
    assert (lines(caplog, "OOM"), lines(caplog, "unreachable")) == (1, 0)


def page_on(product, cache, loads):
    return cache.cached("page:{id}", ttl="5m")(lambda id: (loads.append(id), product(1))[1])


def test_what_is_built_on_a_value_that_was_loaded_without_redis_is_shared_once_that_is_back(own_rig, connect, source):
    caches, loads = [connect(own_rig) for _ in range(3)], []
    products = [product_in(cache, source) for cache in caches]
    relent = refuse(own_rig, "OOM")
    assert [product(1) for product in products] == ["v1"] * 3 and source.reads == [1] * 3
    relent()
    assert [product(1) for product in products] == ["v1"] * 3 and source.reads == [1] * 3
    pages = [page_on(product, cache, loads) for product, cache in zip(products, caches, strict=True)]
    for id, first in enumerate(pages):
        assert [page(id) for page in (first, *pages)] == ["v1"] * 4
    assert loads == [0, 1, 2] and source.reads == [1] * 4
    source.rows[1] = "v2"
    assert products[0].invalidate(1)
    assert [page(0) for page in pages] == ["v2"] * 3


@pytest.mark.parametrize("failing", ["Redis", "the source"])
def test_such_a_value_is_still_served_if_it_cannot_be_loaded_with_redis(own_rig, connect, source, failing):
    cache = connect(own_rig)
    page = page_on(product := product_in(cache, source), cache, [])
    relent = refuse(own_rig, "OOM")
    product(1)
    if failing == "the source":
        relent()
        source.error = ConnectionError()
    assert page(1) == "v1" and source.reads == [1] * (1 + (failing == "the source"))


def test_a_redis_that_evicts_never_gives_an_old_value(connect, source):
    with Single("maxmemory 2mb", "maxmemory-policy allkeys-random") as rig:
        writer = connect(rig)
        product = product_in(connect(rig, local_memory=0), source, tags=["all"])
        for version in range(3):
            source.rows = dict.fromkeys(range(60), str(version) + Random(version).randbytes(30_000).hex())
            writer.invalidate("all")
            assert all(product(id)[0] == str(version) for id in [*range(60), *range(60)])
        assert rig.at("any").info("stats")["evicted_keys"]


def test_one_dead_shard_leaves_the_others_in_use(connect, source):
    with RIGS["cluster"]("cluster-require-full-coverage no") as rig:
        cache = connect(rig)
        product, elsewhere = product_in(cache, source), product_in(connect(rig), source)
        source.rows = {id: id for id in range(30)}
        product.warm(range(30))
        home = rig.owner(cache._runtime_ref.live().redis.keys.state)
        dead = next(server for server in rig.servers if server is not home)
        lost = [id for id in range(30) if rig.owner(key_of(cache, f"product:{id}")) is dead]
        dead.kill()
        assert elsewhere.many(range(30)) == list(range(30))
        assert source.reads[30:] == lost


def test_a_name_on_a_dead_shard_waits_alone_and_the_others_are_delivered_once(connect, source):
    with RIGS["cluster"]("cluster-require-full-coverage no") as rig:
        writer, reader = connect(rig, local_memory=0), connect(rig)
        keys = writer._runtime_ref.live().redis.keys
        dead = next(server for server in rig.servers if server is not rig.owner(keys.state))
        lost, (changed, kept) = (
            [id for id in range(30) if (rig.owner(key_of(writer, f"product:{id}")) is dead) == wanted][:2]
            for wanted in (True, False)
        )
        here, there, source.rows = product_in(writer, source), product_in(reader, source), dict.fromkeys(range(30), 1)
        there.many([lost[0], changed, kept])
        dead.kill()
        source.rows |= {lost[0]: 2, changed: 2}
        assert writer.invalidate(f"product:{lost[0]}", f"product:{changed}").queued
        assert there.many([lost[0], changed]) == [2, 2]
        assert list(engine_of(writer).backlog.names) == [f"product:{lost[0]}"]
        reads, position = len(source.reads), rig.at(keys.state).hget(keys.state, "position")
        writer._runtime_ref.live().blocking.run(deliver_backlog(engine_of(writer)))
        assert here.many([changed, kept]) == [2, 1] and len(source.reads) == reads
        assert rig.at(keys.state).hget(keys.state, "position") == position
        dead.start()
        eventually(lambda: not engine_of(writer).backlog.names)


def test_an_entry_whose_tag_is_still_queued_is_not_served_from_redis(own_rig, connect, source, monkeypatch):
    cache = connect(own_rig, local_memory=0)
    product = product_in(cache, source, tags=lambda row: [f"row:{row}"])
    product.many([1, 2])
    monkeypatch.setattr("seawall._runtime.runtime.deliver_backlog", lambda _: iter(()))
    source.rows[1] = "v2"
    queue(engine_of(cache), ["row:v1"])
    assert product.many([1, 2]) == ["v2", "two"] and source.reads == [1, 2, 1]


def test_in_an_outage_values_are_served_for_outage_ttl(clock, alone, source):
    product = product_in(alone, source, ttl="1h")

    @alone.cached("brand:{id}", ttl="1h", outage_ttl="10m")
    def brand(id):
        return source.read(id)

    product(1), brand(2)
    clock.advance("20m")
    with clock.outage():
        source.rows = {1: "new", 2: "new"}
        assert brand(2) == "two"
        clock.advance(1.1)
        assert (product(1), brand(2)) == ("new", "two")
        clock.advance("10m")
        assert brand(2) == brand(2) == "new"
    assert source.reads == [1, 2, 1, 2]


def test_in_an_outage_callers_still_share_a_load(clock, alone, source):
    product = product_in(alone, source)
    with clock.outage():
        hold = source.hold_next()
        calls = [start(product, 1) for _ in range(8)]
        until_waiting(alone, 7)
        hold.release()
        assert results(calls) == ["v1"] * 8 and source.reads == [1]


@pytest.mark.parametrize("when", ["during", "just after"])
def test_a_function_starts_with_16_loads_in_an_outage_and_just_after_it_and_holds_no_other_up(
    own_rig, connect, source, when
):
    cache = connect(own_rig)
    product = product_in(cache, source)

    @cache.cached("hasty:{id}", ttl="5m", timeout="10ms")
    def hasty(id):
        return "loaded"

    own_rig.server.kill()
    product(0)
    if when == "just after":
        own_rig.server.start()
        eventually(lambda: is_back(cache))
    holds = [source.hold_next() for _ in range(16)]
    calls = [start(product, id) for id in range(1, 41)]
    limit = function_of(cache, "product:{id}").adaptive_limit
    eventually(lambda: len(limit._waiting) == 24 and len(source.reads) == 17)
    assert hasty(1) == "loaded"
    for hold in holds:
        hold.release()
    assert results(calls) == [source.rows.get(id) for id in range(1, 41)]


def test_redis_is_not_read_for_a_name_that_is_still_queued(own_rig, connect, source, monkeypatch):
    cache = connect(own_rig, local_memory=0)
    product = product_in(cache, source)
    product(1)
    monkeypatch.setattr("seawall._runtime.runtime.deliver_backlog", lambda _: iter(()))
    relent = refuse(own_rig, "MISCONF")
    source.rows[1] = "v2"
    assert product.invalidate(1).queued
    relent()
    eventually(cache._runtime_ref.live().redis.router.review)
    assert own_rig.at("any").exists(key_of(cache, "product:1"))
    assert product(1) == "v2"


@pytest.mark.parametrize("overflows", [False, True])
def test_closing_delivers_the_backlog_which_is_one_clear_if_it_overflowed(
    own_rig, connect, source, monkeypatch, overflows
):
    monkeypatch.setattr("seawall._core.backlog.MOST_QUEUED", 10)
    cache = connect(own_rig)
    product_in(cache, source).warm([1, 2])
    cache._runtime_ref.live()._periodic.clear()
    relent = refuse(own_rig, "MISCONF")
    source.rows = {1: "new", 2: "new"}
    assert cache.invalidate("product:1", *map(str, range(20 * overflows))).queued
    assert cache.stats().queued_invalidations == 1
    relent()
    cache.close()
    assert product_in(connect(own_rig), source).many([1, 2]) == ["new", "new" if overflows else "two"]


def test_a_backlog_that_is_lost_at_exit_is_an_error_in_the_log(own_rig, connect, caplog):
    cache = connect(own_rig)
    own_rig.server.kill()
    cache.invalidate("a", "b")
    cache.close()
    assert lines(caplog, "2 invalidations never reached Redis") == 1


def test_a_name_that_is_queued_again_during_its_delivery_stays_queued():
    backlog = Backlog()
    backlog.add(["a", "b"])
    under_way = backlog.first(10, bool)
    backlog.add(["a"])
    backlog.delivered(under_way, 0.0)
    assert list(backlog.names) == ["a"]
    backlog.add([EVERYTHING])
    under_way = backlog.first(10, bool)
    backlog.add(["c"])
    backlog.delivered(under_way, 0.0)
    assert list(backlog.names) == [EVERYTHING]


def test_only_recent_invalidations_are_repeated_for_a_new_primary():
    backlog = Backlog()
    backlog.note_sent(["old"], 0.0)
    backlog.note_sent(["recent"], 10.0)
    backlog.repeat_recent(20.0)
    assert list(backlog.names) == ["recent"]
