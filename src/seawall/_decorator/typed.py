"""What type checkers see of a cached function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from seawall._core.invalidation import Receipt

P = ParamSpec("P")  # the function's parameters
Q = ParamSpec("Q")
R = TypeVar("R")
Batch = TypeVar("Batch", bound=Callable[..., Mapping[Any, Any]])
AsyncBatch = TypeVar("AsyncBatch", bound=Callable[..., Awaitable[Mapping[Any, Any]]])


class CachedFunction(Protocol[P, R]):
    """A `def` under `Cache.cached`."""

    __name__: str
    __qualname__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def key(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The name of the call with these arguments. Ignored ones may be left out."""
        ...

    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> Receipt:
        """Invalidate that name, and all that was built on it, in every process."""
        ...

    def invalidate_all(self) -> Receipt:
        """Invalidate every value of this function, and all that was built on them."""
        ...

    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Invalidate the call's name, then load and return its value."""
        ...

    def many(self, items: Iterable[Any], /, **shared: Any) -> list[R]:
        """The values for `items`, in order, with one round trip per tier."""
        ...

    def warm(self, items: Iterable[Any], /, **shared: Any) -> None:
        """Load those of `items` that no process has loaded yet."""
        ...

    def batch(self, loader: Batch, /) -> Batch:
        """Register a loader that takes a list of items and returns a mapping. Items that it omits are None."""
        ...

    # On the class, only a classmethod is bound, and checkers cannot tell which this is.
    @overload
    def __get__(self, instance: None, owner: type, /) -> CachedFunction[..., R]: ...
    @overload
    def __get__(
        self: CachedFunction[Concatenate[Any, Q], R], instance: object, owner: type | None = None, /
    ) -> CachedFunction[Q, R]: ...


class AsyncCachedFunction(Protocol[P, R]):
    """An `async def` under `Cache.cached`. Its helpers are those of `CachedFunction`, awaitable but for `key`."""

    __name__: str
    __qualname__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...

    def key(self, *args: P.args, **kwargs: P.kwargs) -> str: ...

    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Receipt]: ...

    def invalidate_all(self) -> Coroutine[Any, Any, Receipt]: ...

    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...

    def many(self, items: Iterable[Any], /, **shared: Any) -> Coroutine[Any, Any, list[R]]: ...

    def warm(self, items: Iterable[Any], /, **shared: Any) -> Coroutine[Any, Any, None]: ...

    def batch(self, loader: AsyncBatch, /) -> AsyncBatch: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> AsyncCachedFunction[..., R]: ...
    @overload
    def __get__(
        self: AsyncCachedFunction[Concatenate[Any, Q], R], instance: object, owner: type | None = None, /
    ) -> AsyncCachedFunction[Q, R]: ...


class IgnoringFunction(CachedFunction[P, R], Protocol[P, R]):
    """The same with `ignore=`. Types cannot say which arguments may be left out, so any are taken."""

    def key(self, *args: Any, **kwargs: Any) -> str: ...

    def invalidate(self, *args: Any, **kwargs: Any) -> Receipt: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> IgnoringFunction[..., R]: ...
    @overload
    def __get__(
        self: IgnoringFunction[Concatenate[Any, Q], R], instance: object, owner: type | None = None, /
    ) -> IgnoringFunction[Q, R]: ...


class AsyncIgnoringFunction(AsyncCachedFunction[P, R], Protocol[P, R]):
    """The same with `ignore=`. Types cannot say which arguments may be left out, so any are taken."""

    def key(self, *args: Any, **kwargs: Any) -> str: ...

    def invalidate(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Receipt]: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> AsyncIgnoringFunction[..., R]: ...
    @overload
    def __get__(
        self: AsyncIgnoringFunction[Concatenate[Any, Q], R], instance: object, owner: type | None = None, /
    ) -> AsyncIgnoringFunction[Q, R]: ...


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncCachedFunction[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> CachedFunction[P, R]: ...


class IgnoringDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncIgnoringFunction[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> IgnoringFunction[P, R]: ...
