"""A `Connection` whose commit waits for a slow reader gives its pooled connection back, and its user cannot tell."""

import pytest
import sqlalchemy as sa

from seawall import Cache
from seawall._core import invalidation
from seawall.sqlalchemy import watch
from tests.orm.marks import blocking, on_mariadb, on_postgresql, on_sqlite
from verify.orm.store import Product, price

CHANGE = sa.text("UPDATE product SET price = price + 1 WHERE id = 1")
INSERT = "INSERT INTO product (price) VALUES (7)"


def round_a_commit(app, before, after=lambda *_: None):
    """Whether the connection was given back, and what `after` finds. The pool's next connection is another one."""

    def work():
        with app.engine.connect() as connection:
            app.engine.connect().close()
            kept = run(connection, before)
            connection.execute(CHANGE)
            connection.commit()
            return app.engine.pool.checkedout() == 0, run(connection, after, kept)

    def run(connection, step, *args):
        if callable(step):
            return step(connection, *args)
        result = connection.execute(sa.text(step))
        return result.scalar() if result.returns_rows else None

    return app.run(work)


@pytest.mark.parametrize(
    ("kind", "before", "after", "found"),
    [
        ("postgresql", "SET statement_timeout = '7s'", "SHOW statement_timeout", "7s"),
        ("postgresql", "SELECT set_config('app.user', 'ann', false)", 'SHOW "app.user"', "ann"),
        ("postgresql", "CREATE TEMP TABLE mine AS SELECT 5", "SELECT * FROM mine", 5),
        ("postgresql", "SELECT 5 INTO TEMP mine", "SELECT * FROM mine", 5),
        ("postgresql", "SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)", True),
        ("postgresql", "LISTEN news", "SELECT pg_listening_channels()", "news"),
        ("postgresql", "DECLARE c CURSOR WITH HOLD FOR SELECT 5", "FETCH c", 5),
        ("postgresql", "SELECT nextval('tag_id_seq')", "SELECT currval('tag_id_seq')", 101),
        ("postgresql", INSERT, "SELECT lastval()", 101),
        ("postgresql", INSERT + " RETURNING id", "SELECT currval('product_id_seq')", 101),
        ("postgresql", lambda connection: connection.execute(sa.insert(Product)), "SELECT lastval()", 101),
        ("postgresql", "UPDATE review SET id = DEFAULT WHERE id = 1", "SELECT lastval()", 101),
        ("mariadb", "SET @user = 'ann'", "SELECT @user", "ann"),
        ("mariadb", "SELECT @n := 5", "SELECT @n", 5),
        ("mariadb", "SET LOCAL max_statement_time = 7", "SELECT @@max_statement_time", 7),
        ("mariadb", "SELECT GET_LOCK('a', 0)", "SELECT RELEASE_LOCK('a')", 1),
        ("sqlite", "PRAGMA cache_size = 7", "PRAGMA cache_size", 7),
        ("sqlite", INSERT, "SELECT last_insert_rowid()", 7),
    ],
)
def test_a_statement_that_leaves_something_pins_the_connection(app, slow, before, after, found):
    assert round_a_commit(app, before, after) == (False, found)


@on_postgresql
@blocking
def test_so_does_a_stored_function(apps, own, style, slow):
    own.sql("CREATE FUNCTION enter() RETURNS void LANGUAGE plpgsql AS $$BEGIN LISTEN news; END$$")
    assert round_a_commit(apps(own), "SELECT enter()", "SELECT pg_listening_channels()") == (False, "news")


@on_postgresql
@pytest.mark.parametrize("table", ["line", "invoice"])
def test_so_does_a_trigger_even_at_the_end_of_a_cascade(apps, own, style, slow, table):
    own.sql(
        "CREATE TABLE invoice (id INT PRIMARY KEY); CREATE TABLE line (id INT REFERENCES invoice ON DELETE CASCADE)",
        "INSERT INTO invoice VALUES (1); INSERT INTO line VALUES (1); CREATE SEQUENCE serial START 7",
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM nextval('serial'); RETURN OLD; END$$",
        "CREATE TRIGGER t AFTER DELETE ON line FOR EACH ROW EXECUTE FUNCTION f()",
    )
    assert round_a_commit(apps(own, style), f"DELETE FROM {table}", "SELECT lastval()") == (False, 7)


