"""Merging loads: calls that reach the source together become one call of the batch loader.

Each call joins a batch and pauses, so that others can join too. The first then loads for all, inline and with its
own arguments. `many` and concurrent tasks differ only in who gets to run during the pause.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seawall.core.frames import Frame
from seawall.core.interruptions import is_callers_own
from seawall.core.policy import NO_FALLBACK
from seawall.core.steps import Pause, Send, Signal, Steps, Wait

if TYPE_CHECKING:
    from seawall.core.calls import Call

_MOST_SHARED = 100_000  # items times dependencies
STRAGGLERS = 0.05  # the longest that a batch waits for calls whose Redis node is slow


class NoTurn(Exception):
    """The load limit gave no permit in time, or the call's batch did not end in time."""


@dataclass(frozen=True, slots=True)
class BatchLoader:
    name: str
    position: int  # of the parameter that the items vary
    load: Callable[..., Any]  # takes every argument by position, with the list of items at `position`
    others: Callable[[tuple[Any, ...]], object]  # what else must be alike for two calls to share a batch


class Batch:
    def __init__(self, gathering: dict[Any, Any], group: object) -> None:
        self._gathering = gathering
        self._group = group
        self.members: list[tuple[Call, Frame]] = []
        self.keys: dict[Any, str] = {}  # by item
        self.done = Signal()
        self.frame: Frame | None = None
        self.values: Mapping[Any, Any] | None = None
        self.error: Exception | None = None

    def stop_gathering(self) -> None:
        if self._gathering.get(self._group) is self:
            del self._gathering[self._group]

    def close(self) -> None:
        self.stop_gathering()
        self.done.fire()


def approach(call: Call, lookup: Steps[Any]) -> Steps[Any]:
    """Run a single call's lookup, and show batches when it is waiting for Redis and so may be about to join them.

    Calls that start together do not reach the source together: their replies come in pieces, or from several nodes.
    """
    assert call.batches is not None
    under_way: set[Signal] = call.batches.setdefault(call.function, set())
    trip: Signal | None = None
    resume, outcome = lookup.send, None
    try:
        while True:
            step = resume(outcome)
            if type(step) is Send:
                if trip is None:
                    under_way.add(trip := Signal())
            elif trip is not None:
                under_way.discard(trip)
                trip.fire()
                trip = None
            try:
                resume, outcome = lookup.send, (yield step)
            except BaseException as error:
                resume, outcome = lookup.throw, error
    except StopIteration as stop:
        return stop.value
    finally:
        lookup.close()
        outcome = None  # or a traceback and this frame would keep each other alive
        if trip is not None:
            under_way.discard(trip)
            trip.fire()


def load(call: Call, frame: Frame, loader: BatchLoader, run: Callable[..., Steps[Any]]) -> Steps[Any]:
    """The value for `call`. `run` calls a loader within the load limit."""
    item = call.arguments[loader.position]
    # A call that bypasses the cache may see uncommitted rows: neither it nor others may use the other's session.
    while not (call.is_single and call.scope is not None and call.scope.skips(call)):
        batch = _join(call, frame, loader)
        if leads := len(batch.members) == 1:
            try:
                yield from _gather(call, batch)
                if call.is_single and len(batch.members) == 1:
                    break
                yield from _lead(call, batch, loader, run)
            finally:
                batch.close()
        else:
            yield Wait([batch.done], call.deadline if call.is_single else math.inf)  # else the load is its caller's own
        if batch.frame is not None and (batch.values is not None or batch.error is not None):
            own = batch.frame.own[item] if batch.frame.own else []
            if call.is_single and not leads and _is_unfit(batch.frame, own, frame):
                break
            if call.is_single and not leads and batch.error is not None and is_callers_own(batch.error):
                break
            frame.absorb(batch.frame)
            frame.late.update(own)
            frame.started = batch.frame.started
            if batch.values is None:
                raise batch.error  # type: ignore[misc]
            try:
                return batch.values[item]  # not `get`, which would pass over a defaultdict's default
            except KeyError:
                return None
        if not batch.done.fired:  # out of time
            if call.held is not None or call.recipe.policy.fallback is not NO_FALLBACK:
                raise NoTurn
            break
        # Its leader was cancelled, so gather again.
    return (yield from run(call, frame, call.recipe.load, call.arguments, 1))


def _shown(call: Call, item: object) -> str:
    return "a secret" if call.recipe.template.hides(call.arguments) else repr(item)


def _is_unfit(shared: Frame, own: list[str], member: Frame) -> bool:
    """Whether the leader's session showed what another caller must not see: uncommitted rows, or an old snapshot."""
    if shared.spoiled:
        return True
    return shared.born < member.born and shared.engine.ledger.changed([*shared.names(), *own], shared.born)


def _join(call: Call, frame: Frame, loader: BatchLoader) -> Batch:
    assert call.batches is not None
    item = call.arguments[loader.position]
    try:
        hash(item)
    except TypeError:
        raise TypeError(
            f"{loader.name} returns a mapping, so its items must be hashable, unlike {_shown(call, item)}."
        ) from None
    # A database finds the row 1 by "1" too, and would return it under one key for both.
    kind = (
        call.function,
        call.variant if type(item) is tuple else type(item),
        loader.others(call.arguments),
        call.suffix,
    )
    lane = 0
    # Items can be equal and yet be different arguments, as one moment is in two time zones.
    while (batch := call.batches.get((kind, lane))) is not None and batch.keys.get(item, call.key) != call.key:
        lane += 1
    if batch is None:
        batch = call.batches[kind, lane] = call.batch = Batch(call.batches, (kind, lane))
    batch.keys[item] = call.key
    batch.members.append((call, frame))
    return batch


def _gather(call: Call, batch: Batch) -> Steps[None]:
    assert call.batches is not None
    yield Pause()
    until, under_way = call.engine.now() + STRAGGLERS, call.batches.get(call.function, set())
    for trip in list(under_way):
        if not trip.fired:
            yield Wait([trip], until)
        under_way.discard(trip)  # no later batch waits for one that has outlasted this
    batch.stop_gathering()


def _lead(call: Call, batch: Batch, loader: BatchLoader, run: Callable[..., Steps[Any]]) -> Steps[None]:
    frames, items = [own for _, own in batch.members], batch.keys
    frame = batch.frame = Frame(call.engine, frames[0].parent, frozenset(items.values()))
    frame.is_batch, frame.items = True, items
    # A member whose parent holds a permit must not be kept waiting for one.
    frame.has_permit = any(own.has_permit for own in frames)
    frame.lent = tuple(signal for own in frames for signal in own.lent)
    frame.horizon = max(own.horizon for own in frames)
    arguments = (*call.arguments[: loader.position], list(items), *call.arguments[loader.position + 1 :])
    try:
        values = yield from run(call, frame, loader.load, arguments, len(items))
        if not isinstance(values, Mapping):
            raise TypeError(f"{loader.name} must return a mapping from item to value, not a {type(values).__name__}.")
        for key in values:
            if key not in items:
                raise ValueError(
                    f"{loader.name} returned the key {_shown(call, key)} ({type(key).__name__}), which was not asked "
                    f"for. Key the mapping by the items as they were given, such as {_shown(call, next(iter(items)))}."
                )
    except Exception as error:
        batch.error = error
    else:
        batch.values = values
        if len(items) * (shared := len(frame.names())) > _MOST_SHARED:
            call.engine.warn_once(
                f"dense {call.function.name}",
                f"Each of the {len(items):,} values from {loader.name} depends on all {shared:,} names that it read, "
                "which is slow and large. Read them `with untracked():`, and name each value's own in tags.",
            )
