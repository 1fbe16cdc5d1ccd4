"""A function's parameters, and the pieces of source code from which functions with the same ones are generated."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_P = inspect.Parameter


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Annotations are lazy there, and may name a class that is not defined yet.
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def returns_coroutine(function: F) -> F:
    """Mark a plain `def` so that frameworks await its result, as they do for an `async def`."""
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(function)
    else:
        vars(function)["_is_coroutine"] = vars(asyncio.coroutines)["_is_coroutine"]
    return function


class Signature:
    """A function's parameters. Inside Seawall, a call's arguments are one tuple with an item for each of them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.signature = signature_of(function)
        self.parameters = list(self.signature.parameters.values())
        self.names = [parameter.name for parameter in self.parameters]

    def give_defaults(self, function: Any) -> None:
        """To a function that was compiled from `declaration`."""
        defaults = [p for p in self.parameters if p.default is not _P.empty]
        function.__defaults__ = tuple(p.default for p in defaults if p.kind is not _P.KEYWORD_ONLY) or None
        function.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is _P.KEYWORD_ONLY} or None

    def packed(self) -> str:
        return f"({''.join(f'{name},' for name in self.names)})"

    def compile_apply(self) -> Callable[..., Any]:
        """`apply(function, *arguments)` calls a function of this signature with the items of the tuple."""
        forms = {_P.VAR_POSITIONAL: "*{0}", _P.VAR_KEYWORD: "**{0}", _P.KEYWORD_ONLY: "{0}={0}"}
        passed = ", ".join(forms.get(p.kind, "{0}").format(p.name) for p in self.parameters)  # type: ignore[call-overload]
        return eval(f"lambda _sw_function, {', '.join(self.names)}: _sw_function({passed})")  # type: ignore[no-any-return]  # noqa: S307

    def apply_sparingly(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call without the arguments that have their default: a decorator may fill in those that it is not given."""
        given = OrderedDict(zip(self.names, arguments, strict=True))
        by_position = any(p.kind is _P.VAR_POSITIONAL and given[p.name] for p in self.parameters)
        for p in self.parameters:
            by_name = p.kind is _P.KEYWORD_ONLY or (p.kind is _P.POSITIONAL_OR_KEYWORD and not by_position)
            if (by_name and given[p.name] is p.default) or (p.kind is _P.VAR_POSITIONAL and not by_position):
                del given[p.name]
        bound = inspect.BoundArguments(self.signature, given)
        return function(*bound.args, **bound.kwargs)

    def is_positional(self) -> bool:
        return all(p.kind in (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD) for p in self.parameters)

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], without: frozenset[str] = frozenset()
    ) -> tuple[Any, ...]:
        """The tuple for a call that leaves out the parameters `without`, which become None. Raises `TypeError`."""
        signature = self.signature
        if without:
            signature = signature.replace(parameters=[p for p in self.parameters if p.name not in without])
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.get(p.name, {} if p.kind is _P.VAR_KEYWORD else None) for p in self.parameters)

    def declaration(self) -> str:
        bare = [p.replace(default=_P.empty, annotation=_P.empty) for p in self.parameters]
        return str(inspect.Signature(bare))[1:-1]
