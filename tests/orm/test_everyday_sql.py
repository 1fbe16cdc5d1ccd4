"""Statements that applications run all day must not invalidate unrelated reads, or have the catalog read again."""

import logging

import psycopg
import pytest
import sqlalchemy as sa

from seawall.ext import process_of
from seawall.orm import catalog, targets
from seawall.orm.findings import shape
from seawall.orm.tokens import tokenize
from tests.orm.marks import blocking, on_mariadb, on_postgresql, on_sqlite
from verify.orm.store import listing, price, rows

STARS = "SELECT stars FROM review WHERE id = :v"
STAR = "UPDATE review SET stars = stars + 1 WHERE id = 1"
AUDITED = "SELECT set_config('audit.user', 'a;b', true), set_config('audit.url', '/', true); "


def run(app, *statements):
    def work(session):
        for statement in statements:
            session.connection().exec_driver_sql(statement, execution_options={"no_parameters": True}).close()

    app.write(work)


@pytest.fixture
def reloads(monkeypatch):
    """`reloads(app, read, *statements)` is whether they invalidate that read. They must leave the products alone."""
    readings, real, functions = [], catalog.read, {}
    monkeypatch.setattr(catalog, "read", lambda *given, **how: readings.append(1) or real(*given, **how))

    def check(app, read, *statements):
        for each in read, price:
            if (app, each) not in functions:
                functions[app, each] = app.query(f"f{len(functions)}", each if callable(each) else rows(each))
        function, prices = functions[app, read], functions[app, price]
        for each in function, prices:
            app.loaded(each, 1, 1)
            assert not app.loaded(each, 1)
        readings.clear()
        run(app, *statements)
        assert not app.loaded(prices, 1) and not readings, statements
        return bool(app.loaded(function, 1))

    return check


def test_the_life_of_a_temporary_table(app, kind, reloads):
    assert not reloads(
        app,
        STARS,
        "DROP TABLE IF EXISTS pick",
        "CREATE TEMPORARY TABLE pick (id INT, n INT)",
        "CREATE INDEX pick_id ON pick (id)",
        "ALTER TABLE pick ADD COLUMN more INT",
        "INSERT INTO pick (id, n) SELECT id, price FROM product",
        "UPDATE pick SET n = 1, more = 2 WHERE id = 1",
        "DELETE FROM pick WHERE id = 2" if kind == "sqlite" else "TRUNCATE TABLE pick",
        "DROP TABLE pick",
    )
    staged = "UPDATE review SET stars = 9 WHERE id IN (SELECT id FROM pick)"
    assert reloads(app, STARS, "CREATE TEMPORARY TABLE pick AS SELECT 1 AS id", staged, "DROP TABLE pick")


@on_postgresql
def test_temporary_tables_that_do_reach_others(apps, own):
    own.sql(
        f"CREATE FUNCTION star() RETURNS int LANGUAGE sql AS '{STAR} RETURNING 1'",
        f"CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {STAR}; RETURN NEW; END'",
        "CREATE TABLE model (n INT DEFAULT star())",
    )
    app = apps(own, engine={"poolclass": sa.StaticPool})
    stars = app.query("stars", rows(STARS))
    for *setup, write in [
        ("CREATE TEMP TABLE a (n INT DEFAULT star())", "INSERT INTO a DEFAULT VALUES"),
        ("CREATE TEMP TABLE b (LIKE model INCLUDING ALL)", "INSERT INTO b DEFAULT VALUES"),
        ("CREATE TEMP VIEW c AS TABLE review", "UPDATE c SET stars = stars + 1"),
        (
            "CREATE TEMP TABLE d ()",
            "CREATE TRIGGER t AFTER INSERT ON d EXECUTE FUNCTION fire()",
            "INSERT INTO d SELECT",
        ),
        ("CREATE TEMP TABLE e (n INT)", "ALTER TABLE e ALTER n SET DEFAULT star()", "INSERT INTO e DEFAULT VALUES"),
        ("CREATE TEMP TABLE f (n INT)", "INSERT INTO f VALUES (star())"),
        ("CREATE TEMP TABLE review (n INT) ON COMMIT DROP", STAR),
    ]:
        run(app, *setup)
        before = app.ask(stars, 1)[0]
        run(app, write)
        assert app.ask(stars, 1)[0] != before, write


