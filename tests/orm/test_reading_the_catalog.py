"""How much of the catalog a process reads, how often, and whom it tells."""

import os

import pytest
import sqlalchemy as sa

from seawall.ext import Process
from seawall.orm import catalog
from tests.orm.marks import blocking, on_postgresql, on_sqlite
from tests.orm.test_isolation import statements
from tests.orm.test_tenants import VARY, reader, visit
from tests.support.staging import results, start
from verify.orm.store import price, rows
from verify.servers.rigs import eventually

ENTER = "SET LOCAL search_path = {}, public"


@pytest.fixture
def parts(monkeypatch):
    """The schemas whose tables were read, in order."""
    found, read = [], catalog.read_part
    monkeypatch.setattr(catalog, "read_part", lambda link, home: found.append(home) or read(link, home))
    return found


def add_tenants(own, *names):
    for name in names:
        own.sql(f"CREATE SCHEMA {name}; CREATE TABLE {name}.invoice (id INT PRIMARY KEY, n INT)")
        own.sql(f"INSERT INTO {name}.invoice VALUES (1, 0), (2, 0)")


@on_postgresql
def test_only_the_schemas_in_use_are_read(apps, own, style, parts):
    add_tenants(own, "a", "b", "c", "d")
    own.sql("CREATE SCHEMA archive; CREATE TABLE archive.old (id INT)")
    app = apps(own, style, cache=VARY)
    first = reader(app, "SELECT n FROM invoice WHERE id = 1")
    assert [visit(app, name, ENTER, first) for name in "abab"] == [0] * 4 and app.loads == 2
    visit(app, "a", ENTER, statements("UPDATE invoice SET n = 1 WHERE id = 2", "UPDATE c.invoice SET n = 1"))
    assert visit(app, "a", ENTER, first) == 0 and app.loads == 2
    assert parts == ["public", "a", "b", "c"]


@blocking
@on_postgresql
def test_connections_share_one_reading_of_a_schema(apps, own, style, monkeypatch):
    add_tenants(own, "a")
    app = apps(own, style)
    app.write("SELECT 1")
    readings, asking, read = [], [], catalog.read_part

    def slowly(*given):
        readings.append(1)
        eventually(lambda: len(asking) == 3)
        return read(*given)

    def write(id):
        with app.engine.begin() as connection:
            asking.append(1)
            connection.execute(sa.text(f"INSERT INTO a.invoice (id) VALUES ({id})"))

    monkeypatch.setattr(catalog, "read_part", slowly)
    results([start(write, id) for id in (7, 8, 9)])
    assert len(readings) == 1


@on_postgresql
def test_tables_that_share_only_their_name_go_by_their_own_values(apps, own):
    own.sql(
        "CREATE SCHEMA auth; CREATE TABLE auth.tag (id TEXT PRIMARY KEY, weight INT)",
        "INSERT INTO auth.tag VALUES ('x', 1), ('y', 2)",
    )
    app, writer = apps(own), apps(own)
    usual = app.query("usual", rows("SELECT name FROM tag WHERE id = :v"))
    by_id = app.query("id", rows("SELECT weight FROM auth.tag WHERE id = :v"))
    by_weight = app.query("weight", rows("SELECT id FROM auth.tag WHERE weight = :v"))
    both = app.query("both", rows("SELECT name, weight FROM tag, auth.tag a WHERE tag.id = :v AND a.id = 'x'"))

    def reloads():
        return app.loaded(usual, 1, 2), app.loaded(by_id, "x", "y"), app.loaded(by_weight, 2, 7), app.loaded(both, 1)

    reloads(), reloads()
    writer.write("INSERT INTO auth.tag (id, weight) VALUES ('z', 7)")
    assert reloads()[:3] == ([], [], [7])
    writer.write("UPDATE auth.tag SET weight = 5 WHERE id = 'x'")
    found = reloads()
    assert (found[0], found[1], found[3]) == ([], ["x"], [1])
    writer.write("UPDATE tag SET name = 'z' WHERE id = 1")
    assert reloads() == ([1], [], [], [1])
    writer.write("UPDATE auth.tag a SET weight = 6 FROM tag WHERE a.id = 'x' AND tag.id = 1")
    assert "x" in reloads()[1]


@on_postgresql
def test_a_trigger_reaches_a_schema_that_its_writer_has_not_read(apps, own):
    own.sql(
        "CREATE SCHEMA audit; CREATE TABLE audit.log (id INT PRIMARY KEY); INSERT INTO audit.log VALUES (1)",
        "CREATE TABLE audit.note (log INT REFERENCES audit.log ON UPDATE CASCADE); INSERT INTO audit.note VALUES (1)",
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE audit.log SET id = 2; RETURN NULL; END'",
        "CREATE TRIGGER t AFTER UPDATE ON tag EXECUTE FUNCTION f()",
    )
    app, writer = apps(own), apps(own)
    notes = app.query("note", rows("SELECT * FROM audit.note WHERE log = :v"))
    bloom = app.cache.bloom("log:{id}", source=lambda: [id for (id,) in own.sql("TABLE audit.log")], capacity=100)
    found = app.cached("log:{id}", guard=bloom)(lambda id: id)
    assert bloom.wait_ready() and found(2) is None
    writer.write("SELECT 1"), app.loaded(notes, 2, 2)
    writer.write("UPDATE tag SET name = 'x' WHERE id = 1")
    assert app.ask(notes, 2) == (["(2,)"], True) and found(2) == 2


@on_postgresql
def test_a_process_that_finds_other_columns_in_a_schema_tells_the_others(apps, own, parts):
    add_tenants(own, "a", "b")
    old, write = apps(own), "UPDATE a.invoice SET n = n + 1 WHERE id = 1"
    old.write(write)
    own.sql("ALTER TABLE a.invoice ADD COLUMN twice INT GENERATED ALWAYS AS (2 * n) STORED")
    new = apps(own)
    twice = new.query("twice", rows("SELECT twice FROM a.invoice WHERE id = :v"))
    for n in 2, 3:
        new.loaded(twice, 1, 1), old.write(write)
        assert new.ask(twice, 1)[0] == [f"({2 * n},)"]
    assert parts.count("a") == 3


@on_sqlite
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_worker_that_forks_for_each_job_announces_the_schema_once(apps, own, monkeypatch):
    app = apps(own, engine={"poolclass": sa.NullPool})
    prices = app.query("price", price)
    sent, invalidate = [], Process.invalidate
    monkeypatch.setattr(Process, "invalidate", lambda *given, **how: sent.extend(given[1]) or invalidate(*given, **how))

    def job():
        if (child := os.fork()) == 0:
            status = 99
            try:
                app.run(prices.plain, 1)
                status = sum("sql:#" in name for name in sent)
            finally:
                os._exit(status)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert [job(), job(), job()] == [1, 0, 0]
    own.sql("ALTER TABLE tag ADD COLUMN weight INT")
    assert [job(), job()] == [1, 0]
