"""The extension interface: listeners, types, the running load, and wrappers."""

import logging
import os

import pytest

from seawall import Cache, ConfigError, UnsupportedValue, ext, register_type, untracked
from tests.support.staging import results, start, until_waiting
from verify.servers.rigs import eventually


def test_a_listener_hears_of_hits_by_tier_loads_and_invalidations(process, source):
    one, other, events = process(), process(), []
    for cache in one, other:
        cache.subscribe(events.append, ext.Hit, ext.LoadEnded, ext.Invalidated)
    here, there = (cache.cached("row:{id}", ttl=60)(lambda id: source.read(id)) for cache in (one, other))
    assert [here(1), there(1), there(1), there(1)] == ["v1"] * 4
    eventually(lambda: sum(event.count for event in events if isinstance(event, ext.LocalHits)) == 2)
    here.invalidate(1)
    loaded, hit, *local, invalidated = events
    assert (loaded.load.name, loaded.load.function, loaded.error) == ("row:1", "row:{id}", None)
    assert hit == ext.Hit("row:{id}", "row:1", "redis", 1)
    assert {(event.name, event.tier) for event in local} == {("row:1", "local")}
    assert invalidated.names == ["row:1"] and invalidated.seconds > 0


def test_local_hits_are_reported_with_no_redis_too(memory):
    events = []
    memory.subscribe(events.append, ext.Hit)
    assert [memory.get_or_load("k", int, ttl=60) for _ in range(4)] == [0] * 4
    eventually(lambda: sum(event.count for event in events) == 3)


def test_a_listener_hears_of_an_outage_and_its_end(own_rig, connect):
    cache, events = connect(own_rig), []
    cache.subscribe(events.append, ext.Outage)
    own_rig.server.kill()
    eventually(lambda: events)
    own_rig.server.start()
    eventually(lambda: len(events) == 2)
    assert [event.is_over for event in events] == [False, True] and events[0].reason


def test_a_subscription_outlives_a_close_and_a_fork_until_it_is_ended():
    cache, events = Cache("memory://", namespace="n"), []
    unsubscribe = cache.subscribe(events.append, ext.Invalidated)
    cache.close()
    cache.invalidate("a")
    if not (child := os.fork()):
        cache.invalidate("b")
        os._exit(len(events))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    unsubscribe()
    cache.invalidate("c")
    cache.close()
    cache.invalidate("d")
    assert [event.names for event in events] == [["a"]]


def test_a_failing_listener_fails_no_call_but_keeps_its_load_from_the_cache(memory, caplog):
    memory.subscribe(lambda event: 1 / 0, ext.LoadStarted)
    assert [memory.get_or_load("k", lambda n=n: n, ttl=60) for n in range(2)] == [0, 1]
    assert [record.levelno for record in caplog.records] == [logging.ERROR] * 2


@pytest.mark.parametrize("arguments", [("text",), (print, int)])
def test_a_wrong_subscription_is_refused(arguments):
    with pytest.raises(ConfigError):
        Cache("memory://", namespace="n").subscribe(*arguments)


class Money:
    def __init__(self, cents, notes=()):
        self.cents, self.notes = cents, list(notes)


class Refund(Money):
    pass


register_type(Money, encode=lambda money: (money.cents, money.notes), decode=lambda parts: Money(*parts))


def test_a_registered_type_is_a_value_and_an_argument(process):
    one, other = (
        cache.cached("double:{money}", ttl=60)(lambda money: [Money(2 * money.cents)] * 9)
        for cache in (process(), process())
    )
    for double in one, one, one, other, other, other:
        for cents in 1, 2:
            first = double(Money(cents))[0]
            assert (type(first), first.cents, first.notes) == (Money, 2 * cents, [])
        double(Money(1))[0].notes.append("changed by its caller")


def test_a_registration_covers_one_class_that_is_not_built_in(memory):
    with pytest.raises(UnsupportedValue, match="register_type"):
        memory.get_or_load("k", lambda: Refund(1), ttl=60)
    with pytest.raises(ConfigError, match="built in"):
        register_type(set, encode=list, decode=set)


def test_a_load_takes_dependencies_and_a_cap_on_its_life(memory, source):
    seen = []

    @memory.cached("row:{id}", ttl=600)
    def row(id):
        load = ext.running_load()
        load.depend_on("file:a")
        load.expire_within(5)
        with untracked():
            seen.append((load.name, load.request.key_fields, ext.running_load()))
        return source.read(id)

    entries = []
    memory.subscribe(lambda event: entries.append(event.result.entry), ext.Answered)
    assert ext.running_load() is None
    row(1), row(1), memory.invalidate("file:a"), row(1)
    assert seen == [("row:1", [("id", 1)], None)] * 2
    assert 4 < entries[0].ttl <= 5


@pytest.mark.parametrize(("verdict", "loads"), [("do_not_store", 1), ("do_not_share", 3)])
def test_waiters_get_a_result_that_is_not_stored_but_none_that_is_not_shared(memory, source, caplog, verdict, loads):
    @memory.cached("row", ttl=600)
    def row():
        getattr(ext.running_load(), verdict)("Do it otherwise.")
        return source.read(1)

    page = memory.cached("page", ttl=600)(lambda: row())
    hold = source.hold_next()
    callers = [start(row)]
    hold.reached()
    callers += [start(row) for _ in range(2)]
    until_waiting(memory, 2)
    hold.release()
    assert results(callers) == ["v1"] * 3
    assert len(source.reads) == loads
    page(), page()
    assert len(source.reads) == loads + 2
    assert caplog.text.count("The value of 'row' is not cached. Do it otherwise.") == 1


def test_wrappers_stand_round_the_lookups_that_they_apply_to_in_order(styled, source):
    plain, log = Cache("memory://", namespace="n"), []

    class Noting(ext.Wrapper):
        def applies_to(self, function):
            return function == "row:{id}"

        def lookup(self, requests, inner):
            results = yield from inner.get(requests)
            log.extend(result.source for result in results)
            return results

    class OddFromSource(ext.Wrapper):
        def lookup(self, requests, inner):
            return (inner.load if requests[0].arguments[0] % 2 else inner.get)(requests)

    ext.wrap_lookups(plain, Noting())
    ext.wrap_lookups(plain, OddFromSource())
    row = styled(plain).cached("row:{id}", ttl=60)(lambda id: source.read(id))
    other = styled(plain).cached("other:{id}", ttl=60)(lambda id: id)
    assert [row(id) for id in (1, 1, 2, 2, 2)] + row.many([2]) + [other(2)] == ["v1"] * 2 + ["two"] * 4 + [2]
    assert log == ["load", "load", "load", "local", "local", "local"]
