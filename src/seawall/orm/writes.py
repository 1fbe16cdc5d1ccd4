"""What an INSERT, UPDATE or DELETE does, as far as its text tells."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from seawall.orm.reads import Source, qualifier, restrict
from seawall.orm.schema import Rank, Schema, Table
from seawall.orm.tokens import Operand, Token, Tokens, Unclear, clauses, operand, path, split, walk

_MODIFIERS = frozenset(
    {"into", "from", "only", "or", "ignore", "replace", "abort", "fail", "rollback", "low_priority", "quick"}
)
# A condition that calls nothing else picks the same rows each time that it is asked.
_STEADY = frozenset({"and", "or", "not", "in", "between", "like", "any", "cast", "coalesce", "lower", "upper", "abs"})

Assignments = dict[str, Operand | None]  # by column; None where the database works the value out


@dataclass(frozen=True, slots=True)
class Sweep:
    """Any row of these tables may change. With no tables, any row at all."""

    tables: tuple[Table, ...] = ()
    deletes: bool = True
    adds: bool = True  # rows may get values that none had
    updates: frozenset[str] | None = None  # the columns that may be set; None for all
    qualifier: str | None = None  # the schema that the statement names, or ""; None unless it has one target

    def sweep(self) -> Sweep:
        return self

    def is_transactional(self) -> bool:
        return bool(self.tables) and all(table.transactional for table in self.tables)


@dataclass(frozen=True, slots=True)
class Insert:
    table: Table
    target: str  # the table as the statement writes it
    rows: list[Assignments] | None  # None if they come from a query
    may_skip: bool
    qualifier: str | None = None

    def sweep(self) -> Sweep:
        return Sweep((self.table,), deletes=False, updates=frozenset())


@dataclass(frozen=True, slots=True)
class Change:
    """An UPDATE or a DELETE of the rows that a condition picks."""

    table: Table
    assignments: Assignments | None  # None for a DELETE
    target: str  # the table as the statement writes it, with its alias
    alias: str
    condition: list[str | Operand] = field(default_factory=list)  # its text, cut at the placeholders
    picks_one: bool = False
    qualifier: str | None = None

    def sweep(self) -> Sweep:
        updates = frozenset(self.assignments or ())
        return Sweep((self.table,), deletes=self.assignments is None, adds=False, updates=updates)


Write = Sweep | Insert | Change


def plan(sql: str, tokens: Tokens, schema: Schema) -> Write:
    verb, start = tokens[0].word, 1
    if verb in ("with", "("):
        return _several(tokens, schema)
    while start < len(tokens) and tokens[start].word in _MODIFIERS:
        start += 1
    names, rest = path(tokens[start:])
    if (table := schema.find(names)) is None:
        return Sweep()
    write = _of_table(sql, tokens, start, rest, table, schema)
    has_other_targets = isinstance(write, Sweep) and verb in ("update", "delete")  # as MySQL allows
    return write if has_other_targets else replace(write, qualifier=qualifier(names))


def _of_table(sql: str, tokens: Tokens, start: int, rest: Tokens, table: Table, schema: Schema) -> Write:
    """`start` is where the table's name is, and `rest` what follows it."""
    verb, modifiers = tokens[0].word, {token.word for token in tokens[1:start]} - {"into", "from"}
    try:
        if verb == "insert" and modifiers <= {"or", "ignore"} and table.transactional:
            return _insert(table, sql[tokens[start].start : tokens[-len(rest) - 1].end], rest, bool(modifiers))
        is_simple = verb == "update" or (verb == "delete" and tokens[1].word == "from")
        if is_simple and not modifiers and table.transactional:
            return _change(sql, table, tokens[start:], len(tokens) - start - len(rest), deletes=verb == "delete")
    except Unclear:
        pass
    if verb == "update" or (verb == "delete" and (tokens[1].word != "from" or _has(rest, "using"))):
        return _mentioned(split(tokens, ("set", "where"))[0], schema)  # MySQL writes several tables at once
    return Sweep((table,), adds=verb != "delete")


def _several(tokens: Tokens, schema: Schema) -> Sweep:
    """The targets of a statement that starts with WITH, which may hold more than one write."""
    flat, tables = list(walk(tokens)), []
    for index, token in enumerate(flat):
        if is_verb(flat, index):
            after = [other for other in flat[index + 1 : index + 10] if other.word not in _MODIFIERS]
            table = schema.find(path(after)[0])
            if table is None or (token.word != "insert" and _has(after[:6], "join", ",", "using")):
                return Sweep()
            tables.append(table)
    return Sweep(tuple(tables))


