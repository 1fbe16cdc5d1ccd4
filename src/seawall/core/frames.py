"""A running load, and all that its result will depend on."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from seawall.core.entry import UNSTAMPED, Entry
from seawall.core.steps import Signal

if TYPE_CHECKING:
    from seawall.core.calls import Call, Function
    from seawall.core.engine import Engine


class Frame:
    """One running load, and all that its result will depend on."""

    __slots__ = (
        "born",
        "call",
        "ended",
        "engine",
        "expires",
        "function",
        "has_permit",
        "horizon",
        "is_batch",
        "items",
        "keys",
        "late",
        "lent",
        "needs",
        "own",
        "parent",
        "provisional",
        "spoiled",
        "started",
        "unvaried",
        "verified",
    )

    def __init__(self, engine: Engine, parent: Frame | None, keys: frozenset[str]) -> None:
        self.engine = engine
        self.parent = parent
        self.keys = keys  # of the entries being loaded
        self.function: Function | None = None  # set as its loader is called
        self.call: Call | None = None  # likewise
        self.unvaried: dict[str, object] = {}  # the contexts that its key leaves out, as they were when it began
        self.is_batch = False
        self.items: Collection[Any] = ()  # what a batch was asked for
        self.own: dict[Any, list[str]] | None = None  # in a batch: for each item, names that only its value depends on
        self.born = engine.ledger.tick
        self.started = engine.now()
        self.ended = 0.0
        self.needs: dict[str, bytes] = {}  # stamps inherited from inner values
        self.late: set[str] = set()  # names learnt without a stamp; these need a look at the log before the fill
        self.expires = math.inf  # the first expiry of an inner value
        self.verified = math.inf  # the oldest inner value that was served without a lease
        self.horizon = 0.0  # inner values that expire by then are refreshed, as they would cap this one
        self.provisional = False
        self.spoiled = False  # it used something that must not be kept
        self.has_permit: bool = parent is not None and parent.has_permit
        self.lent: tuple[Signal, ...] = () if parent is None else parent.lent  # of its flight and those around it

    @property
    def context(self) -> dict[str, Any]:
        """The contexts in its key, by their names in `vary`."""
        call = self.call
        return {} if call is None else dict(zip(call.recipe.vary.names, call.context, strict=True))

    @property
    def keyed(self) -> list[Any]:
        """All the values in its key: those of its contexts, and of its template's fields."""
        call = self.call
        return [] if call is None else [*call.context, *call.recipe.template.values(call.arguments)]

    def do_not_share(self, reason: str = "") -> None:
        """Give the result to its own caller alone. A reason is logged once for each function."""
        self.spoiled = True
        if reason and (call := self.call) is not None:
            message = f"The value of {call.name!r} is not cached. {reason}"
            self.engine.warn_once(f"{call.function.name} {reason}", message)

    def may_lend(self) -> bool:
        return self.has_permit or any(signal.fired for signal in self.lent)

    def inherit(self, entry: Entry) -> None:
        """Depend on an inner value, under the stamps that it was validated with."""
        self.need([(entry.name, entry.stamp), *entry.needs.items()])
        self.expires = min(self.expires, entry.expires)
        self.provisional |= entry.provisional

    def need(self, stamps: Iterable[tuple[str, bytes]]) -> None:
        for name, stamp in stamps:
            if self.needs.setdefault(name, stamp) != stamp:
                self.needs[name] = UNSTAMPED  # at most one of the two is current

    def names(self) -> list[str]:
        return [*self.needs, *self.late]

    def absorb(self, inner: Frame) -> None:
        """Depend on all that an inner load read, when that load left no entry to inherit from."""
        self.need(inner.needs.items())
        self.late |= inner.late
        self.born = min(self.born, inner.born)
        self.expires = min(self.expires, inner.expires)
        self.verified = min(self.verified, inner.verified)
        self.provisional |= inner.provisional
        self.spoiled |= inner.spoiled

    def lineage(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            if not frame.ended:
                yield frame
            frame = frame.parent
