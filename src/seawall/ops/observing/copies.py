"""What one process knows of a name. `explain` asks every process for it, with a notice in the log."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import msgspec

from seawall.core.entry import Entry
from seawall.core.names import INTERNAL, parse
from seawall.core.steps import Steps
from seawall.core.values import NONE
from seawall.ops.store import RedisStore
from seawall.runtime.nodes import pack

if TYPE_CHECKING:
    from seawall.ops.watcher import Watcher

MOST_NEEDS = 200


class Copy(msgspec.Struct):
    """One tier's entry for a name. It never holds the value."""

    tier: Literal["local", "host", "redis"]
    process: str
    loaded: float
    expires: float
    stale_until: float
    load_seconds: float
    size: int
    hits: int
    is_none: bool
    provisional: bool
    needs: list[str]
    voided_by: list[str] = []
    """Names whose stamps no longer stand. Redis keeps such an entry, but nobody is served it."""


class Question(msgspec.Struct):
    token: str
    name: str
    keys: list[str]  # of the variants that Redis has


class Answer(msgspec.Struct):
    process: str
    copies: list[Copy]
    function: str
    ttl: float | None  # as the code declares it; 0 if a function of the result gives it
    notes: list[str]


def copy_of(entry: Entry, tier: Literal["local", "host", "redis"], process: str, offset: float, hits: int = 0) -> Copy:
    expires, is_local = entry.expires + offset, tier == "local"
    return Copy(
        tier,
        process,
        expires - entry.life,
        expires,
        expires + entry.grace,
        entry.cost,
        entry.size if is_local else len(entry.payload),
        hits,
        entry.payload == NONE if entry.payload else entry.value is None and entry.copy is None,
        entry.provisional,
        list(entry.needs)[:MOST_NEEDS],
    )


def look(watcher: Watcher, question: Question) -> Answer:
    engine, label, name = watcher.engine, watcher.reporter.label, question.name
    offset = engine.reader.clock_offset
    with engine.lock:
        entries = watcher.wiring.local.named(name)
        copies = [copy_of(entry, "local", label, offset, watcher.hits.total(entry)) for entry in entries]
    if (peek := getattr(engine.host, "peek", None)) is not None:
        shared = filter(None, map(peek, {*question.keys, *(entry.key for entry in entries)}))
        copies += [copy_of(entry, "host", label.rpartition(" on ")[2], offset) for entry in shared]
    templates = [function.name[1:] for function in list(watcher.wiring.functions)]
    function = entries[0].function.name[1:] if entries else function_of(name, templates)
    notes = [note for tuner in watcher.tuners.values() for note in tuner.explain(function, name)]
    if override := watcher.switches.override:
        notes.append(f"SEAWALL_MODE={override} overrides its mode in {label}.")
    live = [copy for copy in copies if copy.stale_until > watcher.time()]
    return Answer(label, live, function, watcher.ttls.get(INTERNAL + function), notes)


def answer(watcher: Watcher, questions: Sequence[str]) -> Steps[None]:
    if isinstance(store := watcher.store, RedisStore) and watcher.wiring.functions:
        for question in (msgspec.json.decode(text, type=Question) for text in questions):
            if not question.token.startswith(store.id):
                key = store.key(f"answers:{question.token}")
                data = msgspec.json.encode(look(watcher, question))
                yield from store.send(pack(("RPUSH", key, data)), pack(("EXPIRE", key, 10)))


def function_of(name: str, templates: Iterable[str]) -> str:
    """The template that the name fits best, or ""."""
    fitting = []
    for template in templates:
        if not template.startswith(INTERNAL) and (literals := _literals(template)) and _fits(name, literals):
            fitting.append((len("".join(literals)), template))
    return max(fitting, default=(0, ""))[1]


def _literals(template: str) -> list[str]:
    try:
        return parse(template)[0]
    except ValueError:  # it was shortened, or is no template
        return []


def _fits(name: str, literals: list[str]) -> bool:
    # Atomic groups, so that a name cannot make the match take long.
    middle = "".join(f"(?>.*?{re.escape(literal)})" for literal in literals[1:-1])
    end = f".*{re.escape(literals[-1])}" if len(literals) > 1 else ""
    return re.fullmatch(re.escape(literals[0]) + middle + end, name, re.DOTALL) is not None
