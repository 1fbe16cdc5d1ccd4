"""Copying the values that sites cache most, in less time than it takes to unpickle them again.

The core's copy plans do not serve here, as a copy has to be what pickle would give, with its shared parts and hooks.
"""

from __future__ import annotations

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from sys import getsizeof
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models.base import Model, ModelState
from django.utils.safestring import SafeString

from seawall.ext.copies import Copier, patching

_IMMUTABLE = frozenset({type(None), bool, int, float, str, SafeString, bytes, Decimal, UUID, date, timedelta})
_ZONES = (type(None), timezone, ZoneInfo)
_MOST_PARTS = 200  # past this, looking at the value would cost its first reader too much


class _NeedsPickle(Exception):
    """The value is too large, has shared parts, or has a class that is not known here."""


def copier(value: object) -> tuple[Copier, int] | None:
    """What makes copies of a value that nobody else holds, and the bytes that it keeps. None where pickle has to."""
    builder = _CopierBuilder()
    try:
        return builder.of(value) or (lambda: value), builder.size
    except _NeedsPickle:
        return None


class _CopierBuilder:
    def __init__(self) -> None:
        self.size = 0
        self._parts = 0
        self._seen: set[int] = set()

    def of(self, value: Any) -> Copier | None:
        """None for a value that can be shared."""
        cls = type(value)
        self.size += getsizeof(value)
        if cls in _IMMUTABLE or (cls in (datetime, time) and type(value.tzinfo) in _ZONES):
            return None
        if cls.__module__ == "django.db.models.fetch_modes":  # constants, in each instance's state since Django 6.1
            return None
        if id(value) in self._seen:
            raise _NeedsPickle
        self._seen.add(id(value))
        if cls is dict and _IMMUTABLE.issuperset(map(type, value)):
            return self._container(value, value.items())
        if cls is list:
            return self._container(value, enumerate(value))
        if cls is ModelState or (isinstance(value, Model) and _is_pickled_plainly(cls)):
            return _instance(cls, self._container(vars(value), vars(value).items()))
        raise _NeedsPickle

    def _container(self, value: Any, members: Any) -> Copier:
        self._parts += len(value) + 1
        if self._parts > _MOST_PARTS:
            raise _NeedsPickle
        self.size += 500 + 100 * len(value)  # the closures, and a dict's keys
        shallow: Copier = value.copy
        mutable = [(place, copy) for place, member in members if (copy := self.of(member))]
        return patching(shallow, mutable) if mutable else shallow


def _is_pickled_plainly(cls: type) -> bool:
    return all(getattr(cls, hook) is getattr(Model, hook) for hook in ("__reduce_ex__", "__reduce__", "__setstate__"))


def _instance(cls: Any, attributes: Copier) -> Copier:
    new = cls.__new__

    def copy() -> Any:
        instance = new(cls)
        instance.__dict__.update(attributes())
        return instance

    return copy
