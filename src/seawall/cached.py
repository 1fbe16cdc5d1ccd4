"""A cached function at run time: its local hit, and the helpers that hang on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from seawall.core.batches import approach
from seawall.core.calls import Call, Function, Recipe
from seawall.core.contexts import NO_CONTEXT, Vary
from seawall.core.errors import ConfigError, UnstableArgument
from seawall.core.invalidation import invalidate
from seawall.core.lookup import lookup
from seawall.core.many import lookup_many
from seawall.core.names import Template, function_name
from seawall.core.scope import current
from seawall.core.skim import may_skim_redis, skim_host, skim_redis
from seawall.core.steps import Steps
from seawall.guards.bloom import concealed
from seawall.guards.limit import LoadLimit
from seawall.recipes import label, make_batch_loader
from seawall.runtime.forks import ALIVE
from seawall.signatures import ABSENT, Signature, hit_globals, returns_coroutine
from seawall.wiring import Wiring

if TYPE_CHECKING:
    from seawall.bloom import Bloom
    from seawall.cache import Cache

HELPERS = ("key", "invalidate", "invalidate_all", "refresh", "many", "warm")
_WARMED_AT_ONCE = 1000


class Site:
    """Where calls enter the cache. It finds this process's `Function`, and keeps the generated hit pointed at it."""

    def __init__(
        self, cache: Cache, name: str, most_loads: int | None = None, token: object = None, vary: Vary = NO_CONTEXT
    ) -> None:
        self.cache = cache  # which stays open for as long as its functions exist
        self.name = function_name(name)
        self.globals = hit_globals(vary)
        self._most_loads = most_loads
        self._token = token or object()  # the threads reach it, and must not keep the cache from being collected
        self._bound: tuple[Wiring, Function] | None = None

    def bind(self) -> tuple[Wiring, Function]:
        bound = self._bound
        if bound is None or not bound[0].gate[ALIVE]:
            wiring = self.cache._holder.live()
            function = wiring.part(self._token, self._build)
            self.globals.update(_sw_index=function.index, _sw_now=wiring.engine.now)
            bound = self._bound = wiring, function
        return bound

    def _build(self, wiring: Wiring) -> Function:
        limit = LoadLimit(self._most_loads) if self._most_loads else None
        function = Function(wiring.engine, self.name, lookup, lookup_many, limit)
        wiring.functions.append(function)
        for tell in wiring.on_function:
            tell(function)
        return function


