"""Promise 1, one staged race at a time. Two caches in one namespace stand for two processes."""

import contextvars
import threading

import pytest

from seawall import depends_on, untracked
from tests.support.staging import engine_of, holders, key_of, redis_of, results, start, until_waiting


def product_in(cache, source, **options):
    @cache.cached("product:{id}", **{"ttl": "5m", **options})
    def product(id):
        return source.read(id)

    return product


@pytest.mark.parametrize("local_memory", ["1MB", 0])
def test_every_process_sees_an_invalidation(process, source, local_memory):
    writer = product_in(process(), source)
    reader = product_in(process(local_memory=local_memory), source)
    for version in range(20):
        source.rows[1] = version
        receipt = writer.invalidate(1)
        assert receipt and receipt.sent and not receipt.queued
        assert [reader(1), reader(1), reader(1), writer(1)] == [version] * 4
    assert len(source.reads) == 20


def test_each_tier_answers_in_turn(process, source):
    first, second = process(), process()
    assert product_in(first, source)(1) == "v1"
    product = product_in(second, source)
    assert [product(1) for _ in range(4)] == ["v1"] * 4
    loaded, read = first.stats().total, second.stats().functions["product:{id}"]
    assert (loaded.misses, loaded.loads) == (1, 1)
    assert (read.redis_hits, read.local_hits, read.loads) == (1, 3, 0)


@pytest.mark.parametrize("local_memory", ["1MB", 0])
@pytest.mark.parametrize("how", ["key", "tag", "late tag", "result tag", "inner", "function", "clear", "refresh"])
def test_a_load_that_overlaps_an_invalidation_is_not_kept(process, source, how, local_memory):
    def define(cache):
        inner = product_in(cache, source)

        @cache.cached("view:{id}", ttl="5m", tags=(lambda _: ["result"]) if how == "result tag" else ["static"])
        def view(id):
            row = inner(id) if how == "inner" else source.read(id)
            depends_on(*(["late"] if how == "late tag" else []))
            return row

        return view

    writer = process()
    view, elsewhere = define(process(local_memory=local_memory)), define(writer)
    hold = source.hold_next()
    slow = start(view.refresh if how == "refresh" else view, 1)
    hold.reached()
    source.rows[1] = "v2"
    names = {"tag": "static", "late tag": "late", "result tag": "result", "inner": "product:1"}
    if how == "function":
        assert elsewhere.invalidate_all()
    else:
        assert writer.clear() if how == "clear" else writer.invalidate(names.get(how, "view:1"))
    hold.release()
    assert slow.result() == "v1"
    assert [elsewhere(1), view(1), view(1)] == ["v2"] * 3


def test_a_caller_that_arrives_after_the_invalidation_does_not_wait_for_the_old_load(cache, source):
    product = product_in(cache, source)
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    early = start(product, 1)
    until_waiting(cache, 1)
    source.rows[1] = "v2"
    product.invalidate(1)
    assert product(1) == "v2"
    hold.release()
    assert results([slow, early]) == ["v1", "v2"]  # nothing shows that it came before the change
    assert product(1) == "v2"


@pytest.mark.parametrize("local_memory", ["1MB", 0])
def test_a_waiter_refuses_a_result_whose_late_tag_was_invalidated_before_it_came(process, source, local_memory):
    cache = process(local_memory=local_memory)
    product = product_in(cache, source, tags=lambda row: ["rows"])
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    source.rows[1] = "v2"
    assert process().invalidate("rows")
    late = start(product, 1)
    until_waiting(cache, 1)
    hold.release()
    assert results([slow, late]) == ["v1", "v2"]


def test_an_invalidated_value_is_not_served_when_the_source_fails(cache, source):
    product = product_in(cache, source, stale_ttl="1h")
    product(1)
    product.invalidate(1)
    source.error = KeyError("down")
    with pytest.raises(KeyError):
        product(1)
    source.error = None
    assert product(1) == "v1"


