"""Whether a load's key accounts for what its loader read of the caller's request.

An input is a path, such as `("request", ".args", "['q']")`. The key accounts for it if a `vary` function reads the same
path or one that leads to it, or if the key has its value. The user's id stands for all that is read of that user.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from seawall.ext import Load, Process
from seawall.ext.toolkit import ABSENT, digest

Path = tuple[str, ...]

USER = "current_user"
_USER_IDS = {(USER, ".id"), (USER, ".get_id")}
_USER_FIELD = re.compile(r"user|uid|viewer|account", re.IGNORECASE)
_FIXES = {
    USER: 'vary={"user": lambda: current_user.get_id()}',
    "get_locale()": 'vary={"language": lambda: str(get_locale())}',
    "get_timezone()": 'vary={"zone": lambda: str(get_timezone())}',
}

watches: dict[Load, Watch] = {}  # the running loads that began in a Flask context

# While it is set, reads are put in this list and do not count against the load.
recording: ContextVar[list[tuple[Path, Any]] | None] = ContextVar("seawall flask reads", default=None)


@contextmanager
def recorded() -> Iterator[list[tuple[Path, Any]]]:
    reads: list[tuple[Path, Any]] = []
    token = recording.set(reads)
    try:
        yield reads
    finally:
        recording.reset(token)


class Watch:
    """One load that began in a Flask context. The hooks tell it what its loader reads."""

    def __init__(self, process: Process, load: Load, user_ids: Callable[[], list[object]]) -> None:
        self._process, self._load, self._user_ids = process, load, user_ids
        self._is_named = load.function == "get_or_load"
        self.allowed: set[Path] = set()
        self.given_to_templates: dict[str, tuple[Any, list[tuple[Path, Any]]]] = {}
        """By name: a value from a context processor, and what that processor read."""

    def note(self, path: Path, value: Any = ABSENT) -> None:
        if (reads := recording.get()) is not None:
            reads.append((path, value))
        elif self._load.is_shared and not _is_within(path, self.allowed):
            with recorded():
                is_accounted_for = _is_within(path, self._varied) or self._is_in_key(path, value)
            if not is_accounted_for:
                fix = _FIXES.get(path[0], "a function that reads it in vary=")
                self._load.do_not_share(
                    f"Its loader reads {_spelt(path)}, which differs between callers and is not in its key. Pass what "
                    f"it needs as an argument, or give the Cache {fix}. If the result does not depend on it, read it "
                    "`with untracked():`."
                )

    @functools.cached_property
    def _varied(self) -> set[Path]:
        with recorded() as reads:
            self._load.request.spec.vary.read()
        paths = {path for path, _ in reads}
        return paths | {(USER,)} if paths & _USER_IDS else paths

    def _is_in_key(self, path: Path, value: Any) -> bool:
        """An equal value in the key may be a coincidence, as when users look at their own profiles.

        So the first call in which it is not there voids all that was stored on that evidence, and ends the trust.
        """
        load = self._load
        subject = USER if path[0] == USER else _spelt(path)
        # All calls to `get_or_load` are one function, so they are told apart by their loaders.
        code = getattr(load.request.arguments[1], "__code__", None) if self._is_named else None
        loader = code and (code.co_qualname, code.co_firstlineno)
        evidence = "flask:" + digest(repr((load.function, loader, subject)), 12)
        doubted = self._process.state(Watch, lambda _: set[str]())
        if evidence in doubted:
            return False
        if path[0] == USER and any(self._key_has(each, _USER_FIELD) for each in self._user_ids()):
            self.allowed.add((USER,))
        elif self._key_has(value, re.compile(re.escape(path[-1].strip(".[]'")), re.IGNORECASE)):
            self.allowed.add(path)
        else:
            doubted.add(evidence)
            self._process.queue_invalidation([evidence])
            return False
        load.depend_on(evidence)
        return True

    def _key_has(self, value: Any, field_name: re.Pattern[str]) -> bool:
        """Numbers and None are often equal by chance, so they count only in a field that is named for them."""
        if isinstance(value, bool) or not isinstance(value, str | int | UUID | None):
            return False
        text, request = str(value), self._load.request
        if self._is_named:
            return bool(text and re.search(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", request.plain_name))
        is_common = value is None or not text or text.isdigit()
        return any(
            str(given) == text and (not is_common or field_name.search(field))
            for field, given in request.key_fields
            if self._load.items is None or not any(given is item for item in self._load.items)
        )


def _spelt(path: Path) -> str:
    """Without the item, which a client may have chosen."""
    return "".join(part for part in path if not part.startswith("["))


def _is_within(path: Path, paths: set[Path]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))