@blocking
@on_postgresql
def test_statements_of_postgresql_that_write_nothing(app, reloads):
    for statements in [
        ["SET LOCAL lock_timeout = '1s'; SET LOCAL audit.note = 'a;b'; SET CONSTRAINTS ALL DEFERRED"],
        [AUDITED + "SELECT * FROM review"],
        ["DECLARE c CURSOR FOR SELECT * FROM review", "FETCH 2 FROM c", "MOVE 1 IN c", "CLOSE c"],
        ["SELECT * INTO TEMP pick FROM review", "DELETE FROM pick", "DROP TABLE pick"],
        ["CREATE TEMP TABLE s (n INT) ON COMMIT DELETE ROWS; INSERT INTO s VALUES (1); DROP TABLE s"],
        ["COPY review TO '/dev/null'", "COPY (SELECT * FROM review) TO '/dev/null'"],
        ["COMMENT ON TABLE review IS 'by users'", "NOTIFY jobs; SELECT 1"],
    ]:
        assert not reloads(app, STARS, *statements)


@blocking
@on_postgresql
def test_statements_of_postgresql_that_write_one_table(apps, own, style, reloads):
    own.sql(
        "CREATE VIEW starred AS SELECT id, stars FROM review",
        "CREATE MATERIALIZED VIEW total AS SELECT sum(stars) FROM review",
        f"""CREATE FUNCTION fetch_job() RETURNS int LANGUAGE plpgsql AS $$ DECLARE found int; BEGIN
            WITH next AS (SELECT r.id FROM review r, product WHERE r.id = 1 LIMIT 1 FOR UPDATE OF r SKIP LOCKED)
            UPDATE review SET stars = stars + 1, token = NULL FROM next WHERE review.id = next.id
                RETURNING 1 INTO found;
            IF found IS NULL THEN {STAR}; RAISE 'cannot update product'; END IF; RETURN found; END $$""",
    )
    app = apps(own, style)
    poll = "WITH next AS (SELECT id FROM review WHERE id = 1 FOR UPDATE SKIP LOCKED) "
    for statement in [
        AUDITED + STAR,
        f"SET LOCAL lock_timeout = '1s'; SET LOCAL search_path = public; {STAR}",
        f"{STAR}; UPDATE tag SET name = 'x'",
        poll + "UPDATE review SET stars = stars + 1, token = NULL FROM next WHERE review.id = next.id",
        "SELECT fetch_job()",
        "UPDATE starred SET stars = stars + 1",
        f"EXPLAIN ANALYZE {STAR}",
        "MERGE INTO review r USING tag ON r.id = tag.id WHEN MATCHED THEN UPDATE SET stars = stars + 1",
        "TRUNCATE review",
        "COPY review (id, product_id) FROM PROGRAM 'echo 1,1' CSV",
    ]:
        assert reloads(app, STARS, statement)
    assert reloads(app, "SELECT * FROM total", "REFRESH MATERIALIZED VIEW total")


def results_of(sql, parameters=()):
    """All that the driver shows of a script, as django-pghistory goes through it."""

    def work(session, *_):
        cursor, found = session.connection().exec_driver_sql(sql, parameters).cursor, []
        while not found or cursor.nextset():
            found.append((cursor.rowcount, cursor.description and cursor.fetchall()))
        return found

    return work


@blocking
@on_postgresql
def test_a_read_after_a_preamble(app):
    first = app.query("first", results_of(AUDITED + "SELECT id, price FROM product ORDER BY id LIMIT 1"))
    seeing = app.query("seeing", results_of(AUDITED + "SELECT current_setting('audit.user')"))
    assert app.loaded(first, 1, 1) == [1] and app.loaded(seeing, 1, 1) == [1, 1]
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.ask(first, 1)[0][-1] == (1, [(1, 0)])


@blocking
@on_postgresql
def test_a_write_after_a_preamble_goes_by_its_rows(app):
    listings, preamble = app.query("listing", listing), (1, [("a;b", "/")])
    for sql, result, reloaded in [
        ("UPDATE product SET price = 0 WHERE id = %s", (1, None), [1]),
        ("UPDATE product SET category_id = 3 WHERE id = %s RETURNING sku", (1, [("s1",)]), [1, 3]),
        ("INSERT INTO product (category_id) VALUES (%s) RETURNING id", (1, [(101,)]), [1]),
        ("DELETE FROM tagging WHERE tag_id > %s + 9", (0, None), []),
    ]:
        app.loaded(listings, 1, 2, 3, 1, 2, 3)

        def work(session, sql=sql):
            session.connection().connection.driver_connection.cursor_factory = psycopg.ClientCursor  # as in Django
            return results_of(AUDITED + sql, (1,))(session)

        assert app.write(work) == [preamble, result] and app.loaded(listings, 1, 2, 3) == reloaded


