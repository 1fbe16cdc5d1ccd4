"""Noticing a fork, also one for which Python's hooks did not run, without a system call on every hit."""

import mmap
import os
import sys
from typing import Any

ALIVE = 1
_MADV_WIPEONFORK = 18  # Linux 4.14; Python has no name for it


def new_gate() -> Any:
    """Two floats that read as 0 in a forked child: the time until which local hits may be served, and 1."""
    gate: Any = _PidGate()
    if sys.platform == "linux":
        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        try:
            page.madvise(_MADV_WIPEONFORK)
        except OSError:
            page.close()
        else:
            gate = memoryview(page).cast("d")
    gate[ALIVE] = 1.0
    return gate


class _PidGate:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._values = [0.0, 0.0]

    def __getitem__(self, index: int) -> float:
        return self._values[index] if os.getpid() == self._pid else 0.0

    def __setitem__(self, index: int, value: float) -> None:
        self._values[index] = value
