"""A driver's connection, for the few statements that Seawall runs itself. No ORM sees or logs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from seawall.errors import ConfigError
from seawall.orm.spares import Spares

_DIALECTS = {"sqlite": "sqlite", "postgresql": "postgresql", "mysql": "mysql", "mariadb": "mysql"}
_MARKS = {
    "qmark": "?",
    "format": "%s",
    "pyformat": "%(p{})s",
    "numeric_dollar": "${}",
    "numeric": ":{}",
    "named": ":p{}",
}
_IN_TRANSACTION = (2, 3)  # libpq's states for a sound and a failed one
_NO_SAVEPOINT = 1305  # MySQL's error


def dialect_of(vendor: str) -> str:
    if vendor not in _DIALECTS:
        raise ConfigError(f"Seawall follows SQLite, MariaDB, MySQL and PostgreSQL, but this database is {vendor}.")
    return _DIALECTS[vendor]


def quoted(name: str, dialect: str) -> str:
    quote = "`" if dialect == "mysql" else '"'
    return quote + name.replace(quote, quote * 2) + quote


@dataclass(slots=True)
class Link:
    dialect: str
    style: str  # the DBAPI paramstyle
    cursor: Callable[[], Any]
    is_autocommit: Callable[[], bool]
    driver: Any  # the driver's own connection
    wait: Callable[[Any], Any] | None = None  # awaits, where blocking code runs in a greenlet of an event loop
    finish: Callable[[], None] | None = None  # the driver's commit, if it begins our transactions by itself
    next_result: Callable[[Any], Any] = lambda cursor: cursor.nextset()
    roll_back: Callable[[], object] = tuple  # the driver's
    spares: Spares | None = None  # those of its pool

    def mark(self, number: int) -> str:
        """The placeholder for the parameter with this number, from 1."""
        return _MARKS[self.style].format(number)

    def name(self, name: str, *, has_values: bool) -> str:
        """A quoted name, for a statement with or without parameters."""
        return self.restyled(quoted(name, self.dialect), "", has_values=has_values)

    def restyled(self, text: str, style: str, *, has_values: bool) -> str:
        """Text from a statement in this style, or in "" if that had no parameters, for use in another statement."""
        if "format" not in self.style or bool(style) == has_values:
            return text
        return text.replace("%", "%%") if has_values else text.replace("%%", "%")

    def in_transaction(self) -> bool:
        """Whether the driver knows of an open transaction. Those of MySQL do not keep track."""
        driver = self.driver
        try:
            if self.dialect == "sqlite":
                return driver.in_transaction  # type: ignore[no-any-return]
            if self.dialect == "mysql":
                return False
            if hasattr(driver, "info"):  # psycopg
                return driver.info.transaction_status in _IN_TRANSACTION
            if hasattr(driver, "is_in_transaction"):  # asyncpg
                return driver.is_in_transaction()  # type: ignore[no-any-return]
            return getattr(driver, "_in_transaction", False)  # pg8000
        except Exception:  # it is closed, as the next statement will be told
            return False

    def is_in_memory(self) -> bool:
        """Whether it has a SQLite database with no file, which is this connection's own."""
        return self.dialect == "sqlite" and not all(r[2] for r in self.query("PRAGMA database_list") if r[1] != "temp")

    def keeps_savepoints(self) -> bool:
        """How MySQL, which has no variable for it, shows that a transaction is open."""
        try:
            self.query("SAVEPOINT seawall_probe")
            self.query("RELEASE SAVEPOINT seawall_probe")
        except Exception as error:
            return not has_code(error, _NO_SAVEPOINT)
        return True

    def begin(self) -> None:
        """Begin a transaction that is going to write, on a connection that commits each statement."""
        if self.finish is None:
            self.query("BEGIN IMMEDIATE" if self.dialect == "sqlite" else "BEGIN")

    def commit(self) -> None:
        if self.finish is None:
            self.query("COMMIT")
        else:
            self.finish()

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Sequence[Any]]:
        """The rows of a statement. Without values, a % in it is plain text."""
        cursor = self.cursor()
        try:
            cursor.execute(sql, *([self._parameters(values)] if values else []))
            return described(cursor)[1]
        finally:
            cursor.close()

    def repeat(self, sql: str, sets: Sequence[Sequence[Any]]) -> None:
        cursor = self.cursor()
        try:
            cursor.executemany(sql, [self._parameters(values) for values in sets])
        finally:
            cursor.close()

    def _parameters(self, values: Sequence[Any]) -> Any:
        if self.style in ("named", "pyformat"):
            return {f"p{n}": value for n, value in enumerate(values, 1)}
        return tuple(values)


def described(cursor: Any) -> tuple[list[str], list[Sequence[Any]]]:
    if not cursor.description:
        return [], []
    return [column[0].lower() for column in cursor.description], list(cursor.fetchall())


def has_code(error: Exception, code: int) -> bool:
    """Each driver of MySQL has it in one of these places."""
    return code in (getattr(error, "errno", None), *error.args[:1])
