"""An exception at any point of a call, as from a signal's handler, crosses no reply and leaves no lock behind."""

import asyncio
import itertools

import pytest

from tests.support.interrupted_calls import interrupted as interrupted
from tests.support.interrupts import at_every_point
from verify.servers.rigs import eventually

# Python itself drops an exception that is raised as it finalises a generator.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* never awaited"
)


@pytest.fixture
def styled():
    """These tests choose the style themselves, since they have to run the loop on the thread that is interrupted."""
    return lambda cache: cache


@pytest.fixture
def cache(single, on):
    cache = on(single)
    cache.counter("first").add()
    return cache


# Each is given a new name. Then come its method, its arguments, and a reading with the values that it may give after.
CALLS = {
    "take": (lambda c, name: c.quota(name, limit=5, per="1h"), "take", ["", 2], lambda q: q.peek().remaining, (5, 3)),
    "peek": (lambda c, name: c.quota(name, limit=5, per="1h"), "peek", [], lambda q: q.peek().remaining, (5,)),
    "reset": (lambda c, name: c.quota(name, limit=5, per="1h"), "reset", [], lambda q: q.peek().remaining, (5,)),
    "add": (lambda c, name: c.counter(name), "add", [7], lambda n: n.get(), (0, 7)),
    "add once": (lambda c, name: c.counter(name), "add", [7, "id"], lambda n: n.add(7, "id"), (7,)),
    "set": (lambda c, name: c.counter(name), "set", [7], lambda n: n.get(), (0, 7)),
    "get": (lambda c, name: c.counter(name), "get", [], lambda n: n.get(), (0,)),
    "update": (lambda c, name: c.atomic(name), "update", [lambda old: [old]], lambda v: v.get(), (None, [None])),
    "delete": (lambda c, name: c.atomic(name), "delete", [], lambda v: v.get(), (None,)),
    "locked": (lambda c, name: c.lock(name), "locked", [], lambda lock: lock.locked(), (False,)),
}


@pytest.mark.parametrize("which", CALLS)
def test_a_change_is_made_once_or_not_at_all_and_later_calls_get_their_own_replies(cache, interrupted, which):
    make, method, arguments, read, outcomes = CALLS[which]
    names, made, witness = map(str, itertools.count()), [], cache.counter("witness")
    interrupted.call(None, witness, "get")  # which opens the connection

    def attempt(interrupter):
        made.append(make(cache, next(names)))
        interrupted.call(interrupter, made[-1], method, *arguments)

    for count, (place, came_out) in enumerate(at_every_point(attempt), 1):
        assert came_out or place in interrupted.dropped, place
        assert interrupted.call(None, witness, "add") == count, place
        assert read(made[-1]) in outcomes, place


@pytest.mark.parametrize("how", ["with", "acquire", "release"])
def test_no_lock_is_left_behind(cache, interrupted, how):
    names, locks, handles = map(str, itertools.count()), [], []

    async def block(lock, interrupter):
        with interrupter:
            async with lock:
                pass
        await asyncio.sleep(0)

    def attempt(interrupter):
        locks.append(lock := cache.lock(next(names), ttl="1500ms"))
        assert not interrupted.call(None, lock, "locked")  # which opens the connection
        if how == "acquire":
            handles.append(interrupted.call(interrupter, lock, "acquire"))
            handles.pop().release()
        elif how == "release":
            handles.append(lock.acquire())
            interrupted.call(interrupter, handles[-1], "release")
        elif interrupted.loop is not None:
            interrupted.loop.run_until_complete(block(lock, interrupter))
        else:
            with interrupter, lock:
                pass

    places = list(at_every_point(attempt))
    assert [place for place, came_out in places if not came_out and place not in interrupted.dropped] == []
    # As with any `finally`, the exception may come before `release` has begun. Then the handle is still good.
    for held, (place, _) in zip(handles, places, strict=False):
        if not held._lease._ended:
            assert "(call)" in place and ("atomics/lock.py" in place or "awaiting.py" in place), place
            held.release()
    eventually(lambda: not any(lock.locked() for lock in locks), 10)
    for lock in locks:
        with lock:
            pass
        assert not lock._entered
