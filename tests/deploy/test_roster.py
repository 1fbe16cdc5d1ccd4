"""Which primaries are in doubt after changes of a Cluster that are hard to stage on real servers."""

import pytest
from msgspec.structs import replace

from seawall._redis.roster import Member, revise


def member(name, *slots, promotion="", run=1):
    return Member(name, f"{name}{run}", promotion, 0, slots)


A, B, C = member("a", (0, 10)), member("b", (10, 20)), member("c", (20, 30))
HEIR = member("d", (20, 30), promotion="x")
DOUBTED = replace(HEIR, purge="token", was_doubted=True)


def doubts(roster):
    return {each.name for each in roster if each.purge}


@pytest.mark.parametrize(
    ("recorded", "present", "handed_over", "expected"),
    [
        pytest.param([A, B], [A, B, member("c")], {}, set(), id="a new shard"),
        pytest.param([A, B, member("c")], [A, B], {}, set(), id="an emptied shard is removed"),
        pytest.param([A, B, C], [A, member("b", (10, 30))], {}, {"b"}, id="it was emptied unseen"),
        pytest.param([A, member("c")], [A, member("c", run=2)], {}, {"c"}, id="an importing shard restarts"),
        pytest.param([A, C], [A, HEIR], {"d1": "c1"}, set(), id="a handover"),
        pytest.param([A, C], [A, member("c"), HEIR], {}, {"d"}, id="the deposed primary is still listed"),
        pytest.param([A, member("c"), HEIR], [A, HEIR], {}, set(), id="and then becomes a replica"),
        pytest.param([A, HEIR], [A, C], {}, {"c"}, id="old gossip brings the deposed primary back"),
        pytest.param(
            [A, B, C], [A, member("b", (10, 20), run=2), HEIR], {"d1": "c1"}, {"b"}, id="a handover and a restart"
        ),
        pytest.param(
            [A, B, DOUBTED],
            [A, member("b", (10, 21)), replace(HEIR, slots=((21, 30),))],
            {},
            {"b", "d"},
            id="a slot leaves during a purge",
        ),
    ],
)
def test_who_is_in_doubt(recorded, present, handed_over, expected):
    assert doubts(revise(recorded, present, (), handed_over, "")) == expected


def test_slots_that_nobody_answers_for_are_remembered():
    roster = revise([A, B, C], [A, B], {"d"}, {}, "")
    assert roster == [A, B, C]
    assert doubts(revise(roster, [A, B, C], (), {}, "")) == set()
    assert doubts(revise(roster, [A, member("b", (10, 30))], (), {}, "")) == {"b"}


def test_a_purge_counts_only_for_the_server_and_slots_that_it_began_with():
    assert revise([A, DOUBTED], [A, HEIR], (), {}, "") == [A, DOUBTED]
    assert doubts(revise([A, DOUBTED], [A, HEIR], (), {}, "token")) == set()
    assert doubts(revise([A, DOUBTED], [A, HEIR], (), {}, "another")) == {"d"}
    for changed in {"run_id": "d2"}, {"former_replid": "y"}, {"slots": ((19, 30),)}:
        assert doubts(revise([A, DOUBTED], [A, replace(HEIR, **changed)], (), {}, "token")) == {"d"}
