import subprocess
import sys

import pytest


@pytest.mark.parametrize("case", ["plain", "another asgiref", "tenants", "own"])
def test_the_projects_cache_varies_by_language_time_zone_and_tenant(case):
    done = subprocess.run([sys.executable, "-m", "tests.django_backend.contexts_site", case], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
