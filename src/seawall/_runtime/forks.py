"""Noticing a fork, also one for which Python's hooks did not run, without a system call on every hit."""

import mmap
import os
import sys
from typing import Any

ALIVE = 1
_MADV_WIPEONFORK = 18  # Linux 4.14; Python has no name for it
_NO_SUCH_ADVICE = -1


def new_gate() -> Any:
    """Two floats that read as 0 in a forked child: the time until which local hits may be served, and 1."""
    gate: Any = _PidGate()
    if sys.platform == "linux":
        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        # An emulator such as QEMU accepts any advice and follows none.
        if not _advise(page, _NO_SUCH_ADVICE) and _advise(page, _MADV_WIPEONFORK):
            gate = memoryview(page).cast("d")
        else:
            page.close()
    gate[ALIVE] = 1.0
    return gate


def _advise(page: mmap.mmap, advice: int) -> bool:
    try:
        page.madvise(advice)
    except OSError:
        return False
    return True


class _PidGate:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._values = [0.0, 0.0]

    def __getitem__(self, index: int) -> float:
        return self._values[index] if os.getpid() == self._pid else 0.0

    def __setitem__(self, index: int, value: float) -> None:
        self._values[index] = value
