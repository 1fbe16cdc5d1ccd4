"""Redis takes deletes back: by a flush, a restart, a failover or eviction. None of it may bring a value back."""

import contextlib
import itertools
import types

import pytest

from seawall import Cache
from seawall._base.steps import at_once
from seawall._redis import purge
from seawall._redis.layouts import Finder
from seawall._redis.slots import slot_of
from seawall._redis.url import parse
from seawall.atomics.store import key_prefix
from tests.core.test_invalidation import product_in
from tests.support.staging import engine_of, key_of, redis_of, start
from verify.servers.rigs import Cluster, Sentinel, Single, eventually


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
        client.flushall() if lost == "everything" else client.delete(redis_of(reader).keys.own + lost.encode())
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
    assert [client.hlen(keys.own + b"marks:%d" % generation) for generation in (0, 1)] == [501, 501]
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
        # Redis may evict the directory as fast as it is made, and the names are then only queued.
        eventually(lambda: writer.invalidate(*(f"group:{id}" for id in source.rows), wait=False).sent)
        for _ in range(2):
            assert list(map(product, source.rows)) == list(source.rows.values())
    assert client.info("stats")["evicted_keys"] or reader.stats().total.redis_errors


def test_a_value_built_on_one_that_only_a_process_still_has_is_loaded_twice_at_most(own_rig, connect, source):
    def page_in(cache):
        product = product_in(cache, source)
        return cache.cached("page", ttl="5m")(lambda: (product(1), source.read(2)))

    caches = [connect(own_rig) for _ in range(4)]
    pages = list(map(page_in, caches))
    pages[0]()
    own_rig.at("").delete(key_of(caches[0], "product:1"))
    for source.rows[2] in "v2", "v3":
        assert caches[0].invalidate("page")
        source.reads.clear()
        assert [page() for page in pages] == [("v1", source.rows[2])] * 4 and source.reads.count(2) <= 2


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


@contextlib.contextmanager
def losing_writes(cluster, old):
    """The replica of this primary misses what the block writes, and is then promoted."""
    client, replica = cluster.client(old), cluster.replica_of(old)
    eventually(lambda: cluster.info(replica)["master_repl_offset"] >= cluster.info(old)["master_repl_offset"])
    client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    client.client_kill_filter(_type="replica")
    yield replica
    cluster.fail_over(old, "TAKEOVER")
    eventually(lambda: cluster.info(old)["role"] == "slave")
    client.execute_command("ACL", "SETUSER", "default", "+@all")


def until_served_by(server, name, *caches):
    for cache in caches:
        router, key = redis_of(cache).router, key_of(cache, name)
        eventually(lambda r=router, key=key: r.owner(key).address[1] == server.port and r.owner(key).ready)


def ids_by_shard(cache, server):
    """Some ids whose entries are on that server, and some whose entries are not."""
    router, ids = redis_of(cache).router, range(100, 130)
    on = [id for id in ids if router.owner(key_of(cache, f"product:{id}")).address[1] == server.port]
    return on, [id for id in ids if id not in on]


@pytest.fixture
def purges(monkeypatch):
    """While `purges.held` is true, every purge stays where it is. A test's purges have no least length."""
    control, take_turn = types.SimpleNamespace(held=False), purge.Purger.take_turn
    monkeypatch.setattr(purge, "SHORTEST", 0)
    monkeypatch.setattr(purge.Purger, "take_turn", lambda *given: at_once(False) if control.held else take_turn(*given))
    return control


def until_in_doubt(*caches):
    eventually(lambda: all(cache._runtime_ref.live().monitor._doubts for cache in caches))


def test_a_failover_of_the_home_slot_that_lost_a_delete_voids_everything(cluster, connect, source):
    writer, reader = connect(cluster), connect(cluster, local_memory=0)
    (id, old), before = pick(cluster, writer, "home"), epoch_of(reader)
    product, source.rows[id] = product_in(reader, source), "v1"
    product(id)
    with losing_writes(cluster, old):
        source.rows[id] = "v2"
        assert product_in(writer, source).invalidate_all()
        writer.close()
    assert cluster.at(key_of(reader, f"product:{id}")).exists(key_of(reader, f"product:{id}"))
    assert product(id) == "v2"
    assert epoch_of(reader) != before


