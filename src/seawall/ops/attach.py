"""Where operations join a process's wiring."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from seawall.ops.watcher import Watcher

if TYPE_CHECKING:
    from seawall.wiring import Holder, Wiring


def attach(wiring: Wiring) -> None:
    """Called once for each new wiring. It must do no I/O."""
    watcher = wiring.engine.watcher = Watcher(wiring)
    wiring.engine.reader.listeners.append(watcher.listen)
    wiring.on_function.append(watcher.adopt)
    wiring.chores.append(watcher.chore)
    wiring.farewells.append(watcher.farewell)


def watcher_of(holder: Holder) -> Watcher:
    return cast(Watcher, holder.live().engine.watcher)
