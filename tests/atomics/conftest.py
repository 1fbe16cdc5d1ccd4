import pytest

from seawall import Cache
from seawall.testing import Sandbox


@pytest.fixture
def single(shared_rig):
    return shared_rig("single")


@pytest.fixture
def on(connect):
    """`on(rig)` makes a plain cache. Tests pass what it makes through `styled`."""

    def make(rig, **options):
        cache = connect(rig, settled=False, **options)
        return getattr(cache, "target", cache)

    return make


@pytest.fixture(params=["single", "memory"])
def anywhere(request, on, shared_rig):
    """The same scripts run on a server and in memory, and must give the same answers."""
    if request.param == "single":
        yield on(shared_rig("single"))
    else:
        with Cache("memory://", namespace="test") as cache:
            yield cache


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def boxed(sandbox):
    """A cache whose clock the test moves."""
    return Cache("redis://127.0.0.1:1", namespace="test")
