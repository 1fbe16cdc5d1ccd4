"""The rules of the coherence protocol, and how to take each one out, to show that the checks notice."""

import contextlib
from unittest.mock import patch

from seawall._base.steps import at_once
from seawall._core import hits, invalidation, load
from seawall._core.ledger import Moment
from seawall._core.load_context import LoadContext
from seawall._redis.backend import RedisBackend

_keep_locally, _inherit, _announce = load.keep_locally, LoadContext.inherit, RedisBackend.announce


def _first_announce_alone(tier, names, topic):
    """The writer waits for its first announcement, and makes none after the delete."""
    tickets = []

    def first_announce(names):
        tickets.append((yield from RedisBackend.second_announce(tier, names, topic)))

    twin = object.__new__(RedisBackend)
    vars(twin).update(vars(tier), first_announce=first_announce, second_announce=lambda *_: at_once(tickets[0]))
    return _announce(twin, names, topic)


def _keep_unchecked(call, entry, born, *rest, **options):
    return _keep_locally(call, entry, Moment(call.engine.ledger), *rest, **options)


def _inherit_names_alone(outer, entry, *rest):
    """The outer value still depends on the inner one, but takes fresh stamps for it."""
    needs = dict(outer.needs)
    _inherit(outer, entry, *rest)
    outer.needs = needs
    outer.depend_on_valid(entry.names())


RULES = {
    "first announce": [(RedisBackend, "first_announce", lambda *_: at_once(None))],
    "second announce": [(RedisBackend, "announce", _first_announce_alone)],
    "wait for acks": [(invalidation, "wait_for_readers", lambda *_: at_once(None))],
    "check before fill": [(load, "may_fill", lambda flight: True)],
    "check before install": [(module, "keep_locally", _keep_unchecked) for module in (load, hits)],
    "inherit stamps": [(LoadContext, "inherit", _inherit_names_alone)],
}

# Any schedule may show what a rule is for, but few do. These show it sooner.
FOCUS = {
    "first announce": {"topology": "cluster", "reads": ["by_result"], "faults": [], "ids": (0,)},
    "check before fill": {"reads": ["by_result"], "faults": [], "ids": (0,)},
    "inherit stamps": {"topology": "cluster", "reads": ["page"], "faults": [], "ids": (0,)},
}


@contextlib.contextmanager
def without(rule):
    with contextlib.ExitStack() as patches:
        for replacement in RULES[rule] if rule else ():
            patches.enter_context(patch.object(*replacement))
        yield
