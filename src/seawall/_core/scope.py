"""What the caller's context says about a cached call: which load it is part of, and whether to skip the cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, Token
from typing import Any

from seawall._core.load_context import Load, LoadContext
from seawall._core.requests import Request
from seawall._core.settings import OfCache, Settings, settings_of
from seawall._core.threads import ThreadHooks, Work
from seawall._keys import names
from seawall.errors import SeawallError

_MOST_DORMANT = 32  # a task that opens thousands of sessions must not pay for all of them with each new one


class Bypass:
    """While it is `active`, calls to `cache` from the contexts that carry it skip every tier and flight.

    A context cannot be changed from another thread or task, but an object in it can. So one that may come to need a
    bypass carries it while it is still dormant, and whoever holds the object makes it active for all who carry it.
    Only its own methods change its fields.
    """

    __slots__ = ("active", "cache", "ended", "lasting")

    def __init__(self, cache: OfCache | None, *, lasting: bool = False, active: bool = True) -> None:
        self.cache = None if cache is None else settings_of(cache)  # None stands for every cache
        self.lasting = lasting  # it outlives the loader or block in which it began
        self.active = active
        self.ended = False

    def applies(self, request: Request) -> bool:
        """A subclass may let some calls use the cache all the same."""
        return True

    def carry(self) -> None:
        """Make this context obey it, and so the tasks and threads that start from here."""
        if (scope := current.get()) is None:
            current.set(Scope(None, True, (self,)))
        elif self not in scope.bypasses:
            kept = [other for other in scope.bypasses if not other.ended]
            if len(kept) > _MOST_DORMANT:
                # The first are likely the request's own, and the last those in use.
                half = _MOST_DORMANT // 2
                kept[half:-half] = [other for other in kept[half:-half] if other.active]
            current.set(Scope(scope.load, scope.tracking, (*kept, self)))

    def activate(self) -> None:
        """Make it active for all who carry it, and carry it here."""
        self.active = True
        self.carry()

    def deactivate(self) -> None:
        self.active = False

    def end(self) -> None:
        """It will never be active again. This touches no context, so a finaliser may call it."""
        self.active, self.ended = False, True

    def close(self) -> None:
        """End it, and give this context its fastest local hits back."""
        self.end()
        tidy()


class Scope:
    """The load and the bypasses of one context. It is never changed, as copies of a context share it."""

    __slots__ = ("bypasses", "load", "tracking")

    def __init__(
        self, load: LoadContext | None = None, tracking: bool = True, bypasses: tuple[Bypass, ...] = ()
    ) -> None:
        self.load = load
        self.tracking = tracking
        self.bypasses = bypasses
        if load is not None:
            _threads.hook_gevent()

    def running(self) -> LoadContext | None:
        """The innermost load that is still running. A task can outlive the load that started it."""
        load = self.load
        return load if load is None or not load.ended else next(load.lineage(), None)

    def dependent(self) -> LoadContext | None:
        """The load that depends on what is read here."""
        return self.running() if self.tracking else None

    def is_quiet(self) -> bool:
        """Whether no load is running and no bypass is active, so that a local hit may go ahead."""
        for bypass in self.bypasses:  # `any` would take as long as the rest of the hit
            if bypass.active:
                return False
        return self.load is None or self.running() is None

    def skips(self, cache: Settings, request: Request) -> bool:
        return any(each.active and each.cache in (cache, None) and each.applies(request) for each in self.bypasses)


# None where there is neither a load nor a bypass, which is the first thing that the local hit checks.
current: ContextVar[Scope | None] = ContextVar("seawall", default=None)


def adopt(inner: Scope | None) -> None:
    """Carry the lasting bypasses of a scope that has done work for this one, such as a loader's or a thread's."""
    if inner is not None:
        for bypass in inner.bypasses:
            if bypass.lasting and not bypass.ended:
                bypass.carry()


def lasting_bypasses() -> list[Bypass]:
    """Those that this context carries, for another context that it has done work for."""
    return [] if (scope := current.get()) is None else [b for b in scope.bypasses if b.lasting and not b.ended]


def is_bypassed(cache: OfCache, request: Request) -> bool:
    """Whether this request would skip the cache in this context."""
    return (scope := current.get()) is not None and scope.skips(settings_of(cache), request)


def carry_into(context: Context) -> None:
    """Let work in another context count as part of this one's load."""
    context.run(current.set, current.get())


def leave(token: Token[Scope | None]) -> None:
    """Go back to the scope before, with any lasting bypass that began since."""
    inner = current.get()
    current.reset(token)
    adopt(inner)


def tidy() -> None:
    """Drop a scope whose load and bypasses have all ended, as it would keep local hits off their fastest path."""
    scope = current.get()
    if scope is not None and scope.tracking and scope.running() is None:
        for bypass in scope.bypasses:
            if not bypass.ended:
                return
        current.set(None)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        try:
            leave(token)
        except ValueError:
            raise SeawallError(
                "This block began and ended in different contexts, so it covered none of the calls in between. "
                "In FastAPI, make the dependency an `async def`, or put the block in the endpoint."
            ) from None


def running_load(*, even_untracked: bool = False) -> Load | None:
    """The load that depends on what is read here, if there is one. Within `untracked()` there is none, unless asked."""
    if (scope := current.get()) is None or scope.load is None:
        return None
    return scope.running() if even_untracked else scope.dependent()


def depends_on(*tags: str) -> None:
    """Inside a loader, make its result depend on these names. Outside one, do nothing."""
    checked = names.checked(tags, "depends_on()")
    if (load := running_load()) is not None:
        load.depend_on_valid(checked)


@contextmanager
def untracked() -> Iterator[None]:
    """Inside a loader, read cached values without depending on them."""
    scope = current.get() or Scope()
    with entered(Scope(scope.load, False, scope.bypasses)):
        yield


@contextmanager
def bypassing(cache: OfCache) -> Iterator[None]:
    scope, bypass = current.get() or Scope(), Bypass(cache)
    try:
        with entered(Scope(scope.load, scope.tracking, (*scope.bypasses, bypass))):
            yield
    finally:
        bypass.end()


def _carried(work: Work) -> Work:
    """The work, made to run on another thread as part of this context's load and under its active bypasses."""
    scope = current.get()
    if scope is None or scope.is_quiet():
        return work
    load, lent = scope.running(), tuple(bypass for bypass in scope.bypasses if bypass.active)

    def carried(*args: Any, **kwargs: Any) -> Any:
        own = () if (before := current.get()) is None else before.bypasses
        token = current.set(Scope(load, scope.tracking, own + lent))
        try:
            return work(*args, **kwargs)
        finally:
            after = current.get() or Scope()
            current.reset(token)
            # A transaction that the worker keeps open is its own, but its next job inherits nothing from this caller.
            adopt(Scope(bypasses=tuple(bypass for bypass in after.bypasses if bypass not in lent)))

    return carried


def _note_work_in_other_process() -> None:
    if (load := running_load()) is not None:
        load.do_not_share(
            "Its loader gives work to another process, where Seawall cannot see what is read. If that work reads no "
            "cached value and no watched database, start it inside `with untracked():`."
        )


_threads = ThreadHooks(current, _carried, _note_work_in_other_process)
_threads.install()