def test_a_short_lived_entry_does_not_shorten_a_shared_tag(rig, cache, source):
    product_in(cache, source, ttl="10m", tags=["all"])(1)
    cache.get_or_load("brief", lambda: 1, ttl="1s", tags=["all"])
    key = key_of(cache, "all")
    assert rig.at(key).ttl(key) > 590


def test_a_ttl_from_the_result_extends_the_stamps_of_its_tags(rig, cache, source):
    product_in(cache, source, ttl=lambda row: "1h", jitter=0, tags=["all"])(1)
    key = key_of(cache, "all")
    assert rig.at(key).ttl(key) > 3590


def test_an_evicted_tag_causes_a_miss_and_is_still_reached(rig, process, source):
    cache = process()
    product = product_in(cache, source, tags=["all"])
    product(1)
    rig.at(key_of(cache, "all")).delete(key_of(cache, "all"))
    source.rows[1] = "v2"
    assert product_in(process(), source, tags=["all"])(1) == "v2"
    assert process().invalidate("all")
    assert product(1) == "v2"


def test_a_tag_with_many_dependents_is_one_small_key(rig, cache):
    @cache.cached("n:{n}", ttl="5m", tags=["all"])
    def number(n):
        raise AssertionError

    offset = [0]
    number.batch(lambda ns: {n: n + offset[0] for n in ns})
    for _ in range(3):
        assert number.many(range(700)) == list(range(700))
    assert rig.at(key_of(cache, "all")).hlen(key_of(cache, "all")) == 1
    offset[0] = 1
    cache.invalidate("all")
    assert number.many(range(700)) == list(range(1, 701))


@pytest.mark.parametrize("inner_from", ["load", "local", "redis"])
def test_values_built_on_values(process, source, inner_from):
    def define(cache):
        product = product_in(cache, source, tags=["catalogue"])

        @cache.cached("page:{id}", ttl="5m")
        def page(id):
            return f"<{product(id)}>"

        @cache.cached("site", ttl="5m")
        def site():
            return page(1) * 2

        return product, site

    writer = process()
    (product, site), (other_product, other_site) = define(process()), define(process())
    for version, name in enumerate(["product:1", "catalogue", "product:1"]):
        source.rows[1] = version
        writer.invalidate(name)
        if inner_from != "load":
            for _ in range(3):
                (product if inner_from == "local" else other_product)(1)
        assert site() == other_site() == site() == f"<{version}>" * 2
    assert len(source.reads) == 3


def test_an_outer_value_depends_on_an_inner_call_that_raised(process, source):
    cache = process()

    @cache.cached("product:{id}", ttl="5m")
    def product(id):
        depends_on("table")
        return source.rows[id]

    @cache.cached("page:{id}", ttl="5m")
    def page(id):
        source.read(id)
        try:
            return product(id)
        except KeyError:
            return "not found"

    for id, name in (8, "product:8"), (9, "table"):
        assert page(id) == page(id) == "not found"
        source.rows[id] = "new"
        process().invalidate(name)
        assert page(id) == "new"
    assert source.reads == [8, 8, 9, 9]


def test_an_outer_value_built_on_another_cache_is_not_stored(cache, memory, source, caplog):
    product = product_in(memory, source)
    assert cache.get_or_load("page", lambda: product(1), ttl="5m") == "v1"
    source.rows[1] = "v2"
    product.invalidate(1)
    assert cache.get_or_load("page", lambda: product(1), ttl="5m") == "v2"
    assert caplog.text.count("'product:{id}' from another Cache") == 1


def test_untracked_reads_are_no_dependency(cache, source):
    product = product_in(cache, source)

    @cache.cached(ttl="5m")
    def page():
        with untracked():
            depends_on("ignored")
            return product(1)

    page()
    source.rows[1] = "v2"
    cache.invalidate("product:1", "ignored")
    depends_on("outside a load this does nothing")
    assert (page(), product(1)) == ("v1", "v2")


def test_a_thread_that_is_given_the_context_adds_dependencies(cache, source):
    product = product_in(cache, source)

    @cache.cached(ttl="5m")
    def page():
        found = []
        thread = threading.Thread(target=contextvars.copy_context().run, args=(lambda: found.append(product(1)),))
        thread.start()
        thread.join()
        return found

    page()
    source.rows[1] = "v2"
    product.invalidate(1)
    assert page() == ["v2"]


