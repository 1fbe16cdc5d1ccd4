"""One address that hides what stands behind it: several shards, or a failover that ends no connection."""

import mmap
import os

import pytest

from seawall._runtime import forks
from tests.core.test_invalidation import product_in
from tests.deploy.test_forgetting import epoch_of
from tests.support.staging import key_of, redis_of
from verify.servers.proxy import ShardedEndpoint


@pytest.mark.parametrize("is_known", [True, False], ids=["from the start", "sharded later"])
def test_invalidations_work_on_shards_behind_one_address(own_rig, connect, source, is_known):
    connect(own_rig)
    with ShardedEndpoint(own_rig.server.port) as endpoint:
        endpoint.is_sharded = is_known
        writer, reader = connect(endpoint), connect(endpoint)
        product = product_in(reader, source, tags=["all"])
        assert product(1) == "v1" and epoch_of(writer)
        assert redis_of(reader).router.is_sharded == is_known
        endpoint.is_sharded = True
        for name in "product:1", "all":
            source.rows[1] = name
            assert writer.invalidate(name)
            assert product(1) == product(1) == name
        with writer.changing("product:1") as change:
            source.rows[1] = "last"
        assert change.receipt and product(1) == product(1) == "last"
        assert len(source.reads) == 4
        writer.close(), reader.close()


def test_a_position_that_has_gone_back_ends_the_epoch(own_rig, connect, source):
    writer, client = connect(own_rig, local_memory=0), own_rig.at("")
    product, before = product_in(writer, source), epoch_of(writer)
    product(1)
    replica = {key: client.dump(key) for key in (redis_of(writer).keys.state, key_of(writer, "product:1"))}
    source.rows[1] = "v2"
    assert writer.invalidate("product:1")
    for key, dump in replica.items():
        client.restore(key, 0, dump, replace=True)
    assert epoch_of(writer) != before
    assert product(1) == "v2"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_is_noticed_where_advice_is_accepted_and_ignored(monkeypatch):
    monkeypatch.setattr(mmap, "mmap", type("Emulated", (mmap.mmap,), {"madvise": lambda *_: None}))
    gate = forks.new_gate()
    if not (child := os.fork()):
        os._exit(int(gate[forks.ALIVE]))
    assert (gate[forks.ALIVE], os.waitpid(child, 0)[1]) == (1, 0)