def is_verb(flat: Tokens, index: int) -> bool:
    """Whether this token starts a write, unlike those in FOR UPDATE, DO UPDATE and replace(...)."""
    if flat[index].word not in ("insert", "update", "delete", "merge", "replace"):
        return False
    before, after = flat[index - 1].word if index else "", flat[index + 1 : index + 2]
    return before not in ("for", "key", "do", "or", "then") and bool(after) and bool(after[0].name)


def _mentioned(tokens: Tokens, schema: Schema) -> Sweep:
    flat = list(walk(tokens))
    tables = [schema.tables[token.name] for token in flat if token.name in schema.tables]
    # A table of another database is not in the schema.
    foreign = any(
        before.word in ("join", ",") and (names := path(flat[index + 1 : index + 4])[0]) and not schema.find(names)
        for index, before in enumerate(flat)
    )
    return Sweep() if foreign or any(table.opaque for table in tables) else Sweep(tuple(dict.fromkeys(tables)))


def _has(tokens: Tokens, *words: str) -> bool:
    return any(token.word in words for token in tokens)


def _insert(table: Table, target: str, tokens: Tokens, ignores: bool) -> Insert:
    tokens, *returning = split(tokens, ("returning",))
    # What is returned is taken for the new rows' values, so it has to be plain columns.
    for part in split(returning[0]) if returning else ():
        column, *alias = split(part, ("as",))
        if [token.word for token in part] != ["*"]:
            name = _column(table, column)
            if alias and alias[0][0].name != name and alias[0][0].name in table.columns:
                raise Unclear
    if _has(tokens, "update", "set", "overriding"):  # an upsert changes rows that only the database can name
        raise Unclear
    may_skip = ignores or _has(tokens, "conflict")
    if [token.word for token in tokens] == ["default", "values"]:
        return Insert(table, target, [{}], may_skip)
    if len(tokens) < 3 or tokens[0].word != "(" or tokens[1].word != "values":
        return Insert(table, target, None, may_skip)
    columns = [_column(table, part) for part in split(tokens[0].inside) if part]
    rows = []
    for part in split(split(tokens[2:], ("on",))[0]):
        values = [value for value in split(part[0].inside) if value] if len(part) == 1 and part[0].word == "(" else None
        if values is None or len(values) != len(columns):
            raise Unclear
        pairs = zip(columns, values, strict=True)
        rows.append({name: operand(value) for name, value in pairs if value[0].word != "default"})
    return Insert(table, target, rows, may_skip)


def _column(table: Table, tokens: Tokens) -> str:
    names, rest = path(tokens)
    if rest or not names or names[-1] not in table.columns:
        raise Unclear
    return names[-1]


def _change(sql: str, table: Table, tokens: Tokens, name_length: int, *, deletes: bool) -> Write:
    parts = clauses(tokens, ("set", "from", "where", "order", "limit", "returning"))
    target = parts[""]
    naming = [token for token in target[name_length:] if token.word != "as"]
    if len(naming) > 1 or not all(token.name for token in naming) or deletes == ("set" in parts):
        raise Unclear
    assignments: Assignments | None = None
    if not deletes:
        assignments = {}
        for part in split(parts["set"]):
            column = split(part, ("=",))[0]
            assignments[_column(table, column)] = operand(part[len(column) + 1 :])
    alias = naming[0] if naming else target[-1]
    change = Change(table, assignments, sql[target[0].start : target[-1].end], sql[alias.start : alias.end])
    condition = parts.get("where")
    if not condition or not table.readable or parts.keys() & {"from", "order", "limit"} or not _is_steady(condition):
        return change
    source = Source(alias.name, table)
    restrict([source], [(condition, [source])])
    pinned = {column for column, values in source.values.items() if len(values) == 1}
    picks_one = any(column.rank is Rank.UNIQUE for column in pinned) or pinned >= set(table.primary) != set()
    return Change(table, assignments, change.target, change.alias, _pieces(sql, condition), picks_one)


def _is_steady(tokens: Tokens) -> bool:
    """Whether the condition depends on nothing but the row and the parameters."""
    before = None
    for token in tokens:
        if token.word in ("select", "table", "@", "?", "localtime", "localtimestamp") or "current" in token.word:
            return False
        if token.word == "(" and before is not None and before.name and before.word not in _STEADY:
            return False
        if not _is_steady(token.inside):
            return False
        before = token
    return True


def _pieces(sql: str, tokens: list[Token]) -> list[str | Operand]:
    pieces: list[str | Operand] = []
    position = tokens[0].start
    for token in walk(tokens):
        if token.operand is not None and token.operand.key is not None:
            pieces += [sql[position : token.start], token.operand]
            position = token.end
    return [*pieces, sql[position : tokens[-1].end]]
