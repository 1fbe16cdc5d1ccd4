"""The options of a cached function, checked once, and the lifetimes that follow from them."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, TypedDict

from seawall.core import names
from seawall.core.errors import ConfigError
from seawall.core.units import Duration, seconds

NO_FALLBACK: Any = object()

# A private generator, so that we neither use up nor depend on the application's seeded one.
chance = random.Random()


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
    def __init__(self, ttl: Duration | Callable[[Any], Duration], options: LoadOptions) -> None:
        refuse_unknown(options, LoadOptions.__annotations__)
        self._ttl_of = ttl if callable(ttl) else None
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
        self.timeout = seconds(options.get("timeout", 120), "timeout")
        self.fallback = options.get("fallback", NO_FALLBACK)
        self.store_if = options.get("store_if")
        for option, given in ("ttl", ttl), ("tags", tags), ("store_if", self.store_if):
            if callable(given) and inspect.iscoroutinefunction(given):
                raise ConfigError(f"{option} must be a plain function of the result, not an `async def`.")
        if self.store_if is not None and not callable(self.store_if):
            raise ConfigError("store_if must be a function of the result, such as `lambda rows: len(rows) > 0`.")

    def life(self, value: object) -> float:
        """How long to keep `value`. Functions of the result never see None, which has `missing_ttl`."""
        if value is None:
            ttl = self._missing_ttl or min(self.ttl or 30.0, 30.0)
        elif self._ttl_of is not None:
            ttl = seconds(self._ttl_of(value), "ttl(result)", zero=True)
        else:
            ttl = self.ttl
        return ttl * (1 - self._jitter * chance.random())

    def grace(self, value: object) -> float:
        """How long past its expiry `value` may be served."""
        return self.stale_ttl

    def tagging(self) -> tuple[str, ...]:
        """What can be said of the tags before there is a call."""
        return tuple(sorted(self.tags)) if self._tags_of is None else ("",)

    def tags_of(self, value: object) -> list[str]:
        if self._tags_of is None or value is None:
            return []
        return names.checked(self._tags_of(value), "tags(result)")


def refresh_time(expires: float, life: float, cost: float) -> float:
    """When a caller should start to refresh an entry (XFetch: Vattani, Chierichetti and Lowenstein, VLDB 2015).

    XFetch draws an exponential lead on every hit. One draw per process keeps that work off the hit; the fixed part
    makes up for the draws that are lost, so that the new value is there before the old one expires.
    """
    due = expires - min(life / 2, 0.05 + cost * (1.5 + chance.expovariate(1)))
    return due if life < 30 else _shared_float(due - due % 0.125)


@functools.lru_cache(4096)
def _shared_float(time: float) -> float:
    """Every hit reads its entry's refresh time. One that many entries share is in the processor's cache."""
    return time


def is_far_from_due(left: float, cost: float) -> bool:
    """Whether no draw of `refresh_time` would make an entry due that has this many seconds left."""
    return left > 0.175 + 30 * cost


def backoff(attempt: int, base: float, cap: float) -> float:
    delay = min(base * 2.0 ** min(attempt, 32), cap)
    return delay + chance.random() * delay / 2


def text_list(value: object, option: str) -> list[str]:
    if isinstance(value, str):
        raise ConfigError(f"{option}={value!r} must be a list. Write {option}=[{value!r}].")
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, str) for item in value):
        return list(value)
    raise ConfigError(f"{option}={value!r} must be a list of strings.")


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    for option in set(given).difference(known):
        close = get_close_matches(option, [*known, "ttl", "ignore", "vary", "guard", "max_concurrent_loads"], 1)
        hint = f"Did you mean {close[0]!r}?" if close and close[0] != option else f"There are: {', '.join(known)}."
        raise ConfigError(f"There is no option {option!r} here. {hint}")
