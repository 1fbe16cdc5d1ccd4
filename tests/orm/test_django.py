import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def in_site(command, database, seawall):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment["DJANGO_SETTINGS_MODULE"] = "verify.orm.site.settings"
    environment["SEAWALL_TEST_SITE"] = json.dumps({"database": database, "seawall": seawall})
    return subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True)


def run_cases(file, database, rig, namespace, **settings):
    command = ["-m", "pytest", "--noconftest", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.orm.steady"]
    seawall = {"URL": f"{rig.url}?timeout=10", "NAMESPACE": namespace, **settings}
    done = in_site([*command, f"tests/orm/{file}"], database, seawall)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.timeout(300)
def test_the_cases(servers, kind, rig, namespace):
    run_cases("django_cases.py", servers(kind).create().django, rig, namespace)


def test_the_cases_with_a_pool(servers, rig, namespace):
    database = servers("postgresql").create().django | {"OPTIONS": {"pool": {"min_size": 2, "max_size": 2}}}
    run_cases("django_pool_cases.py", database, rig, namespace, QUERIES="1h")


@pytest.mark.parametrize(
    ("seawall", "message"),
    [
        ({}, "needs a setting such as SEAWALL = "),
        ({"URL": "memory://", "NAMESPACE": "a", "OUTBOXES": 1}, "SEAWALL has no key 'OUTBOXES'"),
        ({"URL": "memory://", "NAMESPACE": "a", "DATABASES": "default"}, "must be a list out of"),
        ({"URL": "memory://", "NAMESPACE": "a b"}, "In the setting SEAWALL: namespace="),
    ],
)
def test_wrong_settings_name_their_cause(seawall, message):
    done = in_site(["-c", "import django; django.setup()"], {"ENGINE": "django.db.backends.sqlite3"}, seawall)
    assert "ImproperlyConfigured" in done.stderr and message in done.stderr
