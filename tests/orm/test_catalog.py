"""What only the database knows: triggers, functions, engines, rights, and changes to the schema."""

import dataclasses
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from seawall import Cache
from seawall.sqlalchemy import watch
from seawall.testing import Sandbox
from tests.orm.marks import on_postgresql
from verify.orm.store import Product, Review, price, rows

TRIGGERS = {
    "sqlite": ["CREATE TRIGGER t AFTER INSERT ON review BEGIN {}; END"],
    "mariadb": ["CREATE TRIGGER t AFTER INSERT ON review FOR EACH ROW {}"],
    "postgresql": [
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {}; RETURN NULL; END $$",
        "CREATE TRIGGER t AFTER INSERT ON review FOR EACH ROW EXECUTE FUNCTION f()",
    ],
}
RAISE = "UPDATE product SET price = price + 1 WHERE id = NEW.product_id"


def test_triggers_and_migrations(apps, own):
    app, migrator = apps(own), apps(own)
    prices, names = app.query("price", price), app.query("tag", rows("SELECT * FROM tag WHERE id = :v"))
    app.ask(prices, 1), app.ask(names, 1)
    for statement in ["ALTER TABLE tag ADD COLUMN weight INTEGER", *TRIGGERS[own.kind]]:
        migrator.write(statement.format(RAISE))
    assert app.ask(names, 1)[1] and app.ask(prices, 1) == (10, True)
    app.write(lambda session: session.add(Review(product_id=1)))
    assert app.ask(prices, 1) == (11, True) and not app.ask(names, 1)[1]


def test_a_writer_that_predates_a_column_does_not_miss_its_readers(apps, own):
    old = apps(own)
    with old.Session.begin() as session:
        session.execute(sa.text("UPDATE category SET name = 'x' WHERE id = 1"))
    own.sql("ALTER TABLE tag ADD COLUMN weight INTEGER DEFAULT 0")
    with old.Session.begin() as session:
        session.execute(sa.text("UPDATE tag SET name = 'light' WHERE id = 1"))
        new = apps(own)
        light = new.query("light", rows("SELECT name FROM tag WHERE weight = :v"))
        assert new.loaded(light, 0, 0) == [0]
    assert new.loaded(light, 0) == [0]
    old.write("UPDATE tag SET name = 'lighter' WHERE id = 1")
    assert new.loaded(light, 0) == [0]


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_stored_functions(apps, own):
    if own.kind == "postgresql":
        own.sql(
            "CREATE FUNCTION top() RETURNS int STABLE LANGUAGE sql AS 'SELECT max(price) FROM product'",
            "CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'UPDATE product SET price = 0; SELECT 1'",
        )
    else:
        own.sql(
            "CREATE FUNCTION top() RETURNS int READS SQL DATA RETURN (SELECT max(price) FROM product)",
            "CREATE FUNCTION wipe() RETURNS int BEGIN UPDATE product SET price = 0; RETURN 1; END",
        )
    app = apps(own)
    top, prices = app.query("top", rows("SELECT top()")), app.query("price", price)
    assert app.loaded(top, 0, 0) == [0]
    app.write("UPDATE product SET price = 99 WHERE id = 1")
    assert app.loaded(top, 0) == [0] and app.ask(prices, 1) == (99, True)
    app.write("SELECT wipe()")
    assert app.ask(prices, 1) == (0, True)


@pytest.mark.parametrize("kind", ["mariadb"])
def test_what_no_rollback_takes_back(apps, own):
    own.sql("CREATE TABLE note (id INT PRIMARY KEY, n INT) ENGINE=MyISAM")
    app = apps(own)
    notes, prices = app.query("note", rows("SELECT n FROM note WHERE id = :v")), app.query("price", price)
    app.ask(notes, 1), app.ask(prices, 1)
    with app.Session() as session:
        session.execute(sa.text("INSERT INTO note VALUES (1, 1)"))
        session.rollback()
        assert app.ask(notes, 1)[1]
        session.execute(sa.text("UPDATE product SET price = 0 WHERE id = 1"))
        session.execute(sa.text("ANALYZE TABLE note"))  # which commits
        session.rollback()
    assert app.ask(prices, 1) == (0, True)


@pytest.mark.parametrize("kind", ["mariadb"])
def test_values_that_the_server_makes_fit(apps, own):
    own.sql("CREATE TABLE note (n TINYINT)")
    strict, loose = apps(own), apps(own, engine={"connect_args": {"init_command": "SET sql_mode = ''"}})
    notes = strict.query("note", rows("SELECT n FROM note WHERE n = :v"))
    for app, verb in (strict, "INSERT IGNORE"), (loose, "INSERT"):
        strict.ask(notes, 127)
        app.write(f"{verb} INTO note (n) VALUES (300)")
        assert strict.ask(notes, 127)[1]


@on_postgresql
def test_partitions_tenants_and_triggers_that_set_columns(apps, own):
    own.sql(
        "CREATE TABLE event (n INT) PARTITION BY RANGE (n)",
        "CREATE TABLE early PARTITION OF event FOR VALUES FROM (0) TO (9)",
        "CREATE SCHEMA tenant",
        "CREATE TABLE tenant.tag (id INT PRIMARY KEY, weight INT)",
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.stars := 9; RETURN NEW; END $$",
        "CREATE TRIGGER t BEFORE UPDATE ON review FOR EACH ROW EXECUTE FUNCTION f()",
    )
    app = apps(own)
    for read, write in [
        ("SELECT * FROM early WHERE n = :v", "INSERT INTO event (n) VALUES (1)"),
        ("SELECT * FROM event WHERE n = :v", "DELETE FROM early WHERE n = 1"),
        ("SELECT * FROM tenant.tag WHERE weight = :v", "INSERT INTO tenant.tag (id, weight) VALUES (7, 1)"),
        ("SELECT * FROM review WHERE stars = 9", "UPDATE review SET product_id = 1 WHERE id = 5"),
    ]:
        function = app.query(read, rows(read))
        assert app.loaded(function, 1, 1) == [1]
        app.write(write)
        assert app.loaded(function, 1) == [1]


