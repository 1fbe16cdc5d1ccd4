import gc
import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from seawall import Cache
from tests.support.staging import Source
from tests.support.styles import AwaitingCache
from verify.loop import Loop
from verify.servers.rigs import RIGS, Single, settle

settings.register_profile(
    "seeded", derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_host_tier(tmp_path_factory):
    os.environ["SEAWALL_HOST_DIR"] = str(tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="session")
def shared_rig():
    """A deployment of each kind that all tests share, started when first asked for. Do it no harm."""
    started = {}

    def get(kind):
        if kind not in started:
            started[kind] = RIGS[kind]()
        return started[kind]

    yield get
    for rig in started.values():
        rig.close()


@pytest.fixture(params=list(RIGS))
def rig(request, shared_rig):
    """Each topology in turn. A module that needs only one overrides this fixture."""
    return shared_rig(request.param)


@pytest.fixture
def own_rig():
    """A server that the test may kill, pause, fill or flush."""
    with Single() as rig:
        yield rig


@pytest.fixture(params=["def", "async"])
def styled(request):
    """Gives a cache the interface under test: see `support.styles`."""
    if request.param == "def":
        yield lambda cache: cache
    else:
        loop = Loop()
        yield lambda cache: AwaitingCache(cache, loop)
        loop.close()


@pytest.fixture
def namespace():
    return f"t{os.urandom(6).hex()}"


@pytest.fixture
def connect(styled, namespace):
    """`connect(rig)` makes a cache in the test's namespace. Each one behaves as a process of its own."""
    caches = []

    def make(rig, *, timeout=10, settled=True, **options):
        # A long timeout, so that a busy test machine is not taken for an outage.
        url = f"{rig.url}{'&' if '?' in rig.url else '?'}timeout={timeout}"
        caches.append(cache := Cache(url, namespace=namespace, **options))
        if settled and len(caches) == 1:
            settle(rig, cache)
        return styled(cache)

    yield make
    for cache in caches:
        check_invariants(cache)
        cache.close()


@pytest.fixture
def process(rig, connect):
    """`process()` makes one more cache on the shared deployment."""
    return lambda **options: connect(rig, **options)


@pytest.fixture
def cache(process):
    return process()


@pytest.fixture
def memory(styled):
    with Cache("memory://", namespace="test") as cache:
        yield styled(cache)
        check_invariants(cache)


@pytest.fixture
def source():
    return Source({1: "v1", 2: "two", 3: "three"})


@pytest.fixture(autouse=True)
def no_internal_failure(caplog):
    yield
    gc.collect(0)
    failures = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR and "Seawall failed" in r.message]
    assert not failures, failures[0].exc_text


def check_invariants(cache):
    runtime = cache._runtime_ref.runtime
    local = runtime.engine.local
    with runtime.engine.lock:
        entries = set(local._entries.values())
        assert local.size == sum(entry.size for entry in entries) <= local.capacity
        assert all(entry in entries for function in runtime.functions for entry in function.index.entries.values())
        for group in local._dependents.values():
            assert (group if isinstance(group, set) else {group}) <= entries
