"""Context that is part of a key, such as the caller's tenant or language.

Each context has entries under names of its own, so that thousands of tenants do not pile up in one Redis key. Those
entries depend on the plain name, and so its invalidation reaches every context.
"""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seawall._base.interruptions import raise_if_interruption
from seawall._base.options import text_list
from seawall._codec.kinds import Unsupported
from seawall._keys.arguments import SIMPLE, Intricate, spell
from seawall._keys.names import digest
from seawall.errors import ConfigError, UnstableArgument

Contexts = Mapping[str, Callable[[], object]]

CONTEXT_MARK = "@"  # between a name and the digest of its context
_MOST_SUFFIXES = 10_000
_UNSET = object()


def checked_contexts(vary: object) -> dict[str, Callable[[], object]]:
    if vary is None:
        return {}
    if not isinstance(vary, Mapping) or not all(isinstance(name, str) for name in vary):
        raise ConfigError('vary maps a name to a function with no arguments, as in vary={"tenant": current_tenant}.')
    for name, function in vary.items():
        if not callable(function) or inspect.iscoroutinefunction(function):
            hint = "Write its .get." if isinstance(function, contextvars.ContextVar) else "It must be a plain def."
            raise ConfigError(f"vary[{name!r}] is called with no arguments to give the caller's {name}. {hint}")
    return dict(vary)


class Vary:
    """The contexts that one function's keys include, out of those that its cache has."""

    def __init__(self, contexts: Contexts, chosen: Sequence[str] | None = None) -> None:
        self.names = tuple(sorted(contexts if chosen is None else set(text_list(chosen, "vary"))))
        if unknown := [name for name in self.names if name not in contexts]:
            raise ConfigError(
                f"vary names {unknown[0]!r}, but the contexts of this cache are: {', '.join(contexts) or 'none'}. "
                f"Add it with Cache(..., vary={{{unknown[0]!r}: function}})."
            )
        self.functions = tuple(contexts[name] for name in self.names)
        self.left_out = {name: function for name, function in contexts.items() if name not in self.names}
        self._suffixes: dict[tuple[Any, ...], str] = {}

    def read(self) -> tuple[Any, ...]:
        """The caller's context."""
        return tuple([function() for function in self.functions])

    def read_left_out(self) -> dict[str, object]:
        """The caller's other contexts. A function that does not need them may run where they cannot be read."""
        return {name: _read_if_set(function) for name, function in self.left_out.items()}

    def suffix(self, values: tuple[Any, ...]) -> str:
        """What follows a name in this context."""
        types = tuple(map(type, values))
        if not SIMPLE.issuperset(types):
            return self._spell(values)
        if (suffix := self._suffixes.get(values + types)) is None:
            if len(self._suffixes) >= _MOST_SUFFIXES:
                self._suffixes.clear()
            suffix = self._suffixes[values + types] = self._spell(values)
        return suffix

    def is_current(self, suffix: str) -> bool:
        """Whether this thread or task is in the context that gave the suffix."""
        try:
            return not self.names or self.suffix(self.read()) == suffix
        except Exception as error:
            raise_if_interruption(error)
            return False

    def for_background(self, suffix: str) -> contextvars.Context | None:
        """Where a refresh can run in the caller's context after the caller has returned, if there is such a place.

        Only variables that hold plain ids go along. A session or a request must not outlive its caller.
        """
        context = contextvars.Context()
        if self.names:
            for variable, value in contextvars.copy_context().items():
                if type(value) in SIMPLE:
                    context.run(variable.set, value)
        return context if context.run(self.is_current, suffix) else None

    def _spell(self, values: tuple[Any, ...]) -> str:
        spelt = []
        for name, value in zip(self.names, values, strict=True):
            try:
                spelt.append(spell(value))
            except (Unsupported, Intricate):
                raise UnstableArgument(
                    f"vary[{name!r}] gave a {type(value).__name__}, which has no text that is the same everywhere. "
                    "Let it return what identifies that, such as its id."
                ) from None
        return CONTEXT_MARK + digest(repr(spelt), 12)


def is_named(name: str, plain: str) -> bool:
    """Whether `name` is the plain name, or that name in some context."""
    return name == plain or (name.startswith(plain + CONTEXT_MARK) and len(name) == len(plain) + 17)


def _read_if_set(function: Callable[[], object]) -> object:
    try:
        return function()
    except Exception as error:
        raise_if_interruption(error)
        return _UNSET


NO_CONTEXT = Vary({})
