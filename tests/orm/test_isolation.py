"""Connections that see more than is committed, or whose transactions begin and end in unusual ways."""

import dataclasses
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from seawall import untracked
from tests.orm.marks import blocking, on_mariadb, on_sqlite
from tests.orm.test_transactions import in_new_session, with_session
from verify.orm.store import Product, price, rows
from verify.servers.rigs import eventually

DIRTY = "READ UNCOMMITTED"
ZERO = "UPDATE product SET price = 0 WHERE id = 1"
AUTOCOMMIT = {"isolation_level": "AUTOCOMMIT"}


def statements(*texts):
    return lambda session: [session.execute(sa.text(text)) for text in texts]


WAYS = {
    "option": lambda session: session.connection(execution_options={"isolation_level": DIRTY}),
    "session": statements(f"SET SESSION TRANSACTION ISOLATION LEVEL {DIRTY}"),
    "variable": statements("SET tx_isolation = 0"),
    "next transaction": statements(f"SET TRANSACTION ISOLATION LEVEL {DIRTY}"),
    "left too late": statements(
        f"SET SESSION TRANSACTION ISOLATION LEVEL {DIRTY}",
        "SELECT * FROM tag",
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
    ),
}


@on_mariadb
@pytest.mark.parametrize("way", WAYS)
def test_a_dirty_read_is_never_stored(app, plain, way, caplog):
    prices = with_session(app)
    assert in_new_session(app, prices, 2) == 20

    def work():
        with plain.engine.connect() as other, app.Session() as session:
            other.exec_driver_sql(ZERO)
            WAYS[way](session)
            assert prices(session, 1) == 0

    app.run(work)
    assert in_new_session(app, prices, 1) == 10 and DIRTY in caplog.text
    if way not in ("session", "variable"):  # the same connection is fit for loads again
        assert (in_new_session(app, prices, 1), app.loads) == (10, 3)


@on_mariadb
@pytest.mark.parametrize("read", ["query", "untracked", "identity map"])
def test_a_connection_that_reads_dirty_from_the_start(apps, plain, style, read):
    app = apps(plain, style, engine={"connect_args": {"init_command": "SET tx_isolation = 'READ-UNCOMMITTED'"}})
    prices = with_session(app, untracked()(price) if read == "untracked" else price)

    def work():
        with plain.engine.connect() as other, app.Session() as session:
            other.exec_driver_sql(ZERO)
            held = session.get(Product, 1 if read == "identity map" else 2)
            assert prices(session, 1) == 0 and held

    app.run(work)
    assert in_new_session(app, prices, 1) == 10


@on_sqlite
def test_a_dirty_read_from_a_cache_that_connections_share(apps, plain):
    url = f"sqlite:///file:{plain.database.django['NAME']}?cache=shared&uri=true"
    app = apps(SimpleNamespace(database=dataclasses.replace(plain.database, url=url)))
    prices = with_session(app)
    with app.Session() as other, app.Session() as session:
        session.connection(), other.connection()
        assert prices(session, 2) == 20
        app.run(other.execute, sa.text(ZERO))
        session.execute(sa.text("PRAGMA read_uncommitted = 1"))
        assert prices(session, 1) == 0
    assert in_new_session(app, prices, 1) == 10


@on_sqlite
@pytest.mark.parametrize("cause", ["savepoint", "rows left"])
def test_a_snapshot_that_sqlite_keeps_under_autocommit(apps, plain, cause):
    app = apps(plain, engine=AUTOCOMMIT)
    prices = with_session(app)
    with app.Session() as session:
        if cause == "savepoint":
            session.execute(sa.text("SAVEPOINT s"))
        result = session.execute(sa.text("SELECT * FROM tag"))
        if cause == "savepoint":
            result.all()
        app.write(ZERO)
        assert prices(session, 1) == 10
        session.execute(sa.text("RELEASE s")) if cause == "savepoint" else result.all()
        assert (prices(session, 1), prices(session, 1), app.loads) == (0, 0, 2)


@on_sqlite
def test_a_write_for_which_the_driver_begins_no_transaction(app):
    prices = app.query("price", price)
    app.ask(prices, 1)

    def work():
        with app.Session() as session:
            session.execute(sa.text(f"WITH c AS (SELECT 1) {ZERO}"))

    app.run(work)
    assert app.ask(prices, 1) == (0, True)


@pytest.mark.parametrize(
    ("kind", "style", "opening"),
    [
        ("postgresql", "def", ["BEGIN; SET LOCAL lock_timeout = 1000"]),
        ("postgresql", "async", ["BEGIN", "COMMIT AND CHAIN"]),
        ("mariadb", "def", ["BEGIN", "COMMIT AND CHAIN"]),
        ("mariadb", "async", ["BEGIN", "ROLLBACK AND CHAIN"]),
    ],
)
def test_a_write_does_not_commit_the_transaction_around_it(apps, plain, style, opening):
    app = apps(plain, style, engine=AUTOCOMMIT)
    app.write(statements(*opening, ZERO, "ROLLBACK"))
    assert plain.sql("SELECT price FROM product WHERE id = 1") == [(10,)]


@on_mariadb
def test_a_write_keeps_the_table_locks_around_it(apps, plain, style):
    app = apps(plain, style, engine=AUTOCOMMIT)
    prices = app.query("price", price)
    app.ask(prices, 1)

    def locked(session):
        statements("LOCK TABLES product WRITE", ZERO)(session)
        with pytest.raises(sa.exc.DatabaseError, match="Lock wait timeout"):
            plain.sql("SET STATEMENT lock_wait_timeout = 0 FOR DELETE FROM product WHERE id = 99")
        assert session.scalar(sa.text("SELECT @@autocommit")) == 1
        statements("UNLOCK TABLES")(session)

    app.write(locked)
    assert app.ask(prices, 1) == (0, True)


@on_mariadb
def test_a_prepared_transaction_that_another_connection_commits(app, plain, namespace):
    prices = app.query("price", price)
    app.ask(prices, 1)
    with plain.engine.connect() as lost:
        for statement in f"XA BEGIN '{namespace}'", ZERO, f"XA END '{namespace}'", f"XA PREPARE '{namespace}'":
            lost.exec_driver_sql(statement)
        thread = lost.scalar(sa.text("SELECT CONNECTION_ID()"))
        lost.invalidate()
    eventually(lambda: not plain.sql(f"SELECT 1 FROM information_schema.processlist WHERE id = {thread}"))

    def recover():
        with app.engine.connect().execution_options(**AUTOCOMMIT) as connection:
            connection.commit_prepared(namespace, recover=True)

    app.run(recover)
    assert app.ask(prices, 1) == (0, True)


@blocking
@on_mariadb
def test_a_query_inside_a_set_statement(app):
    read = rows("SET STATEMENT max_statement_time = 60 FOR SELECT price FROM product WHERE id = :v")
    prices = app.query("price", read)
    assert app.loaded(prices, 1, 1) == [1]
    app.write(ZERO)
    assert app.loaded(prices, 1) == [1]


@on_sqlite
@pytest.mark.parametrize("opening", ["BEGIN", "SAVEPOINT s"])
def test_reading_the_catalog_leaves_a_transaction_free_to_write(apps, plain, style, opening):
    app = apps(plain, style, engine=AUTOCOMMIT)

    def overtaken(session):
        statements(opening, "SELECT 1")(session)
        plain.sql("UPDATE tag SET name = 'x'")
        statements(ZERO, "COMMIT")(session)

    app.write(overtaken)
    assert plain.sql("SELECT price FROM product WHERE id = 1") == [(0,)]
