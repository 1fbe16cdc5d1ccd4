"""What a new process pays to read PostgreSQL's catalog, in a database with a schema for each tenant."""

import argparse
import contextlib
import functools
import time

import sqlalchemy as sa

from bench.support import duration, table
from verify.orm import store
from verify.servers.databases import PostgreSQL
from verify.servers.rigs import Single

_TABLES = 25
_PROCESSES = 5


def add_tenants(database, numbers):
    tables = "".join(
        f"CREATE TABLE t{n} (id INT PRIMARY KEY, parent INT REFERENCES t{max(n - 1, 0)} ON DELETE CASCADE) "
        for n in range(_TABLES)
    )
    database.run_in_console("".join(f"CREATE SCHEMA tenant{number} {tables};\n" for number in numbers) + "ANALYZE;")


def seconds(app, work, tenant):
    def request():
        with app.engine.begin() as connection:
            connection.exec_driver_sql(f"SET LOCAL search_path = tenant{tenant}")
            connection.execute(sa.text(work))

    began = time.perf_counter()
    app.run(request)
    return time.perf_counter() - began


def first_steps(database, rig, namespace):
    """A new cache and engine know as little as a new process does."""
    with contextlib.closing(store.App(database, rig, namespace, "def")) as app:
        delete = functools.partial(seconds, app, "DELETE FROM t0 WHERE id = 1")
        return delete(0), delete(1), delete(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemas", nargs="+", type=int, default=[20, 2000])
    rows, made = [], 0
    with Single() as rig, PostgreSQL() as server:
        database = server.create()
        for count in sorted(parser.parse_args().schemas):
            add_tenants(database, range(made, made := count))
            tries = [first_steps(database, rig, f"n{count}") for _ in range(_PROCESSES)]
            rows.append([count, count * _TABLES, *(duration(min(each)) for each in zip(*tries, strict=True))])
    table(["schemas", "tables", "first write", "first in another schema", "the next"], rows)


if __name__ == "__main__":
    main()
