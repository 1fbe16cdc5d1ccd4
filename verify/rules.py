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


def _claim_of_no_age(*arguments, claim=RedisBackend.claim):
    found = yield from claim(*arguments)
    found.busy_since = _FAR
    return found


def _read_as_if_unmarked(backend, key, question, since):
    return (yield from backend.read((key,), ()))[0], since


def _is_clear_of_known_marks(hold, names, since):
    return all(hold.marks.get(name, 0) <= since for name in names)


# What to replace in Python, and with what.
IN_PYTHON = {
    "mark before the delete": [(RedisBackend, "mark", _mark_changes_alone)],
    "wait for holders": [(Confirmation, "wait", lambda *_: at_once(True))],
    "trust only under a lease": [(Reader, "is_trusted", lambda reader: reader.holds and reader.inbox > 0)],
    "hold before keeping": [(hits, "keep_locally", _keep_as_if_held)],
    "ask the directory before a fill": [(load, "may_fill", lambda flight, hold: not flight.is_outdated())],
    "ask the directory before keeping": [(hits, "keep_locally", _keep_past_all_marks)],
    "ask the ledger before keeping": [(module, "keep_locally", _keep_past_all_notices) for module in (load, hits)],
    "inherit stamps": [(LoadContext, "inherit", _inherit_names_alone)],
    "distrust an overtaken claim": [(load, "is_claim_overtaken", lambda *_: False)],
    "check for late waiters": [(Flight, "is_good_for", lambda flight, arrival: not flight.is_outdated())],
    "hand over only to earlier callers": [(RedisBackend, "claim", _claim_of_no_age)],
    "ask the marks of a validated entry": [(RedisBackend, "read_unless_marked", _read_as_if_unmarked)],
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
        "local position = mark(#KEYS == HOME_KEYS + ARGV[5] and string.byte(names[1]) > 1 and {} or names, now)",
    ),
    "broadcast before the delete": ("if #guarded > 0 then", "if false then"),
    "tell again until acknowledged": (" or may_still_serve(record, at, now)", ""),
    "end the epoch with the directory": ("if not lists[1] then return nil end", ""),
    "refuse holds while a change is open": ("= {i, -1}", "= {i, 0}"),
    "mark when a change closes": ("return {fields[1], mark(names, ", "return {fields[1], mark({}, "),
    "mark when a change runs out": ("'') end\n  return mark(names, ", "'') end\n  return mark({}, "),
    "make up for a lost change": ("then is_covered = 0 else", "then else"),
}
RULES = [*IN_PYTHON, *IN_LUA]


def _focus(read, *, tiers=("1MB", 0), **plan):
    process = {"blocking": False, "local_memory": tiers[0], "host_memory": tiers[1], "outage_ttl": 0}
    plain = {"topology": "single", "ids": (0,), "faults": [], "span": 0.1, "ahead": 0, "is_aged": False, "slow": []}
    return {**plain, "processes": [process] * 2, "reads": [read], **plan}


# Any schedule may show what a rule is for, but few do. These show it sooner.
FOCUS = {
    "mark before the delete": _focus("by_result", topology="cluster", slow=["load", "delete"]),
    "wait for holders": _focus("item"),
    "trust only under a lease": _focus("item", faults=["pause", "cut"]),
    "hold before keeping": _focus("item"),
    "ask the directory before a fill": _focus("by_result", slow=["load"]),
    "ask the directory before keeping": _focus("item"),
    "ask the ledger before keeping": _focus("tagged", slow=["read"], ids=(0, 1)),
    "inherit stamps": _focus("page", reads=["page", "item"], slow=["notice"], span=0.02, ids=(0, 1)),
    "distrust an overtaken claim": _focus("tagged", topology="cluster", slow=["claim", "hold"], ids=(0, 1)),
    "check for late waiters": _focus("by_result", tiers=(0, 0), slow=["load"]),
    "hand over only to earlier callers": _focus("by_result", tiers=(0, 0), slow=["load"]),
    "ask the marks of a validated entry": _focus("tagged", tiers=(0, 0)),
    "let holds run out": _focus("item", is_aged=True, span=6.0, ids=(0, 1)),
    "count lost marks as changes": _focus("by_result", faults=["lose marks"] * 3, slow=["load"]),
    "drop everything at a gap": _focus("item", faults=["pause"] * 2 + ["lose inboxes"] * 3, span=0.5),
    "judge the host tier by the inbox": _focus("item", tiers=(0, "2MB")),
    "hear the broadcast before a fill": _focus("profile", slow=["notice"], span=0.02, ids=(0, 1)),
    "put open changes in a new filter": _focus("user", ahead=1, faults=["die", "clear", "dawdle"]),
    "mark after the delete": _focus("item", topology="cluster", slow=["mark"], span=0.3, ids=(0, 1)),
    "broadcast before the delete": _focus("profile", topology="cluster", slow=["delete"], ids=(0, 1)),
    "tell again until acknowledged": _focus("item", slow=["notice"], span=0.02),
    "end the epoch with the directory": _focus("item", faults=["lose directory"]),
    "refuse holds while a change is open": _focus("item", ahead=1),
    "mark when a change closes": _focus("by_result", ahead=1, slow=["load"]),
    "mark when a change runs out": _focus("by_result", ahead=1, is_aged=True, faults=["die", "dawdle"]),
    "make up for a lost change": _focus("item", ahead=1, is_aged=True, faults=["dawdle"], span=2.0),
}


@contextlib.contextmanager
def without(rule):
    """Take out a rule of `IN_PYTHON`."""
    with contextlib.ExitStack() as patches:
        for replacement in IN_PYTHON.get(rule, ()):
            patches.enter_context(patch.object(*replacement))
        yield