class Cached(Site):
    def __init__(
        self,
        cache: Cache,
        plain: Callable[..., Any],
        signature: Signature,
        recipe: Recipe,
        ignore: Sequence[str],
        most_loads: int | None,
        bloom: Bloom | None,
        receiver: str | None,
    ) -> None:
        # A function that is decorated anew in each request must not leave its state behind each time.
        variant = recipe.template.text, recipe.code, recipe.policy.version, recipe.tagging, recipe.vary.names
        token = *variant, most_loads, *ignore
        super().__init__(cache, recipe.template.text, most_loads, None if bloom else token, recipe.vary)
        self.recipe = recipe
        self._label = label(plain)
        self._signature = signature
        self._ignore = frozenset(ignore)
        self.receiver = receiver
        self._bloom = bloom
        self._pattern = None if bloom is None else Template(bloom._design.pattern.text, signature.names, self._label)

        recipe.on_fingerprint = functools.partial(self.globals.update, _sw_printing=True)
        self.globals.update(_sw_miss=self._miss, _sw_rejects=lambda _: False)
        otherwise = f"    return {'' if recipe.blocking else 'await '}_sw_miss({{arguments}})"
        if bloom is not None:
            otherwise = f"    if _sw_rejects({{arguments}}):\n        return None\n{otherwise}"
        compile_hit = functools.partial(signature.compile_hit, recipe.template.fields, self.receiver, self.globals)
        self.compile_hit = functools.partial(compile_hit, otherwise, awaits=not recipe.blocking, guarded=bool(bloom))
        self.hit = functools.update_wrapper(self.compile_hit(), plain)
        self._peek = compile_hit("    return _sw_absent", awaits=False, flat=True)
        vars(self.hit).update({name: self._helper(name) for name in HELPERS}, batch=self.batch, _seawall=self)

    def key(self, /, *args: Any, **kwargs: Any) -> str:
        name, *others = {self.recipe.identify(arguments)[0] for arguments in self._readings(args, kwargs)}
        if others:
            raise TypeError(f"With or without its ignored arguments, this call fits {self._label}. Use keywords.")
        return name

    def invalidate(self, /, *args: Any, **kwargs: Any) -> Any:
        names = [name for arguments in self._readings(args, kwargs) for name in self._names(arguments)]
        return self._invalidate("invalidate", names)

    def invalidate_all(self) -> Any:
        # Whoever needs this has changed rows without saying which, and may have added some.
        return self._invalidate("invalidate_all", [self.name, *([self._bloom._design.name] if self._bloom else [])])

    def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self._signature.bind(args, kwargs)
        names = self._names(arguments)
        return self._run("refresh", self._refresh(names, arguments), names)

    def many(self, /, *items: Any, **shared: Any) -> Any:
        return self._run("many", self._many(self._spread(items, shared)))

    def warm(self, /, *items: Any, **shared: Any) -> Any:
        return self._run("warm", self._warm(self._spread(items, shared)))

    def batch(self, loader: Callable[..., Any]) -> Callable[..., Any]:
        self.recipe.batch = make_batch_loader(loader, self.recipe, self._signature, self.receiver)
        return loader

    def _build(self, wiring: Wiring) -> Function:
        function = super()._build(wiring)
        wiring.engine.learn_hiding(t.prefix for t in (self.recipe.template, *self.recipe.tags) if t.is_secret)
        if self._bloom is not None and (apart := sorted({*self.recipe.vary.names} - self._bloom._shared_by)):
            wiring.engine.warn_once(
                f"guard {self.name}",
                f"The guard of {self._label} lets every call through, as the function varies by {apart[0]!r} and a "
                f"filter has one set of ids. If its source gives those of all, write bloom(..., shared_by={apart}).",
            )
        elif self._bloom is not None and self._pattern is not None:
            function.guard = guard = self._bloom._guard(wiring, self._pattern)
            self.globals["_sw_rejects"] = guard.shortcut(function)
        return function

    def _miss(self, arguments: tuple[Any, ...]) -> Any:
        """What the generated hit calls when the index has no answer. For an `async def`, it returns an awaitable."""
        wiring, function = self.bind()
        scope, host, recipe = current.get(), wiring.engine.host, self.recipe
        run, finish = (wiring.blocking.run, function.lookup) if recipe.blocking else (wiring.aio.run, self._merging)
        if scope is None and not wiring.local.capacity and not recipe.vary.names and function.is_unsteered():
            if host is not None and (value := skim_host(function, recipe, arguments, host)) is not ABSENT:
                return value if recipe.blocking else _ready(value)
            if may_skim_redis(function):
                return run(skim_redis(function, recipe, (arguments,), finish))
        return run(finish(Call(function, recipe, arguments, scope)))

    def _merging(self, call: Call) -> Steps[Any]:
        """The lookup of an async call, which may share a batch with others."""
        batch = self.recipe.batch
        if batch is None or type(call.arguments[batch.position]).__hash__ is None:
            return call.function.lookup(call)
        call.batches, call.is_single = self.bind()[0].aio.state().batches, True
        return approach(call, call.function.lookup(call))

    def _helper(self, name: str) -> Any:
        method = getattr(self, name)
        if self.recipe.blocking or name == "key":
            return method
        return returns_coroutine(functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs)))

    def _run(self, helper: str, job: Steps[Any], invalidates: Sequence[str] = ()) -> Any:
        wiring = self.bind()[0]
        if self.recipe.blocking:
            return wiring.blocking.run(job)
        return wiring.owing(invalidates, job, f"{self._label[:-2]}.{helper}")

    def _invalidate(self, helper: str, names: list[str]) -> Any:
        return self._run(helper, invalidate(self.bind()[0].engine, names), names)

    def _refresh(self, names: list[str], arguments: tuple[Any, ...]) -> Steps[Any]:
        call = Call(self.bind()[1], self.recipe, arguments, current.get())
        yield from invalidate(call.engine, names)
        return (yield from call.function.lookup(call))

    def _many(self, calls: Iterable[tuple[Any, ...]]) -> Steps[list[Any]]:
        function, recipe, scope, peek = self.bind()[1], self.recipe, current.get(), self._peek
        calls = list(calls)
        values: list[Any]
        if calls and scope is None and may_skim_redis(function) and function.is_unsteered():
            values = yield from skim_redis(function, recipe, calls, None)
        else:
            values = [peek(*arguments) for arguments in calls] if function.index else [ABSENT] * len(calls)
            values = [Call(function, recipe, calls[i], scope) if v is ABSENT else v for i, v in enumerate(values)]
        absent = {i: value for i, value in enumerate(values) if type(value) is Call}
        if absent:
            yield from function.lookup_many(list(absent.values()))
            for i, call in absent.items():
                values[i] = call.value
        return values

    def _warm(self, calls: Iterator[tuple[Any, ...]]) -> Steps[None]:
        while chunk := list(islice(calls, _WARMED_AT_ONCE)):
            yield from self._many(chunk)

    def _spread(self, given: tuple[Any, ...], shared: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        """The arguments of one call for each item. `given` is the items, after `self` if there is one."""
        names, bound = self._signature.names, self.receiver is not None
        if len(given) != 1 + bound or isinstance(given[-1], str | bytes) or not isinstance(given[-1], Iterable):
            raise TypeError(f"Give {self._label[:-2]}.many or .warm one list of items, and other arguments by name.")
        free = [name for name in names[bound:] if name not in shared and name not in self._ignore]
        varying = names[self.recipe.batch.position] if self.recipe.batch else next(iter(free), None)
        if varying not in free:
            raise TypeError(f"No parameter of {self._label} is left for the items to vary.")
        position = names.index(varying)
        if position == bound and self._signature.is_positional():
            arguments = self._signature.bind((*given[:bound], None), shared)
        else:
            arguments = self._signature.bind(given[:bound], {**shared, varying: None})
        before, after = arguments[:position], arguments[position + 1 :]
        return zip(given[-1]) if len(names) == 1 else ((*before, item, *after) for item in given[-1])

    def _names(self, arguments: tuple[Any, ...]) -> list[str]:
        """What to invalidate for a call. Its row may be new, and the guard hears only names of its own pattern."""
        template, pattern = self.recipe.template, self._pattern
        guarded = pattern.render(pattern.values(arguments))[0] if pattern else ""
        if pattern and pattern.hides(arguments):
            guarded = concealed(pattern, guarded)
        return [self.recipe.identify(arguments)[0], *filter(None, [template.loose(arguments), guarded])]

    def _readings(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, ...]]:
        """These arguments as those of a call, with or without the ignored ones. They may fit both ways."""
        template, readings, errors = self.recipe.template, [], []
        omitted = self._ignore.difference(kwargs)
        for without in dict.fromkeys([frozenset(), omitted - {self.receiver}, omitted]):
            try:
                template.render(template.values(arguments := self._signature.bind(args, kwargs, without)))
            except TypeError as error:
                errors.append(error)
            else:
                readings.append(arguments)
        if not readings:
            unstable = [error for error in errors if isinstance(error, UnstableArgument)]
            raise unstable[0] if unstable else TypeError(f"{self._label}: {errors[-1]}")
        return readings


async def _ready(value: Any) -> Any:
    return value


def checked_limit(most_loads: object) -> int | None:
    if most_loads is None or (type(most_loads) is int and most_loads > 0):
        return most_loads
    raise ConfigError(f"max_concurrent_loads={most_loads!r} must be a whole number above 0.")
