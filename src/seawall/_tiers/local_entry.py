"""What the local tier keeps about an entry, and about a function. Only `_tiers` assigns their fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from seawall._base.counts import Counts
from seawall._codec.entry import Entry


class FunctionIndex:
    """One function's local entries by the values of their arguments, so that a local hit need not build a name."""

    __slots__ = ("counts", "entries", "name", "size")

    def __init__(self, name: str, counts: Counts) -> None:
        self.name = name
        self.counts = counts
        self.entries: dict[Any, LocalEntry] = {}
        self.size = 0  # of all the function's local entries, in bytes


class _Hit:
    """What the local hit reads. In a class of their own these lie side by side, and cost fewer CPU cache misses."""

    __slots__ = ("copy", "gate", "hits", "types", "until", "value")


class LocalEntry(_Hit):
    __slots__ = (
        "alias",
        "due",
        "entry",
        "held_until",
        "index",
        "key",
        "place",
        "position",
        "size",
        "spent",
        "verified",
    )

    alias: Any  # its key in the index
    value: Any  # set at its first hit, with `copy`; until then there is only the entry's payload
    copy: Callable[[], Any] | None  # None if callers can share the value

    def __init__(
        self, index: FunctionIndex, key: str, entry: Entry, due: float, verified: float, position: int, gate: Any
    ) -> None:
        self.index = index
        self.key = key
        self.entry = entry
        self.due = due  # from then on, callers try to refresh it
        self.held_until = 0.0  # until then, the process is told when one of its names is invalidated
        self.until = 0.0  # the lesser of those two, for the fast paths; 0 once it has left the tier
        self.position = position  # no name of it was marked between its read and this position
        self.verified = verified  # when it was last known to be current, apart from the reader lease
        self.gate = gate  # the reader's
        self.types: Any = None  # that the arguments must have, once it is in the index
        self.size = 0
        self.hits = 0  # the one field that others write: a hit adds 1, and takes no lock
        self.spent = 0  # hits that the eviction policy has already credited
        self.place = -1  # in the list of entries whose hits are collected
