"""Calling the user's code: the loader, within the load limit, and the fallback."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

from seawall.core import batches, hits
from seawall.core.batches import NoTurn
from seawall.core.calls import Call
from seawall.core.errors import Overloaded
from seawall.core.frames import Frame
from seawall.core.policy import NO_FALLBACK
from seawall.core.scope import Scope
from seawall.core.steps import Run, Steps


def begin(call: Call) -> Frame:
    frame = Frame(call.engine, call.scope.running() if call.scope else None, frozenset((call.key,)))
    frame.horizon = call.horizon
    if call.held is None:
        call.function.counts.misses += 1
    elif frame.started < call.held.expires:
        # A little more, since an expiry that has passed through Redis's clock is not exact.
        frame.horizon = call.held.expires + min(0.05, call.held.life / 10)
    return frame


def load(call: Call, frame: Frame) -> Steps[Any]:
    """The value from the source, alone or in a batch. Raises `NoTurn`, and whatever the loader raises."""
    try:
        if call.batches is not None and call.recipe.batch is not None:
            return (yield from batches.load(call, frame, call.recipe.batch, run))
        return (yield from run(call, frame, call.recipe.load, call.arguments, 1))
    except BaseException:
        frame.ended = call.engine.now()
        if call.permit is not None:
            call.permit.release()
        if call.batch is not None:
            call.batch.close()
        raise
    finally:
        frame.ended = call.engine.now()


def run(call: Call, frame: Frame, loader: Callable[..., Any], arguments: tuple[Any, ...], items: int) -> Steps[Any]:
    engine, counts = call.engine, call.function.counts
    is_unshared = call.offline or call.gave_way > 1 or engine.shared.is_recovering()
    # A nested load runs under its parent's permit: waiting for one of its own could deadlock.
    if not frame.has_permit and (limit := call.function.limit or (engine.limit if is_unshared else None)):
        call.permit = limit.permit()
        until = 0.0 if call.held is not None else call.deadline
        if not (yield from call.permit.acquire(until, blocking=call.blocking, lent=frame.lent)):
            raise NoTurn
        frame.has_permit = True
    started = frame.started = engine.now()
    try:
        counts.loads += items
        frame.function, frame.call = call.function, call
        if call.recipe.vary.left_out:
            frame.unvaried = call.recipe.vary.read_left_out()
        if engine.settings.load_hooks:
            loader = functools.partial(_after_hooks, frame, loader)
        call.function.has_batched |= frame.is_batch
        _check_arguments(call, frame)
        step = Run(loader, arguments, Scope(frame, True, call.scope.bypasses if call.scope else ()))
        value = yield from engine.watcher.load(call, step)
        # A caller that blocks cannot have changed them. Its loader may have, as in `ids.sort()`, which does no harm.
        if call.is_detached or not call.blocking:
            _check_arguments(call, frame)
        return value
    except Exception:
        counts.load_errors += 1
        raise
    finally:
        frame.ended = engine.now()
        counts.load_seconds += frame.ended - started
        if call.permit is not None:
            call.permit.release()


def _after_hooks(frame: Frame, loader: Callable[..., Any], *arguments: Any) -> Any:
    for hook in frame.engine.settings.load_hooks:
        hook(frame, arguments)
    return loader(*arguments)


def _check_arguments(call: Call, frame: Frame) -> None:
    if call.has_drifted():
        frame.do_not_share(
            "Its context or an argument was changed during the call. "
            "Give each call its own object, and let the loader change only a copy."
        )


def uncached(call: Call) -> Steps[None]:
    """Ask the source and keep nothing. It may show uncommitted data, so an outer load is not kept either."""
    call.answer_unkept(None, spoils=True)
    frame = Frame(call.engine, call.scope.running() if call.scope else None, frozenset())
    frame.has_permit = True
    call.deadline = math.inf
    call.value = yield from load(call, frame)


def give_up(call: Call, *, or_raise: bool = False) -> Steps[bool]:
    """The call may wait no longer. Answer it with the old value or the fallback, if there is one."""
    if hits.from_held(call):
        return True
    if or_raise and call.engine.now() < call.deadline:
        return False  # it had an old value and did not queue, but that value has gone since
    policy = call.recipe.policy
    if policy.fallback is NO_FALLBACK and not or_raise:
        return False
    call.function.counts.timeouts += 1
    call.answer_unkept(None, spoils=True)
    if policy.fallback is NO_FALLBACK:
        raise Overloaded(
            f"{call.name!r} waited {policy.timeout:g} s for its turn to load. Give it a fallback=, or raise "
            "timeout= or max_concurrent_loads=."
        ) from None
    if callable(policy.fallback):
        call.value = yield Run(call.recipe.apply, (policy.fallback, *call.arguments), call.scope)
    else:
        call.value = copy.deepcopy(policy.fallback)
    return True
