"""Whether a database server can take one more connection, with no risk of refusing somebody else.

It is asked through a connection that is open already, since even trying a new one could take its last. If every
connection asks at once and each adds one, they double. So there is room only while at most half of a limit is in use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seawall.orm.link import Link

# Rows of the number in use and its limit, which is not positive if there is none.
_POSTGRESQL = """
SELECT count(datid), current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
  - coalesce(current_setting('reserved_connections', true)::int, 0) FROM pg_catalog.pg_stat_activity
UNION ALL SELECT (SELECT count(*) FROM pg_catalog.pg_stat_activity WHERE usesysid = r.oid), rolconnlimit
  FROM pg_catalog.pg_roles r WHERE rolname = session_user
UNION ALL SELECT (SELECT count(*) FROM pg_catalog.pg_stat_activity WHERE datid = d.oid), datconnlimit
  FROM pg_catalog.pg_database d WHERE datname = current_database()
"""
_MYSQL_ACCOUNT = """
SELECT count(*), @@max_user_connections FROM information_schema.PROCESSLIST
WHERE @@max_user_connections > 0 AND USER = CONVERT(SUBSTRING_INDEX(USER(), '@', 1) USING binary)
"""


def lack_of_room(link: Link) -> str | None:
    """The reason, or None if there is room."""
    if link.dialect == "sqlite":
        return "The database is in memory, and another connection would not see it." if link.is_in_memory() else None
    if link.in_transaction():
        return "The connection was in a transaction, which a question to the server might have disturbed."
    try:
        if _id_at_server(link) != _id_at_login(link.driver):
            return "The connection may go through a pooler, whose limit cannot be read."
        if any(0 < int(limit) < 2 * int(used) for used, limit in _usage(link)):
            return "Over half of the connections that the server allows are in use."
        return None
    finally:
        if link.dialect == "postgresql" and not link.is_autocommit():
            link.roll_back()  # the driver has begun a transaction for the questions


def _usage(link: Link) -> list[Sequence[Any]]:
    if link.dialect == "postgresql":
        return link.query(_POSTGRESQL)
    connected = link.query("SHOW GLOBAL STATUS LIKE 'Threads_connected'")[0][1]
    return [(connected, link.query("SELECT @@max_connections")[0][0]), *link.query(_MYSQL_ACCOUNT)]


def _id_at_server(link: Link) -> int:
    return int(link.query("SELECT CONNECTION_ID()" if link.dialect == "mysql" else "SELECT pg_backend_pid()")[0][0])


def _id_at_login(driver: Any) -> int | None:
    """A pooler makes one up."""
    for method in "get_server_pid", "thread_id":  # asyncpg, and most drivers of MySQL
        if hasattr(driver, method):
            return int(getattr(driver, method)())
    if hasattr(driver, "connection_id"):  # Connector/Python and MariaDB's
        return int(driver.connection_id)
    if hasattr(driver, "_backend_key_data"):  # pg8000
        return int.from_bytes(driver._backend_key_data[:4])
    return getattr(getattr(driver, "info", None), "backend_pid", None)  # psycopg