@blocking
@pytest.mark.parametrize(
    ("kind", "setup", "read", "write"),
    [
        (
            "postgresql",
            [f"ALTER TABLE tag ADD COLUMN {'n' * 70} INT"],
            f"SELECT {'n' * 70} FROM tag WHERE id = 1",
            f"UPDATE tag SET {'n' * 63} = 5 WHERE id = 1",
        ),
        (
            "mariadb",
            ["CREATE TABLE job (id INT PRIMARY KEY, state ENUM('new', 'done') NOT NULL)"],
            "SELECT id FROM job WHERE state = 'new'",
            "INSERT INTO job (id) VALUES (1)",
        ),
        (
            "sqlite",
            [
                "CREATE TABLE word (text VARCHAR(9) COLLATE NOCASE, tag_id INT)",
                "CREATE UNIQUE INDEX exact ON word (text COLLATE BINARY)",
                "INSERT INTO word VALUES ('a', 1), ('A', 9)",
            ],
            "SELECT w.tag_id, t.name FROM word w JOIN tag t ON t.id = w.tag_id WHERE w.text = 'a'",
            "INSERT INTO tag (id, name) VALUES (9, 'x')",
        ),
    ],
    ids=["a name that the server cuts", "an enum's first label", "a unique index with another collation"],
)
def test_what_the_catalog_does_not_say_outright(apps, own, style, reloads, setup, read, write):
    own.sql(*setup)
    assert reloads(apps(own, style), read, write)


@on_postgresql
def test_a_write_under_a_policy_that_reads_another_table(apps, own, reloads):
    own.sql(
        "CREATE FUNCTION allowed() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT max(id) FROM product); END'",
        "ALTER TABLE tag ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON tag USING (id < allowed())",
    )
    app = apps(own)
    assert not reloads(app, STARS, "UPDATE tag SET name = 'x' WHERE id = 1", "INSERT INTO tag (id) VALUES (4)")


@pytest.mark.parametrize("kind", ["postgresql", "sqlite"])
def test_an_upsert_does_not_cascade_and_an_empty_poll_reaches_nothing(apps, plain, kind, reloads):
    app, tagged = apps(plain), "SELECT product_id FROM tagging WHERE tag_id = :v"
    assert not reloads(
        app, tagged, "INSERT INTO tag (id, name) VALUES (1, 'x') ON CONFLICT (id) DO UPDATE SET name = 'x'"
    )
    lock = " FOR UPDATE SKIP LOCKED" * (kind == "postgresql")
    assert not reloads(
        app, STARS, f"UPDATE review SET stars = 0 WHERE id = (SELECT id FROM review WHERE stars > 9{lock})"
    )


@on_postgresql
def test_a_trigger_reaches_what_its_functions_write_and_not_what_they_read(apps, own, reloads):
    own.sql(
        "CREATE TABLE context (id INT PRIMARY KEY, n INT); CREATE TABLE event (context INT, label TEXT)",
        """CREATE FUNCTION attach() RETURNS int LANGUAGE sql AS $$ INSERT INTO context (id, n)
            SELECT 1, price FROM product LIMIT 1 ON CONFLICT (id) DO UPDATE SET n = context.n + 1 RETURNING id $$""",
        """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF TG_OP = 'UPDATE' THEN INSERT INTO "event" VALUES (attach(), 'update'); END IF; RETURN NULL; END $$""",
        "CREATE TRIGGER t AFTER UPDATE ON review FOR EACH ROW EXECUTE FUNCTION note()",
    )
    app = apps(own)
    assert reloads(app, "SELECT * FROM context WHERE id = :v", STAR)
    assert reloads(app, "SELECT * FROM event WHERE context = :v", STAR)


