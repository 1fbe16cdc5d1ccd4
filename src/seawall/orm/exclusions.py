"""The tables that the user has taken out of tracking. Their writes invalidate nothing, so no read is stored."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from seawall.errors import ConfigError
from seawall.ext import Load
from seawall.ext.toolkit import text_list
from seawall.orm.catalog import Catalog
from seawall.orm.reads import Read
from seawall.orm.schema import ANY_WRITE
from seawall.orm.writes import Sweep

_WORD = re.compile(r"[\w$]+")
_SOURCE = re.compile(r"""\b(?:from|join)\s+(?:["`]?([\w$]+)["`]?\.)?["`]?([\w$]+)""")


def checked_patterns(exclude: object) -> tuple[str, ...]:
    patterns = text_list(exclude, "exclude")
    if not all(map(str.strip, patterns)):
        raise ConfigError('exclude takes the names of tables, or patterns such as "audit_*", but one is empty.')
    return tuple(sorted({pattern.lower() for pattern in patterns}))


def matches(patterns: Sequence[str], home: str, name: str) -> bool:
    """A pattern with a dot stands for a schema and a table. The names are in lower case."""
    return any(
        pattern == name or fnmatchcase(f"{home}.{name}" if "." in pattern else name, pattern) for pattern in patterns
    )


def refuse(load: Load, name: str) -> None:
    load.do_not_share(
        f"Its loader reads {name!r}, which is excluded from tracking or uses a table that is. "
        "If its rows may be as old as the ttl, read them `with untracked():`."
    )


class Excluded:
    """What the patterns mean in one database.

    Where several schemas have a table and only some copies match, its writes are followed and its reads are refused.
    """

    def __init__(self, patterns: Sequence[str], schema: Catalog) -> None:
        self.patterns = patterns
        self._schema = schema
        homes: dict[str, set[str]] = {}
        roots: dict[str, set[str]] = {}  # of the partitions
        for schemas, name, root in schema.facts.names if patterns else ():
            homes.setdefault(name.lower(), set()).update(map(str.lower, schemas))
            roots.setdefault(name.lower(), set()).update([root.lower()] if root else ())
        self._known = homes.keys()
        unread, untracked, goes_by_schema = set(), set(), any("." in pattern for pattern in patterns)
        for name, places in homes.items():
            matching = [matches(patterns, home, name) for home in (places if goes_by_schema else [""])]
            if any(matching):
                unread |= {name, *roots[name]}
            if all(matching):
                untracked.add(name)
        for name in schema.tables.keys() - homes.keys() if patterns else ():  # these are newer than the names
            if matches([pattern.rpartition(".")[2] for pattern in patterns], "", name):
                unread.add(name)
        unread.update([name for name in roots if not unread.isdisjoint(roots[name])])
        self.names = frozenset(unread), frozenset(untracked)
        self._reaching = unread  # the tables, with the views, policies and functions that may read one
        while self._reaching and (
            more := {
                name
                for name, text in schema.code.texts
                if name not in self._reaching and _mentioned(text, self._reaching | {"execute"})
            }
        ):
            self._reaching |= more

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def read_by(self, sql: str, read: Read) -> str:
        """The name of something excluded that the statement reads, or ""."""
        if ANY_WRITE not in read.fixed:
            return next((table.name for table, _ in read.tables if table.name in self.names[0]), "")
        text = sql.lower()  # it was not understood, so any mention counts
        for home, name in _SOURCE.findall(text):
            if name not in self._known and matches(self.patterns, home, name):  # it is new
                return str(name)
        return _mentioned(text, self._reaching)

    def covering(self, sweep: Sweep) -> set[str]:
        """All the tables that a write can change, if each of them is excluded. Otherwise none."""
        written = {table.name for table in sweep.tables}
        if not written <= self.names[1]:
            return set()
        for table in sweep.tables:
            updates = table.columns.keys() if sweep.updates is None else sweep.updates
            reached = self._schema.side_effects(table, deletes=sweep.deletes, updates=updates)
            if reached is None or not reached.keys() <= self.names[1]:
                return set()
            written.update(reached)
        return written


def _mentioned(text: str, names: set[str]) -> str:
    odd = (name for name in names if not _WORD.fullmatch(name) and re.split('["`]', name)[0] in text)
    return min(names.intersection(_WORD.findall(text)), default="") or next(odd, "")
