import subprocess
import sys


def test_any_bytes_in_an_entry_or_a_notice_give_a_miss_under_a_memory_cap(pytestconfig):
    command = [sys.executable, "-m", "tests.core.fuzz"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
