"""A route's Bloom guard: it knows from a SQL query which ids exist, and answers for the others."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import UUID

from seawall import Cache
from seawall.errors import ConfigError
from seawall.ext.filters import Filter
from seawall.ext.toolkit import Template
from seawall.web.proxy.config import GuardConfig, blaming
from seawall.web.routes import Pattern

_LONGEST_ID = 200
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# One spelling for each id, or the backend would find the row 7 by "007", which the filter lacks.
_KINDS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "int": ("0|-?[1-9][0-9]{0,19}", lambda value: str(int(value))),
    "uuid": (_UUID, lambda value: str(UUID(bytes=value) if isinstance(value, bytes) else UUID(str(value)))),
}


class RouteGuard:
    def __init__(self, cache: Cache, config: GuardConfig) -> None:
        import sqlalchemy

        self.pattern = Pattern(config.route)
        with blaming(f"{config.key}.name"):
            self._name = Template(config.name, self.pattern.fields, f"the route {config.route}")
        self._places = [index for index, field in enumerate(self.pattern.fields) if field in self._name.parameters]
        form, self._spell = _KINDS.get(config.id, (config.id, _as_text))
        try:
            self._is_id = re.compile(form).fullmatch
        except re.error as error:
            raise ConfigError(f"{config.key}.id: it is not a regular expression ({error}).") from None
        if re.fullmatch(r"\w*", form):
            raise ConfigError(f'{config.key}.id: write "int", "uuid" or a regular expression such as "[a-z0-9-]+".')
        try:
            self._engine = sqlalchemy.create_engine(config.database, poolclass=sqlalchemy.NullPool)
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise ConfigError(
                f'{config.key}.database: it must be a SQLAlchemy URL, such as "postgresql+psycopg://user@host/shop".'
            ) from None
        except ImportError as error:
            raise ConfigError(f"{config.key}.database: install its driver, {error.name}, or name another.") from None
        if self._engine.dialect.is_async:
            raise ConfigError(f"{config.key}.database: name a blocking driver, such as psycopg or pymysql.")
        self._query = sqlalchemy.text(config.query.replace(":", r"\:"))
        collection = config.route.partition("{")[0].rpartition("/")[0]
        with blaming(f"{config.key}.created_by"):
            paths = [collection or "/", f"{collection}/"] if config.created_by is None else config.created_by
            self._creators = [Pattern(path) for path in paths]
        with blaming(config.key):
            self.bloom = cache.bloom(config.name, source=self._ids, **config.filter_options)
        self.filter = Filter(cache, self.bloom, self._name)

    def created(self, paths: Sequence[str], announced: Sequence[str]) -> list[str]:
        """What to invalidate after a write to `paths[0]`, so that a row which it made is found."""
        found = [match.groups() for path in paths if (match := self.pattern.match(path))]
        names = [self._name.tag(values) for values in found if self.is_well_formed(values)]
        prefix = self._name.literals[0]
        if names or (prefix and any(name.startswith(prefix) for name in announced)):
            return names
        may_have_created = found or any(creator.match(paths[0]) for creator in self._creators)
        return [self.filter.name] if may_have_created else []

    def is_well_formed(self, values: tuple[str, ...]) -> bool:
        return all(len(values[place]) <= _LONGEST_ID and self._is_id(values[place]) for place in self._places)

    def _ids(self) -> Iterator[tuple[str, ...]]:
        with self._engine.connect() as connection:
            for row in connection.execution_options(stream_results=True).execute(self._query):
                if None not in row:
                    yield tuple(map(self._spell, row))


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
