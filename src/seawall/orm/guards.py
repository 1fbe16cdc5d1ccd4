"""Which table each Bloom filter stands for, so that its new rows reach the filter."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any
from uuid import UUID

from seawall.errors import ConfigError
from seawall.ext.guards import reset_name
from seawall.ext.toolkit import Template, parse_template
from seawall.orm.schema import SPELLINGS, Column, Table

_HEX = re.compile(r"[0-9a-fA-F]{32}")
_KINDS = ("integer", "text", "uuid")  # a caller may spell a date or an enum in a way that we cannot know


@dataclass(frozen=True, slots=True)
class Guard:
    pattern: Template
    columns: list[Column]  # for its fields; none if the table has no such columns
    reset: str  # the name that drops the filter

    def names(self, values: list[Any]) -> list[str] | None:
        """The names of a row, or None if these values do not tell."""
        if not self.columns:
            return None
        for column, value in zip(self.columns, values, strict=True):
            if column.kind not in _KINDS or isinstance(value, Enum) or SPELLINGS[column.kind](value) is None:
                return None
        plain = tuple(int(v) if isinstance(v, int) else v for v in values)
        # A UUID travels as text or as an object, with or without dashes, whichever the ORM and the driver like.
        uuids = tuple(
            UUID(v) if isinstance(v, str) and (c.kind == "uuid" or _HEX.fullmatch(v)) else v
            for c, v in zip(self.columns, plain, strict=True)
        )
        return list({self.pattern.render(each)[1] for each in (plain, uuids)})


def checked_guards(guards: Mapping[str, Any] | None) -> dict[str, str]:
    """Patterns, each with the name of its table or of its table and columns: "product", "product.sku"."""
    if not isinstance(guards or {}, Mapping) or not all(isinstance(v, str) for v in (guards or {}).values()):
        raise ConfigError('guards maps a pattern to the name of a table, as in {"item:{id}": "product"}.')
    for pattern in guards or {}:
        parse_template(pattern)
    return dict(guards or {})


def bind(pattern: str, place: str | None, known: Mapping[str, Table]) -> list[tuple[Table, Guard]]:
    """With no `place`, the tables are those that the pattern's first word names: product, products, shop_product."""
    written = parse_template(pattern)[1]
    fields = [field.lower() for field in written]
    if not place:
        word = _plain(re.split(r"[^\w-]", pattern)[0])
        forms = {word, f"{word}s", f"{word}es", f"{word[:-1]}ies"}
        tables = [t for t in known.values() if {_plain(t.name), _plain(t.name.partition("_")[2])} & forms - {""}]
    else:
        name = place.lower()
        if name not in known:
            name, _, listed = name.rpartition(".")
            fields = listed.split(",")
        tables = [known[name]] if name in known else []
    template = Template(pattern, list(dict.fromkeys(f.partition(".")[0] for f in written)), "the guard")
    bound = []
    for table in tables:
        columns = [column for field in fields if (column := _column(table, field)) is not None]
        bound.append(
            (table, Guard(template, columns if len(columns) == len(template.fields) else [], reset_name(pattern)))
        )
    return bound


def _plain(name: str) -> str:
    return re.sub("[_-]", "", name.lower())


def _column(table: Table, field: str) -> Column | None:
    if field in table.columns:
        return table.columns[field]
    means_key = field in ("id", "pk") or (field.endswith("_id") and _plain(field[:-4]) in _plain(table.name))
    return table.primary[0] if means_key and len(table.primary) == 1 else None
