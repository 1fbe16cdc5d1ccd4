"""The rules of the coherence protocol, and how to take each one out, to show that the checks notice."""

import contextlib
from unittest.mock import patch

from seawall.core import fills, hits, invalidation
from seawall.core.frames import Frame
from seawall.core.steps import at_once
from seawall.tiers.redis import RedisTier

_install, _inherit, _announce = hits.install, Frame.inherit, RedisTier.announce


def _first_announce_alone(tier, names, bell):
    """The writer waits for its first announcement, and makes none after the delete."""
    tickets = []

    def first_announce(names):
        tickets.append((yield from RedisTier.second_announce(tier, names, bell)))

    twin = object.__new__(RedisTier)
    vars(twin).update(vars(tier), first_announce=first_announce, second_announce=lambda *_: at_once(tickets[0]))
    return _announce(twin, names, bell)


def _install_unchecked(call, entry, born, *rest, **options):
    return _install(call, entry, call.engine.ledger.tick, *rest, **options)


def _inherit_names_alone(frame, entry):
    """The outer value still depends on the inner one, but takes fresh stamps for it."""
    needs = dict(frame.needs)
    _inherit(frame, entry)
    frame.needs = needs
    frame.late.update(entry.names())


RULES = {
    "first announce": (RedisTier, "first_announce", lambda *_: at_once(None)),
    "second announce": (RedisTier, "announce", _first_announce_alone),
    "wait for acks": (invalidation, "wait_for_readers", lambda *_: at_once(None)),
    "check before fill": (fills, "may_fill", lambda flight: True),
    "check before install": (hits, "install", _install_unchecked),
    "inherit stamps": (Frame, "inherit", _inherit_names_alone),
}

# Any schedule may show what a rule is for, but few do. These show it sooner.
FOCUS = {
    "first announce": {"topology": "cluster", "reads": ["by_result"], "faults": [], "ids": (0,)},
    "check before fill": {"reads": ["by_result"], "faults": [], "ids": (0,)},
    "inherit stamps": {"topology": "cluster", "reads": ["page"], "faults": [], "ids": (0,)},
}


def without(rule):
    return patch.object(*RULES[rule]) if rule else contextlib.nullcontext()
