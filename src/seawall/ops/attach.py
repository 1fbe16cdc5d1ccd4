"""Where operations join a process's wiring."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall.wiring import Wiring


def attach(wiring: Wiring) -> None:
    """Called once for each new wiring. It must do no I/O."""
