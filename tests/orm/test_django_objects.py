import pytest

from tests.orm.test_django import in_site


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_cases(servers, kind, rig, namespace):
    cases = "tests/orm/django_object_cases.py"
    command = ["-m", "pytest", "--noconftest", "--tb=short", "-p", "no:cacheprovider", cases]
    done = in_site(command, servers(kind).create().django, {"URL": f"{rig.url}?timeout=10", "NAMESPACE": namespace})
    assert done.returncode == 0, done.stdout + done.stderr
