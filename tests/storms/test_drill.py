"""`seawall drill`, from the command line to the page in a browser."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from seawall.cli import main
from seawall.cli.commands import drill
from seawall.drill import traffic
from seawall.drill.outcomes import Outcome, Workload
from seawall.drill.storms import STORMS
from verify.servers.rigs import eventually

COMMAND = [sys.executable, "-m", "seawall", "drill"]


def test_a_drill_prints_a_table_and_writes_a_page_that_needs_nothing_else(own_rig, tmp_path):
    before = own_rig.at("any").info("stats")["total_connections_received"]
    done = subprocess.run(
        [*COMMAND, "--duration", "0.5", "--rate", "200", "--storm", "penetration", "--storm", "outage"],
        cwd=tmp_path,
        env={**os.environ, "SEAWALL_URL": own_rig.url},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and len(done.stderr.splitlines()) == 6, done.stderr
    assert own_rig.at("any").info("stats")["total_connections_received"] == before
    printed = [re.split(r"\s\s+", line)[1:] for line in done.stdout.splitlines() if line.startswith(tuple(STORMS))]
    plain, textbook, seawall = (int(row[1]) for row in printed[:3])
    assert plain == 100 and 25 < textbook < 50 and seawall <= 1

    with sync_playwright() as playwright:
        page, fetched = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := (tmp_path / "seawall-drill.html").as_uri())
        assert fetched == [address]
        assert [row.split("\t") for row in page.locator("tbody tr").all_inner_texts()] == printed
        assert page.locator("svg").count() == 4
        assert all(line.bounding_box()["width"] > 300 for line in page.locator("polyline").all())


def test_a_textbook_cache_lets_a_herd_through_when_its_hot_key_expires():
    textbook, seawall = (
        traffic.run(STORMS["breakdown"], contender, Workload(0.9, 100), lambda _: None)
        for contender in ("Cache-aside", "Seawall")
    )
    assert len(seawall.queries) <= 6 < len(textbook.queries)


def test_a_hot_key_that_keeps_changing_costs_about_a_query_for_each_change():
    outcome = traffic.run(STORMS["churn"], "Seawall", Workload(0.5, 200), lambda _: None)
    assert len(outcome.requests) == 100 and 1 <= len(outcome.queries) <= 10


def test_the_command_offers_every_storm():
    assert tuple(STORMS) == drill._STORMS


def test_the_figures():
    requests = [(n / 100, 0.002 if n < 394 else 0.5) for n in range(400)]
    outcome = Outcome(STORMS["outage"], "Seawall", Workload(4, 100), requests, [0.01, 0.02, 1.05, 4.5], failed=1)
    assert outcome.cells() == ["4", "20", "2.0 ms", "500 ms", "0.25%"]
    assert outcome.latency() == [0.002] * 39 + [0.5]


@pytest.mark.parametrize(
    "wrong", [["--duration", "1h"], ["--duration", "soon"], ["--rate", "0"], ["--report", "."], ["--report", "no/a"]]
)
def test_a_wrong_option_is_refused_before_anything_runs(wrong, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["drill", *wrong]) == 2
    assert wrong[0] in capsys.readouterr().err


def test_without_redis_it_says_what_to_install(tmp_path):
    done = subprocess.run(COMMAND, cwd=tmp_path, env={**os.environ, "PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 1 and "Install one" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_drill_leaves_nothing_behind(tmp_path, ending):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "--rate", "100"], cwd=tmp_path, env=environment, stderr=subprocess.PIPE) as drill:
        log = eventually(lambda: [log.read_text() for log in tmp_path.glob("*/server.log") if log.read_text()])[0]
        drill.send_signal(ending)
        assert drill.communicate(timeout=30)[1] == b"" and drill.returncode == 130
    assert not list(tmp_path.iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(int(log.partition(":")[0]), 0)
