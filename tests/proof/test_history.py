"""Short runs of the history checker on real processes."""

import pytest

from verify.history.run import run

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize(
    ("topology", "faults"),
    [
        ("single", ["fork_worker", "kill_committing_worker", "restart_from_snapshot", "partition"]),
        ("sentinel", ["pause_worker", "kill_and_promote"]),
        ("cluster", ["kill_worker", "kill_and_promote", "lose_replies"]),
    ],
)
def test_the_promises_hold_under_faults(topology, faults):
    verdict = run(topology, faults)
    assert not verdict.violations, "\n".join(verdict.violations)
    assert verdict.counts["faults"] == len(faults)
    assert verdict.counts["reads"] > 200
    assert verdict.counts["confirmed"] > 5
    assert verdict.counts["changes"] > 0
    assert verdict.counts["first reads"] > 50


def test_a_writer_that_does_not_wait_is_caught():
    verdicts = (run("single", ["delay", "delay"], seed=seed, without="wait for holders") for seed in range(10))
    assert any(verdict.counts["stale"] for verdict in verdicts)
