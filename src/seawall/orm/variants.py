"""Reads the parts of the catalog that a statement needs, in a database with several schemas. See `outlines`.

Those are the schemas that its tables are in. A write also needs what a trigger, a function or a foreign key leads to
from there. Such a table may be in any schema, so all tables of its name are read, without their columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from seawall.ext import Moment
from seawall.orm import postgresql
from seawall.orm.columns import Part
from seawall.orm.layouts import Layout
from seawall.orm.link import Link
from seawall.orm.outlines import Mentions, Outline, Scope, Variant
from seawall.orm.schema_cache import SchemaCache
from seawall.orm.statements import verb_of

_NONE = frozenset[str]()


class Choice:
    """Gathers the parts for one variant, on a connection whose transaction `began` at that moment."""

    __slots__ = ("_began", "_is_sure", "_link", "_outline", "_parts", "_schemas", "_scopes")

    def __init__(self, schemas: SchemaCache, link: Link, began: Moment | None, outline: Outline) -> None:
        self._schemas = schemas
        self._link = link
        self._began = began
        self._outline = outline
        self._parts: set[Part] = set()
        self._scopes: set[Scope] = set()
        self._is_sure = True  # the transaction's view of the catalog is not an old one

    def for_statement(self, sql: str, style: str, search_path: Callable[[], Sequence[str]]) -> Layout:
        outline = self._outline
        self._catch_up(search_path)
        self._add_mentioned(mentions := outline.mentions(sql, style), search_path)
        effects, only_reads = outline.effects_of(sql)
        if only_reads:
            return self._variant()
        anywhere = frozenset(path[-1] for path in effects.writes if path) if effects.writes else _NONE
        is_upsert = (verb := verb_of(sql)) == "insert" and "update" in mentions.names
        return self._for_write(mentions.names, anywhere, "update" if is_upsert else verb)

    def for_table(self, home: str, name: str) -> Layout:
        """For any write to that table."""
        self._add_schema(home)
        return self._for_write(frozenset([name]), _NONE, "")

    def for_names(self, names: Iterable[str]) -> Layout:
        """For any write to tables of these names, in whichever schema. It has the columns that were read so far."""
        self._parts.update(self._outline.all_parts())
        return self._for_write(_NONE, frozenset(names), "")

    def for_script(self, sql: str, style: str, names: set[str]) -> Layout:
        """The same for the targets of a statement that has no plan, and may change the search path as it goes.

        Programs make up names for temporary tables, so those of no table are left out before a part is read for them.
        """
        mentions = self._outline.mentions(sql, style)
        tables = self._tables_among(mentions)
        absent = {word.lower() for word in mentions.words} - {word.lower() for word in tables} - mentions.qualified
        return self.for_names(names - absent)

    def _catch_up(self, search_path: Callable[[], Sequence[str]]) -> None:
        """Take one step of the reading that no statement waits for."""
        schemas, outline = self._schemas, self._outline
        if (wish := outline.take_wish()) is not None:
            other = Choice(schemas, self._link, self._began, outline)
            other._add_mentioned(outline.mentions(*wish), search_path)
            if other._is_sure:
                outline.grant(*wish)
        elif (scope := schemas.take_unreviewed()) is not None:
            schemas.part(self._link, self._began, outline, scope)

    def _add_mentioned(self, mentions: Mentions, search_path: Callable[[], Sequence[str]]) -> None:
        for home in mentions.homes:
            self._add_schema(home)
        for word, homes in self._tables_among(mentions).items():
            for home in homes if len(homes) == 1 else [*search_path(), homes[0]]:
                if word in self._add_schema(home).written:
                    break

    def _tables_among(self, mentions: Mentions) -> dict[str, tuple[str, ...]]:
        if (tables := self._outline.tables_among(mentions)) is not None:
            return tables
        known = self._outline.homes_of(mentions.words)
        asked: dict[str, tuple[str, ...]] = dict.fromkeys(mentions.words - known.keys(), ())
        for word, home in postgresql.homes_of(self._link, asked):
            asked[word] += (home,)
        if self._schemas.may_predate_change(self._link, self._began):
            self._is_sure = False
        else:
            self._outline.keep_homes(asked)
        return {word: homes for word, homes in (known | asked).items() if homes}

    def _add_schema(self, home: str) -> Part:
        part = self._add(Scope(home))
        for _, _, other in part.details.partitions:
            if other and Scope(other) not in self._scopes:  # a root is there
                self._add_schema(other)
        return part

    def _add(self, scope: Scope) -> Part:
        if (part := self._outline.part(scope)) is None:
            part = self._schemas.part(self._link, self._began, self._outline, scope)
            self._is_sure &= self._outline.part(scope) is not None
        self._scopes.add(scope)
        self._parts.add(part)
        return part

    def _for_write(self, written: frozenset[str], anywhere: frozenset[str], verb: str) -> Layout:
        variant, known = self._variant(), _NONE
        while more := variant.reached_elsewhere(written, anywhere, verb) - known:
            known |= more
            for name in more:
                self._add(Scope("", name))
            # With those that other writes have needed, or each write would have a variant of its own.
            self._parts.update(self._outline.named_parts())
            variant = self._variant()
        self._schemas.note_written(self._scopes)
        return variant

    def _variant(self) -> Variant:
        return self._outline.variant(self._parts) if self._is_sure else Variant(self._outline, self._parts, -1)
