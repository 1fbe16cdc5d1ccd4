"""A forgotten `await` must not read as a yes."""

import asyncio
import functools
from unittest import mock

import anyio
import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction


@pytest.fixture
def quota(boxed):
    return boxed.quota("q", limit=9, per="1h")


def test_an_answer_that_is_not_awaited_is_neither_yes_nor_no(boxed, quota):
    lock, counter, value = boxed.lock("l"), boxed.counter("c"), boxed.atomic("v")
    for method in quota.atake, quota.apeek, lock.aacquire, lock.alocked, counter.aget, value.aget, value.adelete:
        assert iscoroutinefunction(method)
        forgotten = method()
        with pytest.raises(TypeError, match=rf"Add `await`, or call {method.__name__[1:]}\(\)"):
            bool(forgotten)
        forgotten.close()


def test_frameworks_run_it_as_any_coroutine(quota):
    async def scenario():
        task = asyncio.create_task(quota.atake())
        assert "Quota.atake" in repr(task)
        await asyncio.gather(task, quota.atake(), asyncio.wait_for(quota.atake(), 60))
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(quota.atake, cost=2))
        (cancelled := asyncio.create_task(quota.atake())).cancel()
        with pytest.raises(asyncio.CancelledError):
            await cancelled

    asyncio.run(scenario())
    assert (asyncio.run(quota.atake()).remaining, async_to_sync(quota.atake)().remaining) == (3, 2)
    with mock.patch.object(quota, "atake") as patched:
        assert isinstance(patched, mock.AsyncMock)
