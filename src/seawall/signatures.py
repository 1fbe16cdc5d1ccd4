"""Code that is generated for a function's exact signature, as `dataclasses` does.

Python then binds arguments and fills in defaults at its own speed, and the local hit is one flat function.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from seawall.core.arguments import OWN_KEY, Intricate, class_of, fingerprint
from seawall.core.calls import ABSENT as ABSENT
from seawall.core.contexts import Vary
from seawall.core.kinds import Unsupported
from seawall.core.scope import current

F = TypeVar("F", bound=Callable[..., Any])

_P = inspect.Parameter

# The local hit. It must check all that `core.hits.from_local` does, and leaves every other case to that path.
# The gate stands for the reader lease, and reads as 0 in a forked child. It comes before `until`, which is 0 once the
# entry has left the tier: another thread may renew the lease, and drop the entry, after we took it from the index.
_HIT = """\
{define} hit({declaration}):
    {prelude}
    try:
        {contexts}
        if {indexed}:
            _sw_entry = _sw_index[{alias}]
            _sw_time = _sw_now()
            {unpack}
            if {types}_sw_time < _sw_entry.gate[0] and _sw_time < _sw_entry.until:
                if _sw_scope() is None or _sw_scope().is_quiet():
                    _sw_entry.hits += 1
                    if _sw_entry.copy is None:
                        return _sw_entry.value
                    return _sw_entry.copy()
    except _sw_unindexed:
        pass
{otherwise}
"""


def hit_globals(vary: Vary) -> dict[str, Any]:
    """The names that a hit uses. Their prefix keeps them apart from the user's parameters."""
    return {
        "_sw_index": {},
        "_sw_type": type,
        "_sw_scope": current.get,
        "_sw_absent": ABSENT,
        "_sw_unindexed": (KeyError, TypeError, AttributeError, Intricate, Unsupported),
        "_sw_print": fingerprint,
        "_sw_printing": False,
        "_sw_class": class_of,
        "_sw_own": OWN_KEY,
        "_sw_vary": vary,
        **{f"_sw_read{i}": function for i, function in enumerate(vary.functions)},
    }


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

    def compile_hit(
        self,
        fields: Sequence[str],
        receiver: str | None,
        scope: dict[str, Any],
        otherwise: str,
        *,
        awaits: bool,
        flat: bool = False,
        bound: bool = False,
        guarded: bool = False,
    ) -> Any:
        """The local hit for a key made of `fields`.

        With `flat`, it takes each item of the tuple by position. With `bound`, it is the `__call__` of an object
        that holds the receiver. With `guarded`, a miss must be quick too, and so raises no KeyError.
        """
        owner = {"self": ["_sw_type(self)"], "cls": ["cls"], None: []}[receiver]
        contexts = [f"_sw_c{i}" for i in range(len(scope["_sw_vary"].names))]
        keys = [f"({c} if _sw_type({c}) in _sw_own else _sw_print({c}))" for c in contexts]
        exact_owner = [f"_sw_class({receiver})"] if receiver else []
        prints = [f"_sw_print({field})" for field in fields]
        # Until an argument has needed a fingerprint, the hit does not pay for them.
        alias = f"({_key([*prints, *keys, *exact_owner])} if _sw_printing else {_key([*fields, *keys, *owner])})"
        fields = [*fields, *contexts]
        expected = ["_sw_entry.types"] if len(fields) == 1 else [f"_sw_t{i}" for i in range(len(fields))]
        source = _HIT.format(
            define="async def" if awaits else "def",
            declaration=", ".join(self.names) if flat else self._declaration(),
            contexts="; ".join(f"{context} = _sw_read{i}()" for i, context in enumerate(contexts)),
            alias="_sw_alias" if guarded else alias,
            indexed=f"(_sw_alias := {alias}) in _sw_index" if guarded else "True",
            prelude=f"{receiver} = {receiver}.__self__" if bound else "",
            unpack=f"{', '.join(expected)} = _sw_entry.types" if len(fields) > 1 else "",
            types="".join(f"{cls} is _sw_type({field}) and " for cls, field in zip(expected, fields, strict=True)),
            otherwise=otherwise.format(arguments=self.packed()),
        )
        exec(compile(source, "<seawall hit>", "exec"), scope)  # noqa: S102
        hit = scope.pop("hit")
        if not flat:
            defaults = [p for p in self.parameters if p.default is not _P.empty]
            hit.__defaults__ = tuple(p.default for p in defaults if p.kind is not _P.KEYWORD_ONLY) or None
            hit.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is _P.KEYWORD_ONLY} or None
        return hit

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

    def _declaration(self) -> str:
        bare = [p.replace(default=_P.empty, annotation=_P.empty) for p in self.parameters]
        return str(inspect.Signature(bare))[1:-1]


def _key(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"({''.join(f'{part},' for part in parts)})"
