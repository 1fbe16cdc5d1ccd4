"""What the code has asked of a cache's operations. It outlasts a fork or a close, unlike the state that acts on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from seawall.core.calls import Call
from seawall.core.engine import Settings
from seawall.core.entry import Entry
from seawall.core.steps import Steps, at_once

if TYPE_CHECKING:
    from seawall.ops.observing.reports import Progress
    from seawall.ops.watcher import Watcher


class Observer(Protocol):
    """A tracing or metrics library."""

    def loading(self, call: Call) -> AbstractContextManager[object]:
        """Entered around each call of a loader."""

    def invalidated(self, names: int, seconds: float | None) -> None: ...


class Tuner:
    """One self-tuning feature, in one process. Each overrides what it needs."""

    progress: Progress | None = None

    def called(self, call: Call) -> None:
        """A call that the index did not answer has ended."""

    def mark(self, call: Call) -> bytes | None:
        """What `hit` should be told about the local entry that this call is about to hit."""
        return None

    def hit(self, entry: Entry, hits: int, mark: bytes | None) -> None:
        """A local entry has had more hits. Called under the lock."""

    def life(self, call: Call, payload: bytes, life: float) -> float:
        return life

    def chore(self) -> Steps[None]:
        return at_once(None)

    def farewell(self) -> Steps[None]:
        return at_once(None)

    def explain(self, function: str, name: str) -> list[str]:
        return []


@dataclass(slots=True)
class Plans:
    slow_load: float = 1.0
    observer: Observer | None = None
    # By feature and function, so that asking again replaces what was asked before.
    tuners: dict[tuple[str, str], Callable[[Watcher], Tuner]] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings) -> Plans:
        plans: Plans = settings.extras.setdefault(cls, cls())
        return plans
