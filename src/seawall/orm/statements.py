"""What kind of statement a text is, and its plan. Each text is parsed once."""

from __future__ import annotations

import re
from enum import Enum, auto
from itertools import pairwise

from seawall.orm import reads, writes
from seawall.orm.reads import Read
from seawall.orm.schema import Schema
from seawall.orm.tokens import Unclear, tokenize, walk
from seawall.orm.writes import Sweep, Write

_REMEMBERED = 8_000_000  # bytes, roughly
_SURELY_SELECT = re.compile(r"[\s(]*select\b", re.IGNORECASE)
_OPENING = re.compile(r"(?:[\s(]|--[^\n]*|/\*(?!M?!).*?\*/)*+(\w+)", re.DOTALL)


class Control(Enum):
    """A statement that neither reads nor writes rows in a way that can be followed."""

    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    QUIET = auto()  # changes no row
    MAY_COMMIT = auto()  # the same, but MySQL commits before it
    LOCK = auto()  # the same, and on MySQL a BEGIN would undo it
    RELEASE = auto()  # changes no row, but SQLite commits if nothing encloses the savepoint
    ALTER = auto()  # changes the schema
    CALL = auto()
    UNKNOWN = auto()


_DATA = frozenset({"select", "with", "values", "table", "insert", "update", "delete", "replace", "merge"})
_CONTROLS = {
    "release": Control.RELEASE,
    "call": Control.CALL,
    "lock": Control.LOCK,
    **dict.fromkeys(["begin", "start"], Control.BEGIN),
    **dict.fromkeys(["commit", "end"], Control.COMMIT),
    **dict.fromkeys(["rollback", "abort"], Control.ROLLBACK),
    **dict.fromkeys(["savepoint", "set", "reset", "show", "describe", "desc", "pragma"], Control.QUIET),
    **dict.fromkeys(["vacuum", "reindex", "checkpoint", "discard", "deallocate", "prepare", "xa"], Control.QUIET),
    **dict.fromkeys(["listen", "unlisten", "notify", "explain", "use"], Control.QUIET),
    **dict.fromkeys(["unlock", "analyze", "optimize", "check", "flush"], Control.MAY_COMMIT),
    **dict.fromkeys(["create", "alter", "drop", "rename", "attach", "detach", "do"], Control.ALTER),
}


def is_select(sql: str) -> bool:
    """A quick look, whose no may be wrong."""
    return ";" not in sql and (sql.startswith("SELECT ") or _SURELY_SELECT.match(sql) is not None)


def verb_of(sql: str) -> str:
    opening = _OPENING.match(sql)
    return opening[1].lower() if opening else ""


def chains(sql: str) -> bool:
    """Whether this COMMIT or ROLLBACK begins the next transaction."""
    return re.search(r"(?i)\band\s+chain\b", sql) is not None


def is_script(sql: str) -> bool:
    """Whether it may be several statements."""
    return ";" in sql.rstrip("; \t\r\n")


def may_steer(script: str) -> bool:
    """Whether one of its statements may begin or end a transaction."""
    return re.search(r"(?i)\b(begin|start|commit|end|rollback)\b", script) is not None


def control(sql: str) -> Control | None:
    """None for a statement that needs a plan. This needs no schema, so it works in a failed transaction too."""
    verb = verb_of(sql)
    if verb in _DATA:
        return None
    kind, words = _CONTROLS.get(verb, Control.UNKNOWN), re.findall(r"\w+", sql[:2000].lower())
    if is_script(sql) and kind is not Control.ALTER:
        return Control.ALTER
    if verb == "xa" and words[1:2] in (["commit"], ["rollback"]):
        return _CONTROLS[words[1]]
    if (kind is Control.ROLLBACK and "to" in words) or (verb == "start" and "transaction" not in words):
        return Control.QUIET
    runs_another = verb in ("explain", "analyze", "set") and ("analyze" in words or "statement" in words)
    if runs_another and {"insert", "update", "delete", "replace", "merge", "execute"} & set(words):
        return Control.UNKNOWN
    if verb == "set" and "select" in words:  # MySQL's SET @x = (SELECT ...), and MariaDB's SET STATEMENT ... FOR
        return Control.UNKNOWN if "isolation" in sql.lower() else None
    return Control.MAY_COMMIT if verb == "set" and "autocommit" in words else kind


class Plans:
    def __init__(self, schema: Schema, dialect: str) -> None:
        self.schema = schema
        self._dialect = dialect
        self._plans: dict[tuple[str, str], Read | Write | Control] = {}
        self._size = 0
        self._writers = [name for name, may_write in schema.routines.items() if may_write]

    def only_reads(self, sql: str) -> bool:
        """A quick look that spares the parser the queries of no loader. False may be wrong."""
        if not is_select(sql):
            return False
        return not self._writers or not any(map(sql.lower().__contains__, self._writers))

    def get(self, sql: str, style: str) -> Read | Write | Control:
        plan = self._plans.get((sql, style))
        if plan is None:
            plan = control(sql) or self._parse(sql, style)
            if self._size > _REMEMBERED:
                self._plans, self._size = {}, 0
            self._plans[sql, style] = plan
            self._size += len(sql) + 100 * sql.count(",")  # a plan keeps an object for each value
        return plan

    def _parse(self, sql: str, style: str) -> Read | Write | Control:
        try:
            tokens = tokenize(sql.rstrip("; \t\r\n"), self._dialect, style)
        except Unclear:
            return reads.UNCLEAR if self.only_reads(sql) else Control.UNKNOWN
        if any(token.word == ";" for token in tokens):
            return Control.ALTER
        flat = list(walk(tokens))
        if self._writers and any(a.name in self._writers and b.word == "(" for a, b in pairwise(flat)):
            return Sweep()
        if tokens[0].word == "set":
            return reads.UNCLEAR
        if tokens[0].word in ("select", "values", "table") or (
            tokens[0].word in ("with", "(") and not any(writes.is_verb(flat, index) for index in range(len(flat)))
        ):
            return reads.plan(tokens, self.schema)
        return writes.plan(sql, tokens, self.schema)
