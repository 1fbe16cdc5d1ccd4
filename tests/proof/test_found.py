"""Two orders of events that are too rare for the quick set of schedules, staged step by step."""

from tests.support.staging import engine_of
from verify.servers.rigs import eventually


def test_a_repeated_script_does_not_bring_a_stamp_back(own_rig, connect):
    """The reply is lost, others store values under the new stamp, it is invalidated, and the script is sent again."""
    cache = connect(own_rig)
    runtime = cache._runtime_ref.live()

    def repeat(job):
        step, stamps = next(job), []
        for _ in range(2):
            runtime.blocking._send(step)
            stamps.append(runtime.blocking.run(runtime.redis.read((), ["maker:1"]))[0])
            assert cache.invalidate("maker:1")
        return stamps

    cache.get_or_load("maker:1", int, ttl="1m")  # Redis now knows the scripts
    _, call = cache._named.call("maker:1", int, "1m", {}, blocking=True)
    for job in runtime.redis.sign(["maker:1"], 60), runtime.redis.claim(call, [], 60):
        assert cache.invalidate("maker:1")
        first, second = repeat(job)
        assert first
        assert second not in (first, None)


def test_whoever_sees_the_new_tick_finds_nothing_that_it_voided(own_rig, connect, monkeypatch, tmp_path):
    """A caller reads the tick without the lock, and asks the ledger only about what came later."""
    monkeypatch.setenv("SEAWALL_HOST_DIR", str(tmp_path))
    writer, cache = connect(own_rig), connect(own_rig, host_memory="2MB")
    engine, found = engine_of(cache), []
    cache.get_or_load("item:1", int, ttl="1h", tags=["group:1"])
    _, call = cache._named.call("item:1", int, "1h", {"tags": ["group:1"]}, blocking=True)
    engine.reader.remember({"group:1": b"stamp"}, engine.ledger.tick)

    def look():
        found.append((engine.host.get(call.name, call.key) is not None, "group:1" in engine.reader.stamps))

    look()
    record = engine.ledger.record
    monkeypatch.setattr(engine.ledger, "record", lambda names: (record(names), look()))
    assert writer.invalidate("group:1")
    eventually(lambda: len(found) == 2)
    assert found == [(True, True), (False, False)]
