"""Loads that use another library's cache. Its hits run no query, so nothing says which rows they came from."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from seawall.ext import BaseCache, LoadStarted, in_every_process

_DOGPILE_READS = ("get", "get_multi", "get_or_create", "get_or_create_multi")
_ADVICE = "Its loader uses a cache of {}, which no commit reaches. Cache that part with Seawall instead."


def watch(cache: BaseCache, refuse: Callable[[str], None]) -> None:
    """A library may be imported at any time, so each load looks for it."""
    hooks = {
        "flask_caching": _notice_flask_caching,
        "dogpile.cache.region": _notice_dogpile,
        "cacheops": _notice_cacheops,
    }

    def started(_: LoadStarted) -> None:
        for name, hook in hooks.items():
            if name in sys.modules:
                hook(refuse)

    in_every_process(cache, lambda process: process.subscribe(started, LoadStarted))


def notice(kind: type, methods: Iterable[str], refuse: Callable[[str], None], advice: str) -> None:
    """Have these methods of the class call `refuse` first. It looks for the running load."""

    def noticing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def use(*args: Any, **kwargs: Any) -> Any:
            refuse(advice)
            return method(*args, **kwargs)

        return use

    for name in methods:
        setattr(kind, name, noticing(getattr(kind, name)))


@functools.cache
def _notice_flask_caching(refuse: Callable[[str], None]) -> None:
    """Its decorators and methods all get their backend from one property."""
    from flask_caching import Cache

    find, advice = vars(Cache)["cache"].fget, _ADVICE.format("Flask-Caching")

    def backend(extension: Any) -> Any:
        found = find(extension)
        if type(found).__name__ != "NullCache":
            refuse(advice)
        return found

    Cache.cache = property(backend)  # type: ignore[method-assign,assignment,unused-ignore]


@functools.cache
def _notice_dogpile(refuse: Callable[[str], None]) -> None:
    from dogpile.cache.region import CacheRegion

    notice(CacheRegion, _DOGPILE_READS, refuse, _ADVICE.format("dogpile.cache"))


@functools.cache
def _notice_cacheops(refuse: Callable[[str], None]) -> None:
    """A queryset that it misses runs its query, which is followed like any other."""
    from cacheops.signals import cache_read
    from cacheops.simple import FileCache, RedisCache

    advice = _ADVICE.format("django-cacheops")
    cache_read.connect(lambda hit, **_: refuse(advice) if hit else None, weak=False)
    for kind in RedisCache, FileCache:
        notice(kind, ["_get"], refuse, advice)
