"""Statements that read or write more than they name, and reads that no watched connection makes."""

import sqlalchemy as sa
from sqlalchemy import orm

from seawall import Cache, untracked
from seawall.orm import catalog
from seawall.outbox import install
from seawall.sqlalchemy import create_outbox, engines, watch
from tests.orm.marks import blocking, on_mariadb, on_postgresql, on_sqlite
from tests.orm.test_isolation import statements
from tests.support.staging import results, start
from verify.orm.store import price, rows
from verify.servers.rigs import eventually

RAISE = "UPDATE product SET price = price + 1 WHERE id = 1"
FIRST = "SELECT price FROM product WHERE id = 1"


def check(app, pairs):
    """Each read is cached, and each write changes it."""
    for number, (read, write) in enumerate(pairs):
        function = app.query(f"{number} {read}", rows(read))
        before = app.ask(function, 1)[0]
        assert not app.ask(function, 1)[1], read
        app.write(lambda session: session.connection().exec_driver_sql(write).close())  # noqa: B023
        assert app.ask(function, 1)[0] != before, write


@blocking  # asyncpg prepares each statement, and the server then keeps an immutable function's result itself
@on_postgresql
def test_reads_through_functions_whatever_they_declare(apps, own, style):
    own.sql(
        f"CREATE FUNCTION usual() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN ({FIRST}); END'",
        "CREATE FUNCTION relayed() RETURNS int IMMUTABLE RETURN usual()",
        f"CREATE FUNCTION worth(tag) RETURNS int STABLE LANGUAGE sql AS '{FIRST}'",
        "CREATE FUNCTION marked_up(a int, b int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT a + b + usual()'",
        "CREATE OPERATOR +# (LEFTARG = int, RIGHTARG = int, FUNCTION = marked_up)",
        "CREATE AGGREGATE gross(int) (SFUNC = marked_up, STYPE = int, INITCOND = 0)",
        "CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 2 * n'",
        "ALTER TABLE review ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY p ON review USING (stars + 15 > (SELECT price FROM product WHERE id = 1))",
    )
    app = apps(own, style)
    reads = ["usual()", "relayed()", "t.worth", "t.id +# 1", "gross(t.id)", f"query_to_xml('{FIRST}', true, true, '')"]
    check(app, [(f"SELECT ({read})::text FROM tag t WHERE t.id = 1", RAISE) for read in reads])
    pure, policed = (
        app.query(table, rows(f"SELECT twice(id) FROM {table} WHERE id = 1")) for table in ("tag", "review")
    )
    app.ask(pure, 1), app.ask(policed, 1), app.write(RAISE)
    assert not app.ask(pure, 1)[1] and app.ask(policed, 1)[1]


@on_postgresql
def test_writes_that_look_like_reads_on_postgresql(apps, own, style):
    own.sql(
        f"CREATE FUNCTION bump() RETURNS int LANGUAGE sql AS '{RAISE} RETURNING 1'",
        "CREATE FUNCTION calm() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN bump(); END'",
        f"CREATE FUNCTION parsed() RETURNS int BEGIN ATOMIC {RAISE} RETURNING 1; END",
        "CREATE FUNCTION touched(tag) RETURNS int LANGUAGE sql AS 'SELECT bump()'",
        "CREATE VIEW bumping AS SELECT calm(); CREATE VIEW outer_one AS SELECT * FROM bumping",
        "CREATE MATERIALIZED VIEW total AS SELECT sum(price) FROM product",
    )
    writes = [
        f"EXPLAIN ANALYSE {RAISE}",
        f"EXPLAIN (ANALYZE) /* {'long ' * 500} */ {RAISE}",
        "EXPLAIN ANALYZE SELECT bump()",
        "SELECT calm /* now */ ()",
        "SELECT * FROM outer_one",
        "SELECT 'a --', bump()\n",
        "SELECT parsed()",
        "SELECT t.touched FROM tag t",
        f"/* a /* b */ show */ {RAISE}",
        f"-- a\r{RAISE}",
        "CREATE TEMP TABLE scratch AS SELECT bump()",
        f"DO $$BEGIN {RAISE}; END$$",
    ]
    check(apps(own, style), [*((FIRST, each) for each in writes), ("TABLE total", "REFRESH MATERIALIZED VIEW total")])


@on_mariadb
def test_writes_that_look_like_reads_on_mariadb(apps, own, style):
    own.sql(
        f"CREATE FUNCTION bump() RETURNS int NO SQL BEGIN {RAISE}; RETURN 1; END",
        f"CREATE FUNCTION usual() RETURNS int DETERMINISTIC NO SQL RETURN ({FIRST})",
        "CREATE VIEW bumping AS SELECT bump()",
    )
    writes = ["SET @x = bump()", "DO bump()", "SELECT * FROM bumping", "ANALYZE SELECT bump()", f"# a\n{RAISE}"]
    check(apps(own, style), [*((FIRST, each) for each in [*writes, f"/*!50000 {RAISE} */"]), ("SELECT usual()", RAISE)])
    unusual = {"init_command": "SET sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI_QUOTES,STRICT_ALL_TABLES'"}
    either = "SELECT price FROM product WHERE id = 2 AND sku <> '\\' OR id = 1 -- it's"
    check(apps(own, style, engine={"connect_args": unusual}), [(either, RAISE), (FIRST, 'SELECT "bump"()')])


