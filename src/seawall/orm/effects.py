"""What SQL does beyond the rows that it names: locks, settings, and whatever the database's stored code does.

No server holds a function to what it declares, so functions, views and policies are judged by their text. The
patterns here also match inside quotes, since that is where dynamic SQL is. A false match only costs cache misses.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from seawall.orm import targets
from seawall.orm.targets import ANY_TABLE, Path
from seawall.orm.tokens import Unclear, tokenize

ANY_SETTING = "*"  # one whose name is worked out as the code runs

_COMMENT = r"/\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/|--[^\n]{0,1000}+\n"


def _pattern(text: str) -> re.Pattern[str]:
    """A space stands for any white space or comments, and a tilde for the same or nothing."""
    return re.compile(text.replace(" ", rf"(?:\s|{_COMMENT})++").replace("~", rf"(?:\s|{_COMMENT})*+"))


_WORD = re.compile(r"[\w$]+")
_CALL = re.compile(r"[\w$]+\(\)")
# It only looks ahead for the bracket, since what seems to be a comment may be inside quotes.
_NAME = _pattern(r"""(\.\s*+)?["`]?([\w$]++)["`]?(?:(?=~(\()))?""")
_LOCKS = _pattern(
    r"\b(?:for (?:no key |key )?(?:update|share)|lock in share mode|pg_(?:try_)?advisory_xact_lock\w*"
    r"|begin (?:immediate|exclusive))\b|(?:^|;|\b(?:begin|then|else|loop)\b)~lock "
)
_TAKES = _pattern(r"""\b(?:pg_(?:try_)?advisory_lock(?:_shared)?|get_lock)["`]?~\(""")
_RELEASES = _pattern(r"""\b(?:pg_advisory_unlock(?:_shared)?|release_lock)["`]?~\(""")
_RELEASES_ALL = _pattern(r"\b(?:pg_advisory_unlock_all|release_all_locks|discard all)\b")
_ARGUMENT = r""""?~\(~(?:'+([\w.$]+)'+~(?:::\w+~)?[,)])?"""
_SEES = {
    "postgresql": _pattern(rf"\bcurrent_setting{_ARGUMENT}"),
    "mysql": _pattern(r"""(?<![@\w'"`])@["`']?([\w.$]+)"""),
}
_SETS = {
    "postgresql": _pattern(
        rf"""\bset_config{_ARGUMENT}|(?:^|[;'$]|\b(?:begin|then|else|loop)\b)~set (?:local |session )?"?([\w.$]+)"""
        r"""|\b(set_limit)"?~\("""
    ),
    "mysql": _pattern(r"""(?:\bset |\binto |,~(?=@[\w.$]+~=))@["`']?([\w.$]+)|(?<!@)@["`']?([\w.$]+)["`']?~:="""),
}
_SPELT = {
    "time": "timezone",
    "schema": "search_path",
    "authorization": "session_authorization",
    "set_limit": "pg_trgm.similarity_threshold",
}

_WRITING = frozenset(
    {"insert", "update", "delete", "merge", "replace", "truncate", "copy", "refresh", "execute", "call"}
)
_NOT_WRITING = _pattern(r"\breplace~\(")
_ALTERING = frozenset({"alter", "drop", "rename"})
_FOREIGN_CALL = _pattern(r"""[\w$`]\.`?[\w$]+`?~\(""")
_INTO = _pattern(r"\binto [\w$`.]+")  # a bracket after this holds columns
_READING = frozenset({"from", "table", "execute"})
# PostgreSQL's own functions, and those of its bundled extensions, that are given a query or a table as a value.
_RUNS_QUERIES = _pattern(
    r"\b(?:(?:query|table|cursor|schema|database)_to_xml\w*|dblink\w*|crosstab\d?|ts_rewrite|ts_stat|lo_get)~\("
)


@dataclass(frozen=True, slots=True)
class Effects:
    reads: bool = False  # tables that the statement does not name
    writes: frozenset[Path] = frozenset()  # the tables that its functions write
    locks: bool = False  # until the transaction ends
    takes: int = 0  # how many locks that outlast the transaction
    releases: int = 0
    releases_all: bool = False
    sets: frozenset[str] = frozenset()  # the connection's settings, with an @ before MySQL's user variables
    sees: frozenset[str] = frozenset()

    def __or__(self, other: Effects) -> Effects:
        return Effects(
            self.reads or other.reads,
            self.writes | other.writes,
            self.locks or other.locks,
            max(self.takes, other.takes),
            max(self.releases, other.releases),
            self.releases_all or other.releases_all,
            self.sets | other.sets,
            self.sees | other.sees,
        )

    def changes_session_locks(self) -> bool:
        return bool(self.takes or self.releases or self.releases_all)


NONE = Effects()


def own_effects(text: str, dialect: str) -> Effects:
    """Those that SQL in lower case has without the stored code that it uses."""
    prefix = "@" if dialect == "mysql" else ""

    def settings(patterns: dict[str, re.Pattern[str]]) -> frozenset[str]:
        found = [match[match.lastindex] if match.lastindex else "" for match in patterns[dialect].finditer(text)]
        return frozenset(prefix + _SPELT.get(name, name) if name else ANY_SETTING for name in found)

    return Effects(
        reads=_RUNS_QUERIES.search(text) is not None,
        locks=_LOCKS.search(text) is not None,
        takes=len(_TAKES.findall(text)),
        releases=len(_RELEASES.findall(text)),
        releases_all=_RELEASES_ALL.search(text) is not None,
        sets=settings(_SETS) if dialect in _SETS else frozenset(),
        sees=settings(_SEES) if dialect in _SEES else frozenset(),
    )


# Text with none of these has no effects of its own, and looking for them is far quicker than the patterns are.
_HINTS = ("for", "lock", "begin", "set", "@", "discard", "_to_xml", "dblink", "crosstab", "ts_", "lo_get")


class StoredCode:
    """The effects of a database's functions, operators, views and policies, with those of all that they use."""

    def __init__(
        self,
        dialect: str,
        routines: Iterable[tuple[str, str | None, bool]] = (),
        relations: Iterable[tuple[str, str]] = (),
        fields: Collection[str] = (),
    ) -> None:
        """A routine has a name, a body or None, and whether the server lets that body write by itself.

        `fields` are the functions that take one row, which PostgreSQL lets a query call as if they were columns.
        """
        self._dialect = dialect
        self._fields = frozenset(fields)
        self.routines: dict[str, Effects] = {}
        self.relations: dict[str, Effects] = {}
        bodies = []
        for name, body, may_write in routines:
            text = "execute" if body is None else body.lower()
            self.routines[name] = self.routines.get(name, NONE) | self._of_body(text, may_write)
            bodies.append((self.routines, name, text))
        for name, body in relations:
            self.relations[name] = self.relations.get(name, NONE) | self._of_body(body.lower(), False)
            bodies.append((self.relations, name, body.lower()))
        self.texts = [(name, text) for _, name, text in bodies]
        self._odd = [name for name in (*self.routines, *self.relations) if not _WORD.fullmatch(name)]
        self._names = frozenset((*self.routines, *self.relations))
        # An operator's text is a call of its function, which is left out of the routines if it is written in C.
        self._odd_with_bodies = [
            name
            for name, text in self.texts
            if name in self._odd and (text[:-2] in self._names or not _CALL.fullmatch(text))
        ]
        users = [(owners, name, list(self._used(text))) for owners, name, text in bodies]
        is_growing = True
        while is_growing:
            is_growing = False
            for owners, name, used in users:
                grown = functools.reduce(operator.or_, (others[other] for others, other in used), owners[name])
                is_growing |= grown != owners[name]
                owners[name] = grown
        # The settings that can reach a cached value. A load that writes is never stored.
        everything = *self.routines.values(), *self.relations.values()
        self.sees = frozenset(name for effects in everything if not effects.writes for name in effects.sees)
        self.routines = {name: effects for name, effects in self.routines.items() if effects != NONE}
        self.relations = {name: effects for name, effects in self.relations.items() if effects != NONE}
        self._odd = [name for name in self._odd if name in self.routines or name in self.relations]

    def of(self, sql: str) -> Effects:
        """`NONE` itself for a statement that has none."""
        text = sql.lower()
        effects = own_effects(text, self._dialect) if any(hint in text for hint in _HINTS) else NONE
        if self.routines or self.relations:
            for owners, name in self._used(text):
                effects |= owners[name]
        return NONE if effects == NONE else effects

    def is_used_by(self, text: str) -> bool:
        """Whether SQL in lower case may run any of it, with or without effects."""
        if not self._names.isdisjoint(_WORD.findall(text)):
            return True
        return any(re.split('["`]', name)[0] in text for name in self._odd_with_bodies)

    def _of_body(self, text: str, may_write: bool) -> Effects:
        words = set(_WORD.findall(_NOT_WRITING.sub("", _LOCKS.sub(" ", text))))
        own = own_effects(text, self._dialect)
        # On MySQL it may call a function of another database, which we do not know.
        reads = own.reads or self._dialect == "mysql" or bool(words & _READING)
        sees = own.sees | {ANY_SETTING} if not words or "execute" in words else own.sees
        writes = self._targets(text, words) if may_write and words & _WRITING else frozenset()
        return replace(own, reads=reads, writes=writes, sees=sees)

    def written_by(self, body: str) -> frozenset[Path]:
        """The tables that a trigger's body writes, with those of the functions that it calls."""
        text = body.lower()
        return self._of_body(text, True).writes | self.of(text).writes

    def _targets(self, text: str, words: set[str]) -> frozenset[Path]:
        try:
            found = targets.written(tokenize(text, self._dialect, "numeric_dollar"), self._dialect)
        except Unclear:
            return frozenset({ANY_TABLE})
        may_do_more = words & _ALTERING or (self._dialect == "mysql" and _FOREIGN_CALL.search(_INTO.sub("", text)))
        return frozenset({ANY_TABLE}) if _RUNS_QUERIES.search(text) or (found and may_do_more) else found

    def _used(self, text: str) -> Iterator[tuple[dict[str, Effects], str]]:
        odd = [(".", name, "(") for name in self._odd if re.split('["`]', name)[0] in text]
        for dot, name, bracket in {*_NAME.findall(text), *odd}:
            if name in self.routines and (bracket or (dot and name in self._fields)):
                yield self.routines, name
            if name in self.relations:
                yield self.relations, name
