"""The Bloom filters of a namespace, for an extension that tells them of new rows.

A filter learns of a row when a name that fits its pattern is invalidated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from seawall._base.steps import Steps
from seawall._core.settings import OfCache, settings_of
from seawall._keys.names import function_name
from seawall.bloom.snapshots import NEW_GUARD, enrolled
from seawall.ext.process import Process, runtime_of


def declared_patterns(cache: OfCache) -> Sequence[str]:
    """Those of the filters that this program has made."""
    return settings_of(cache).guards


def shared_patterns(process: Process) -> Steps[list[str]]:
    """Those that any process of the namespace has announced. Raises `RedisError`."""
    redis = runtime_of(process).redis
    return [] if redis is None else (yield from enrolled(redis))


def on_new_pattern(process: Process, listener: Callable[[str], object]) -> None:
    """Tell it each pattern that is announced from now on. It must not block."""

    def pick(names: Sequence[str]) -> None:
        for name in names:
            if name.startswith(NEW_GUARD):
                listener(name.removeprefix(NEW_GUARD))

    process.on_applied(pick)


def reset_name(pattern: str) -> str:
    """The name whose invalidation drops a filter, which then lets everything through until it is rebuilt."""
    return function_name(f"bloom {pattern}")
