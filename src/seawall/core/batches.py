"""Merging loads: calls that reach the source together become one call of the batch loader.

Each call joins a batch and pauses, so that others can join too. The first then loads for all, inline and with its
own arguments. `many` and concurrent tasks differ only in who gets to run during the pause.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seawall.core.scope import Frame
from seawall.core.steps import Pause, Signal, Steps, Wait

if TYPE_CHECKING:
    from seawall.core.calls import Call


@dataclass(frozen=True, slots=True)
class BatchLoader:
    name: str
    position: int  # of the parameter that the items vary
    load: Callable[..., Any]  # takes every argument by position, with the list of items at `position`
    others: Callable[[tuple[Any, ...]], object]  # what else must be alike for two calls to share a batch


class _Batch:
    def __init__(self) -> None:
        self.members: list[tuple[Call, Frame]] = []
        self.done = Signal()
        self.frame: Frame | None = None
        self.values: Mapping[Any, Any] | None = None
        self.error: Exception | None = None


def load(call: Call, frame: Frame, loader: BatchLoader, run: Callable[..., Steps[Any]]) -> Steps[Any]:
    """The value for `call`. `run` calls a loader within the load limit."""
    assert call.batches is not None
    item = call.arguments[loader.position]
    # 1, 1.0 and True are one key to a mapping, so each type has a batch of its own.
    group = call.function, call.variant if type(item) is tuple else type(item), loader.others(call.arguments)
    while True:
        batch = call.batches.setdefault(group, _Batch())
        batch.members.append((call, frame))
        if len(batch.members) == 1:
            try:
                try:
                    yield Pause()
                finally:
                    del call.batches[group]
                if call.is_single and len(batch.members) == 1:
                    return (yield from run(call, frame, call.recipe.load, call.arguments, 1))
                yield from _lead(call, batch, loader, run)
            finally:
                batch.done.fire()
        else:
            yield Wait([batch.done], call.deadline)
        if batch.frame is not None and (batch.values is not None or batch.error is not None):
            frame.absorb(batch.frame)
            frame.started = batch.frame.started
            if batch.error is not None:
                raise batch.error
            if batch.values is not None:
                return batch.values.get(item)
        if not batch.done.fired:  # out of time
            return (yield from run(call, frame, call.recipe.load, call.arguments, 1))
        # Its leader was cancelled, so gather again.


def _lead(call: Call, batch: _Batch, loader: BatchLoader, run: Callable[..., Steps[Any]]) -> Steps[None]:
    first = batch.members[0][1]
    frame = batch.frame = Frame(call.engine, first.parent, frozenset(member.key for member, _ in batch.members))
    frame.is_batch, frame.has_permit = True, first.has_permit
    frame.horizon = max(own.horizon for _, own in batch.members)
    items = dict.fromkeys(member.arguments[loader.position] for member, _ in batch.members)
    arguments = (*call.arguments[: loader.position], list(items), *call.arguments[loader.position + 1 :])
    try:
        values = yield from run(call, frame, loader.load, arguments, len(items))
        if not isinstance(values, Mapping):
            raise TypeError(f"{loader.name} must return a mapping from item to value, not a {type(values).__name__}.")
        for key in values:
            if key not in items:
                raise ValueError(
                    f"{loader.name} returned the key {key!r} ({type(key).__name__}), which was not asked for. "
                    f"Key the mapping by the items as they were given, such as {next(iter(items))!r}."
                )
    except Exception as error:
        batch.error = error
    else:
        batch.values = values
