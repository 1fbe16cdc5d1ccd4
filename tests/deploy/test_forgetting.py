"""Redis takes deletes back: by a flush, a restart, a failover or eviction. None of it may bring a value back."""

import itertools

import pytest

from seawall._redis.layouts import Finder
from seawall._redis.url import parse
from tests.core.test_invalidation import product_in
from tests.support.staging import engine_of, key_of, redis_of, start
from verify.servers.rigs import Cluster, Sentinel, eventually


def epoch_of(cache):
    """The namespace's epoch, once this cache is in touch with Redis."""
    runtime = cache._runtime_ref.live()
    eventually(lambda: runtime.blocking.run(runtime.engine.reader.renew()) is None and not runtime.engine.backlog.names)
    return runtime.engine.reader.epoch


def address_of(cache, name):
    return cache._runtime_ref.live().redis.router.owner(key_of(cache, name)).address


@pytest.mark.parametrize("lost", ["everything", "state", "holders", "directory:0", "directory:1"])
def test_a_writer_waits_out_the_leases_that_redis_forgot(own_rig, connect, source, lost):
    reader, writer = connect(own_rig), connect(own_rig)
    product = product_in(reader, source)
    assert product(1) == product(1) == product(1)
    before = epoch_of(writer)
    with engine_of(reader).lock:  # the reader hears nothing, as if it were paused
        lease = engine_of(reader).reader.lease
        client = own_rig.at("")
        client.flushall() if lost == "everything" else client.delete(redis_of(reader).keys.home + b"2:" + lost.encode())
        source.rows[1] = "v2"
        assert writer.invalidate("product:1")
        assert engine_of(reader).now() > lease
    assert product(1) == "v2"
    assert epoch_of(writer) != before


@pytest.mark.parametrize("local_memory", ["1MB", 0])
def test_a_restart_from_an_old_snapshot_brings_nothing_back(own_rig, connect, source, local_memory):
    cache = connect(own_rig, local_memory=local_memory)
    product = product_in(cache, source)
    product(1)
    own_rig.at("").save()
    source.rows[1] = "v2"
    assert product.invalidate(1)
    own_rig.server.kill()
    own_rig.server.start()
    assert own_rig.at("").exists(key_of(cache, "product:1"))
    assert product(1) == product_in(connect(own_rig), source)(1) == "v2"


def test_a_load_that_spans_a_new_epoch_is_not_kept(own_rig, connect, source):
    product, writer = product_in(connect(own_rig), source, tags=lambda row: ["rows"]), connect(own_rig)
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    source.rows[1] = "v2"
    writer.invalidate("rows")
    own_rig.at("").delete(writer._runtime_ref.live().redis.keys.state)
    hold.release()
    assert (slow.result(), product(1)) == ("v1", "v2")


def test_a_reader_whose_inbox_is_lost_clears_only_itself(own_rig, connect, source):
    reader, writer = connect(own_rig), connect(own_rig)
    product = product_in(reader, source)
    product.many([1, 2, 3])
    before = epoch_of(reader)
    with engine_of(reader).lock:
        assert writer.invalidate("product:3")  # the reply that is on its way to the reader takes this one
        source.rows[1] = "v2"
        assert writer.invalidate("product:1")
        assert own_rig.at("").delete(redis_of(reader).keys.inbox + redis_of(reader).id)
    assert product.many([1, 2]) == ["v2", "two"]
    assert source.reads == [1, 2, 3, 1]
    assert epoch_of(reader) == before


def test_the_streams_and_the_marks_stay_bounded(own_rig, connect):
    cache, client = connect(own_rig), own_rig.at("")
    keys = redis_of(cache).keys
    for batch in range(4):
        cache.invalidate(*(f"name:{batch}:{n}" for n in range(500)), wait=False)
        client.hincrby(keys.state, "position", 400_000)  # as if that many more had followed
    assert [client.hlen(keys.home + b"2:marks:%d" % generation) for generation in (0, 1)] == [501, 501]
    assert client.xlen(keys.recent) == 1


@pytest.mark.parametrize(
    "policy",
    [
        "noeviction",
        "volatile-ttl",
        *map("-".join, itertools.product(["allkeys", "volatile"], ["lru", "lfu", "random"])),
    ],
)
def test_no_eviction_policy_gives_a_stale_value(own_rig, connect, source, policy):
    reader, writer = connect(own_rig, local_memory=0), connect(own_rig)
    client, product = own_rig.at(""), product_in(reader, source, tags=["group:{id}"])
    product(0)
    client.config_set("maxmemory-policy", policy)
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 800_000)
    for version in range(3):
        source.rows = dict.fromkeys(range(150), (version, "x" * 7500))
        assert writer.invalidate(*(f"group:{id}" for id in source.rows), wait=False).sent
        for _ in range(2):
            assert list(map(product, source.rows)) == list(source.rows.values())
    assert client.info("stats")["evicted_keys"] or reader.stats().total.redis_errors


def test_calls_do_not_wait_for_a_redis_that_evicts_everything_at_once(own_rig, connect, source):
    product = product_in(connect(own_rig, timeout=1000, local_memory=0), source)
    own_rig.at("").config_set("maxmemory-policy", "allkeys-lru")
    own_rig.at("").config_set("maxmemory", 1)
    assert product(1) == "v1"
    source.rows[1] = "v2"
    assert product.invalidate(1).queued
    assert product(1) == "v2"


