import pytest

from seawall import Cache


@pytest.fixture
def clock(seawall_sandbox):
    return seawall_sandbox


@pytest.fixture
def alone(clock, styled):
    """A cache without Redis, whose clock the test moves."""
    return styled(Cache("memory://", namespace="test"))
