"""What a SELECT depends on: for each mention of a table, which rows and which columns.

A query's result is made of joined rows that meet its condition. The condition falls into cases, and in each case a
table's rows matter only if they have certain values, or values that another table's rows have. A row outside all of its
table's `Way`s is in no such joined row, and keeps none out of an outer join. So nothing that happens to it changes the
result, until it gets those values, and that write sends their names. What is not understood is left out, which can
only let more rows count. `usage` finds the columns, `results` what the returned rows tell, and `loads` makes names.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from seawall.orm import results
from seawall.orm.conditions import Equal, Pin, Pinned, Ref, Term, Within, are_alike, cases
from seawall.orm.results import Block, OuterJoin
from seawall.orm.schema import ANY_WRITE, EVERY_READ, Schema, Table, all_reads
from seawall.orm.sources import Join, Source, Way, resolve, settle
from seawall.orm.tokens import Token, Tokens, Unclear, clauses, has, path, split, walk
from seawall.orm.usage import Item, Usage, referred_to

_COMBINERS = ("union", "intersect", "except")
_CLAUSES = ("from", "where", "group", "having", "order", "limit")
_TAILS = frozenset({"for", "offset", "fetch", "window", "lock"})  # which some servers also allow as names
_NOT_IN_TAILS = frozenset({"join", "straight_join", "system_time", "or", "xor", "||", ":=", "case"})
_JOINERS = frozenset({"join", "inner", "cross", "left", "right", "full", "outer", "natural", "straight_join", ","})
_ROW_MAKERS = frozenset({"unnest", "generate_series", "json_each", "json_tree", "jsonb_each", "json_table"})

_BUILT_IN = ("pg_", "sqlite_")


@dataclass(frozen=True, slots=True)
class Read:
    fixed: frozenset[str]
    sources: tuple[Source, ...] = ()  # those that are tables
    tables: tuple[tuple[Table, str], ...] = ()  # each with the schema that the statement names for it, or ""
    is_shared: bool = False  # several schemas have one of them
    lacks_triggers: bool = False  # other programs' writes to one of them would go unnoticed, against the user's wish
    has_joins: bool = False  # it is worth asking the database which rows they lead to
    wants_rows: bool = False  # its result may narrow it
    homes: Mapping[Table, Sequence[str]] = field(default_factory=dict)  # see `tenants`
    confined: Mapping[Table, Pin] = field(default_factory=dict)  # see `policies`


UNCLEAR = Read(frozenset({EVERY_READ, ANY_WRITE}))


class _On(NamedTuple):
    tokens: Tokens
    before: list[Source]
    added: list[Source]
    is_outer: bool


def plan(tokens: Tokens, schema: Schema, sql: str) -> Read:
    planner = _Planner(schema, sql)
    try:
        planner.plan(tokens)
    except Unclear:
        return replace(UNCLEAR, lacks_triggers=True) if planner.lacks_triggers else UNCLEAR
    sources = tuple(source for source in planner.sources if source.table is not None)
    return Read(
        frozenset({EVERY_READ, *(all_reads(table.name) for table, _ in planner.tables)}),
        sources,
        tuple(planner.tables),
        any(table.has_namesakes for table, _ in planner.tables),
        planner.lacks_triggers,
        any(way.join for source in sources if source.shown is None for way in source.ways),
        any(source.shown is not None or source.key_place is not None for source in sources),
    )


class _Planner:
    def __init__(self, schema: Schema, sql: str) -> None:
        self._schema = schema
        self._sql = sql
        self._usage = Usage(sql)
        self._common: set[str] = set()  # the names given by WITH
        self._subqueries: dict[Token, Block | None] = {}  # by their brackets
        self._within: list[tuple[Way, Within]] = []
        self.sources: list[Source] = []
        self.lacks_triggers = False
        self.tables: set[tuple[Table, str]] = set()

    def plan(self, tokens: Tokens) -> None:
        if (block := self._visit(tokens, ())) is not None:
            self._defer(block, None)
        self._usage.settle(tokens, self.sources)
        for way, term in self._within:
            inner = self._subqueries.get(term.subquery)
            ref = inner.items[0].ref if inner is not None and len(inner.items) == 1 else None
            if ref is not None and are_alike(ref.column, term.left.column):
                way.joins.append(Join(term.left.column, ref.base.ways, ref.column))
        settle([way for source in self.sources if source.table is not None for way in source.ways])
        if block is not None:
            results.note(block, self._sql)

    def _visit(self, tokens: Tokens, around: Sequence[Sequence[Source]]) -> Block | None:
        """Find the query blocks at this level and below. If the tokens are one block, that is returned."""
        self._check(tokens)
        is_alone = True
        if tokens and tokens[0].word == "with":
            definitions, *query = split(tokens[1:], ("select",))
            for definition in split(definitions):
                self._common.update(token.name for token in definition[:2] if token.word != "as")
            self._visit_inside(definitions, ())
            if not query:
                return None
            is_alone = not has(definitions, *_COMBINERS)
            tokens = tokens[1 + len(definitions) :]
        block, parts = None, split(tokens, _COMBINERS)
        for part in parts:
            if any(token.word == "select" for token in part):
                block = self._block(part, around)
            else:
                self._visit_inside(part, around)
        return block if is_alone and len(parts) == 1 and tokens and tokens[0].word == "select" else None

    def _visit_inside(self, tokens: Tokens, around: Sequence[Sequence[Source]]) -> None:
        for token in tokens:
            if token.inside and token not in self._subqueries:
                self._subqueries[token] = self._visit(token.inside, around)

    def _check(self, tokens: Tokens) -> None:
        for index, token in enumerate(tokens):
            after = tokens[index + 1] if index + 1 < len(tokens) else Token(0, 0)
            # Both `TABLE t` and SQLite's `x IN t` read a table with no FROM.
            if token.word == "table" or (token.word == "in" and after.name):
                raise Unclear
            if token.name and after.word == "(":
                home = tokens[index - 2].name if index > 1 and tokens[index - 1].word == "." else "pg_catalog"
                if home != "pg_catalog" and home not in self._schema.qualifiers:
                    raise Unclear  # a function of another database, which may read any table

    def _block(self, tokens: Tokens, around: Sequence[Sequence[Source]]) -> Block:
        parts = clauses(tokens, _CLAUSES)
        joins: list[_On] = []
        sources = self._joined(_without_tail(parts["from"]), joins) if "from" in parts else []
        self.sources += sources
        scopes = [sources, *around]
        has_lateral = any(token.name in (*_ROW_MAKERS, "lateral") for token in walk(parts.get("from", ())))
        where = _without_tail(parts.get("where", []))
        block = Block(sources, self._items(parts[""], sources), parts, where, has_lateral)
        # With these, a row matters even though it meets no condition, or a bare name is two columns.
        if any(token.word in ("right", "full", "natural", "using") for token in walk(parts.get("from", ()))):
            for source in sources:
                source.ways.append(Way(source))
        else:
            self._restrict(block, joins, scopes)
        # A subquery in FROM may be worked out for rows that the conditions rule out only later.
        self._visit_inside(parts.get("from", ()), ())
        self._visit_inside(tokens, scopes)
        return block

    def _items(self, tokens: Tokens, sources: list[Source]) -> list[Item]:
        """The select list, or nothing if the places of its columns are not known."""
        tokens = tokens[[token.word for token in tokens].index("select") + 1 :] if has(tokens, "select") else ()
        items, is_known = [], not has(tokens, "on", "into")
        for part in split(tokens[1:] if tokens and tokens[0].word in ("distinct", "all") else tokens):
            words = [token.word for token in split(part, ("into",))[0]]
            if words[-1:] == ["*"] and words[-2:-1] != ["."]:
                self._usage.use_whole(sources)
            is_known &= words[-1:] != ["*"] and not any(words[i : i + 2] == [".", "*"] for i in range(len(words)))
            has_alias = words[-2:-1] == ["as"]
            names, rest = path(part[:-2] if has_alias else part)
            name = part[-1].name if part else ""
            items.append(Item(part, name, resolve(names, [sources]) if names and not rest and name else None))
        return items if is_known else []

    def _defer(self, block: Block, subquery: Source | None) -> None:
        """Let the plain columns of a select list count only as far as they are needed."""
        if subquery is not None and has(block.parts[""], "distinct", "distinctrow"):
            return
        ordering = [*block.parts.get("group", ()), *block.parts.get("order", ())]
        needed = set(referred_to(block.items, ordering, by_number=True))
        for item in block.items:
            if item.ref is not None and item not in needed and (subquery is not None or item.ref.source.table):
                self._usage.defer(subquery, item)

    def _restrict(self, block: Block, joins: list[_On], scopes: Sequence[Sequence[Source]]) -> None:
        """Give each source a way for each case of the condition."""
        resolver = functools.partial(resolve, scopes=scopes)
        joined = [(on, cases(on.tokens, resolver, most=1)[0]) for on in joins]
        for on, terms in joined:
            if on.is_outer and len(on.added) == 1:
                block.outer_joins.append(OuterJoin(on.added[0], on.tokens, terms))
            else:
                block.other_conditions += on.tokens
        for case in cases(block.where, resolver):
            ways = {source: Way(source) for source in block.sources}
            present = {source for term in case for source in _sources_of(term)}
            self._apply(block, case, ways, block.sources)
            for on, terms in reversed(joined):
                # The left side of an outer join keeps its rows whatever the condition says, unless a NULL will not do.
                is_matched = not present.isdisjoint(on.added)
                self._apply(block, terms, ways, on.before + on.added if is_matched or not on.is_outer else on.added)
                if is_matched:
                    present.update(source for term in terms for source in _sources_of(term))
            for source, way in ways.items():
                source.ways.append(way)

    def _apply(self, block: Block, terms: list[Term], ways: dict[Source, Way], subjects: list[Source]) -> None:
        """`subjects` are the sources whose rows matter only if they meet the terms."""
        for term in terms:
            if isinstance(term, Pinned):
                if term.source in subjects:
                    ways[term.source].add(term.pin)
            elif isinstance(term, Within):
                if _is_subject(term.left, subjects):
                    self._within.append((ways[term.left.source], term))
            else:
                for one, other in term, term[::-1]:
                    if _is_subject(one, subjects) and other.source is not one.source:
                        origins = [ways[other.base]] if other.base in ways else other.base.ways
                        ways[one.source].joins.append(Join(one.column, origins, other.column))
                        block.equalities.append(Equal(one, other))

    def _joined(self, tokens: Tokens, joins: list[_On]) -> list[Source]:
        sources: list[Source] = []
        start, outer = 0, False
        for index in range(len(tokens) + 1):
            if index < len(tokens) and not _joins(tokens, index):
                continue
            if item := tokens[start:index]:
                parts = clauses(item, ("on", "using"))
                added = self._item(parts[""], joins)
                joins.append(_On(parts.get("on", []), list(sources), added, outer))
                for source in added:
                    source.is_optional |= outer
                sources += added
                outer = False
            outer |= index < len(tokens) and tokens[index].word == "left"
            start = index + 1
        return sources

    def _item(self, tokens: Tokens, joins: list[_On]) -> list[Source]:
        if tokens and tokens[0].word == "lateral" and len(tokens) > 1:
            tokens = tokens[1:]
        names, rest = path(tokens)
        if not names:
            return self._bracketed(tokens, joins)
        if rest and rest[0].word == "(":
            if names[-1] not in _ROW_MAKERS or names[-1] in self._schema.tables:
                raise Unclear
            return [Source(_alias(rest[1:], names[-1]), None)]
        alias, table = _alias(rest, names[-1]), self._schema.find(names)
        if table is not None:
            self.tables.add((table, qualifier(names)))
            self.lacks_triggers |= table.lacks_triggers
        elif self._schema.expects_triggers and names[-1] not in (*self._schema.tables, *self._common, "dual"):
            # It is newer than our reading of the catalog, unless it is the server's own.
            self.lacks_triggers |= self._schema.qualifiers.issuperset(names[:-1]) and not names[-1].startswith(
                _BUILT_IN
            )
        if len(names) == 1 and names[0] in self._common and (table or names[0] not in self._schema.tables):
            return [Source(alias, None), Source("", table)]  # it may be either
        if table is None:
            raise Unclear
        if not _is_plain_alias(rest):  # such as new names for the columns
            return [Source(alias, None), Source("", table)]
        self._usage.skip(tokens)
        written = self._sql[tokens[0].start : tokens[len(tokens) - len(rest) - 1].end]
        return [Source(alias, table, qualifier(names), written)]

    def _bracketed(self, tokens: Tokens, joins: list[_On]) -> list[Source]:
        if not tokens or tokens[0].word != "(" or not tokens[0].inside:
            raise Unclear
        source = Source(_alias(tokens[1:], ""), None)
        if not has(tokens[0].inside, "select", "values", *_COMBINERS):
            if len(tokens) == 1:
                return self._joined(tokens[0].inside, joins)
            return [*(Source("", each.table) for each in self._joined(tokens[0].inside, [])), source]
        block = self._subqueries[tokens[0]] = self._visit(tokens[0].inside, ())
        if block is not None and _is_plain_alias(tokens[1:]):
            self._usage.skip(tokens[1:])
            names = [item.name for item in block.items]
            # SQLite renames the second of two columns of one name.
            if all(names) and len(set(names)) == len(names):
                source.outputs = {item.name: item.ref for item in block.items if item.ref is not None}
                self._defer(block, source)
        return [source]


def qualifier(names: list[str]) -> str:
    return names[-2] if len(names) > 1 else ""


def _is_subject(ref: Ref, subjects: list[Source]) -> bool:
    return ref.source is ref.base and ref.source in subjects


def _sources_of(term: Term) -> list[Source]:
    if isinstance(term, Equal):
        return [term.left.source, term.right.source]
    return [term.source if isinstance(term, Pinned) else term.left.source]


def _is_plain_alias(tokens: Tokens) -> bool:
    tokens = tokens[1:] if tokens and tokens[0].word == "as" else tokens
    return len(tokens) < 2 and all(token.name for token in tokens)


def _alias(tokens: Tokens, default: str) -> str:
    return next((token.name for token in tokens if token.word != "as"), default)


def _joins(tokens: Tokens, index: int) -> bool:
    word = tokens[index].word
    if word not in _JOINERS:
        return False
    return word in (",", "join", "straight_join") or (index + 1 < len(tokens) and tokens[index + 1].word in _JOINERS)


def _without_tail(tokens: list[Token]) -> list[Token]:
    for index, token in enumerate(tokens):
        if token.word in _TAILS:
            rest = {other.word for other in tokens[index:]}
            # It was a name after all, or MySQL's FOR SYSTEM_TIME.
            if rest & _NOT_IN_TAILS or ("," in rest and "of" not in rest):
                raise Unclear
            return tokens[:index]
    return tokens