@pytest.mark.parametrize(
    ("kind", "before"),
    [
        ("postgresql", "SET LOCAL statement_timeout = '7s'"),
        ("postgresql", "SELECT set_config('app.user', 'ann', true)"),
        ("postgresql", "SELECT price FROM product WHERE id = 1 FOR UPDATE"),
        ("postgresql", lambda connection: connection.begin_nested().commit()),
        ("mariadb", INSERT),
        ("sqlite", "DELETE FROM review"),
    ],
)
def test_everyday_statements_do_not(app, slow, before):
    assert round_a_commit(app, before, "SELECT price FROM product WHERE id = 1") == (True, 11)


@on_mariadb
def test_the_last_key_is_carried_over(app, slow):
    assert round_a_commit(app, INSERT, "SELECT price FROM product WHERE id = LAST_INSERT_ID()") == (True, 7)


@on_postgresql
def test_lastval_is_never_another_users(app, slow):
    def insert_twice(connection):
        with app.engine.begin() as other:
            other.execute(sa.text(INSERT))
        connection.execute(sa.text(INSERT + " RETURNING id")).all()

    assert round_a_commit(app, insert_twice, "SELECT lastval()") == (False, 102)
    assert round_a_commit(app, insert_twice, "SELECT lastval()") == (False, 104)


@pytest.mark.parametrize(
    ("take", "use", "found"),
    [
        (lambda c: c.execute(sa.text("SELECT id FROM tag ORDER BY id")), lambda _, rows: len(rows.all()), 3),
        (lambda c: c.connection.dbapi_connection, lambda c, raw: c.connection.dbapi_connection is raw, True),
        (lambda c: c.info.update(user="ann"), lambda c, _: c.info["user"], "ann"),
    ],
)
@on_postgresql
def test_what_the_application_holds_of_it_pins_it(app, slow, take, use, found):
    assert round_a_commit(app, take, use) == (False, found)


@on_postgresql
def test_whoever_has_a_lock_elsewhere_does_not_wait_for_the_pool(app, slow):
    def work():
        with app.engine.begin() as locking, app.engine.connect() as connection:
            locking.execute(sa.text("UPDATE tag SET name = 'x'"))
            connection.execute(CHANGE)
            connection.commit()
            return app.engine.pool.checkedout()

    assert app.run(work) == 2


@on_postgresql
def test_the_next_connection_gets_the_same_options(app, slow):
    found = round_a_commit(
        app, lambda c: c.execution_options(isolation_level="SERIALIZABLE"), "SHOW transaction_isolation"
    )
    assert found == (True, "serializable")


def test_one_that_commits_each_statement_goes_on_doing_so(app, slow):
    def work():
        with app.engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            for _ in range(3):
                connection.execute(CHANGE)
                seen.append((app.engine.pool.checkedout(), app.ask(prices, 1)[0]))
            connection.rollback()

    seen, prices = [], app.query("price", price)
    app.run(work)
    assert seen == [(0, 11), (0, 12), (0, 13)]


@on_postgresql
def test_a_full_pool_fails_the_next_statement_and_not_the_commit(apps, plain, style, slow):
    def work():
        with app.engine.connect() as connection:
            connection.execute(CHANGE)
            connection.commit()
            with app.engine.connect(), pytest.raises(sa.exc.TimeoutError):
                connection.execute(CHANGE)
            return connection.scalar(sa.select(Product.price).filter_by(id=1))

    app = apps(plain, style, engine={"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.01})
    assert app.run(work) == 11


@on_sqlite
def test_a_prompt_wait_keeps_the_connection(app, monkeypatch):
    monkeypatch.setattr(invalidation, "_SLOW", 60)
    assert round_a_commit(app, "SELECT 1") == (False, None)


def test_a_database_in_memory_is_the_connections_own(slow):
    engine = sa.create_engine("sqlite://", poolclass=sa.QueuePool)
    sa.event.listen(engine, "connect", lambda raw, _: raw.execute("CREATE TABLE t AS SELECT 1 AS n"))
    with Cache("memory://", namespace="pins") as cache:
        watch(cache, engine)
        with engine.connect() as connection:
            engine.connect().close()
            connection.exec_driver_sql("UPDATE t SET n = 2")
            connection.commit()
            assert connection.exec_driver_sql("SELECT n FROM t").scalar() == 2