@on_sqlite
def test_a_temporary_trigger(apps, plain, style):
    app = apps(plain, style)
    trigger = f"CREATE TEMP TRIGGER t AFTER UPDATE ON tag BEGIN {RAISE}; END"
    sa.event.listen(app.engine, "connect", lambda connection, _: connection.cursor().execute(trigger))
    check(app, [(FIRST, "UPDATE tag SET name = 'x' WHERE id = 1")])


def test_a_temporary_table_is_its_connections_own_affair(app, monkeypatch, caplog):
    prices = app.query("price", price)
    picked = app.cached("picked", ignore=["session"])(lambda session: session.scalar(sa.text("SELECT n FROM pick")))
    app.ask(prices, 1)

    def work(n):
        with app.engine.connect() as connection:
            statements(f"CREATE TEMPORARY TABLE pick AS SELECT {n} AS n")(connection)
            connection.commit()
            assert picked(connection) == n
            connection.invalidate()

    readings, read = [], catalog.read
    monkeypatch.setattr(catalog, "read", lambda *given, **how: readings.append(1) or read(*given, **how))
    app.run(work, 1)
    assert not readings
    app.run(work, 2)
    assert app.ask(prices, 1) == (10, False) and "reads a temporary table" in caplog.text


@blocking
@on_postgresql
def test_connections_share_one_reading_of_the_catalog(app, monkeypatch):
    connections = [app.engine.connect() for _ in range(4)]
    app.cache.clear()
    readings, asking, read = [], [], catalog.read

    def slowly(*given, **how):
        readings.append(1)
        eventually(lambda: len(asking) == len(connections))
        return read(*given, **how)

    def ask(connection):
        with connection:
            asking.append(1)
            return connection.scalar(sa.text(FIRST))

    monkeypatch.setattr(catalog, "read", slowly)
    assert results([start(ask, each) for each in connections]) == [10] * 4 and len(readings) == 1


@on_postgresql
def test_a_refresh_by_another_program(apps, own):
    own.sql("CREATE MATERIALIZED VIEW total AS SELECT sum(price) FROM product", "CREATE UNIQUE INDEX ON total (sum)")
    with own.engine.begin() as connection:
        create_outbox(connection)
    app = apps(own, relay=True)
    total = app.query("total", rows("SELECT * FROM total"))
    for how in "", "CONCURRENTLY", "CONCURRENTLY":
        eventually(lambda: not app.ask(total, 1)[1])
        own.sql(RAISE, f"REFRESH MATERIALIZED VIEW {how} total")
        eventually(lambda: total(1) == total.plain(1))


def test_a_table_that_is_newer_than_the_triggers(apps, own, namespace, caplog):
    def install_triggers(*tables):
        engines.opener(own.engine)(lambda link: install.run(link, install.statements(link, namespace, tables)))
        app.cache.clear()

    app = apps(own)
    prices, later = app.query("price", price), app.query("later", rows("SELECT * FROM later WHERE id = :v"))
    install_triggers()
    app.ask(prices, 1), own.sql("CREATE TABLE later (id INT PRIMARY KEY)")
    assert app.loaded(later, 1, 1) == [1, 1]
    app.cache.clear()  # from here on the catalog has it
    assert app.loaded(later, 1, 1) == [1, 1] and app.loaded(prices, 1, 1) == [1]
    assert caplog.text.count("newer than the outbox's triggers") == 1
    install_triggers()
    assert app.loaded(later, 1, 1) == [1]


@on_sqlite
def test_an_engine_that_is_not_watched(app, apps, plain, style, caplog):
    other = apps(plain, style).engine  # which another Cache watches
    replica = sa.create_engine(plain.database.url)

    def through(engine):
        class Routing(orm.Session):
            def get_bind(self, *args, **kwargs):
                return engine

        def read(id):
            with Routing(app.engine) as session:
                return price(session, id)

        return read

    routed, foreign = app.cached("routed:{id}")(through(replica)), app.cached("foreign:{id}")(through(other))
    assert app.loaded(routed, 1, 1) == app.loaded(foreign, 1, 1) == [1, 1]
    assert caplog.text.count("an engine that is not watched") == caplog.text.count("another Cache watches") == 1
    assert app.loaded(app.cached("aged:{id}")(untracked()(through(replica))), 1, 1) == [1]
    with Cache("memory://", namespace="plain") as by_lifetime:
        aged = by_lifetime.cached("aged:{id}", ttl="1h")(through(replica))
        assert aged(1) == aged(1) and by_lifetime.stats().total.loads == 1
    watch(app.cache, replica)
    assert app.loaded(routed, 1, 1) == [1]
    app.write(RAISE)
    assert app.ask(routed, 1) == (11, True)
    replica.dispose()
