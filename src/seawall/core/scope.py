"""What the caller's context says about a cached call: which load it is part of, and whether to skip the cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace

from seawall.core import names
from seawall.core.errors import SeawallError
from seawall.core.frames import Frame


class Bypass:
    """While it is `active`, calls to `cache` from the contexts that carry it skip every tier and flight."""

    __slots__ = ("active", "cache", "lasting")

    def __init__(self, cache: object, *, lasting: bool = False) -> None:
        self.lasting = lasting  # it outlives the loader or block in which it began
        self.cache = cache
        self.active = True


@dataclass(frozen=True, slots=True)
class Scope:
    frame: Frame | None = None
    tracking: bool = True
    bypasses: tuple[Bypass, ...] = ()

    def running(self) -> Frame | None:
        """The innermost load that is still running. A task can outlive the load that started it."""
        frame = self.frame
        return frame if frame is None or not frame.ended else next(frame.lineage(), None)

    def dependent(self) -> Frame | None:
        """The load that depends on what is read here."""
        return self.running() if self.tracking else None

    def is_quiet(self) -> bool:
        """Whether it has nothing to say, so that a local hit may go ahead."""
        return self.running() is None and not any(bypass.active for bypass in self.bypasses)

    def skips(self, cache: object) -> bool:
        return any(bypass.active and bypass.cache is cache for bypass in self.bypasses)


# None wherever there is nothing to heed, which is all that the local hit has to check.
current: ContextVar[Scope | None] = ContextVar("seawall", default=None)


def carry(bypass: Bypass) -> None:
    """Make this context heed a bypass that no block encloses, such as that of a transaction which has written."""
    scope = current.get() or Scope()
    if bypass not in scope.bypasses:
        current.set(replace(scope, bypasses=(*(other for other in scope.bypasses if other.active), bypass)))


def leave(token: Token[Scope | None]) -> None:
    """Go back to the scope before, with any lasting bypass that began since."""
    inner = current.get()
    current.reset(token)
    if inner is not None:
        for bypass in inner.bypasses:
            if bypass.active and bypass.lasting:
                carry(bypass)


def tidy() -> None:
    """Drop a scope that has nothing left to say, which would keep local hits off their fast path."""
    scope = current.get()
    if scope and scope.running() is None and scope.tracking and not any(b.active for b in scope.bypasses):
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
    with entered(replace(current.get() or Scope(), tracking=False)):
        yield


@contextmanager
def bypassing(cache: object) -> Iterator[None]:
    scope, bypass = current.get() or Scope(), Bypass(cache)
    try:
        with entered(replace(scope, bypasses=(*scope.bypasses, bypass))):
            yield
    finally:
        bypass.active = False
