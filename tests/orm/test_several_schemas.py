"""A process knows only the schemas that it uses. That must cost it no invalidation, and little precision."""

import contextlib
import random

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from seawall.orm import Rows, catalog
from seawall.orm.link import Link
from seawall.sqlalchemy import invalidate_on_commit
from tests.orm.marks import blocking, on_postgresql
from tests.orm.test_isolation import statements
from tests.orm.test_tenants import VARY, reader, visit
from verify.orm.store import rows

pytestmark = on_postgresql

ENTER = "SET LOCAL search_path = {}, public"
BODY = "CREATE FUNCTION {} RETURNS {} LANGUAGE plpgsql {} AS $$BEGIN {}; RETURN NULL; END$$"
# Each tenant's tables set off something else, so a writer that takes one for another leaves an old value.
UNLIKE = (
    "CREATE TABLE person (id INT PRIMARY KEY, n INT)",
    "CREATE SCHEMA audit; CREATE TABLE audit.log (id INT PRIMARY KEY, n INT)",
    "CREATE TABLE audit.mark (id INT, n INT); CREATE SCHEMA far; CREATE TABLE far.total (id INT, n INT)",
    *(
        f"CREATE SCHEMA {name}; CREATE TABLE {name}.invoice (id INT PRIMARY KEY, n INT);"
        f"CREATE TABLE {name}.line (id INT, n INT); CREATE TABLE {name}.log (id INT, n INT)"
        for name in "abc"
    ),
    'CREATE TABLE c."Person" (id INT, n INT); CREATE VIEW far.bills AS TABLE b.invoice',
    "ALTER TABLE b.line ADD FOREIGN KEY (id) REFERENCES b.invoice ON DELETE CASCADE ON UPDATE CASCADE",
    "ALTER TABLE c.invoice ADD FOREIGN KEY (id) REFERENCES person ON DELETE CASCADE",
    "ALTER TABLE c.line ADD FOREIGN KEY (id) REFERENCES c.invoice ON DELETE CASCADE",
    BODY.format("audit.tally()", "trigger", "SET search_path = audit", "UPDATE log SET n = n + 1"),
    BODY.format("audit.pass_on()", "trigger", "", "UPDATE audit.mark SET n = n + 1"),
    BODY.format("far.add()", "trigger", "", "UPDATE far.total SET n = n + 1"),
    BODY.format("bump(i INT)", "int", "", "UPDATE line SET n = n + 1 WHERE id = i"),
    "CREATE TRIGGER t AFTER INSERT OR UPDATE ON a.line EXECUTE FUNCTION audit.tally()",
    "CREATE TRIGGER t AFTER UPDATE ON audit.log EXECUTE FUNCTION audit.pass_on()",
    "CREATE TRIGGER t AFTER DELETE ON c.line EXECUTE FUNCTION far.add()",
    'CREATE TRIGGER t AFTER UPDATE ON c."Person" EXECUTE FUNCTION far.add()',
)
SHARED = ("person", "audit.log", "audit.mark", "far.total", 'c."Person"')
OWN = ("invoice", "line", "log")
WRITES = (
    "UPDATE {table} SET n = n + 1 WHERE id = {id}",
    "UPDATE {table} SET id = id + 100 WHERE id = {id}",
    "DELETE FROM {table} WHERE id = {id}",
    "INSERT INTO {table} VALUES ({id}, 0)",
    "WITH gone AS (DELETE FROM {table} WHERE id = {id} RETURNING id) SELECT * FROM gone",
    "SELECT bump({id})",
    'UPDATE "Person" SET n = n + 1',
    "SET LOCAL search_path = {other}, public; DELETE FROM invoice WHERE id = {id}; SELECT 1",
    "UPDATE far.bills SET id = id + 200 WHERE id = {id}",
)
READS = (
    "SELECT string_agg(id || ':' || n, ',' ORDER BY id, n) FROM {table}",
    "SELECT sum(n) FROM {table} WHERE id = {id}",
    "WITH {bare} AS (SELECT n FROM {table}) SELECT sum(n) FROM {bare}",
)


@pytest.fixture
def unlike(own):
    tables = [*SHARED, *(f"{home}.{name}" for home in "abc" for name in OWN)]
    own.sql(*UNLIKE, *(f"INSERT INTO {table} SELECT generate_series(1, 12), 0" for table in tables))
    return own


