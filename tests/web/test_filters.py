"""`ext.filters`, which the proxy's guards are built on."""

from seawall.ext import process_of
from seawall.ext.filters import Filter
from seawall.ext.toolkit import Template
from tests.support.staging import redis_of
from verify.servers.rigs import eventually


def test_a_filter_denies_nothing_while_another_protocol_is_in_use(rig, cache):
    bloom = cache.bloom("product:{id}", source=lambda: [1], capacity=100)
    known, process = Filter(cache, bloom, Template("product:{id}", ["id"], "a test")), process_of(cache)
    eventually(lambda: process.run(known.ask((2,))) == "no")
    rig.at("").hset(redis_of(cache).keys.common, "protocols", f"99={2**50}")
    process.run(process.catch_up())
    assert bloom.wait_ready()
    assert process.run(known.ask((2,))) == "maybe"
