"""Finds the ORM objects among a loader's arguments. The loader reads them from memory, so no statement shows that."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from seawall.core.engine import Settings
from seawall.core.frames import Frame

# Makes the load depend on one ORM object, and returns the values that the object holds besides its columns.
Inspector: TypeAlias = Callable[[Frame, Any], Iterable[Any]]

UNKNOWN_AGE = (
    "Its loader was given a {} that was not read from the database here, so there is no telling how old it is. "
    "Read the object again, or pass its id."
)

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_WRAPPERS = (CellType, MethodType, functools.partial)
_RECORD_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__", "__struct_fields__")
# Sessions, connections and the like. What a loader gets through them is seen as it does so.
_MACHINERY = ("seawall.", "sqlalchemy.", "django.db.", "asyncio.", "logging.", "threading.")

# An argument may be a table of a million rows, or lead to the whole application. So only the start of large data is
# searched, unless that turns up an ORM object. Other objects, such as requests and views, are searched near the top.
_FIRST_ITEMS = 100
_FIRST_PARTS = 1000
_DEEPEST = 3
_MOST_INSIDE = 300

_orms: list[Callable[[type], Inspector | None]] = []


def add_orm(inspector_of: Callable[[type], Inspector | None]) -> None:
    """`inspector_of` gives None for a class that is not this ORM's."""
    _orms.append(inspector_of)
    _treatment.cache_clear()


def watch(settings: Settings) -> None:
    if _depend not in settings.load_hooks:
        settings.load_hooks.append(_depend)


def _depend(frame: Frame, arguments: tuple[Any, ...]) -> None:
    # The collector tracks whatever can refer to an object, and so not text, numbers or tuples of them.
    pending = deque((argument, 0) for argument in filter(gc.is_tracked, arguments))
    postponed: list[Iterable[Any]] = []
    seen: dict[int, object] = {}
    has_found, inside = False, 0
    while not frame.spoiled:
        if has_found and postponed:
            pending.extend((part, 0) for part in filter(gc.is_tracked, postponed.pop()))
            continue
        if not pending:
            return
        value, depth = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        inspector, parts_of, step = _treatment(type(value))  # type: ignore[arg-type]
        if inspector is not None:
            has_found = True
            pending.extend((part, 0) for part in filter(gc.is_tracked, inspector(frame, value)))
        elif parts_of is not None and (depth := depth + step) <= _DEEPEST and (not depth or inside < _MOST_INSIDE):
            parts = _first(parts_of, value, _FIRST_ITEMS if depth or len(seen) < _FIRST_PARTS else 0)
            if not depth and (len(parts) == _FIRST_ITEMS or len(seen) >= _FIRST_PARTS):
                postponed.append(_all_later(parts_of, value))
            before = len(pending)
            pending.extend((part, depth) for part in filter(gc.is_tracked, parts))
            inside += bool(depth) * (len(pending) - before)


def _first(parts_of: Callable[[Any], Iterable[Any]], value: object, count: int) -> list[Any]:
    return list(islice(parts_of(value), count))  # in one step, as another thread may be changing it


def _all_later(parts_of: Callable[[Any], Iterable[Any]], value: object) -> Iterable[Any]:
    yield from list(parts_of(value))


@functools.lru_cache(1024)
def _treatment(cls: type) -> tuple[Inspector | None, Callable[[Any], Iterable[Any]] | None, int]:
    """The inspector of an ORM's class. For others, how to get at their parts, and 1 if they are more than data.

    None of these runs the application's code, such as a property or an `__iter__` that makes a query.
    """
    for inspector_of in _orms:
        if (inspector := inspector_of(cls)) is not None:
            return inspector, None, 0
    if issubclass(cls, dict):
        return None, _items, 0
    for collection in _COLLECTIONS:
        if issubclass(cls, collection):
            return None, collection.__iter__, 0
    if cls is FunctionType:
        return None, _captured, 0
    if any(base.__module__ == "werkzeug.local" and base.__name__ == "LocalProxy" for base in cls.__mro__):
        return None, _proxied, 0
    if issubclass(cls, _WRAPPERS) or any(hasattr(cls, mark) for mark in _RECORD_MARKS):
        return None, gc.get_referents, 0
    if issubclass(cls, type | ModuleType) or any(f"{base.__module__}.".startswith(_MACHINERY) for base in cls.__mro__):
        return None, None, 0
    return None, gc.get_referents, 1


def _items(mapping: dict[Any, Any]) -> Iterable[Any]:
    return chain.from_iterable(dict.items(mapping))


def _captured(function: FunctionType) -> Iterable[Any]:
    return (*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__)


def _proxied(proxy: Any) -> Iterable[Any]:
    """What Flask's `current_user` or `g` stands for."""
    with contextlib.suppress(RuntimeError):  # outside a request, nothing
        return [proxy._get_current_object()]
    return []
