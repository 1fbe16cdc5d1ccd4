"""Methods of `Cache`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall.wiring import Holder


class Atomics:
    _holder: Holder
