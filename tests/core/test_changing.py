"""`Cache.changing`: a change that is open ahead of the commit leaves no old value, whenever its writer dies."""

import asyncio

import pytest

from tests.core.test_invalidation import product_in
from tests.support.staging import engine_of, redis_of, start
from verify.servers.rigs import eventually

TAGS = pytest.mark.parametrize(
    ("name", "tags"), [("product:1", []), ("all", ["all"]), ("all", lambda _: ["all"])], ids=["key", "tag", "late tag"]
)


@pytest.fixture(params=["with", "async with"])
def change(request):
    """`change(cache, names, commit)` goes round a commit, and returns the receipt."""

    async def awaiting(block, commit):
        async with block:
            await asyncio.to_thread(commit)

    def run(cache, names, commit):
        block = cache.changing(*names)
        if request.param == "with":
            with block:
                commit()
        else:
            asyncio.run(awaiting(block, commit))
        return block.receipt

    return run


def let_changes_run_out(rig, cache):
    state = redis_of(cache).keys.state
    for field, changes in rig.at(state).hgetall(state).items():
        if field.startswith(b"o:"):
            rig.at(state).hset(state, field, changes.partition(b"=")[0] + b"=1 ")


@TAGS
def test_nothing_is_kept_while_a_change_is_open_and_all_is_once_it_has_closed(process, source, change, name, tags):
    writer, product = process(), product_in(process(), source, tags=tags)
    assert product(1) == product(1) == "v1"

    def commit():
        eventually(lambda: product(1) and len(source.reads) > 2)
        source.rows[1] = "v2"
        assert product(1) == "v2"

    assert change(writer, [name], commit)
    reads = len(source.reads)
    assert product(1) == product(1) == product(1) == "v2"
    assert len(source.reads) == reads + 1


@TAGS
@pytest.mark.parametrize("local_memory", ["1MB", 0])
def test_a_writer_that_never_closes_leaves_no_old_value(rig, process, source, name, tags, local_memory):
    writer, product = process(), product_in(process(local_memory=local_memory), source, tags=tags)
    product(1)
    writer.changing(name).__enter__()
    eventually(lambda: product(1) and len(source.reads) > 1)
    hold = source.hold_next()
    slow = start(product, 1)
    hold.reached()
    source.rows[1] = "v2"
    let_changes_run_out(rig, writer)
    hold.release()
    assert [slow.result(), product(1), product(1), product(1)] == ["v1", "v2", "v2", "v2"]
    reads = len(source.reads)
    assert product(1) == "v2" and len(source.reads) == reads


def test_a_commit_that_outlasts_its_change_is_invalidated_again(rig, process, source, change):
    writer, product = process(), product_in(process(), source)

    def commit():
        let_changes_run_out(rig, writer)
        assert [product(1) for _ in range(4)] == ["v1"] * 4 and len(source.reads) < 4
        source.rows[1] = "v2"

    assert change(writer, ["product:1"], commit)
    assert product(1) == "v2"


def test_a_change_that_redis_has_lost_is_invalidated_again(own_rig, connect, source, change):
    writer, product = connect(own_rig), product_in(connect(own_rig), source)

    def commit():
        own_rig.at("").flushall()
        assert product(1) == product(1) == "v1"
        source.rows[1] = "v2"

    assert change(writer, ["product:1"], commit)
    assert product(1) == "v2"


def test_two_changes_of_one_name_each_keep_it_open(process, source, change):
    first, second, product = process(), process(), product_in(process(), source)

    def commit():
        assert change(second, ["product:1"], lambda: None)
        assert product(1) == product(1) == "v1"
        source.rows[1] = "v2"
        assert product(1) == "v2"

    assert change(first, ["product:1"], commit)


def test_opening_waits_for_no_reader(process, source, change):
    writer, reader = process(), process()
    product = product_in(reader, source)
    product(1)
    with engine_of(reader).lock:
        block = writer.changing("product:1").__enter__()
        source.rows[1] = "v2"
    block.__exit__(None, None, None)
    assert block.receipt and product(1) == "v2"


def test_an_error_in_the_block_passes_and_still_invalidates(process, source, change):
    writer, product = process(), product_in(process(), source)
    product(1)

    def commit():
        source.rows[1] = "v2"
        raise KeyError("after the commit")

    with pytest.raises(KeyError):
        change(writer, ["product:1"], commit)
    assert product(1) == product(1) == "v2"
    assert len(source.reads) == 2


def test_without_redis_the_commit_goes_ahead_and_the_names_are_queued(own_rig, connect, source, change):
    cache = connect(own_rig, outage_ttl="1h")
    product = product_in(cache, source)
    product(1)
    own_rig.server.kill()
    assert change(cache, ["product:1"], lambda: source.rows.update({1: "v2"})).queued
    assert product(1) == "v2"


def test_it_works_in_memory(memory, source, change):
    product = product_in(memory, source)
    product(1)

    def commit():
        assert product(1) == "v1"
        source.rows[1] = "v2"
        assert product(1) == "v2"

    assert change(memory, ["product:1"], commit)
    assert product(1) == product(1) == "v2"
    assert len(source.reads) == 4
