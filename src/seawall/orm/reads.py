"""What a SELECT depends on.

Each table of each query block is judged alone. If the block's conditions let only rows with certain values in one
column matter, it depends on those values. Otherwise it depends on the table. A condition that is not understood is
left out, which can only widen the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from seawall.orm.schema import ANY_WRITE, ANYWHERE, EVERY_READ, MOST_VALUES, Column, Schema, Table, at_home
from seawall.orm.tokens import Operand, Token, Tokens, Unclear, clauses, operand, path, split, walk

_COMBINERS = ("union", "intersect", "except")
_CLAUSES = ("from", "where", "group", "having", "order", "limit")
_TAILS = frozenset({"for", "offset", "fetch", "window", "lock"})  # which some servers also allow as names
_LOOSER_THAN_AND = frozenset({"or", "xor", "||", ":=", "case"})  # a CASE may hold an AND of its own
_JOINERS = frozenset({"join", "inner", "cross", "left", "right", "full", "outer", "natural", "straight_join", ","})
_ROW_MAKERS = frozenset({"unnest", "generate_series", "json_each", "json_tree", "jsonb_each", "json_table"})

_BUILT_IN = ("pg_", "sqlite_")

Choice = tuple[Column, tuple[Operand, ...]]


@dataclass(frozen=True, slots=True)
class Read:
    fixed: frozenset[str]
    keyed: tuple[tuple[Table, list[Choice]], ...] = ()  # the ways to narrow each of these tables, best first
    tables: tuple[tuple[Table, str], ...] = ()  # each with the schema that the statement names for it, or ""
    is_shared: bool = False  # several schemas have one of them
    lacks_triggers: bool = False  # other programs' writes to one of them would go unnoticed, against the user's wish


UNCLEAR = Read(frozenset({EVERY_READ, ANY_WRITE}))


@dataclass(slots=True, eq=False)
class Source:
    """One mention of a table, or of anything else that gives rows."""

    alias: str
    table: Table | None
    values: dict[Column, tuple[Operand, ...]] = field(default_factory=dict)


Condition = tuple[Tokens, list[Source]]  # and the sources whose rows matter only if they meet it


def plan(tokens: Tokens, schema: Schema) -> Read:
    planner = _Planner(schema)
    try:
        planner.visit(tokens)
    except Unclear:
        return replace(UNCLEAR, lacks_triggers=True) if planner.lacks_triggers else UNCLEAR
    fixed, keyed = {EVERY_READ}, []
    for source in planner.sources:
        if source.table is not None and not source.values:
            fixed.add(source.table.label)
    for source in planner.sources:
        if source.table is not None and source.table.label not in fixed:
            keyed.append((source.table, sorted(source.values.items(), key=lambda c: (c[0].rank, len(c[1])))))
    if schema.has_homes:
        fixed.update(at_home(table.label, ANYWHERE) for table, _ in planner.tables)
    is_shared = any(table.homes for table, _ in planner.tables)
    return Read(frozenset(fixed), tuple(keyed), tuple(planner.tables), is_shared, planner.lacks_triggers)


class _Planner:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._common: set[str] = set()  # the names given by WITH
        self.sources: list[Source] = []
        self.lacks_triggers = False
        self.tables: set[tuple[Table, str]] = set()

    def visit(self, tokens: Tokens) -> None:
        """Find the query blocks at this level and below."""
        for index, token in enumerate(tokens):
            after = tokens[index + 1] if index + 1 < len(tokens) else Token(0, 0)
            # Both `TABLE t` and SQLite's `x IN t` read a table with no FROM.
            if token.word == "table" or (token.word == "in" and after.name):
                raise Unclear
            if token.name and after.word == "(":
                home = tokens[index - 2].name if index > 1 and tokens[index - 1].word == "." else "pg_catalog"
                if home != "pg_catalog" and home not in self._schema.qualifiers:
                    raise Unclear  # a function of another database, which may read any table
        if tokens and tokens[0].word == "with":
            for definition in split(split(tokens[1:], ("select",))[0]):
                self._common.update(token.name for token in definition[:2] if token.word != "as")
        for part in split(tokens, _COMBINERS):
            if any(token.word == "select" for token in part):
                self._block(clauses(part, _CLAUSES))
        for token in tokens:
            if token.inside:
                self.visit(token.inside)

    def _block(self, parts: dict[str, list[Token]]) -> None:
        if "from" not in parts:
            return
        conditions: list[Condition] = []
        sources = self._joined(_without_tail(parts["from"]), conditions)
        self.sources += sources
        # With these, a row matters even though it meets no condition, or a bare name is two columns.
        if not any(token.word in ("right", "full", "natural", "using") for token in walk(parts["from"])):
            restrict(sources, [*conditions, (_without_tail(parts.get("where", [])), sources)])

    def _joined(self, tokens: Tokens, conditions: list[Condition]) -> list[Source]:
        sources: list[Source] = []
        start, outer = 0, False
        for index in range(len(tokens) + 1):
            if index < len(tokens) and not _joins(tokens, index):
                continue
            if item := tokens[start:index]:
                parts = clauses(item, ("on", "using"))
                added = self._item(parts[""], conditions)
                sources += added
                # The left side of an outer join keeps its rows whatever the condition says.
                conditions.append((parts.get("on", []), added if outer else list(sources)))
                outer = False
            outer |= index < len(tokens) and tokens[index].word == "left"
            start = index + 1
        return sources

    def _item(self, tokens: Tokens, conditions: list[Condition]) -> list[Source]:
        if tokens and tokens[0].word == "lateral" and len(tokens) > 1:
            tokens = tokens[1:]
        names, rest = path(tokens)
        if not names:
            if not tokens or tokens[0].word != "(" or not tokens[0].inside:
                raise Unclear
            words = {token.word for token in tokens[0].inside}
            if words & {"select", "values", *_COMBINERS}:  # a block of its own
                return [Source(_alias(tokens[1:], ""), None)]
            inner = self._joined(tokens[0].inside, conditions)
            return inner if len(tokens) == 1 else [*map(_anonymous, inner), Source(_alias(tokens[1:], ""), None)]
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
        if len(rest) > 1 + (bool(rest) and rest[0].word == "as"):  # such as new names for the columns
            return [Source(alias, None), Source("", table)]
        return [Source(alias, table)]


def qualifier(names: list[str]) -> str:
    return names[-2] if len(names) > 1 else ""


def _anonymous(source: Source) -> Source:
    return Source("", source.table)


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
            if rest & {"join", "straight_join", "system_time", *_LOOSER_THAN_AND} or ("," in rest and "of" not in rest):
                raise Unclear
            return tokens[:index]
    return tokens


def restrict(sources: list[Source], conditions: list[Condition]) -> None:
    """Note in each source the values that its rows must have in order to matter."""
    links: list[tuple[Source, Column, Source, Column]] = []
    for tokens, subjects in conditions:
        for term in _conjuncts(tokens):
            sides = split(term, ("=", "in"))
            if len(sides) != 2:
                continue
            is_list = term[len(sides[0])].word == "in"
            for one, other in [sides] if is_list else [sides, sides[::-1]]:
                if (left := _column(one, sources)) is None or left[0] not in subjects:
                    continue
                if (values := _operands(other, is_list)) is not None:
                    _allow(*left, values)
                elif not is_list and (right := _column(other, sources)) and right[1].kind == left[1].kind:
                    links.append((*left, *right))
    # a.id = 5 AND b.a_id = a.id gives b.a_id = 5.
    while any(_allow(to, column, by.values[key]) for to, column, by, key in links if key in by.values):
        pass


def _allow(source: Source, column: Column, values: tuple[Operand, ...]) -> bool:
    if column in source.values and len(source.values[column]) <= len(values):
        return False
    source.values[column] = values
    return True


def _conjuncts(tokens: Tokens) -> Iterator[Tokens]:
    if any(token.word in _LOOSER_THAN_AND for token in tokens):
        return
    is_bound = False
    for term in split(tokens, ("and",)):
        if is_bound:
            pass  # the upper bound of a BETWEEN
        elif len(term) == 1 and term[0].word == "(":
            if not any(token.word in ("select", ",") for token in term[0].inside):
                yield from _conjuncts(term[0].inside)
        else:
            yield term
        is_bound = any(token.word == "between" for token in term)


def _column(tokens: Tokens, sources: list[Source]) -> tuple[Source, Column] | None:
    if len(tokens) == 1 and tokens[0].word == "(":
        return _column(tokens[0].inside, sources)
    names, rest = path(tokens)
    if rest or not names:
        return None
    if len(names) > 1:
        found = [source for source in sources if source.alias == names[-2]]
    else:
        found = [source for source in sources if source.table is None or names[0] in source.table.columns]
    if len(found) != 1 or found[0].table is None or not found[0].alias:
        return None
    column = found[0].table.columns.get(names[-1])
    return (found[0], column) if column is not None and column.keyed else None


def _operands(tokens: Tokens, is_list: bool) -> tuple[Operand, ...] | None:
    if is_list and (len(tokens) != 1 or tokens[0].word != "("):
        return None
    found = [operand(part) for part in (split(tokens[0].inside) if is_list else [tokens])]
    values = tuple(each for each in found if each is not None)
    return values if len(values) == len(found) <= MOST_VALUES else None
