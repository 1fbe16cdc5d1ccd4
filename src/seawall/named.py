"""`get_or_load`: the same path as a cached function, with the name given directly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from seawall.cached import Site
from seawall.core.calls import Call, Recipe
from seawall.core.contexts import Vary
from seawall.core.names import Template, checked
from seawall.core.policy import LoadOptions, Policy
from seawall.core.scope import current
from seawall.signatures import Signature
from seawall.wiring import Wiring

if TYPE_CHECKING:
    from seawall.cache import Cache


def _load(_sw_name: str, loader: Callable[[], Any]) -> Any:
    return loader()


_TEMPLATE = Template("{_sw_name}", Signature(_load).names, "get_or_load()")


class Named(Site):
    def __init__(self, cache: Cache, name: str = "get_or_load", vary: Sequence[str] | None = None) -> None:
        contexts = cache._holder.settings.contexts
        self.vary = Vary(contexts if vary is None else {name: contexts[name] for name in vary})
        super().__init__(cache, name, vary=self.vary)
        self._name_only = Signature(lambda name: None)

    @functools.cached_property
    def peek(self) -> Callable[[Any], Any]:
        """The local hit, or `ABSENT`."""
        return self._name_only.compile_hit(["name"], None, self.globals, "    return _sw_absent", awaits=False)  # type: ignore[no-any-return]

    def call(
        self, name: str, loader: Callable[[], Any], ttl: Any, options: LoadOptions, *, blocking: bool
    ) -> tuple[Wiring, Call]:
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
        plain = not options and not names and isinstance(ttl, str | int | float)
        recipe = _plain_recipe(self.vary, ttl) if plain else _recipe(self.vary, ttl, options, names, qualifiers)
        wiring, function = self.bind()
        call = Call(function, recipe, (name, loader), current.get())
        call.blocking = blocking
        call.add_tags(names)
        return wiring, call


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


def _recipe(
    vary: Vary, ttl: Any, options: LoadOptions, names: Sequence[str] = (), qualifiers: tuple[Any, ...] = ()
) -> Recipe:
    policy = Policy(ttl, options)
    tagging = (*policy.tagging(), *sorted(names))
    return Recipe(
        _TEMPLATE, policy, _load, lambda fallback, *_: fallback(), qualifiers=qualifiers, tagging=tagging, vary=vary
    )


@functools.lru_cache(256, typed=True)
def _plain_recipe(vary: Vary, ttl: Any) -> Recipe:
    return _recipe(vary, ttl, {})
