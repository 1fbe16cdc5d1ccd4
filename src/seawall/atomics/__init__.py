"""Quotas, counters, locks and updates that are safe to retry. Each part is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall.atomics.counter import Counter
    from seawall.atomics.lock import Held, Lock
    from seawall.atomics.middleware import ASGIQuota, WSGIQuota
    from seawall.atomics.quota import Decision, Quota
    from seawall.atomics.update import Atomic

__all__ = ["ASGIQuota", "Atomic", "Counter", "Decision", "Held", "Lock", "Quota", "WSGIQuota"]

_HOMES = {
    "ASGIQuota": "middleware",
    "Atomic": "update",
    "Counter": "counter",
    "Decision": "quota",
    "Held": "lock",
    "Lock": "lock",
    "Quota": "quota",
    "WSGIQuota": "middleware",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return found
