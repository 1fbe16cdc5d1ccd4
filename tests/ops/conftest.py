import pytest


@pytest.fixture
def rig(shared_rig):
    """Operations use one slot, so one topology will do. `test_topologies` tries the others."""
    return shared_rig("single")
