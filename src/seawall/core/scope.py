"""What the caller's context says about a cached call: which load it is part of, and whether to skip the cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any

from seawall.core import names
from seawall.core.errors import SeawallError
from seawall.core.frames import Frame
from seawall.core.threads import Threads, Work

if TYPE_CHECKING:
    from seawall.core.calls import Call

_MOST_DORMANT = 32  # a task that opens thousands of sessions must not pay for all of them with each new one


class Bypass:
    """While it is `active`, calls to `cache` from the contexts that carry it skip every tier and flight.

    A context cannot be changed from another thread or task, but an object in it can. So one that may come to need a
    bypass carries it while it is still dormant, and whoever holds the object makes it active for all who carry it.
    """

    __slots__ = ("active", "cache", "ended", "lasting")

    def __init__(self, cache: object, *, lasting: bool = False, active: bool = True) -> None:
        self.cache = cache  # None stands for every cache
        self.lasting = lasting  # it outlives the loader or block in which it began
        self.active = active
        self.ended = False

    def applies(self, call: Call) -> bool:
        return self.cache is None or self.cache is call.engine.settings

    def end(self) -> None:
        self.active, self.ended = False, True


class Scope:
    """It is never changed, as copies of a context share it."""

    __slots__ = ("bypasses", "frame", "tracking")

    def __init__(self, frame: Frame | None = None, tracking: bool = True, bypasses: tuple[Bypass, ...] = ()) -> None:
        self.frame = frame
        self.tracking = tracking
        self.bypasses = bypasses
        if frame is not None:
            _threads.follow_gevent()

    def running(self) -> Frame | None:
        """The innermost load that is still running. A task can outlive the load that started it."""
        frame = self.frame
        return frame if frame is None or not frame.ended else next(frame.lineage(), None)

    def dependent(self) -> Frame | None:
        """The load that depends on what is read here."""
        return self.running() if self.tracking else None

    def is_quiet(self) -> bool:
        """Whether it has nothing to say, so that a local hit may go ahead."""
        for bypass in self.bypasses:  # `any` would take as long as the rest of the hit
            if bypass.active:
                return False
        return self.frame is None or self.running() is None

    def skips(self, call: Call) -> bool:
        return any(bypass.active and bypass.applies(call) for bypass in self.bypasses)


# None wherever there is nothing to heed, which is the first thing that the local hit checks.
current: ContextVar[Scope | None] = ContextVar("seawall", default=None)


def carry(bypass: Bypass) -> None:
    """Make this context heed a bypass that no block encloses, such as that of a transaction which has written."""
    if (scope := current.get()) is None:
        current.set(Scope(None, True, (bypass,)))
    elif bypass not in scope.bypasses:
        kept = [other for other in scope.bypasses if not other.ended]
        if len(kept) > _MOST_DORMANT:
            # The first are likely the request's own, and the last those in use.
            half = _MOST_DORMANT // 2
            kept[half:-half] = [other for other in kept[half:-half] if other.active]
        current.set(Scope(scope.frame, scope.tracking, (*kept, bypass)))


def adopt(inner: Scope | None) -> None:
    """Carry the lasting bypasses of a scope that has done work for this one, such as a loader's or a thread's."""
    if inner is not None:
        for bypass in inner.bypasses:
            if bypass.lasting and not bypass.ended:
                carry(bypass)


def leave(token: Token[Scope | None]) -> None:
    """Go back to the scope before, with any lasting bypass that began since."""
    inner = current.get()
    current.reset(token)
    adopt(inner)


def tidy() -> None:
    """Drop a scope that will have nothing more to say, which would keep local hits off their fastest path."""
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


def depends_on(*tags: str) -> None:
    """Inside a loader, make its result depend on these names. Outside one, do nothing."""
    checked = names.checked(tags, "depends_on()")
    if (scope := current.get()) is not None and (frame := scope.dependent()) is not None:
        frame.late.update(checked)


@contextmanager
def untracked() -> Iterator[None]:
    """Inside a loader, read cached values without depending on them."""
    scope = current.get() or Scope()
    with entered(Scope(scope.frame, False, scope.bypasses)):
        yield


@contextmanager
def bypassing(cache: object) -> Iterator[None]:
    scope, bypass = current.get() or Scope(), Bypass(cache)
    try:
        with entered(Scope(scope.frame, scope.tracking, (*scope.bypasses, bypass))):
            yield
    finally:
        bypass.end()


def _carried(work: Work) -> Work:
    """The work, made to run on another thread as part of this context's load and under its active bypasses."""
    scope = current.get()
    if scope is None or scope.is_quiet():
        return work
    frame, lent = scope.running(), tuple(bypass for bypass in scope.bypasses if bypass.active)

    def carried(*args: Any, **kwargs: Any) -> Any:
        own = () if (before := current.get()) is None else before.bypasses
        token = current.set(Scope(frame, scope.tracking, own + lent))
        try:
            return work(*args, **kwargs)
        finally:
            after = current.get() or Scope()
            current.reset(token)
            # A transaction that the worker keeps open is its own, but its next job inherits nothing from this caller.
            adopt(Scope(bypasses=tuple(bypass for bypass in after.bypasses if bypass not in lent)))

    return carried


def _lost() -> None:
    if (scope := current.get()) is not None and (frame := scope.dependent()) is not None:
        frame.do_not_share(
            "Its loader gives work to another process, where Seawall cannot see what is read. If that work reads no "
            "cached value and no watched database, start it inside `with untracked():`."
        )


_threads = Threads(current, _carried, _lost)
_threads.follow()
