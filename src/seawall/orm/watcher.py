"""What ties one database to one cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seawall.core.errors import ConfigError
from seawall.core.scope import current
from seawall.orm.guards import checked_guards
from seawall.orm.knowledge import Knowledge
from seawall.orm.settings import Usual
from seawall.outbox.relay import Opener, Relay

if TYPE_CHECKING:
    from seawall.cache import Cache
    from seawall.wiring import Wiring

_WATCHING = "watches a database"


def read_unwatched(advice: str) -> None:
    """A statement is about to run on a connection whose commits would not invalidate the running load's value.

    A cache that watches no database at all goes by its lifetimes and its explicit invalidations, and is left alone.
    """
    frame = None if (here := current.get()) is None else here.dependent()
    if frame is not None and _WATCHING in frame.engine.settings.extras:
        frame.do_not_share(f"{advice} If its rows may be as old as the ttl, read them `with untracked():`.")


@dataclass(frozen=True, slots=True)
class Options:
    wait: bool
    outbox: bool
    relay: bool
    guards: dict[str, str]

    @classmethod
    def of(cls, wait: bool, outbox: bool, relay: bool | None, guards: Mapping[str, str] | None) -> Options:
        relay = outbox if relay is None else relay
        for option, value in ("wait", wait), ("outbox", outbox), ("relay", relay):
            if not isinstance(value, bool):
                raise ConfigError(f"{option}={value!r} must be True or False.")
        return cls(wait, outbox, relay, checked_guards(guards))


class Watcher:
    def __init__(self, cache: Cache, opener: Opener, options: Options) -> None:
        self.cache = cache
        self.options = options
        self.usual = Usual()
        self._opener = opener
        self._relayed: Wiring | None = None

    def activate(self) -> None:
        """From now on the relay, if there is one, runs in each process that uses the cache or the database."""
        settings = self.cache._holder.settings
        settings.extras[_WATCHING] = True
        if self.options.relay:
            settings.starters.append(self._start_relay)
            if (wiring := self.cache._holder.live())._keeper is not None:
                self._start_relay(wiring)

    def knowledge(self) -> Knowledge:
        wiring = self.cache._holder.live()
        if self.options.relay and self._relayed is not wiring:
            self._start_relay(wiring)
        return self._known(wiring)

    def _known(self, wiring: Wiring) -> Knowledge:
        return wiring.part(self, lambda _: Knowledge(wiring, self.options.guards))

    def _start_relay(self, wiring: Wiring) -> None:
        with wiring.engine.lock:
            if self._relayed is wiring or not self.options.relay:
                return
            self._relayed = wiring
        wiring.spawn(Relay(self._known(wiring), self._opener).job(), "relay")