@on_postgresql
def test_partitions_and_children(apps, own, reloads):
    own.sql(
        "CREATE TABLE event (id INT, n INT) PARTITION BY RANGE (n)",
        "CREATE TABLE early PARTITION OF event FOR VALUES FROM (0) TO (9)",
        "CREATE TABLE late PARTITION OF event (id DEFAULT 1) FOR VALUES FROM (9) TO (99)",
        "CREATE TABLE parent (id INT); CREATE TABLE child () INHERITS (parent); INSERT INTO child VALUES (1)",
        f"CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {STAR}; RETURN NEW; END'",
        "CREATE TRIGGER t AFTER UPDATE ON child FOR EACH ROW EXECUTE FUNCTION fire()",
    )
    app = apps(own)
    for source in "event", "early":
        read = f"SELECT * FROM {source} WHERE id = :v"
        assert not reloads(app, read, "INSERT INTO early (id, n) VALUES (2, 1)")
        assert reloads(app, read, "INSERT INTO early (id, n) VALUES (1, 1)")
        assert reloads(app, read, "DELETE FROM event WHERE n = 1")
    assert reloads(app, "SELECT * FROM event WHERE id = :v", "INSERT INTO late (n) VALUES (9)")
    assert reloads(app, "SELECT * FROM parent WHERE id = :v", "INSERT INTO child VALUES (1)")
    assert reloads(app, STARS, "UPDATE parent SET id = 2")


@on_sqlite
def test_a_full_text_index_that_triggers_keep(apps, own, reloads):
    own.sql(
        "CREATE VIRTUAL TABLE words USING fts5(body)",
        "CREATE TRIGGER t AFTER UPDATE ON tag BEGIN INSERT INTO words (body) VALUES (new.name); END",
    )
    app, read = apps(own), "SELECT body FROM words WHERE words MATCH 'tea'"
    assert reloads(app, read, "UPDATE tag SET name = 'tea' WHERE id = 1")
    assert reloads(app, read, "DELETE FROM words")


@on_mariadb
def test_statements_of_mariadb_that_write_one_table(apps, own, reloads):
    own.sql(f"CREATE FUNCTION star() RETURNS int BEGIN {STAR}; RETURN 1; END")
    app = apps(own, engine={"connect_args": {"client_flag": 1 << 16 | 2}})
    for statement in "SELECT star()", f"SET @by = 1; {STAR}", "TRUNCATE review":
        assert reloads(app, STARS, statement)


@on_postgresql
def test_what_invalidates_everything_is_logged_once_without_its_values(app, caplog):
    prices = app.query("price", price)
    for secret in "hunter2", "hunter3":
        app.ask(prices, 1)
        run(app, f"DO $$ BEGIN PERFORM '{secret}'; END $$")
        assert app.ask(prices, 1)[1]
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 1 and warnings[0].startswith("'DO ...': This statement invalidates every cached read")
    assert [(each.subject, each.count) for each in process_of(app.cache).findings()] == [("DO ...", 2)]


@pytest.mark.parametrize(
    ("dialect", "sql", "expected"),
    [
        ("postgresql", "-- a\nCALL  f2('it''s', 12.5, %(x)s, $1) /* user=7 */", "CALL f2(?)"),
        ("postgresql", """INSERT INTO "t" VALUES (1, 'a'), (2, 'b')""", 'INSERT INTO "t" VALUES (?)'),
        ("postgresql", "CALL f($x$secret$x$)", "CALL f(..."),
        ("mysql", r"""CALL f("secret", 'a\'secret')""", "CALL f(?, ..."),
        ("mysql", f"CALL f('{'secret' * 1000}')", "CALL f(..."),
    ],
    ids=range(5),
)
def test_shapes(dialect, sql, expected):
    assert shape(sql, dialect) == expected


@pytest.mark.parametrize(
    ("dialect", "sql", "expected"),
    [
        ("postgresql", "if x then update only s.a set n = 1; else delete from b using c; end if", "b s.a"),
        ("postgresql", "select replace(a, b, c) from t for no key update of t", ""),
        (
            "postgresql",
            "merge into a using b on x when matched then delete when not matched then insert values (1)",
            "a",
        ),
        ("postgresql", "truncate table a, only b restart identity", "a b"),
        ("postgresql", "truncate a cascade", "*"),
        ("postgresql", "copy (delete from a returning *) to stdout; copy b (n) from stdin; copy c to stdout", "a b"),
        ("postgresql", "execute format('update %I', t)", "*"),
        ("mysql", "insert ignore a (n) values (truncate(1, 2)) on duplicate key update n = 1", "a"),
        ("mysql", "update a join (b, c) on x set n = 1", "* a"),
        ("mysql", "delete x from a x left join b on n where 1; replace c set n = 1", "a b c"),
        ("mysql", "load data infile 'f' replace into table a", "a"),
        ("sqlite", "insert or replace into a values (1); update or ignore b set n = 1", "a b"),
    ],
)
def test_targets(dialect, sql, expected):
    found = targets.written(tokenize(sql, dialect, ""), dialect)
    assert " ".join(sorted(".".join(path) or "*" for path in found)) == expected
