"""The options of a cached function, checked once, and the lifetimes that follow from them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

from seawall._base.chance import chance
from seawall._base.options import refuse_unknown, text_list
from seawall._base.units import Duration, seconds
from seawall._keys import names
from seawall.errors import ConfigError

NO_FALLBACK: Any = object()


class LoadOptions(TypedDict, total=False):
    """The options that `cached` and `get_or_load` share."""

    missing_ttl: Duration
    """How long None lives. By default the lesser of `ttl` and 30 seconds."""
    jitter: float
    """Each life is shortened by a random share of up to this, so that values do not expire together. 0.1."""
    tags: Sequence[str] | Callable[[Any], Iterable[str]]
    """Other names whose invalidation voids the value: templates, or a function of a result that is not None."""
    version: int | str
    """Change it when the code gives other results. Versions share invalidations, but not values."""
    stale_ttl: Duration
    """How long an expired value may be served while it is refreshed or the source fails. 0."""
    outage_ttl: Duration
    """Replaces the cache's `outage_ttl`."""
    background: bool
    """Refresh on a thread or task of its own, so that no caller waits. False."""
    timeout: Duration
    """How long to wait for another's load, or for a turn to load. 2 minutes."""
    fallback: Any
    """What to return past `timeout`: a value, or a function with the same parameters."""
    store_if: Callable[[Any], bool]
    """A result for which this is false goes to its own caller alone."""


class Policy:
    """How long a function's values live, and on what terms. It is never changed."""

    def __init__(self, ttl: Duration | Callable[[Any], Duration], options: LoadOptions) -> None:
        refuse_unknown(options, LoadOptions.__annotations__)
        self._ttl_function = ttl if callable(ttl) else None
        self.ttl = 0.0 if callable(ttl) else seconds(ttl, "ttl")  # 0 while it is unknown
        self._missing_ttl = seconds(options["missing_ttl"], "missing_ttl") if "missing_ttl" in options else None
        self._jitter = options.get("jitter", 0.1)
        if not isinstance(self._jitter, int | float) or not 0 <= self._jitter < 1:
            raise ConfigError(f"jitter={self._jitter!r} must be a share from 0 up to but not including 1, such as 0.1.")
        tags = options.get("tags", ())
        self._tags_of = tags if callable(tags) else None
        self.tags = [] if callable(tags) else text_list(tags, "tags")
        self.version = options.get("version", "")
        if type(self.version) not in (int, str):
            raise ConfigError(f"version={self.version!r} must be an int or text.")
        self.stale_ttl = seconds(options.get("stale_ttl", 0), "stale_ttl", zero=True)
        self.outage_ttl = seconds(options["outage_ttl"], "outage_ttl", zero=True) if "outage_ttl" in options else None
        self.background = options.get("background", False)
        if not isinstance(self.background, bool):
            raise ConfigError(f"background={self.background!r} must be True or False.")
        # A claim takes the fill lease even where it finds a stale value, which would keep its refresh inline.
        self.claims_after_miss = not self.background
        self.timeout = seconds(options.get("timeout", 120), "timeout")
        self.fallback = options.get("fallback", NO_FALLBACK)
        self.store_if = options.get("store_if")
        for option, given in ("ttl", ttl), ("tags", tags), ("store_if", self.store_if):
            if callable(given) and inspect.iscoroutinefunction(given):
                raise ConfigError(f"{option} must be a plain function of the result, not an `async def`.")
        if self.store_if is not None and not callable(self.store_if):
            raise ConfigError("store_if must be a function of the result, such as `lambda rows: len(rows) > 0`.")

    def ttl_of(self, value: object) -> float:
        """How long to keep `value`. Functions of the result never see None, which has `missing_ttl`."""
        if value is None:
            ttl = self._missing_ttl or min(self.ttl or 30.0, 30.0)
        elif self._ttl_function is not None:
            ttl = seconds(self._ttl_function(value), "ttl(result)", zero=True)
        else:
            ttl = self.ttl
        return ttl * (1 - self._jitter * chance.random())

    def stale_ttl_of(self, value: object) -> float:
        """How long past its expiry `value` may be served."""
        return self.stale_ttl

    def declared_tags(self) -> tuple[str, ...]:
        """What can be said of the tags before there is a call."""
        return tuple(sorted(self.tags)) if self._tags_of is None else ("",)

    def tags_of(self, value: object) -> list[str]:
        if self._tags_of is None or value is None:
            return []
        return names.checked(self._tags_of(value), "tags(result)")


def refresh_time(expires: float, ttl: float, load_seconds: float) -> float:
    """When a caller should start to refresh an entry (XFetch: Vattani, Chierichetti and Lowenstein, VLDB 2015).

    XFetch draws an exponential lead on every hit. One draw per process keeps that work off the hit; the fixed part
    makes up for the draws that are lost, so that the new value is there before the old one expires.
    """
    due = expires - min(ttl / 2, 0.05 + load_seconds * (1.5 + chance.expovariate(1)))
    return due if ttl < 30 else _shared_float(due - due % 0.125)


@functools.lru_cache(4096)
def _shared_float(time: float) -> float:
    """Every hit reads its entry's refresh time. One that many entries share is in the processor's cache."""
    return time


def is_far_from_due(left: float, load_seconds: float) -> bool:
    """Whether no draw of `refresh_time` would make an entry due that has this many seconds left."""
    return left > 0.175 + 30 * load_seconds
