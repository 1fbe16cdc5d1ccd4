import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall import ConfigError, LockLost, LockTimeout, Unreachable
from verify.servers.proxy import Proxy
from verify.servers.rigs import eventually


@pytest.fixture
def holding(styled):
    """`with holding(lock)` is `with lock` or `async with lock`."""

    @contextlib.contextmanager
    def awaited(lock, loop):
        held = loop.call(lock.__aenter__)
        try:
            yield held
        except BaseException as error:
            loop.call(lock.__aexit__, type(error), error, None)
            raise
        loop.call(lock.__aexit__, None, None, None)

    return lambda lock: awaited(lock, styled(lock).loop) if styled(lock) is not lock else lock


def test_one_holder_at_a_time_with_rising_tokens(anywhere, holding):
    lock, inside, tokens = anywhere.lock("l"), [], []

    def work(_):
        with holding(lock) as held:
            inside.append(held)
            time.sleep(0.001)
            tokens.append(held.token)
            assert inside.pop() is held
            assert not inside

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(20)))
    assert tokens == sorted(set(tokens))
    assert not lock.locked()


@pytest.mark.parametrize("timeout", [0, "30ms"])
def test_waiting_ends_at_the_deadline(rig, on, holding, styled, timeout):
    with holding(on(rig).lock("l")):
        other = styled(on(rig).lock("l", timeout=timeout))
        assert other.locked()
        with pytest.raises(LockTimeout, match="'l'"):
            other.acquire()
    styled(other.acquire()).release()


def test_an_error_in_the_block_releases_it(anywhere, holding):
    with pytest.raises(KeyError), holding(anywhere.lock("l")) as held:
        raise KeyError
    assert not anywhere.lock("l").locked()
    assert not held.lost
    held.release()
    with pytest.raises(LockLost, match="released"):
        held.check()


def test_a_former_holder_is_told_and_cannot_release_or_extend(boxed, sandbox, styled):
    first = styled(boxed.lock("l", ttl="1h", renew=False).acquire())
    sandbox.advance("50m")
    first.extend()
    sandbox.advance("50m")
    assert not first.lost
    sandbox.advance("10m")
    second = boxed.lock("l", timeout=0).acquire()
    assert first.lost
    assert second.token > first.token
    for act in (first.check, first.extend, first.release):
        with pytest.raises(LockLost):
            act()
    assert boxed.lock("l").locked()


def test_a_loss_is_raised_on_leaving_but_hides_no_other_error(boxed, sandbox, holding):
    lock = boxed.lock("l", renew=False)
    with pytest.raises(LockLost), holding(lock):
        sandbox.advance("10s")
    with pytest.raises(KeyError) as caught, holding(lock):
        sandbox.advance("10s")
        raise KeyError
    assert "was lost" in caught.value.__notes__[0]


def test_a_renewed_lock_outlasts_a_jump_of_the_sandbox(boxed, sandbox, holding):
    with holding(boxed.lock("l")) as held:
        sandbox.advance("1d")
        assert not held.lost
        assert boxed.lock("l").locked()


def test_it_is_renewed_while_the_event_loop_is_blocked(single, on):
    lock = on(single).lock("l", ttl="1.5s")

    async def main():
        async with lock as held:
            until = held._lease.until
            eventually(lambda: held._lease.until > until)
            assert lock.locked()

    asyncio.run(main())


def test_a_lock_that_redis_forgot_is_found_lost_and_its_tokens_still_rise(own_rig, on, holding):
    cache, told = on(own_rig), threading.Event()
    with pytest.raises(LockLost), holding(cache.lock("l", ttl="600ms", on_lost=told.set)) as first:
        own_rig.at("").flushall()
        second = cache.lock("l", timeout=0).acquire()
        assert told.wait(30)
        assert first.lost
    assert second.token > first.token
    second.release()


def test_a_loss_that_only_the_release_finds_is_raised(single, on, holding):
    lock = on(single).lock("l", ttl="1h")
    with pytest.raises(LockLost), holding(lock):
        single.at("").delete(lock._key)


def test_a_holder_that_is_cut_off_is_told_when_its_lease_ends(own_rig, on):
    told = threading.Event()
    held = on(own_rig).lock("l", ttl="500ms", on_lost=told.set).acquire()
    own_rig.server.kill()
    assert told.wait(30)
    with pytest.raises(LockLost):
        held.release()


def test_a_lease_that_ran_out_on_its_way_is_not_handed_over(single, on, styled):
    with Proxy(single.server.port) as proxy:
        lock = styled(on(proxy).lock("l", ttl="20ms", timeout=0))
        lock.locked()
        proxy.delay = 0.02
        with pytest.raises(LockTimeout, match="longer to answer"):
            lock.acquire()


def test_a_release_that_failed_is_made_later(boxed, sandbox, styled):
    held = styled(boxed.lock("l").acquire())
    with sandbox.outage(), pytest.raises(Unreachable):
        held.release()
    eventually(lambda: not boxed.lock("l").locked())


def test_a_task_that_is_cancelled_while_it_acquires_leaves_no_lock(single, on):
    with Proxy(single.server.port) as proxy:
        lock = on(proxy).lock("l", ttl="1h")

        async def main():
            await lock.alocked()
            task = asyncio.create_task(lock.aacquire())
            await asyncio.sleep(0)  # the request has left
            eventually(lock.locked)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

        asyncio.run(main())
        eventually(lambda: not lock.locked())


def test_a_forked_child_neither_holds_nor_releases_its_parents_lock(single, on):
    lock = on(single).lock("l")
    with lock as held:
        if not (child := os.fork()):
            try:
                lost = held.lost
                held.release()
                os._exit(0 if lost and lock.locked() else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert not held.lost


def test_on_lost_cannot_be_async(boxed):
    with pytest.raises(ConfigError, match="on_lost"):
        boxed.lock("l", on_lost=asyncio.sleep)


def test_entering_it_again_is_named_as_the_cause(boxed):
    lock = boxed.lock("l", timeout=0)
    with lock, pytest.raises(LockTimeout, match="not reentrant"), lock:
        pass

    async def main():
        async with lock, lock:
            pass

    with pytest.raises(LockTimeout, match="not reentrant"):
        asyncio.run(main())
    assert not lock.locked()
