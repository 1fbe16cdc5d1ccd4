"""Seawall: a multi-level cache that protects the database and never serves what was invalidated."""

from seawall._base.counts import Counts, Stats
from seawall._codec.records import register_type
from seawall._core.invalidation import Receipt
from seawall._core.policy import LoadOptions
from seawall._core.scope import depends_on, untracked
from seawall._decorator.typed import AsyncCachedFunction, CachedFunction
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
from seawall.errors import (
    ConfigError,
    Overloaded,
    RecursiveLoad,
    RedisError,
    SeawallError,
    Unreachable,
    UnstableArgument,
    UnsupportedValue,
)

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
    "register_type",
    "untracked",
]