def test_a_failover_of_a_data_shard_voids_only_its_names(cluster, connect, source, purges):
    writer, holder, reader = connect(cluster), connect(cluster), connect(cluster, local_memory=0)
    (_, old), before = pick(cluster, writer, "data"), epoch_of(reader)
    (changed, tag, *unchanged), (tagged, *elsewhere) = ids_by_shard(writer, old)
    options = {"tags": lambda row: [f"product:{tag}"] * row.startswith("tagged")}
    held, read = product_in(holder, source, **options), product_in(reader, source, **options)
    source.rows = {**dict.fromkeys([changed, *unchanged, *elsewhere], "v1"), tagged: "tagged v1"}
    assert list(map(held, source.rows)) == list(source.rows.values())
    counters = [holder.counter(f"counter{n}") for n in range(20)]
    assert [counter.add() for counter in counters] == [1] * 20

    purges.held = True
    with losing_writes(cluster, old) as new:
        source.rows |= {changed: "v2", tagged: "tagged v2"}
        assert writer.invalidate(f"product:{changed}", f"product:{tag}")
        writer.close()  # so that it does not send them again
    assert all(cluster.client(new).exists(key_of(reader, f"product:{id}")) for id in (changed, tag))
    until_in_doubt(holder, reader)
    for is_purged in False, True:
        source.reads.clear()
        assert list(map(held, [*unchanged, *elsewhere])) == ["v1"] * len(unchanged + elsewhere)
        assert list(map(read, elsewhere)) == ["v1"] * len(elsewhere)
        assert source.reads == []
        assert (read(changed), read(tagged)) == ("v2", "tagged v2")
        if not is_purged:
            purges.held = False
            until_served_by(new, f"product:{changed}", holder, reader)
    source.reads.clear()
    assert (held(changed), held(tagged), source.reads) == ("v2", "tagged v2", [])  # the shard is shared again
    assert [counter.add() for counter in counters] == [2] * 20
    assert epoch_of(reader) == epoch_of(holder) == before

    source.rows[unchanged[0]] = "v2"  # and what stayed in memory can still be invalidated
    assert read.invalidate(unchanged[0])
    assert held(unchanged[0]) == "v2"


def test_another_process_finishes_a_purge_that_was_left_half_done(cluster, connect, source, purges, monkeypatch):
    first = connect(cluster, local_memory=0)
    (_, old), before = pick(cluster, first, "data"), epoch_of(first)
    ids, _ = ids_by_shard(first, old)
    keys, source.rows = [key_of(first, f"product:{id}") for id in ids], dict.fromkeys(ids, "v1")
    product_in(first, source).many(ids)
    remove_some = purge.Purger._remove_some

    def remove_one(*given):
        cursor = yield from remove_some(*given)
        purges.held = not all(map(cluster.client(new).exists, keys))
        return cursor

    with monkeypatch.context() as patch:
        for name, value in {"_AT_ONCE": 1, "_SLICE": 0, "_TURN": 0.2}.items():
            patch.setattr(purge, name, value)
        patch.setattr(purge.Purger, "_remove_some", remove_one)
        with losing_writes(cluster, old) as new:
            source.rows = dict.fromkeys(ids, "v2")
            with Cache(cluster.url, namespace=first.namespace) as writer:
                assert writer.invalidate(*(f"product:{id}" for id in ids))
        eventually(lambda: purges.held)
        first.close()
    assert 0 < sum(map(cluster.client(new).exists, keys)) < len(keys)
    second = connect(cluster, local_memory=0)
    product = product_in(second, source)
    assert product.many(ids) == ["v2"] * len(ids)
    purges.held = False
    until_served_by(new, f"product:{ids[0]}", second)
    assert product.many(ids) == ["v2"] * len(ids)
    assert epoch_of(second) == before


@pytest.mark.parametrize("doubt", ["a slot on the move", "no permission", "backend entries"])
def test_a_purge_that_proves_nothing_ends_the_epoch(cluster, connect, source, purges, doubt):
    writer, reader = connect(cluster), connect(cluster, local_memory=0)
    (id, old), before = pick(cluster, writer, "data"), epoch_of(reader)
    product, source.rows[id], key = product_in(reader, source), "v1", key_of(reader, f"product:{id}")
    product(id)
    purges.held = True
    with losing_writes(cluster, old) as new:
        source.rows[id] = "v2"
        assert writer.invalidate(f"product:{id}")
        writer.close()
    until_in_doubt(reader)
    client, target = cluster.client(new), cluster.owner(redis_of(reader).keys.state)
    if doubt == "a slot on the move":  # the old entry is on another shard by now, out of the scan's sight
        cluster.cluster(target, "SETSLOT", slot_of(key), "IMPORTING", cluster.id(new))
        cluster.cluster(new, "SETSLOT", slot_of(key), "MIGRATING", cluster.id(target))
        assert client.migrate("127.0.0.1", target.port, [key], 0, 5000) == b"OK"
    elif doubt == "no permission":
        client.execute_command("ACL", "SETUSER", "default", "-scan")
    else:
        entries = (key_prefix(reader.namespace, "django", "") + b":%d" % n for n in itertools.count())
        client.set(next(entry for entry in entries if cluster.owner(entry) is new), "a session")
    purges.held = False
    until_served_by(new, f"product:{id}", reader)
    assert product(id) == "v2"
    assert epoch_of(reader) != before
    client.execute_command("ACL", "SETUSER", "default", "+@all")
    if doubt == "a slot on the move":
        for server in target, new:
            cluster.cluster(server, "SETSLOT", slot_of(key), "NODE", cluster.id(target))


