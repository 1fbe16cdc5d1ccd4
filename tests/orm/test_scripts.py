"""Several statements in one text, and procedures, which a server is still running when it gives its first result."""

import pytest
import sqlalchemy as sa

from seawall.sqlalchemy import create_outbox
from tests.orm.marks import blocking, on_mariadb
from tests.orm.test_isolation import AUTOCOMMIT, ZERO, statements
from tests.support.staging import results, start
from verify.orm.store import price
from verify.servers.rigs import eventually

SCRIPTS = {"connect_args": {"client_flag": 1 << 16 | 2}}  # as all drivers of MySQL but PyMySQL have it by default
WAITING = "SELECT 1 FROM information_schema.processlist WHERE state = 'User lock'"


@on_mariadb
@pytest.mark.parametrize("way", ["script", "procedure"])
def test_names_go_out_after_the_last_statement(apps, own, style, way):
    script = f"SELECT 7; DO GET_LOCK('gate', 60); DO RELEASE_LOCK('gate'); {ZERO}"
    own.sql(f"CREATE PROCEDURE slowly() BEGIN {script}; END")
    reader, writer = apps(own), apps(own, style, engine=AUTOCOMMIT | SCRIPTS)
    prices = reader.query("price", price)
    reader.ask(prices, 1), writer.write("UPDATE tag SET name = 'x'")

    def meanwhile(gate):
        eventually(lambda: own.sql(WAITING))
        reader.ask(prices, 1)
        gate.exec_driver_sql("DO RELEASE_LOCK('gate')")

    with own.engine.connect() as gate:
        gate.exec_driver_sql("DO GET_LOCK('gate', 0)")
        reading = start(meanwhile, gate)
        text = sa.text(script if way == "script" else "CALL slowly()")
        assert writer.write(lambda session: session.execute(text).all()) == [(7,)]
        results([reading])
    assert reader.ask(prices, 1) == (0, True)


@on_mariadb
@pytest.mark.parametrize("outbox", [False, True])
def test_a_script_that_fails_halfway(apps, own, style, outbox):
    with own.engine.begin() as connection:
        create_outbox(connection)
    app = apps(own, style, engine=AUTOCOMMIT | SCRIPTS, outbox=outbox, relay=False)
    prices = app.query("price", price)
    app.ask(prices, 1)
    with pytest.raises(sa.exc.IntegrityError):
        app.write(f"{ZERO}; SELECT 1; INSERT INTO tag (id) VALUES (1)")
    assert app.ask(prices, 1) == (0, True)
    assert bool(own.sql("SELECT 1 FROM seawall_outbox")) == outbox


@on_mariadb
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK", "DO 0; COMMIT"])
def test_a_transaction_that_a_script_begins(apps, plain, style, ending):
    reader, app = apps(plain), apps(plain, style, engine=AUTOCOMMIT | SCRIPTS)
    prices = reader.query("price", price)

    def work(session):
        statements(f"START TRANSACTION; {ZERO}", "UPDATE product SET price = 0 WHERE id = 2")(session)
        assert [reader.ask(prices, id)[0] for id in (1, 2)] == [10, 20]
        statements(ending)(session)
        assert reader.ask(prices, 1)[0] == reader.ask(prices, 2)[0] / 2 == (10 if ending == "ROLLBACK" else 0)
        reader.ask(prices, 3)
        statements("UPDATE product SET price = 0 WHERE id = 3")(session)
        assert reader.ask(prices, 3) == (0, True)

    app.write(work)


@blocking
@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
@pytest.mark.parametrize("script", [f"{ZERO}; COMMIT", f"BEGIN; {ZERO}; COMMIT; BEGIN;"])
def test_a_script_that_commits_behind_its_sessions_back(apps, plain, style, script):
    app = apps(plain, style, engine=SCRIPTS if plain.kind == "mariadb" else {})
    prices = app.query("price", price)
    app.ask(prices, 1)
    with app.Session() as session:
        app.run(session.execute, sa.text(script))
    assert app.ask(prices, 1) == (0, True)


@on_mariadb
def test_a_transaction_that_the_server_ends_unasked(apps, own, style):
    reader, app = apps(own), apps(own, style, engine=AUTOCOMMIT)
    prices = reader.query("price", price)

    def work(session):
        statements("BEGIN", "ANALYZE TABLE tag")(session)
        reader.ask(prices, 1)
        statements(ZERO)(session)
        assert reader.ask(prices, 1) == (0, True)

    app.write(work)
