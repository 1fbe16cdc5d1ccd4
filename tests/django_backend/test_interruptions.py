"""An exception at any point of a call, as from a signal's handler, leaves no old copy and no old dependent value."""

import itertools

import pytest

from seawall.django import backend_dependents
from tests.conftest import check_invariants
from tests.support.interrupted_calls import interrupted as interrupted
from tests.support.interrupts import at_every_point
from verify.servers.rigs import eventually

# Python itself drops an exception that is raised as it finalises a generator.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* never awaited"
)

# The arguments after the key, and what the key may hold afterwards. Before, it holds 1.
CALLS = {"get": ([], [1]), "set": ([[2]], [1, [2]]), "incr": ([], [1, 2]), "delete": ([], [1, None])}


@pytest.fixture
def styled():
    return lambda cache: cache


@pytest.mark.parametrize("method", CALLS)
def test_copies_and_dependents_follow_what_redis_holds(rig, connect, backend, interrupted, method, monkeypatch):
    project, (arguments, outcomes), keys = connect(rig), CALLS[method], []
    monkeypatch.setattr(backend_dependents, "project_cache", lambda: project)
    dj, redis, numbers = backend(rig), backend(rig, {"local_memory": 0}), itertools.count()
    dependent = project.cached("dependent:{key}", ttl="1h")(lambda key: dj.get(key))

    def attempt(interrupter):
        keys.append(key := f"k{next(numbers)}")
        interrupted.call(None, dj, "set", key, 1)  # which also opens the connections
        if method != "get":
            dependent(key)
        interrupted.call(interrupter, dj, method, key, *arguments)

    # The other writes share most of their code with `set`.
    for place, came_out in at_every_point(attempt, step=1 if method in ("get", "set") else 5):
        assert came_out or place in interrupted.dropped, place
        key = keys[-1]
        assert interrupted.call(None, dj, "get", key) in outcomes, place
        eventually(lambda key=key: dj.get(key) == dependent(key) == redis.get(key), 10)
        check_invariants(dj._entries.cache)
    assert not dj._entries.cache._runtime_ref.live().engine.notifications._confirmations
