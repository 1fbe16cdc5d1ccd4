"""Where calls enter the cache."""

from __future__ import annotations

from seawall._core.functions import Function, Guard
from seawall._decorator.fast_paths import LocalHit
from seawall._keys.contexts import NO_CONTEXT, Vary
from seawall._keys.names import function_name
from seawall._runtime.forks import ALIVE
from seawall._runtime.refs import BaseCache, ref_of
from seawall._runtime.runtime import Runtime


class EntryPoint:
    """It finds this process's `Function`, and keeps the generated local hit pointed at it."""

    def __init__(
        self, cache: BaseCache, name: str, vary: Vary = NO_CONTEXT, most_loads: int | None = None, token: object = None
    ) -> None:
        self.cache = cache  # which stays open for as long as its functions exist
        self.name = function_name(name)
        self.local_hit = LocalHit(vary)
        self._most_loads = most_loads
        self._token = token or object()  # the threads reach it, and must not keep the cache from being collected
        self._bound: tuple[Runtime, Function] | None = None

    def bind(self) -> tuple[Runtime, Function]:
        bound = self._bound
        if bound is None or not bound[0].gate[ALIVE]:
            runtime = ref_of(self.cache).live()
            function = runtime.part(self._token, self._build)
            self.local_hit.point_at(function)
            bound = self._bound = runtime, function
        return bound

    def _build(self, runtime: Runtime) -> Function:
        return runtime.add_function(self.name, self._most_loads, self._guard(runtime))

    def _guard(self, runtime: Runtime) -> Guard | None:
        return None