@on_postgresql
def test_a_snapshot_from_before_a_migration_does_not_set_the_schema(apps, own):
    app, migrator = apps(own, engine={"isolation_level": "REPEATABLE READ"}), apps(own)
    prices = migrator.query("price", price)
    with app.Session() as old:
        old.execute(sa.text("SELECT 1"))
        for statement in TRIGGERS["postgresql"]:
            migrator.write(statement.format(RAISE))
        app.cache.invalidate("anything")  # by which it has heard
        old.execute(sa.text("SELECT 1"))
    migrator.ask(prices, 1)
    app.write(lambda session: session.add(Review(product_id=1)))
    assert migrator.ask(prices, 1) == (11, True)


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_a_writer_that_may_not_read_whole_rows(apps, own, namespace):
    user = namespace if own.kind == "postgresql" else f"{namespace}@'127.0.0.1'"
    own.sql(f"CREATE USER {user}", f"GRANT UPDATE ON product TO {user}", f"GRANT SELECT (id) ON product TO {user}")
    url = sa.make_url(own.database.url).set(username=namespace).render_as_string()
    reader, writer = apps(own), apps(SimpleNamespace(database=dataclasses.replace(own.database, url=url)))
    prices = reader.query("price", price)
    for new in range(2):
        reader.ask(prices, 1)
        writer.write(f"UPDATE product SET price = {new} WHERE id = 1")
        assert reader.ask(prices, 1) == (new, True)


def test_other_databases_of_one_cache_do_not_disturb_each_other(apps, stores):
    stores("sqlite").refill(), stores("postgresql").refill()
    one = apps(stores("sqlite"))
    prices = one.query("price", price)
    one.ask(prices, 2)
    with one.Session.begin() as session:
        session.execute(sa.text("UPDATE product SET price = 0 WHERE id = 1"))
        apps(stores("postgresql")).write("SELECT 1")
    assert not one.ask(prices, 2)[1]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_in_memory_and_across_a_sandbox(plain):
    cache, engine = Cache("memory://", namespace="test"), sa.create_engine(plain.database.url)
    watch(cache, engine)

    @cache.cached("price", ttl="1h")
    def first():
        with engine.connect() as connection:
            return connection.scalar(sa.select(Product.price).filter_by(id=1))

    def play(old, new):
        assert first() == first() == old
        with engine.begin() as connection:
            connection.execute(sa.update(Product).filter_by(id=1).values(price=new))
        assert first() == first() == new and cache.stats().total.loads == 2

    play(10, 1)
    with Sandbox():
        play(1, 2)
    play(2, 3)
    cache.close(), engine.dispose()


@on_postgresql
def test_a_parameter_that_takes_its_type_from_another_use(app):
    prices = app.query("price", price)
    app.loaded(prices, 1, 2)
    update = sa.text("UPDATE product SET price = 0 WHERE sku = :sku OR :sku IS NULL")
    app.write(lambda session: session.execute(update, {"sku": "s1"}))
    assert app.loaded(prices, 1, 2) == [1]


UNREADABLE = {"postgresql": ("JSON", r"""'"\u0000"'"""), "sqlite": ("TEXT", "CAST(x'e9' AS TEXT)")}


@pytest.mark.parametrize("kind", list(UNREADABLE))
def test_a_value_that_cannot_be_fetched_does_not_fail_the_write(apps, own):
    sort, value = UNREADABLE[own.kind]
    own.sql(f"ALTER TABLE product ADD COLUMN extra {sort}", f"UPDATE product SET extra = {value}")
    app = apps(own)
    prices = app.query("price", price)
    app.loaded(prices, 1, 2)
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.loaded(prices, 1, 2) == [1]


def test_a_column_that_goes_unannounced_does_not_fail_the_write(apps, own, style):
    app = apps(own, style)
    stars = app.query("stars", rows("SELECT stars FROM review WHERE id = :v"))
    for new in range(8):  # by which drivers have prepared their statements
        if new == 7:
            own.sql("ALTER TABLE review DROP COLUMN token")
        app.ask(stars, 1)
        app.write(lambda session: session.execute(sa.text("UPDATE review SET stars = :n WHERE id = 1"), {"n": new}))  # noqa: B023
        assert app.ask(stars, 1) == ([f"({new},)"], True)


@on_postgresql
def test_functions_that_defaults_call(apps, own):
    own.sql(
        "CREATE FUNCTION bump() RETURNS int LANGUAGE sql AS 'UPDATE product SET price = price + 1; SELECT 1'",
        "CREATE FUNCTION code() RETURNS text LANGUAGE sql AS $$ SELECT replace(random()::text, '.', '') $$",
        "ALTER TABLE review ALTER stars SET DEFAULT bump()",
        "ALTER TABLE tag ALTER name SET DEFAULT code()",
    )
    app = apps(own)
    prices = app.query("price", price)
    app.ask(prices, 1)
    app.write("INSERT INTO tag DEFAULT VALUES")
    assert app.ask(prices, 1) == (10, False)
    app.write("INSERT INTO review (product_id) VALUES (1)")
    assert app.ask(prices, 1) == (11, True)
