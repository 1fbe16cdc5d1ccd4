"""The rules of the coherence protocol, and how to take each one out, to show that the checks notice."""

import contextlib
from unittest.mock import patch

from seawall._base.steps import at_once
from seawall._core import hits, load
from seawall._core.flights import Flight
from seawall._core.holds import Holds
from seawall._core.ledger import Moment
from seawall._core.load_context import LoadContext
from seawall._core.notifications import Confirmation
from seawall._core.ports import Hold
from seawall._core.reader import Reader
from seawall._redis.backend import RedisBackend
from seawall._tiers.history import History
from seawall._tiers.local import Local

_FAR = 2**52
_keep_locally, _inherit, _mark, _set_held = load.keep_locally, LoadContext.inherit, RedisBackend.mark, Local.set_held


def _mark_changes_alone(backend, names, change, patience):
    return _mark(backend, names, change, patience) if change else at_once(None)


def _keep_as_if_held(call, entry, born, due, verified, held_until, **options):
    return _keep_locally(call, entry, born, due, verified, held_until or born.time + 100, **options)


def _keep_past_all_marks(call, entry, born, *rest, **options):
    return _keep_locally(call, entry, born.at(_FAR), *rest, **options)


def _keep_past_all_notices(call, entry, born, *rest, **options):
    return _keep_locally(call, entry, Moment(call.engine.ledger).at(born.position), *rest, **options)


def _inherit_names_alone(outer, entry, *rest):
    """The outer value still depends on the inner one, but takes fresh stamps for it."""
    needs = dict(outer.needs)
    _inherit(outer, entry, *rest)
    outer.needs = needs
    outer.depend_on_valid(entry.names())


def _is_clear_of_known_marks(hold, names, since):
    return all(hold.marks.get(name, 0) <= since for name in names)


# What to replace in Python, and with what.
IN_PYTHON = {
    "mark before the delete": [(RedisBackend, "mark", _mark_changes_alone)],
    "wait for holders": [(Confirmation, "wait", lambda *_: at_once([]))],
    "trust only under a lease": [(Reader, "is_trusted", lambda reader: reader.holds and reader.inbox > 0)],
    "hold before keeping": [(hits, "keep_locally", _keep_as_if_held)],
    "ask the directory before a fill": [(load, "may_fill", lambda flight, hold: not flight.is_outdated())],
    "ask the directory before keeping": [(hits, "keep_locally", _keep_past_all_marks)],
    "ask the ledger before keeping": [(module, "keep_locally", _keep_past_all_notices) for module in (load, hits)],
    "inherit stamps": [(LoadContext, "inherit", _inherit_names_alone)],
    "distrust an overtaken claim": [(load, "is_claim_overtaken", lambda *_: False)],
    "check for late waiters": [(Flight, "is_good_for", lambda flight, arrival: not flight.is_outdated())],
    "let holds run out": [(Local, "set_held", lambda local, kept, until, at: _set_held(local, kept, _FAR, at))],
    "count lost marks as changes": [(Hold, "is_clear", _is_clear_of_known_marks)],
    "drop everything at a gap": [(Reader, "_skip_inbox", lambda reader, head: setattr(reader, "inbox", head))],
    "judge the host tier by the inbox": [(History, "changed", lambda *_: False)],
    "hear the broadcast before a fill": [(Holds, "hear_broadcast", lambda *_: at_once(None))],
    "put open changes in a new filter": [(RedisBackend, "changing", lambda _: at_once([]))],
}

# What to replace in the scripts. Only the explorer can, since it loads them itself.
IN_LUA = {
    "mark after the delete": (
        "local position = mark(names, now)",
        "local position = mark(#KEYS == HOME_KEYS and string.byte(names[1]) > 1 and {} or names, now)",
    ),
    "tell again until acknowledged": (" or may_still_serve(record, at, now)", ""),
    "end the epoch with the directory": ("if not lists[1] then return nil end", ""),
    "refuse holds while a change is open": ("marked[#marked + 1] = -1", "marked[#marked + 1] = 0"),
    "mark when a change closes": ("return {epoch, mark(names, ", "return {epoch, mark({}, "),
    "mark when a change runs out": ("'') end\n  return mark(names, ", "'') end\n  return mark({}, "),
    "make up for a lost change": ("was_open = 0", "was_open = 1"),
}
RULES = [*IN_PYTHON, *IN_LUA]


def _focus(*reads, faults=(), **plan):
    return {"reads": list(reads), "faults": list(faults), "ids": (0,), **plan}


_HOLDER = {"blocking": False, "local_memory": "1MB", "host_memory": 0, "outage_ttl": 0}
_PLAIN = {"processes": [_HOLDER] * 3, "topology": "single", "ahead": 0, "is_aged": False}
_CLUSTER, _AHEAD = {**_PLAIN, "topology": "cluster"}, {**_PLAIN, "ahead": 1}

# Any schedule may show what a rule is for, but few do. These show it sooner.
FOCUS = {
    "mark before the delete": _focus("by_result", **_CLUSTER, span=0.02),
    "wait for holders": _focus("item", **_PLAIN),
    "trust only under a lease": _focus("item", faults=["pause", "cut"], **_PLAIN),
    "hold before keeping": _focus("item", **_PLAIN),
    "ask the directory before a fill": _focus("by_result", **_PLAIN, span=0.02),
    "ask the directory before keeping": _focus("item", **_PLAIN, span=0.02),
    "ask the ledger before keeping": _focus("tagged", **_PLAIN, span=0.02),
    "inherit stamps": _focus("page", **_PLAIN, span=0.02),
    "distrust an overtaken claim": _focus("tagged", **_CLUSTER, span=0.02, ids=(0, 1)),
    "check for late waiters": _focus("by_result", **_PLAIN, span=0.02),
    "let holds run out": _focus("item", **{**_PLAIN, "is_aged": True}, span=6.0, ids=(0, 1)),
    "count lost marks as changes": _focus("item", faults=["lose marks"] * 3, **_PLAIN, span=0.02),
    "drop everything at a gap": _focus("item", faults=["lose inboxes"] * 3, **_PLAIN, span=0.02),
    "judge the host tier by the inbox": _focus("item", processes=[{**_HOLDER, "host_memory": "2MB"}] * 2),
    "hear the broadcast before a fill": _focus("profile", **_PLAIN, span=0.1, ids=(0, 1)),
    "put open changes in a new filter": _focus("user", **_AHEAD, faults=["flush"], span=0.1),
    "mark after the delete": _focus("item", **_CLUSTER, span=0.02),
    "tell again until acknowledged": _focus("item", faults=["cut"], **_PLAIN, span=0.02),
    "end the epoch with the directory": _focus("item", faults=["lose directory"], **_PLAIN, span=0.02),
    "refuse holds while a change is open": _focus("item", **_AHEAD, span=0.02),
    "mark when a change closes": _focus("by_result", **_AHEAD, span=0.02),
    "mark when a change runs out": _focus("by_result", faults=["die", "dawdle"], **{**_AHEAD, "is_aged": True}),
    "make up for a lost change": _focus("item", faults=["dawdle"], **{**_AHEAD, "is_aged": True}),
}


@contextlib.contextmanager
def without(rule):
    """Take out a rule of `IN_PYTHON`."""
    with contextlib.ExitStack() as patches:
        for replacement in IN_PYTHON.get(rule, ()):
            patches.enter_context(patch.object(*replacement))
        yield
