"""Loads that read what Django keeps apart from Seawall: its other cache backends, and the current `Site`."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.core.cache import CacheHandler, caches
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.locmem import LocMemCache

from seawall.cache import Cache
from seawall.django.backend_base import StandardMethods
from seawall.django.backend_dependents import name_for
from seawall.ext import Load, Moment, running_load
from seawall.ext.toolkit import Steps
from seawall.orm.other_caches import notice
from seawall.orm.watcher import read_unwatched

_READS = ("get", "get_many", "has_key", "add", "incr", "decr")  # their async forms call these
_ALL_KEYS = "django-cache:local"
_MISSING = ":missing"
_ADVICE = (
    "Its loader reads Django's cache through {0}, whose writes do not reach it. In CACHES, set BACKEND to "
    '"seawall.django.backend.SeawallCache".'
)


def follow(cache: Cache) -> None:
    create = CacheHandler.create_connection

    @functools.wraps(create)
    def create_and_notice(handler: Any, alias: str) -> Any:
        _notice_backend((backend := create(handler, alias)).__class__)
        return backend

    CacheHandler.create_connection = create_and_notice
    for backend in caches.all(initialized_only=True):
        _notice_backend(backend.__class__)
    _follow_local_memory(cache)
    if apps.is_installed("django.contrib.sites"):
        _follow_sites(cache)


@functools.cache
def _notice_backend(kind: type) -> None:
    if not issubclass(kind, StandardMethods | LocMemCache | DummyCache):
        notice(kind, _READS, read_unwatched, _ADVICE.format(kind.__name__))


def _own_load(cache: Cache) -> Load | None:
    return load if (load := running_load()) is not None and load.belongs_to(cache) else None


class _Absence:
    """A load has found a key missing. Its value depends on that, unless it goes on to fill the key itself."""

    is_filled = False

    def __call__(self, _: Moment) -> Steps[bool]:
        yield from ()
        return self.is_filled


def _note_fill(cache: Cache, load: Load, missing: str) -> None:
    for proof, name in list(load.unproven.items()):
        if name == missing and isinstance(proof, _Absence):
            proof.is_filled = True
    cache.invalidate(missing, wait=False)


def _follow_local_memory(cache: Cache) -> None:
    """This is the default backend, and all its writes and lifetimes can be seen. So a load depends on the keys it uses.

    A write waits for no other process, as each has entries of its own anyway.
    """

    def following(method: Callable[..., Any], *, version_at: int, reads: bool, writes: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def use(backend: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            if (load := _own_load(cache)) is None and not writes:
                return method(backend, key, *args, **kwargs)
            made = backend.make_key(key, args[version_at] if version_at < len(args) else kwargs.get("version"))
            name, had_key = name_for(made.encode(errors="backslashreplace")), not backend._has_expired(made)
            result = method(backend, key, *args, **kwargs)
            # A load that fills a key has read what the value is made of. It must not invalidate itself.
            is_fill = load is not None and not had_key and method.__name__ in ("add", "set")
            if load is not None and (reads or is_fill):
                load.depend_on_valid([name, _ALL_KEYS])
                if (expires := backend._expire_info.get(made)) is not None:
                    load.expire_within(expires - time.time())
            if load is not None and is_fill:
                _note_fill(cache, load, name + _MISSING)
            elif load is not None and reads and not had_key:
                load.depend_unless(name + _MISSING, _Absence())
            if writes and not is_fill and (method.__name__ != "add" or result):
                cache.invalidate(name, wait=False)
            return result

        return use

    for name, version_at, reads, writes in [
        ("get", 1, True, False),
        ("has_key", 0, True, False),
        ("add", 2, True, True),
        ("incr", 1, True, True),
        ("set", 2, False, True),
        ("touch", 1, False, True),
        ("delete", 0, False, True),
    ]:
        method = following(getattr(LocMemCache, name), version_at=version_at, reads=reads, writes=writes)
        setattr(LocMemCache, name, method)
    clear = LocMemCache.clear

    @functools.wraps(clear)
    def clear_and_invalidate(backend: Any) -> None:
        clear(backend)
        cache.invalidate(_ALL_KEYS, wait=False)

    LocMemCache.clear = clear_and_invalidate


def _follow_sites(cache: Cache) -> None:
    """Django keeps each `Site` in a dict, which only a save in the same process empties. A load reads the row."""
    from django.contrib.sites.models import Site, SiteManager
    from django.http.request import split_domain_port

    def by_id(manager: Any, id: object) -> Any:
        return manager.get(pk=id)

    def by_request(manager: Any, request: Any) -> Any:
        try:
            return manager.get(domain__iexact=request.get_host())
        except Site.DoesNotExist:
            return manager.get(domain__iexact=split_domain_port(request.get_host())[0])

    def reading(kept: Callable[..., Any], read: Callable[..., Any]) -> Callable[..., Any]:
        def get(manager: Any, given: object) -> Any:
            if (load := _own_load(cache)) is None:
                return kept(manager, given)
            if asyncio._get_running_loop() is None:
                return read(manager, given)
            load.do_not_share("Its loader gets the current Site on an event loop. Call that through sync_to_async.")
            return kept(manager, given)

        return get

    SiteManager._get_site_by_id = reading(SiteManager._get_site_by_id, by_id)
    SiteManager._get_site_by_request = reading(SiteManager._get_site_by_request, by_request)
