"""The ordinary hit in a process with no local tier, without the objects that `lookup` needs for all other cases.

Like the generated local hit, this only ever confirms: the caller has no scope, no switch is set, and the entry is
valid and far from due. It leaves everything else to `lookup`, which takes more than twice as long.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from seawall.core.calls import ABSENT, Call, Function, Recipe
from seawall.core.entry import fields
from seawall.core.errors import RedisError
from seawall.core.policy import is_far_from_due
from seawall.core.ports import HostTier
from seawall.core.steps import Steps
from seawall.core.values import Unreadable

Finish = Callable[[Call], Steps[Any]]


def skim_host(function: Function, recipe: Recipe, arguments: tuple[Any, ...], host: HostTier) -> Any:
    """The value, or `ABSENT`."""
    engine = function.engine
    now = engine.now()
    if now >= engine.reader.gate[0] or engine.backlog.names:
        return ABSENT
    name, _, variant = recipe.identify(arguments)
    entry = host.get(name, key := variant + name)
    if entry is None or not is_far_from_due(entry.expires - now, entry.cost):
        return ABSENT
    try:
        value = engine.codec.decode(entry.payload, key)
    except Unreadable:
        return ABSENT
    function.counts.host_hits += 1
    function.note_calls((name,))
    return value


def may_skim_redis(function: Function) -> bool:
    # A reader that is in no epoch would not notice the next one begin.
    reader = function.engine.reader
    return function.is_ordinary and not reader.holds and bool(reader.epoch) and not function.engine.backlog.names


def skim_redis(
    function: Function, recipe: Recipe, calls: Sequence[tuple[Any, ...]], finish: Finish | None
) -> Steps[Any]:
    """With `finish`, the value of the one call. Without, a list of values with a `Call` for each that is left over."""
    engine, identify = function.engine, recipe.identify
    born, names, keys = engine.ledger.tick, [], []
    for arguments in calls:
        name, _, variant = identify(arguments)
        names.append(name)
        keys.append(variant + name)
    stored = yield from engine.shared.read(keys, (function.name,))
    # The function's stamp is the only one that was read, so the entry must need no other.
    needs = {function.name: stored[-1]} if engine.ledger.floor <= born else None
    now, decode, values, hits = engine.now() + engine.reader.clock_offset, engine.codec.decode, [], 0
    for index, key in enumerate(keys):
        data = stored[index]
        if (
            type(data) is bytes
            and (entry := fields(data))
            and entry[6] == needs
            and is_far_from_due(entry[0] - now, entry[3])
        ):
            try:
                values.append(decode(entry[7], key))
                hits += 1
                continue
            except Unreadable:
                pass
        values.append(_left_over(Call(function, recipe, calls[index], None), data))
        names[index] = ""
    function.counts.redis_hits += hits
    if hits == len(keys):
        function.note_calls(names)
        return values if finish is None else values[0]
    function.note_calls(filter(None, names))
    return values if finish is None else (yield from finish(values[0]))


def _left_over(call: Call, data: object) -> Call:
    if isinstance(data, RedisError):
        call.engine.fail(call, data)
    elif data is None:
        call.is_absent = True
    call.function.is_ordinary = False  # until `lookup` meets an ordinary hit again
    return call
