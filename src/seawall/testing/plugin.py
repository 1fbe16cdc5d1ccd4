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
