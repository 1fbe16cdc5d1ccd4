import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall import Cache, Unreachable
from seawall.core.steps import Send
from tests.support.proxy import Proxy
from tests.support.rigs import RIGS, eventually

WRITES = {
    "set": (lambda cache: cache.set("k", 2), 2),
    "set_many": (lambda cache: cache.set_many({"j": 0, "k": 2}), 2),
    "incr": (lambda cache: cache.incr("k"), 2),
    "decr": (lambda cache: cache.decr("k"), 0),
    "delete": (lambda cache: cache.delete("k"), None),
    "delete_many": (lambda cache: cache.delete_many(["j", "k"]), None),
    "touch": (lambda cache: cache.touch("k", 0), None),
    "clear": (lambda cache: cache.clear(), None),
}


def hold(cache, key):
    """Read the key until the next read of it will be a local hit."""
    made = cache.make_key(key)
    eventually(lambda: cache.get(key) == cache._entries.peek(made))


@pytest.mark.parametrize("kind", RIGS)
def test_after_a_write_returns_no_process_gets_the_old_value(shared_rig, backend, kind):
    writer, reader = backend(shared_rig(kind)), backend(shared_rig(kind))
    for name, (write, expected) in WRITES.items():
        writer.set("k", 1)
        hold(reader, "k"), hold(writer, "k")
        write(writer)
        assert (name, reader.get("k"), writer.get_many(["k"]).get("k")) == (name, expected, expected)


def test_a_local_hit_asks_no_server_and_is_a_copy(rig, backend):
    cache = backend(rig)
    cache.set("k", [1])
    hold(cache, "k")
    rig.at("").delete(cache._place("k", None))
    cache.get("k").append(2)
    assert cache.get("k") == [1]
    assert cache.delete("k") is False  # as after an eviction, and the copy must still go
    assert cache.get("k") is None


@pytest.mark.parametrize("write", ["set", "clear"])
def test_a_read_that_a_write_overtakes_keeps_no_copy(rig, backend, write):
    writer, reader = backend(rig), backend(rig)
    writer.set("k", 1)
    wiring = reader._entries.bind()[0]

    def overtaken():
        job, outcome = reader._entries.read([":1:k"]), None
        while True:
            try:
                step = job.send(outcome)
            except StopIteration as stop:
                return stop.value
            outcome = yield step
            if type(step) is Send and b"HMGET" in step.parts[0][1]:
                WRITES[write][0](writer)
                yield from wiring.engine.reader.catch_up()

    assert wiring.blocking.run(overtaken()) == {":1:k": 1}
    assert reader.get("k") == WRITES[write][1]


def test_a_reader_that_is_cut_off_serves_nothing_after_the_write_returns(rig, backend):
    writer = backend(rig)
    writer.set("k", 1)
    with Proxy(rig.server.port) as proxy:
        reader = backend(proxy, {"socket_timeout": 0.3})
        wiring = reader._entries.bind()[0]
        eventually(lambda: wiring.blocking.run(wiring.engine.reader.renew()) is None)
        hold(reader, "k")
        proxy.swallow = True
        writer.set("k", 2)
        with pytest.raises(Unreachable):
            reader.get("k")


def test_a_write_that_others_could_not_be_told_of_raises_and_is_told_later(rig, backend):
    reader = backend(rig)
    reader.set("k", 1)
    with Proxy(rig.server.port) as proxy:
        writer = backend(proxy)
        writer.set("j", 0)
        hold(reader, "k")
        proxy.loses_reply = lambda request: b":log" in request
        with pytest.raises(Unreachable, match="was made") as caught:
            writer.set("k", 2)
        assert caught.value.outcome_unknown
        proxy.loses_reply = lambda request: False
        eventually(lambda: reader.get("k") == 2, 20)


def test_a_cancelled_write_still_reaches_the_copies(rig, backend):
    reader, writer = backend(rig), backend(rig)
    writer = getattr(writer, "target", writer)

    async def main():
        await writer.aset("k", 1)
        await asyncio.to_thread(hold, reader, "k")
        task = asyncio.create_task(writer.aset("k", 2))
        await asyncio.sleep(0)  # the request has left
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    eventually(lambda: reader.get("k") == 2, 20)


def test_add_and_incr_are_atomic_and_count_once_when_replies_are_lost(rig, backend):
    direct, start = backend(rig), threading.Barrier(4)
    with Proxy(rig.server.port) as proxy:
        caches = [direct, backend(rig), backend(proxy), backend(proxy)]
        seen = set()

        def first_copy(request):
            return b":1:n" in request and b":log" not in request and not (request in seen or seen.add(request))

        proxy.loses_reply = first_copy

        def work(cache):
            start.wait()
            return cache.add("n", 0), [cache.incr("n") for _ in range(10)]

        with ThreadPoolExecutor(4) as pool:
            added, counts = zip(*pool.map(work, caches), strict=True)
    assert sum(added) == 1
    assert sorted(number for own in counts for number in own) == list(range(1, 41))
    assert proxy.lost >= 20


def test_entries_outlive_a_new_epoch_and_the_clearing_of_cached_values(rig, backend, namespace):
    cache = backend(rig)
    cache.set_many({"session": {"user": 7}, "visits": 41})
    hold(cache, "session")
    with Cache(f"{rig.url}?timeout=10", namespace=namespace) as other:
        other.clear()
    wiring = cache._entries.bind()[0]
    epoch = wiring.engine.reader.epoch
    rig.at("").delete(wiring.redis.keys.state)
    eventually(lambda: wiring.engine.reader.epoch not in (b"", epoch))
    assert cache.get_many(["session", "visits"]) == {"session": {"user": 7}, "visits": 41}


@pytest.mark.parametrize("kind", ["single", "cluster"])
def test_clear_removes_its_own_key_prefix_and_nothing_else(shared_rig, backend, namespace, kind):
    rig = shared_rig(kind)
    prefixes = ["", "a", "a:b", "*", "[a]"]
    caches = [backend(rig, {"local_memory": 0}, KEY_PREFIX=prefix) for prefix in prefixes]
    counter = caches[0]._entries.cache.counter("n")
    counter.add()
    for cache in caches:
        cache.set_many({"k": 1, "x" * 220: 2}, None)
    caches[0].set_many(dict.fromkeys(range(1100), "v"))
    for number, cache in enumerate(caches):
        assert all(len(left.get_many(["k", "x" * 220])) == 2 for left in caches[number:])
        cache.clear()
    assert not [key for server in rig.primaries() for key in rig.client(server).keys(f"seawall:{namespace}:django*")]
    assert counter.get() == 1
