"""Calls that give their name directly, as `get_or_load` does. They take the same path as a cached function's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from seawall._core.functions import Function
from seawall._core.policy import LoadOptions, Policy
from seawall._core.requests import FunctionSpec, Request
from seawall._decorator.entry_points import EntryPoint
from seawall._decorator.signatures import Signature
from seawall._keys.contexts import Vary
from seawall._keys.names import Template, checked
from seawall._runtime.refs import BaseCache


def _load(_sw_name: str, loader: Callable[[], Any]) -> Any:
    return loader()


_TEMPLATE = Template("{_sw_name}", Signature(_load).names, "get_or_load()")
_NAME_ONLY = Signature(lambda name: None)


class Named(EntryPoint):
    def __init__(self, cache: BaseCache, name: str, vary: Vary, token: object = None) -> None:
        super().__init__(cache, name, vary, token=token)
        self.vary = vary
        self.peek: Callable[[Any], Any] = self.local_hit.compile(_NAME_ONLY, ["name"])  # the value, or `ABSENT`

    def spec(self, policy: Policy, tags: Sequence[str] = (), qualifiers: tuple[Any, ...] = ()) -> FunctionSpec:
        return _spec(self.vary, policy, tags, qualifiers)

    def request(
        self, function: Function, name: str, loader: Callable[[], Any], ttl: Any, options: LoadOptions, blocking: bool
    ) -> Request:
        called = "get_or_load()" if blocking else "aget_or_load()"
        if type(name) is not str:
            checked([name], called)
            name = str.__str__(name)
        if not callable(loader):
            raise TypeError(
                f"{called} takes a function that loads the value, not its result ({type(loader).__name__}). "
                "Pass `load` or `lambda: load(id)`."
            )
        tags = options.get("tags", ())
        names = [] if callable(tags) else checked(tags, "tags")
        qualifiers = _qualifiers(options)
        if names or not tags:
            options.pop("tags", None)
        # A function or a fallback value is often new in each call, and not worth remembering.
        is_plain = not options and not names and isinstance(ttl, str | int | float)
        spec = _plain_spec(self.vary, ttl) if is_plain else self.spec(Policy(ttl, options), names, qualifiers)
        return function.request(spec, (name, loader), blocking, names)


def alias_of(name: str, options: LoadOptions) -> object:
    """Where the index has a call with these options."""
    qualifiers = _qualifiers(options)
    return (name, *qualifiers) if qualifiers else name


def _qualifiers(options: LoadOptions) -> tuple[Any, ...]:
    """Those options that give a name another variant."""
    version, tags = options.get("version", ""), options.get("tags", ())
    if callable(tags):
        tags = ("",)
    elif type(tags) is not list and type(tags) is not tuple:
        tags = options["tags"] = checked(tags, "tags")  # it may be an iterator, and is needed again
    return (version, *tags) if tags or version != "" else ()


def _spec(vary: Vary, policy: Policy, tags: Sequence[str] = (), qualifiers: tuple[Any, ...] = ()) -> FunctionSpec:
    declared = (*policy.declared_tags(), *sorted(tags))
    return FunctionSpec(_TEMPLATE, policy, _load, _fall_back, qualifiers=qualifiers, declared_tags=declared, vary=vary)


def _fall_back(fallback: Callable[[], Any], *_: object) -> Any:
    return fallback()


@functools.lru_cache(256, typed=True)
def _plain_spec(vary: Vary, ttl: Any) -> FunctionSpec:
    return _spec(vary, Policy(ttl, {}))
