"""The pytest fixtures."""

from collections.abc import Iterator

import pytest

from seawall.testing import RedisServer, Sandbox


@pytest.fixture
def seawall_sandbox() -> Iterator[Sandbox]:
    """Every `Cache` starts empty and uses no Redis. Advance the clock, stage an outage, count loads."""
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def seawall_redis() -> Iterator[RedisServer]:
    """Every `Cache` uses a real, empty server, which the test may kill or pause."""
    with RedisServer() as server, Sandbox(server.url):
        yield server


@pytest.fixture(autouse=True)
def _seawall_first(request: pytest.FixtureRequest) -> None:
    """Or a test's other fixtures could begin before its sandbox and end after it, on the real server."""
    for name in request.fixturenames:
        if name in ("seawall_sandbox", "seawall_redis"):
            request.getfixturevalue(name)