@pytest.fixture
def named(monkeypatch):
    """The names whose tables were read in all schemas."""
    found, read = [], catalog.read_namesakes
    monkeypatch.setattr(catalog, "read_namesakes", lambda link, name: found.append(name) or read(link, name))
    return found


def schemas_of(app):
    return app.engine.dialect._seawall.schema_cache()


def review(app):
    """As after five minutes."""
    schemas_of(app).layouts[""].until = 0


def is_fresh(app, name, function):
    return visit(app, name, ENTER, function) == visit(app, name, ENTER, function.plain)


def test_nothing_is_read_of_the_tables_of_an_unused_schema(apps, unlike, style, monkeypatch):
    unlike.sql(
        "CREATE SCHEMA idle; CREATE TABLE idle.unused (id INT PRIMARY KEY) PARTITION BY RANGE (id)",
        "CREATE TABLE idle.unused_1 PARTITION OF idle.unused DEFAULT",
        "CREATE TABLE idle.invoice (unused_id INT REFERENCES idle.unused ON DELETE CASCADE)",
        "CREATE TRIGGER unused AFTER UPDATE ON idle.invoice EXECUTE FUNCTION far.add()",
    )
    answers, query = [], Link.query
    monkeypatch.setattr(Link, "query", lambda *given: answers.append(query(*given)) or answers[-1])
    app = apps(unlike, style, cache=VARY)
    lines = reader(app, "SELECT count(*) FROM line")
    assert visit(app, "b", ENTER, lines) == 12
    visit(app, "b", ENTER, statements("DELETE FROM invoice WHERE id = 1"))
    assert visit(app, "b", ENTER, lines) == 11
    assert "'invoice'" in repr(answers) and "unused" not in repr(answers)


def test_only_a_write_that_can_leave_its_schema_reads_others(apps, unlike, style, named):
    app = apps(unlike, style, cache=VARY)
    visit(app, "b", ENTER, statements("DELETE FROM invoice WHERE id = 1", "UPDATE line SET n = 1"))
    app.write("INSERT INTO person VALUES (99, 0)"), app.write("UPDATE person SET n = 1")
    app.write("CREATE TEMP TABLE made_up (id INT)"), app.write("DROP TABLE IF EXISTS made_up, never_made")
    assert named == []
    app.write("DELETE FROM person WHERE id = 2")
    assert named[:2] == ["invoice", "line"] and {"total", "log", "mark"} <= set(named)


def test_what_a_write_reaches_elsewhere_is_not_every_table(apps, unlike, style):
    app, writer = apps(unlike, style), apps(unlike, style)
    marks = app.query("mark", rows("SELECT n FROM audit.mark WHERE id = :v"))
    tags = app.query("tag", rows("SELECT name FROM tag WHERE id = :v"))
    writer.write("SELECT 1"), app.loaded(marks, 1, 1), app.loaded(tags, 1, 1)
    writer.write("UPDATE a.line SET n = 1 WHERE id = 1")
    assert (app.loaded(marks, 1), app.loaded(tags, 1)) == ([1], [])


def test_rows_that_are_named_by_hand_cascade_in_a_schema_that_was_not_read(apps, unlike):
    app, writer = apps(unlike), apps(unlike)
    lines = app.query("line", rows("SELECT n FROM b.line WHERE id = :v"))
    writer.write("SELECT 1"), app.loaded(lines, 1, 1)

    def delete(session):
        session.connection().connection.cursor().execute("DELETE FROM b.invoice WHERE id = 1")
        invalidate_on_commit(session, Rows("invoice", id=1))

    writer.write(delete)
    assert app.ask(lines, 1) == ([], True)


def test_dropping_a_table_of_a_schema_that_was_not_read_is_a_migration(apps, unlike):
    app = apps(unlike, cache=VARY)
    count = reader(app, "SELECT count(*) FROM log")
    assert visit(app, "a", ENTER, count) == 12
    visit(apps(unlike), "a", ENTER, statements("SELECT 1", "DROP TABLE IF EXISTS log"))
    with pytest.raises(sa.exc.ProgrammingError, match="does not exist"):
        visit(app, "a", ENTER, count)


