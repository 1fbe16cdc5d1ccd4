import pytest

from verify.atomics import fight_for_a_lock, share_a_limit


@pytest.mark.parametrize("kind", ["quota", "counter"])
def test_eight_processes_that_lose_replies_are_granted_exactly_the_limit(single, kind):
    grants, lost = share_a_limit(single.server, kind, 400)
    assert sorted(number for own in grants for number in own) == list(range(1, 401))
    assert lost > 10


def test_a_store_that_checks_tokens_takes_no_write_from_a_former_holder(single):
    counts = fight_for_a_lock(single.server, 6, processes=3)
    assert counts["refused"] > 0
    assert counts["unfenced stale"] > 0  # or the run would prove nothing
    assert (counts["fenced stale"], counts["not told"]) == (0, 0)
    assert counts["fenced"] == counts["writes"] - counts["refused"]
