"""What Django keeps for each request and results depend on: the language, the time zone and django-tenants' schema.

These functions run in every local hit. Django's own getters go through several layers of Python and a lock, so where
asgiref has the layout that we know, we read the context variable beneath them.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from contextvars import ContextVar
from importlib.util import find_spec
from threading import get_ident
from typing import Any
from zoneinfo import ZoneInfo

import asgiref.local
from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models.utils import make_model_tuple
from django.utils import timezone, translation

# Where `settings` remembers the values that were read. Django empties it when a test overrides them.
_known_settings = vars(settings)
_schema: ContextVar[str] = ContextVar("seawall.tenant")


def request_contexts() -> dict[str, Callable[[], object]]:
    """For `Cache(vary=)`."""
    contexts = {"language": _language(), "timezone": _time_zone()}
    if hasattr(settings, "TENANT_MODEL") and find_spec("django_tenants") is not None:
        alias = getattr(settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)
        # Its database backend imports models, so it cannot be loaded before they are.
        apps.lazy_model_operation(lambda _: _note_changes_of_schema(alias), make_model_tuple(settings.TENANT_MODEL))
        contexts["tenant"] = _tenant(alias)
    return contexts


def _language() -> Callable[[], object]:
    from django.utils.translation import trans_real

    if (read := _reader(local := trans_real._active)) is None:
        return translation.get_language  # type: ignore[no-any-return]

    def language() -> object:
        if trans_real._active is not local:  # Django makes a new one when a test overrides a language setting
            return translation.get_language()
        storage = read(None)
        if storage is None or storage.thread_id != get_ident() or (active := storage.data.get("value")) is None:
            return _known_settings.get("LANGUAGE_CODE") or settings.LANGUAGE_CODE
        return active.to_language()

    return language


def _time_zone() -> Callable[[], object]:
    if (read := _reader(timezone._active)) is None:
        return lambda: _zone_name(timezone.get_current_timezone())

    def time_zone() -> object:
        storage = read(None)
        if storage is None or storage.thread_id != get_ident() or (active := storage.data.get("value")) is None:
            return _known_settings.get("TIME_ZONE") or settings.TIME_ZONE
        return _zone_name(active)

    return time_zone


def _zone_name(zone: Any) -> str:
    """Not Django's name for it, which two fixed offsets can share."""
    return (type(zone) is ZoneInfo and zone.key) or repr(zone)


def _reader(local: Any) -> Callable[[None], Any] | None:
    """What gives the storage of an asgiref `Local`: its `data`, and the `thread_id` that may see that."""
    variable = getattr(getattr(local, "_storage", None), "_data", None)
    layout = getattr(getattr(asgiref.local, "_Storage", None), "__slots__", ())
    return variable.get if isinstance(variable, ContextVar) and set(layout) == {"thread_id", "data"} else None


def _tenant(alias: str) -> Callable[[], object]:
    """The schema is kept on the connection. An event loop has a connection of its own, whose schema is always the
    public one, while its queries run on a thread that has the request's. So there we go by what that thread last set.
    """
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")

    def tenant() -> object:
        if asyncio._get_running_loop() is not None:
            return _schema.get(public)
        try:
            return getattr(connections._connections._storage, alias).schema_name  # the thread-local itself
        except AttributeError:
            return getattr(connections[alias], "schema_name", public)

    return tenant


def _note_changes_of_schema(alias: str) -> None:
    """Note each change of schema in the context, which asgiref carries between a request's threads and its task."""
    wrapper = type(connections[alias])
    if (set_tenant := getattr(wrapper, "set_tenant", None)) is None:
        return

    @functools.wraps(set_tenant)
    def noting(connection: Any, *args: Any, **kwargs: Any) -> None:
        is_new = connection.tenant is None  # its constructor sets the public schema
        set_tenant(connection, *args, **kwargs)
        if not is_new and connection.alias == alias and asyncio._get_running_loop() is None:
            _schema.set(connection.schema_name)

    wrapper.set_tenant = noting
