"""The quick set of schedules. The explorer takes over a process's clock and chance, so it runs in one of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from verify.rules import RULES


def explore(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "verify.explorer", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
    )


@pytest.mark.timeout(600)
def test_no_schedule_breaks_a_promise():
    done = explore("--schedules", 200)
    assert done.returncode == 0, done.stdout + done.stderr
    for topology in "single", "cluster":
        _, _, faults, confirmed, dead_writers, reads, *_ = re.search(rf"\| {topology} \| (.*) \|", done.stdout)[
            1
        ].split(" | ")
        assert min(int(count.replace(",", "")) for count in (faults, confirmed, reads)) > 50
        assert int(dead_writers) > 0


@pytest.mark.timeout(600)
def test_each_missing_rule_is_caught():
    done = explore("--rules", "--schedules", 1000)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"\| (.*) \| \d+ \| .* voided ", done.stdout) == RULES


def test_a_failure_prints_its_seed_and_replays():
    without = ("--without", "wait for holders")
    found = explore(*without, "--schedules", 20)
    assert found.returncode == 1
    seed, failure = re.findall(r"Seed (\d+): (.*)", found.stdout)[-1]
    assert f"--without 'wait for holders' --replay {seed}" in found.stdout
    first, second = (explore(*without, "--replay", seed).stdout for _ in range(2))
    assert first == second
    assert first.splitlines()[-1] == failure
    assert "commits" in first