@pytest.mark.parametrize("query", ["SELECT * FROM total", "WITH total AS (SELECT * FROM total) SELECT * FROM total"])
def test_an_object_from_a_schema_that_was_not_read(apps, unlike, style, query):
    class Total:
        pass

    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("n", sa.Integer)
    orm.registry().map_imperatively(Total, sa.Table("total", sa.MetaData(), *columns))
    app, writer = apps(unlike, style, cache=VARY), apps(unlike, style)
    shown = app.cached("shown", ignore=["totals"])(lambda totals: sum(each.n for each in totals))

    def show(session):
        return shown(session.scalars(sa.select(Total).from_statement(sa.text(query))).all())

    writer.write("SELECT 1")
    assert visit(app, "far", ENTER, show) == 0
    app.write("UPDATE tag SET name = 'x' WHERE id = 1")  # its first planned statement, which reads what was missing
    writer.write("UPDATE far.total SET n = 1 WHERE id = 1")
    assert [visit(app, "far", ENTER, show) for _ in range(3)] == [1] * 3
    loads = app.loads
    writer.write("UPDATE tag SET name = 'y' WHERE id = 1")
    assert visit(app, "far", ENTER, show) == 1 and app.loads == loads
    writer.write("UPDATE far.total SET n = 2 WHERE id = 1")
    assert visit(app, "far", ENTER, show) == 2


@blocking
def test_a_cascade_that_nobody_announced_is_noticed_though_its_schema_is_not_used_again(apps, unlike, style):
    app, writer = apps(unlike), apps(unlike)
    logs = app.query("log", rows("SELECT n FROM b.log WHERE id = :v"))
    writer.write("UPDATE b.invoice SET n = 1 WHERE id = 5"), app.loaded(logs, 1, 1)
    unlike.sql("ALTER TABLE b.log ADD FOREIGN KEY (id) REFERENCES b.invoice ON DELETE CASCADE")
    writer.write("DELETE FROM b.invoice WHERE id = 1")
    assert app.run(logs, 1) == ["(0,)"]
    review(writer)
    writer.write("UPDATE tag SET name = 'x' WHERE id = 1")
    assert app.ask(logs, 1) == ([], True)


def test_a_view_of_an_excluded_table_in_a_schema_that_was_not_read_is_not_stored(apps, unlike):
    unlike.sql("CREATE VIEW marks AS TABLE audit.mark")
    app = apps(unlike, exclude=["audit.m*"])
    marks = app.query("marks", rows("SELECT n FROM marks WHERE id = :v"))
    assert app.loaded(marks, 1, 1, 1) == [1] * 3


def test_a_guard_of_a_table_in_another_schema_is_not_called_unplaced(apps, unlike, caplog):
    app = apps(unlike)
    app.cache.bloom("total:{id}", source=lambda: [1], capacity=100)
    app.cache.bloom("nothing:{id}", source=lambda: [1], capacity=100)
    app.write("INSERT INTO person VALUES (99, 0)")
    assert "'nothing:{id}'" in caplog.text and "'total:{id}'" not in caplog.text


@pytest.mark.parametrize("seed", range(2))
def test_random_writes_by_processes_that_know_little(apps, unlike, style, seed):
    chance, app, writer = random.Random(seed), apps(unlike, style, cache=VARY), apps(unlike, style)
    tables = [*SHARED, *OWN, *OWN, *(f"{home}.{name}" for home in "abc" for name in OWN)]
    reads = []
    for table in dict.fromkeys(tables):
        function = reader(app, chance.choice(READS).format(table=table, id=1 + seed, bare=table.rpartition(".")[2]))
        reads += [(name, function) for name in ("abc" if table in OWN else "a")]
    # A script is several statements in one string, which asyncpg refuses.
    writes = [each for each in WRITES if style == "def" or ";" not in each]
    for _ in range(15):
        schemas_of(writer).forget()
        sql = chance.choice(writes).format(
            table=chance.choice(tables), id=chance.randint(1, 6), other=chance.choice("bc")
        )
        with contextlib.suppress(sa.exc.IntegrityError, sa.exc.ProgrammingError):
            visit(writer, chance.choice("abc"), ENTER, statements(sql))
        assert all(is_fresh(app, name, each) for name, each in reads), sql
    assert app.loads < 12 * len(reads)  # or there were too few hits to prove anything
