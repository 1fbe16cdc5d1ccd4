"""Seawall: a multi-level cache that protects the database and never serves what was invalidated."""

from seawall.atomics.errors import (
    Conflict,
    Contended,
    LockLost,
    LockTimeout,
    OutOfBounds,
    RequestMismatch,
    TooManyRequestIds,
)
from seawall.cache import Cache
from seawall.core.counts import Counts, Stats
from seawall.core.errors import (
    ConfigError,
    Overloaded,
    RecursiveLoad,
    RedisError,
    SeawallError,
    Unreachable,
    UnstableArgument,
    UnsupportedValue,
)
from seawall.core.invalidation import Receipt
from seawall.core.policy import LoadOptions
from seawall.core.scope import depends_on, untracked
from seawall.typed import AsyncCachedFunction, CachedFunction

__all__ = [
    "AsyncCachedFunction",
    "Cache",
    "CachedFunction",
    "ConfigError",
    "Conflict",
    "Contended",
    "Counts",
    "LoadOptions",
    "LockLost",
    "LockTimeout",
    "OutOfBounds",
    "Overloaded",
    "Receipt",
    "RecursiveLoad",
    "RedisError",
    "RequestMismatch",
    "SeawallError",
    "Stats",
    "TooManyRequestIds",
    "Unreachable",
    "UnstableArgument",
    "UnsupportedValue",
    "depends_on",
    "untracked",
]
