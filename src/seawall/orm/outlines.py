"""What a process knows of a database with several schemas, which is no more than its statements have needed.

The *outline* has the stored code and no table, so a plan that goes by it alone is about every table. A *variant* adds
some parts of the catalog. `variants` chooses and reads those.
"""

from __future__ import annotations

import string
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from seawall.orm import catalog, extensions
from seawall.orm.columns import Part
from seawall.orm.layouts import Layout
from seawall.orm.reads import Read
from seawall.orm.schema import ANY_WRITE, Table
from seawall.orm.tokens import Token, Unclear, tokenize, walk

_MOST_VARIANTS = 32
_MOST_WORDS = 50_000
_MOST_WISHES = 100
_FOLDED = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # PostgreSQL leaves other letters alone


class Scope(NamedTuple):
    """What a part is about: the tables of one schema, or else those of one name."""

    home: str
    name: str = ""


class Mentions(NamedTuple):
    """What may be a table in a statement. Schemas and words are spelt as the catalog would have them."""

    homes: frozenset[str]  # those that it gives for a name
    words: frozenset[str]  # the names that it gives no schema for
    qualified: frozenset[str]  # the others, in lower case
    names: frozenset[str]  # all, in lower case


class Outline(Layout):
    """Any thread may call it."""

    def __init__(
        self,
        schema: catalog.Catalog,
        dialect: str,
        places: dict[str, str | None],
        generation: int,
        now: float,
        exclude: Sequence[str],
    ) -> None:
        self._had: set[Scope] = set()
        self._distinct: dict[Part, Part] = {}
        self._named: dict[Part, None] = {}  # those of them that are about a name
        self._variants: dict[frozenset[Part], Variant] = {}
        self._mentions: dict[tuple[str, str], Mentions] = {}
        self._wishes: dict[tuple[str, str], None] = {}  # past reads whose parts are yet to be read
        self._granted: set[tuple[str, str]] = set()
        super().__init__(schema, dialect, places, generation, now, exclude)

    def confirm(self, now: float) -> None:
        """That says nothing of the parts, which are read again as they are needed."""
        self._parts: dict[Scope, Part] = {}
        self._homes: dict[str, tuple[str, ...]] = {}  # by word: none, the only one, or two of several
        self._tables: dict[Mentions, dict[str, tuple[str, ...]]] = {}
        super().confirm(now)

    def mentions(self, sql: str, style: str) -> Mentions:
        if (found := self._mentions.get((sql, style))) is None:
            found = _mentions(sql, style, self.schema.qualifiers)
            self._make_room(len(sql) + 200)
            self._mentions[sql, style] = found
        return found

    def tables_among(self, mentions: Mentions) -> dict[str, tuple[str, ...]] | None:
        """Those of its words that are tables, each with its homes. None if the server has to be asked."""
        if (found := self._tables.get(mentions)) is None and (homes := self._homes).keys() >= mentions.words:
            found = self._tables[mentions] = {word: homes[word] for word in mentions.words if homes[word]}
        return found

    def homes_of(self, words: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Those that the server has told."""
        homes = self._homes
        return {word: homes[word] for word in words if word in homes}

    def keep_homes(self, homes: dict[str, tuple[str, ...]]) -> None:
        if len(self._homes) > _MOST_WORDS:
            self._homes = {}
        self._homes.update(homes)

    def part(self, scope: Scope) -> Part | None:
        """None if it has to be read."""
        return self._parts.get(scope)

    def had(self, scope: Scope) -> bool:
        return scope in self._had

    def keep(self, scope: Scope, part: Part) -> Part:
        part = self._parts[scope] = self._distinct.setdefault(part, part)
        self._had.add(scope)
        if scope.name:
            self._named[part] = None
        return part

    def all_parts(self) -> list[Part]:
        return list(self._distinct)

    def named_parts(self) -> list[Part]:
        return list(self._named)

    def variant(self, parts: Collection[Part]) -> Variant:
        if (found := self._variants.get(key := frozenset(parts))) is None:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants = {}
            found = self._variants[key] = Variant(self, key, self.generation)
        return found

    def widest(self) -> Layout:
        return self.variant(self.all_parts())

    def for_past(self, sql: str, style: str) -> Layout | None:
        """It goes by what holds for all the schemas that were read so far."""
        widest = self.widest()
        if (sql, style) in self._granted:
            return widest
        plan = widest.get(sql, style)
        # A table that we do not know would pass for the common table expression of its name.
        if type(plan) is Read and ANY_WRITE not in plan.fixed and "with" not in self.mentions(sql, style).names:
            return widest
        if len(self._wishes) < _MOST_WISHES:
            self._wishes[sql, style] = None
        return None

    def may_search(self, sql: str, style: str) -> bool:
        if not extensions.can_search(self.schema):
            return False
        return (known := self.for_past(sql, style)) is None or known.may_search(sql, style)

    def take_wish(self) -> tuple[str, str] | None:
        try:
            return self._wishes.popitem()[0]
        except KeyError:
            return None

    def grant(self, sql: str, style: str) -> None:
        """The parts for this past read have been read."""
        self._granted.add((sql, style))

    def _forget_plans(self) -> None:
        super()._forget_plans()
        self._mentions.clear()
        self._tables.clear()
        self._granted.clear()


class Variant(Layout):
    def __init__(self, outline: Outline, parts: Collection[Part], generation: int) -> None:
        schema = catalog.with_parts(outline.schema, parts)
        super().__init__(schema, "postgresql", outline.places, generation, 0, outline.excluded.patterns)
        self._outline, self._effects = outline, outline._effects
        self._elsewhere: dict[object, frozenset[str]] = {}

    def review_soon(self) -> None:
        self._outline.review_soon()

    def is_home(self, home: str, table: Table) -> bool:
        return (part := self._outline.part(Scope(home))) is not None and table.written in part.written

    def reached_elsewhere(self, written: frozenset[str], anywhere: frozenset[str], verb: str) -> frozenset[str]:
        """See `Schema.reached_elsewhere`."""
        if (found := self._elsewhere.get(key := (written, anywhere, verb))) is None:
            self._make_room(200 + 50 * len(written))
            found = self._elsewhere[key] = frozenset(self.schema.reached_elsewhere(written, anywhere, verb))
        return found

    def _forget_plans(self) -> None:
        super()._forget_plans()
        self._elsewhere.clear()


def _mentions(sql: str, style: str, qualifiers: Collection[str]) -> Mentions:
    try:
        flat = list(walk(tokenize(sql, "postgresql", style)))
    except Unclear:
        flat = []

    def spelt(token: Token) -> str:
        if (text := sql[token.start : token.end])[0] != '"':
            return text.translate(_FOLDED)
        text = text[1:-1].replace('""', '"')
        return text.replace("%%", "%") if "format" in style else text

    homes, words, qualified, names = set(), set(), set(), set()
    padded = [Token(0, 0), Token(0, 0), *flat, Token(0, 0)]
    for owner, before, token, after in zip(padded, padded[1:], padded[2:], padded[3:], strict=False):
        if not token.name or not token.name.isprintable() or after.word == "." or before.word == "as":
            continue
        if before.word != ".":
            words.add(spelt(token))
        elif owner.name in qualifiers:
            homes.add(spelt(owner))
            qualified.add(token.name)
        else:
            continue
        names.add(token.name)
    return Mentions(frozenset(homes), frozenset(words), frozenset(qualified), frozenset(names))
