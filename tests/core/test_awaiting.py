"""Awaitables in other people's hands: forgotten, cancelled early, or given to a framework."""

import asyncio
import gc
import tempfile
from pathlib import Path

import pytest
from starlette.background import BackgroundTask

from seawall import Cache
from tests.core.test_invalidation import product_in
from tests.support.rigs import Single, eventually


@pytest.fixture
def styled():
    return lambda cache: cache


@pytest.fixture
def rig(shared_rig):
    return shared_rig("single")


class Shop:
    def __init__(self, cache, source):
        class Repo:
            @cache.cached("view:{id}", ttl="5m", ignore=["self"], tags=["product:{id}"])
            async def view(self, id):
                return source.read(id)

        @cache.cached("product:{id}", ttl="5m")
        async def product(id):
            return source.read(id)

        self.product, self.view = product, Repo().view
        self.helpers = {
            "product.invalidate": (product.invalidate, 1),
            "product.invalidate_all": (product.invalidate_all,),
            "product.refresh": (product.refresh, 1),
            "view.invalidate": (self.view.invalidate, 1),
            "view.invalidate_all": (self.view.invalidate_all,),
            "Cache.ainvalidate": (cache.ainvalidate, "product:1"),
            "Cache.aclear": (cache.aclear,),
        }

    def read(self, helper):
        return (self.view if helper.startswith("view") else self.product)(1)


each_helper = pytest.mark.parametrize("helper", Shop(Cache("memory://", namespace="n"), None).helpers)


@each_helper
def test_a_framework_can_tell_that_a_helper_must_be_awaited(process, source, helper, recwarn):
    here, there = Shop(process(), source), Shop(process(), source)

    async def main():
        assert await there.read(helper) == "v1"
        source.rows[1] = "v2"
        await BackgroundTask(*here.helpers[helper])()
        assert await there.read(helper) == "v2"

    asyncio.run(main())
    assert not [warning for warning in recwarn if "never awaited" in str(warning.message)]


@each_helper
def test_an_invalidation_that_is_never_awaited_is_reported_and_still_arrives(process, source, helper):
    here, there = Shop(process(), source), Shop(process(), source)
    assert asyncio.run(there.read(helper)) == asyncio.run(here.read(helper)) == "v1"
    source.rows[1] = "v2"
    function, *arguments = here.helpers[helper]
    with pytest.warns(RuntimeWarning, match=f"{helper}' was never awaited"):
        function(*arguments)
    assert asyncio.run(here.read(helper)) == "v2"
    eventually(lambda: asyncio.run(there.read(helper)) == "v2")


def test_an_invalidation_that_is_cancelled_before_it_starts_still_arrives(process, source):
    product, writer = product_in(process(), source), process()
    assert product(1) == "v1"
    source.rows[1] = "v2"

    async def main():
        asyncio.create_task(writer.ainvalidate("product:1")).cancel()

    asyncio.run(main())
    gc.collect()
    writer.close()
    eventually(lambda: product(1) == "v2")


def test_a_loop_that_starts_tasks_eagerly_hears_at_once_of_a_failed_connection(caplog):
    async def main():
        # Python 3.11 has no such factory, and there this checks the usual one.
        asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))
        return await cache.aget_or_load("k", lambda: "loaded", ttl="5m")

    with (
        tempfile.TemporaryDirectory() as folder,
        Single(f"unixsocket {folder}/r.sock"),
        Cache(f"unix://{folder}/r.sock?timeout=10", namespace="n", local_memory=0) as cache,
    ):
        cache.get_or_load("k", lambda: "stored", ttl="5m")
        Path(folder, "r.sock").unlink()
        assert asyncio.run(main()) == "loaded"
    assert "No such file" in caplog.text and "did not answer" not in caplog.text


def test_an_argument_that_changes_before_its_load_begins_leaves_no_wrong_value(cache):
    @cache.cached("page:{query}", ttl="5m")
    async def page(query):
        return query["page"]

    async def main():
        first = asyncio.create_task(page(query := {"page": 1}))
        await asyncio.sleep(0)  # it has its name, and waits for Redis
        query["page"] = 2
        await first
        return await page({"page": 1})

    assert asyncio.run(main()) == 1
