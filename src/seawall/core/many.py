"""Looking up many calls to one function at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seawall.core import source
from seawall.core.calls import Call
from seawall.core.lookup import find, miss
from seawall.core.steps import Steps
from seawall.core.together import together


def lookup_many(calls: Sequence[Call]) -> Steps[None]:
    """Answer every call, with one round trip per step and, given a batch loader, one load."""
    first = calls[0]
    bypassed = first.scope is not None and any(map(first.scope.skips, calls))
    if not bypassed:
        yield from find(calls)
    missing = [call for call in calls if not call.answered]
    if first.recipe.batch is None:
        # In turn: the loads may share a session, and one may need another's key.
        cut_off = False
        for call in missing:
            if cut_off:  # one timeout is enough for the whole list
                call.offline = call.cut_off = True
            yield from (source.uncached(call) if bypassed else miss(call))
            cut_off = call.cut_off
    elif missing:
        batches: dict[Any, Any] = {}
        for call in missing:
            call.batches = batches
        yield from together([source.uncached(call) if bypassed else miss(call) for call in missing], first.engine.now)
