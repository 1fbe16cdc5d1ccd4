"""The package as users get it."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "seawall"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    alone = ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *alone, "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    else:
        # A repository of its own, since a source archive has none.
        git = ["git", f"--git-dir={tmp_path}/repo.git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        run(*git, "init", "--bare")
        run(*git, f"--work-tree={ROOT}", "add", "src", "pyproject.toml", "README.md", "LICENSE", cwd=ROOT)
        run(*git, f"--work-tree={ROOT}", "commit", "--no-gpg-sign", "-m", "test")
        package = f"git+file://{tmp_path}/repo.git"
    run(*pip, "install", *alone, "--target", tmp_path / "site", package)
    shipped = {file.relative_to(SOURCE) for file in SOURCE.rglob("*.*") if "__pycache__" not in file.parts}
    assert [file for file in shipped if not (tmp_path / "site/seawall" / file).exists()] == []
    code = f"""
import sys
sys.path += [{str(tmp_path / "site")!r}, {sysconfig.get_path("purelib")!r}]
import seawall, seawall.testing
with seawall.testing.RedisServer() as server, seawall.Cache(server.url + "?timeout=10", namespace="n") as cache:
    print(cache.get_or_load("k", lambda: "value", ttl=60), cache.stats().total.redis_errors, seawall.__file__)"""
    assert run(sys.executable, "-S", "-c", code, cwd=tmp_path).split() == [
        "value",
        "0",
        str(tmp_path / "site/seawall/__init__.py"),
    ]


def test_a_users_code_passes_mypy():
    run(sys.executable, "-m", "mypy", "--follow-imports=silent", "tests/typing/api.py", cwd=ROOT)


def test_a_users_code_passes_pyright(tmp_path):
    code = (ROOT / "tests/typing/api.py").read_text()
    (tmp_path / "api.py").write_text(code)
    settings = {"typeCheckingMode": "standard", "enableTypeIgnoreComments": False}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    found = {item["range"]["start"]["line"]: item["message"] for item in report["generalDiagnostics"]}
    assert set(found) == {number for number, line in enumerate(code.splitlines()) if "# type: ignore" in line}, found