def test_sentinel_failover_loses_no_invalidation(connect, source):
    with Sentinel(sentinels=1) as rig:
        writer, reader = connect(rig), connect(rig)
        product = product_in(reader, source)
        product(1)
        old, new = rig.servers
        rig.client(old).wait(1, 5000)
        # The replica misses the delete, and is then promoted with the old value in it.
        rig.client(old).acl_setuser(
            "default", enabled=True, nopass=True, keys=["*"], commands=["+@all", "-psync", "-sync"]
        )
        rig.client(old).client_kill_filter(_type="replica")
        source.rows[1] = "v2"
        assert writer.invalidate("product:1")
        writer.close()
        rig.fail_over()
        eventually(lambda: address_of(reader, "product:1")[1] == new.port)
        assert rig.client(new).exists(key_of(reader, "product:1"))
        assert product(1) == product_in(connect(rig, local_memory=0), source)(1) == "v2"


def test_what_was_sent_to_a_deposed_primary_is_sent_again(connect, source, monkeypatch):
    with Sentinel(sentinels=1) as rig:
        writer = connect(rig)
        monitor = writer._runtime_ref.live().monitor
        layout = monitor._layout
        monkeypatch.setattr(monitor._finder, "find", lambda: (yield from ()) or layout)  # it has not heard yet
        rig.fail_over()
        product = product_in(connect(rig), source)
        assert product(1) == "v1"
        source.rows[1] = "v2"
        assert writer.invalidate("product:1", wait=False).sent
        monkeypatch.undo()
        eventually(lambda: product(1) == "v2")


def test_sentinel_replaces_a_dead_primary(connect, source):
    with Sentinel(sentinels=1, down_after=300) as rig:
        cache = connect(rig)
        product = product_in(cache, source)
        product(1)
        eventually(lambda: rig.client(rig.sentinels[0]).sentinel_slaves("main"))
        rig.servers[0].kill()
        source.rows[1] = "v2"
        product.invalidate(1)
        assert product(1) == "v2"
        eventually(lambda: product.invalidate(2))
        assert product_in(connect(rig), source)(1) == "v2"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(replicas=True) as rig:
        yield rig


def pick(cluster, cache, shard):
    """An id and the server to fail over: that of the home slot, or another that has the id's entry."""
    eventually(lambda: cluster.is_whole() and cluster.is_synced())
    home = cluster.owner(cache._runtime_ref.live().redis.keys.state)
    id = next(id for id in itertools.count(10) if cluster.owner(key_of(cache, f"product:{id}")) is not home)
    return id, home if shard == "home" else cluster.owner(key_of(cache, f"product:{id}"))


def test_an_orderly_cluster_failover_keeps_the_cache_warm(connect, source):
    with Cluster(replicas=True) as cluster:  # its own, as a Cluster will not vote twice on one shard so soon
        cache = connect(cluster, local_memory=0)
        product, before = product_in(cache, source), epoch_of(cache)
        for shard in "home", "data":
            id, old = pick(cluster, cache, shard)
            source.rows[id] = "v1"
            product(id)
            new = cluster.fail_over(old)
            eventually(lambda old=old: cluster.info(old)["role"] == "slave" and cluster.is_whole())
            # Until gossip has spread, the shard is out for a moment, and calls go to the source.
            redis = cache._runtime_ref.live().redis
            key = redis.keys.state if shard == "home" else key_of(cache, f"product:{id}")
            eventually(lambda r=redis.router, key=key, new=new: r.owner(key).address[1] == new.port and r.review())
            assert product(id) == "v1"
            assert (source.reads, epoch_of(cache)) == ([id], before)


@pytest.mark.parametrize("shard", ["home", "data"])
def test_a_cluster_failover_that_lost_a_delete_brings_nothing_back(cluster, connect, source, shard):
    writer, reader = connect(cluster), connect(cluster, local_memory=0)
    id, old = pick(cluster, writer, shard)
    product, source.rows[id] = product_in(reader, source), "v1"
    product(id)
    client, replica = cluster.client(old), cluster.replica_of(old)
    eventually(lambda: cluster.info(replica)["master_repl_offset"] >= cluster.info(old)["master_repl_offset"])
    client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    client.client_kill_filter(_type="replica")
    source.rows[id] = "v2"
    assert product_in(writer, source).invalidate_all() if shard == "home" else writer.invalidate(f"product:{id}")
    writer.close()
    cluster.fail_over(old, "TAKEOVER")
    eventually(lambda: cluster.info(old)["role"] == "slave")
    client.execute_command("ACL", "SETUSER", "default", "+@all")
    assert cluster.at(key_of(reader, f"product:{id}")).exists(key_of(reader, f"product:{id}"))
    assert product(id) == "v2"


def test_a_shard_that_lists_its_dead_primary_and_no_slots_is_found_all_the_same():
    """The replies are those of Redis 7.2 and 7.4 after a crash, for as long as the old primary stays away."""

    def node(port, health):
        return [b"id", b"%d" % port, b"port", port, b"endpoint", b"h", b"role", b"master", b"health", health]

    shards = [
        [b"slots", [], b"nodes", [node(1, b"fail"), node(2, b"online")]],
        [b"slots", [100, 16383], b"nodes", [node(3, b"online")]],
    ]
    slots = [[100, 16383, [b"h", 3, b"3", []]], [0, 99, [b"h", 2, b"2", []]]]
    search = Finder(parse("redis+cluster://h:3")).find()
    next(search)
    assert b"SLOTS" in search.send([[shards]]).parts[0][1]
    with pytest.raises(StopIteration) as found:
        search.send([[slots]])
    owners = {primary.address: primary.slots for primary in found.value.value.primaries}
    assert owners == {("h", 2): (range(100),), ("h", 3): (range(100, 16384),)}
