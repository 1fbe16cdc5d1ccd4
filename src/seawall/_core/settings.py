"""A cache's options."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from seawall._codec.values import Codec


@dataclass(frozen=True, slots=True, eq=False)
class Settings:
    """What a cache is in every process. The object also stands for that cache, across forks and closes."""

    namespace: str
    local_memory: int
    outage_ttl: float
    replica_lag: float
    codec: Codec
    host_memory: int = 0
    contexts: dict[str, Callable[[], object]] = field(default_factory=dict)  # its `vary`
    request_contexts: set[str] = field(default_factory=set)  # those that a framework sets from the request
    guards: list[str] = field(default_factory=list)  # the patterns of its Bloom filters
    setups: list[Callable[[Any], None]] = field(default_factory=list)  # called with each new runtime
    extras: dict[object, Any] = field(default_factory=dict)  # what extensions keep for as long as the cache lives

    def mark_request_contexts(self, names: Iterable[str]) -> None:
        self.request_contexts.update(names)


class OfCache:
    """A cache, or something that belongs to one."""

    __slots__ = ()
    _settings: Settings


def settings_of(owner: OfCache) -> Settings:
    return owner._settings