def test_bypass_neither_reads_nor_writes(cache, source):
    product = product_in(cache, source)
    assert product(1) == product(1) == product(1)
    source.rows.update({1: "uncommitted", 2: "uncommitted"})
    with cache.bypass():
        assert [product(1), product(2), *product.many([1, 2])] == ["uncommitted"] * 4
    source.rows[2] = "two"
    assert [product(1), product(2)] == ["v1", "two"]


def test_refresh_reaches_other_processes(process, source):
    here, there = product_in(process(), source), product_in(process(), source)
    there(1)
    source.rows[1] = "v2"
    assert here.refresh(1) == there(1) == "v2"
    assert len(source.reads) == 2


def test_invalidate_all_leaves_other_functions_alone(process, source):
    cache = process()
    product = product_in(cache, source)
    product.many([1, 2])
    cache.get_or_load("other", lambda: source.read(3), ttl="5m")
    product_in(process(), source).invalidate_all()
    product.many([1, 2])
    cache.get_or_load("other", lambda: source.read(3), ttl="5m")
    assert source.reads == [1, 2, 3, 1, 2]


def test_without_waiting_it_is_sent_and_this_process_has_applied_it(cache, source):
    product = product_in(cache, source)
    product(1)
    source.rows[1] = "v2"
    receipt = cache.invalidate("product:1", wait=False)
    assert receipt.sent and not receipt
    assert product(1) == product(1) == "v2"
    assert len(source.reads) == 2


def test_thousands_of_names_at_once(process, source):
    product = product_in(process(), source)
    product(1)
    source.rows[1] = "v2"
    assert process().invalidate(*(f"product:{id}" for id in range(2500, 0, -1)))
    assert product(1) == "v2"


def test_a_long_load_is_stored_although_many_other_names_were_invalidated(process, source):
    product, writer = product_in(process(), source), process()
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    writer.invalidate(*(f"other:{n}" for n in range(12_000)))
    hold.release()
    assert slow.result() == product(1)
    assert source.reads == [1]


def test_old_and_new_code_share_invalidations_but_not_values(process, source):
    old, new = product_in(process(), source, version=1), product_in(process(), source, version=2)
    old(1)
    source.rows[1] = "v2"
    assert (old(1), new(1)) == ("v1", "v2")
    source.rows[1] = "v3"
    new.invalidate(1)
    assert (old(1), new(1)) == ("v3", "v3")


def test_only_a_process_with_a_local_tier_holds_a_lease_and_closing_hands_it_back(rig, process, source):
    holder, bare = process(), process(local_memory=0)
    product_in(holder, source)(1)
    product_in(bare, source)(1)
    assert set(holders(rig, holder)) == {redis_of(holder).id}
    assert engine_of(bare).reader.lease == 0
    holder.close()
    assert holders(rig, bare) == {}


def test_a_closed_cache_reopens_without_its_old_values(process, source):
    cache = process()
    product = product_in(cache, source)
    assert product(1) == product(1) == product(1)
    cache.close()
    source.rows[1] = "v2"
    process().invalidate("product:1")
    assert product(1) == "v2"


@pytest.mark.parametrize("tiers", [{}, {"local_memory": 0, "host_memory": "1MB"}], ids=["local", "host"])
@pytest.mark.parametrize("tags", [["all"], lambda _: ["all"]], ids=["list", "function"])
def test_a_tag_that_a_deploy_adds_is_not_passed_by_an_older_entry(process, source, tags, tiers):
    def read(cache, **options):
        product = product_in(cache, source, **options)
        return lambda: [product(1), cache.get_or_load("row", lambda: source.read(1), ttl="5m", **options)]

    old, new = read(process(**tiers)), read(cache := process(**tiers), tags=tags)
    assert old() == new() == ["v1", "v1"]
    source.rows[1] = "v2"
    assert cache.invalidate("all")
    assert new() == ["v2", "v2"]
