"""A cached function among the other things that Python programs do to functions and classes."""

import functools
import inspect
from unittest import mock

import pydantic
import pytest

from seawall import Cache


def provide_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **{"session": "provided", **kwargs})

    return wrapper


@pytest.mark.parametrize(
    "plain",
    [
        lambda id, session=None, page=1: (id, session, page),
        lambda id, *, session=None, page=1: (id, session, page),
    ],
    ids=["by position", "by name"],
)
def test_a_decorator_below_is_not_given_the_defaults(memory, plain):
    cached = memory.cached("row:{id}:{page}", ttl="5m", ignore=["session"])(provide_session(plain))
    assert [cached(1), cached(1, page=2)] == [(1, "provided", 1), (1, "provided", 2)]


def test_a_decorator_above_and_a_mock_see_that_a_method_is_async():
    cache, seen = Cache("memory://", namespace="n"), []

    class Repo:
        @(lambda method: seen.append(inspect.iscoroutinefunction(method)) or method)
        @cache.cached(ttl=1, ignore=["self"])
        async def get(self, id): ...

    with mock.patch.object(Repo, "get") as patched:
        assert seen == [True] and isinstance(patched, mock.AsyncMock)


def test_a_pydantic_model_may_have_cached_methods():
    cache = Cache("memory://", namespace="n")

    class User(pydantic.BaseModel):
        id: int

        @cache.cached("orders:{self.id}", ttl="5m")
        def orders(self):
            return self.id

        @cache.cached("count", ttl="5m")
        @classmethod
        def count(cls):
            return 2

    assert (User(id=1).orders(), User.count(), User(id=1).orders.key()) == (1, 2, "orders:1")


def test_a_function_that_is_decorated_in_each_request_leaves_nothing_behind(memory):
    def request():
        @memory.cached("price:{id}", ttl="5m")
        def price(id):
            return id

        return price((1, 2))

    assert [request() for _ in range(5)] == [(1, 2)] * 5
    assert len(memory._runtime_ref.live().functions) == memory.stats().total.loads == 1
