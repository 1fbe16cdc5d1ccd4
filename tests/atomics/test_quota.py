import math
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall import ConfigError, RequestMismatch, Unreachable
from verify.servers.rigs import eventually

both_modes = pytest.mark.parametrize("smooth", [False, True], ids=["fixed", "smooth"])


@both_modes
def test_grants_the_limit_by_weight_and_a_refusal_costs_nothing(anywhere, styled, smooth):
    quota = styled(anywhere.quota("api", limit=10, per="10h", smooth=smooth))
    answers = [quota.take("ann", cost) for cost in (4, 4, 4, 0, 2, 1)]
    assert [(bool(a), a.remaining) for a in answers] == [
        (True, 6),
        (True, 2),
        (False, 2),
        (True, 2),
        (True, 0),
        (False, 0),
    ]
    assert answers[0].retry_after == 0
    assert answers[2].retry_after == pytest.approx(7200 if smooth else 36000, abs=30)
    assert quota.take("bob").remaining == 9


def test_a_cost_above_the_limit_is_never_worth_retrying(anywhere, styled):
    decision = styled(anywhere.quota("api", limit=3, per="1m")).take("ann", 4)
    assert (decision.allowed, decision.remaining, decision.retry_after) == (False, 3, math.inf)
    assert "Retry-After" not in decision.headers()


def test_peek_charges_nothing_and_reset_gives_all_back(anywhere, styled):
    quota = styled(anywhere.quota("api", limit=2, per="1h"))
    assert (quota.peek("ann").remaining, quota.peek("ann").reset_after) == (2, 0)
    quota.take("ann", 2, request_id="a")
    assert not quota.peek("ann")
    quota.reset("ann")
    assert quota.take("ann", 2, request_id="a").replayed
    assert quota.peek("ann").remaining == 2


@both_modes
def test_a_request_id_replays_its_first_decision(anywhere, styled, smooth):
    quota = styled(anywhere.quota("api", limit=3, per="10h", smooth=smooth))
    first, refused = quota.take("ann", 2, "a"), quota.take("ann", 2, "b")
    quota.take("ann")
    again = quota.take("ann", 2, "a")
    assert (again.allowed, again.remaining, again.replayed, first.replayed) == (True, 1, True, False)
    quota.reset("ann")
    assert (quota.take("ann", 2, "b").allowed, refused.allowed) == (False, False)
    with pytest.raises(RequestMismatch, match="another cost"):
        quota.take("ann", 1, "a")
    assert quota.peek("ann").remaining == 3
    assert not quota.take("bob", 1, "a").replayed


def test_later_requests_never_extend_a_window(boxed, sandbox, styled):
    quota = styled(boxed.quota("api", limit=2, per="1h"))
    quota.take("ann")
    sandbox.advance("40m")
    assert quota.take("ann").reset_after == pytest.approx(1200, abs=30)
    sandbox.advance("15m")
    assert quota.take("ann").retry_after == pytest.approx(300, abs=30)
    sandbox.advance("5m")
    assert quota.take("ann").remaining == 1


def test_a_window_ends_on_the_clock_of_redis_while_its_records_stay(single, on, styled):
    quota = styled(on(single).quota("api", limit=1, per="50ms"))
    assert quota.take("ann", request_id="a")
    eventually(lambda: quota.peek("ann"))
    assert quota.take("ann", request_id="a").replayed


def test_a_request_id_is_remembered_for_its_replay_ttl(boxed, sandbox, styled):
    quota = styled(boxed.quota("api", limit=5, per="1d", replay_ttl="1h"))
    quota.take("ann", request_id=7)
    sandbox.advance("59m")
    assert quota.take("ann", request_id=7).replayed
    sandbox.advance("1m")
    assert quota.take("ann", request_id=7).remaining == 3


def test_a_smooth_quota_refills_evenly_up_to_its_burst(boxed, sandbox, styled):
    quota = styled(boxed.quota("api", limit=24, per="1d", smooth=True, burst=3))
    assert [bool(quota.take()) for _ in range(4)] == [True, True, True, False]
    sandbox.advance(quota.take().retry_after)
    assert [bool(quota.take()) for _ in range(2)] == [True, False]
    sandbox.advance("1w")
    assert quota.peek().remaining == 3


def test_a_smooth_quota_decides_as_textbook_gcra_does(boxed, sandbox):
    quota = boxed.quota("api", limit=10, per="100h", smooth=True)  # one more unit each ten hours

    @given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 12)), max_size=12))
    def check(requests):
        quota.reset()
        now = arrival = 0
        for hours, cost in requests:
            sandbox.advance(hours * 3600)
            now += hours
            wanted = max(arrival, now) + 10 * cost
            assert bool(quota.take(cost=cost)) == (wanted - now <= 100)
            arrival = wanted if wanted - now <= 100 else arrival

    check()


def test_a_huge_limit_counts_single_units(anywhere):
    quota = anywhere.quota("bytes", limit=10**15, per="1h")
    assert [quota.take(cost=cost).remaining for cost in (1, 10**15 - 2, 1, 1)] == [10**15 - 1, 1, 0, 0]


def test_one_name_with_two_periods_is_two_quotas_and_with_two_limits_is_one(anywhere):
    assert anywhere.quota("api", limit=1, per="1h").take("ann")
    assert anywhere.quota("api", limit=1, per="1d").take("ann")
    assert anywhere.quota("api", limit=5, per="1h").take("ann").remaining == 3


def test_subjects_are_any_text_and_never_share_a_quota(rig, on, styled):
    cache = on(rig)
    subjects = [
        "",
        " ",
        "a",
        "A",
        "a:b",
        "{a}",
        "}{",
        "\0",
        "\r\n",
        "é",
        "e\u0301",
        "\ud800",
        "x" * 10**5,
        "x" * 99_999,
    ]
    pairs = [("api", s) for s in (*subjects, 7, uuid.uuid4(), "b:3600000ms:c")] + [("api:3600000ms:b", "c")]
    for expected in (True, False):
        assert all(styled(cache.quota(name, limit=1, per="1h")).take(s).allowed is expected for name, s in pairs)
    assert not cache.quota("api", limit=1, per="1h").take("7")


def test_an_outage_raises_unless_the_quota_admits(boxed, sandbox, styled):
    strict = styled(boxed.quota("api", limit=1, per="1h"))
    lenient = styled(boxed.quota("api", limit=1, per="1h", when_unreachable="admit"))
    strict.take()
    with sandbox.outage():
        with pytest.raises(Unreachable, match="Nothing was changed") as caught:
            strict.take()
        assert not caught.value.outcome_unknown
        assert (lenient.take().allowed, lenient.take().checked, lenient.take().headers()) == (True, False, {})
        assert not lenient.take(cost=2)
    assert not lenient.take()


@pytest.mark.parametrize(
    "options",
    [{"limit": 0}, {"limit": 1.5}, {"limit": True}, {"per": 0}, {"burst": 5}, {"when_unreachable": "x"}, {"name": ""}],
)
def test_a_wrong_option_is_named(boxed, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        boxed.quota(**{"name": "api", "limit": 1, "per": 1, **options})


@pytest.mark.parametrize(
    "given",
    [{"subject": None}, {"subject": b"a"}, {"cost": -1}, {"cost": 0.5}, {"request_id": ""}, {"request_id": 1.0}],
)
def test_a_wrong_argument_is_named_and_charges_nothing(boxed, styled, given):
    quota = styled(boxed.quota("api", limit=1, per="1h", when_unreachable="admit"))
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        quota.take(**given)
    assert quota.peek().remaining == 1
