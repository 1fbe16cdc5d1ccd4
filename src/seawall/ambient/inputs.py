"""Whether a load's key accounts for what its loader read of the caller's request.

An input is a path, such as `("request", ".args", "['q']")`. The key accounts for it if a `vary` function reads the same
path or one that leads to it. Reading the user's id there stands for all that is read of that user.

An equal value in the key proves nothing: users may view their own profiles, and the hits of others run no loader.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from seawall.ext import Load

Path = tuple[str, ...]

USER = "current_user"
_USER_IDS = {(USER, ".id"), (USER, ".get_id")}
_FIXES = {
    USER: 'To cache it per user, give the Cache vary={"user": lambda: current_user.get_id()}',
    "get_locale()": 'To cache it per language, give the Cache vary={"language": lambda: str(get_locale())}',
    "get_timezone()": 'To cache it per time zone, give the Cache vary={"zone": lambda: str(get_timezone())}',
}

watches: dict[Load, Watch] = {}  # the running loads that began in a Flask context

# While it is set, reads are put in this list and do not count against the load.
recording: ContextVar[list[Path] | None] = ContextVar("seawall flask reads", default=None)


@contextmanager
def recorded() -> Iterator[list[Path]]:
    reads: list[Path] = []
    token = recording.set(reads)
    try:
        yield reads
    finally:
        recording.reset(token)


class Watch:
    """One load that began in a Flask context. The hooks tell it what its loader reads."""

    def __init__(self, load: Load, harmless: set[Path]) -> None:
        self._load, self._harmless = load, harmless
        self.given_to_templates: dict[str, tuple[Any, list[Path]]] = {}
        """By name: a value from a context processor, and what that processor read."""

    def note(self, path: Path) -> None:
        if (reads := recording.get()) is not None:
            reads.append(path)
        elif self._load.is_shared and not _is_within(path, self._harmless) and not _is_within(path, self._varied):
            fix = _FIXES.get(path[0], "To cache it, give the Cache a function that reads the same in vary=")
            self._load.do_not_share(
                f"Its loader reads {_spelt(path)}, which differs between callers. {fix}. Or let the loader use an "
                "argument instead. If the result does not depend on it, read it `with untracked():`."
            )

    @functools.cached_property
    def _varied(self) -> set[Path]:
        with recorded() as reads:
            self._load.request.spec.vary.read()
        paths = set(reads)
        return paths | {(USER,)} if paths & _USER_IDS else paths


def _spelt(path: Path) -> str:
    """Without the item, which a client may have chosen."""
    return "".join(part for part in path if not part.startswith("["))


def _is_within(path: Path, paths: set[Path]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))