def test_a_lost_lag_mark_still_limits_what_a_replica_gave(cluster, connect, source, purges):
    writer, reader = connect(cluster, replica_lag="20s"), connect(cluster, replica_lag="20s")
    (id, old), before = pick(cluster, writer, "data"), epoch_of(reader)
    product, source.rows[id] = product_in(reader, source), "v1"
    with losing_writes(cluster, old) as new:
        assert writer.invalidate(f"product:{id}")  # the source is a replica, and still has the old row
        writer.close()
    until_served_by(new, f"product:{id}", reader)
    assert product(id) == "v1"
    (kept,) = engine_of(reader).local.named(f"product:{id}")
    assert kept.entry.provisional and kept.entry.ttl < 26
    assert epoch_of(reader) == before


@pytest.mark.parametrize("host_memory", [0, "1MB"])
def test_a_process_that_missed_the_whole_purge_keeps_nothing(
    cluster, connect, source, purges, monkeypatch, host_memory
):
    late, other = connect(cluster, host_memory=host_memory), connect(cluster)
    (id, old), before = pick(cluster, late, "data"), epoch_of(other)
    product = product_in(late, source)
    product(id)
    monitor = late._runtime_ref.live().monitor
    with monkeypatch.context() as patch:  # it could be reading from the deposed primary all this time
        patch.setattr(monitor._finder, "find", lambda: at_once(monitor._layout))
        with losing_writes(cluster, old) as new:
            cluster.client(old).delete(key_of(late, f"product:{id}"))
        until_served_by(new, f"product:{id}", other)
    until_served_by(new, f"product:{id}", late)
    product(id)
    assert (source.reads, epoch_of(other) != before) == ([id, id], bool(host_memory))


def test_a_short_lived_process_purges_a_restarted_shard_and_delivers_its_invalidation(connect, source):
    with Cluster() as cluster:
        first = connect(cluster)
        (id, server), before = pick(cluster, first, "data"), epoch_of(first)
        keys, source.rows[id] = redis_of(first).keys, "v1"
        product = product_in(first, source)
        product(id)
        cluster.client(server).save()
        source.rows[id] = "v2"
        assert product.invalidate(id)
        first.close()
        server.kill()
        server.start()
        eventually(cluster.is_whole)
        home = cluster.at(keys.state)
        position = home.hget(keys.state, "position")
        with Cache(cluster.url, namespace=first.namespace) as job:
            assert job.invalidate(f"product:{id}").queued
        assert not cluster.client(server).exists(keys.of(f"product:{id}"))
        assert home.xrange(keys.recent, b"(" + position + b"-0")
        assert home.hget(keys.state, "epoch") == before


@pytest.mark.parametrize("was_replica_again", [False, True])
def test_the_epoch_outlasts_the_replication_backlog(own_rig, connect, source, was_replica_again):
    """Unless the id that Redis has dropped with it was that of a later promotion, which no process saw."""
    client = own_rig.at("")

    def follow(other):
        client.replicaof("127.0.0.1", other.server.port)
        eventually(own_rig.is_synced)
        client.replicaof("no", "one")

    with Single() as other:
        follow(other)
        cache = connect(own_rig, local_memory=0)
        product, before = product_in(cache, source), epoch_of(cache)
        key = key_of(cache, "product:2")
        product.many([1, 2])
        other.at("").replicaof("127.0.0.1", own_rig.server.port)
        eventually(other.is_synced)
        other.at("").replicaof("no", "one")
        source.rows[2] = "new"
        assert product.invalidate(2)
        cache.close()
        if was_replica_again:
            follow(other)  # which takes that delete back
            assert client.exists(key)
    assert int(str(client.info()["master_replid2"]), 16)
    client.config_set("repl-backlog-ttl", 1)
    eventually(lambda: not client.info()["repl_backlog_active"])
    assert client.info()["master_replid2"] == 0
    cache = connect(own_rig, local_memory=0)
    assert product_in(cache, source).many([1, 2]) == ["v1", "new"]
    assert (source.reads.count(1), epoch_of(cache) != before) == (1 + was_replica_again, was_replica_again)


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
