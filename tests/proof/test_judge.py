"""The judge, on histories written by hand: each limit excuses what it should, and nothing more."""

import pytest

from verify.history.judge import judge
from verify.history.nemesis import Fault
from verify.history.records import (
    FLOOD,
    Failure,
    Hello,
    History,
    Load,
    Opening,
    Outage,
    Read,
    Stall,
    Write,
    read_histories,
)


def verdict(*records, faults=(), write=None):
    """Worker 0 changes item:1 at 10 s and is confirmed at 10.1 s. The records are worker 1's."""
    writes = [write or Write(10.0, 10.1, "item:1", 1, True, False), Write(99.0, 99.1, "item:9", 1, True, False)]
    return judge([[Hello(0, 1.0), *writes], [Hello(1, 1.0), *records]], list(faults))


def broken(*records, **options):
    return [violation.partition(":")[0] for violation in verdict(*records, **options).violations]


def read(began, *, version=0, loaded=1.0, took=0.001):
    return Read(began, began + took, "page", 1, (("item:1", version, loaded), ("page:1", 0, loaded)))


def load(began, id=1, took=0.01):
    return Load(began, began + took, "item", id, began - 0.001)


def test_an_old_value_is_stale_only_in_a_call_that_began_after_the_confirmation():
    assert broken(read(10.09, took=0.5), read(10.2, version=1)) == []
    assert broken(read(10.11)) == ["stale"]
    assert broken(read(10.11), write=Write(10.0, 10.1, "item:1", 1, False, False)) == []


def test_an_outage_excuses_a_value_for_outage_ttl():
    out, back = Outage(10.0, False), Outage(10.5, True)
    assert verdict(out, read(11.0)).counts["within outage_ttl"] == 1
    assert broken(out, read(11.2)) == ["stale"]
    assert broken(out, read(11.2, loaded=10.5)) == []
    assert broken(out, back, read(10.6)) == ["stale"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault("depose", 9, 12), []),
        (Fault("depose", 9, 10.5), ["stale"]),
        (Fault("kill_and_promote", 9, 12), ["stale"]),
    ],
)
def test_a_failover_excuses_only_while_the_old_primary_answers(fault, expected):
    assert broken(read(11.0), faults=[fault]) == expected


def test_a_second_load_needs_a_reason():
    assert broken(load(5), load(11)) == []
    assert broken(load(5), load(6)) == ["needless loads"]
    assert broken(load(5, id=2), load(11, id=2)) == ["needless loads"]
    assert broken(load(5), load(6), faults=[Fault("flush", 5.5, 5.6)]) == []
    assert broken(load(5), load(6), faults=[Fault("delay", 5.5, 5.6)]) == ["needless loads"]


def test_a_change_that_may_not_have_been_closed_is_a_reason_until_it_runs_out():
    opened, kill = Opening(20.0, "item:1"), Fault("kill_worker", 20.1, 21)
    assert broken(opened, load(23), load(24), faults=[kill]) == []
    assert broken(opened, load(23), load(24)) == ["needless loads"]
    assert broken(opened, load(27), load(28), faults=[kill]) == ["needless loads"]


@pytest.mark.parametrize(("times", "expected"), [((9, 10.2, 10.3), 1), ((10.05, 10.2), 1), ((9, 11.2), 0), ((9,), 0)])
def test_only_the_first_read_soon_after_a_confirmation_counts_as_following_it(times, expected):
    assert verdict(*(read(time, version=1) for time in times)).counts["first reads"] == expected


def test_a_long_wait_counts_unless_a_worker_stood_still():
    assert broken(read(1.0, took=7)) == ["long waits"]
    assert broken(read(1.0, took=7), Stall(2, 5)) == []


@pytest.mark.parametrize(("loads", "expected"), [(16, []), (17, ["unbounded loads"])])
def test_loads_without_redis_are_bounded(loads, expected):
    partition = Fault("partition", 1, 4, isolated=(1,), isolation=(1, 3))
    assert broken(*(load(2, FLOOD + n) for n in range(loads)), faults=[partition]) == expected


def test_an_error_counts():
    assert broken(Failure("ConnectionError")) == ["errors"]


def test_a_record_that_a_kill_cut_short_is_left_out(tmp_path):
    history = History(tmp_path)
    history.add(Hello(0, 1.0))
    history.add(read(1.0))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    assert read_histories(tmp_path) == [[Hello(0, 1.0)]]
