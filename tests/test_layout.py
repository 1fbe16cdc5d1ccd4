"""Tests and benchmarks share what is in `verify/`, and nothing else."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FORBIDDEN = {"tests": {"bench"}, "bench": {"tests"}, "verify": {"tests", "bench"}, "src": {"tests", "bench", "verify"}}


def packages_used(source):
    """Those that are imported anywhere in it, or named in a string, as for `python -m` or Django's settings."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Constant) and (named := re.fullmatch(r"(\w+)\.(?!py$)[\w.:]+", str(node.value))):
            yield named[1]


def test_each_way_of_using_a_package_is_seen():
    source = "import a.x\ndef f():\n    from b.y import z\n    run('-m', 'c.z', 'd.py')"
    assert sorted(packages_used(source)) == ["a", "b", "c"]


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_tests_and_benchmarks_never_import_each_other(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert [str(file) for file in files if FORBIDDEN[folder] & set(packages_used(file.read_text()))] == []
