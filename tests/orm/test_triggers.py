"""Which tables get triggers, and how those stand up to migrations and odd data."""

import pytest
import sqlalchemy as sa

from seawall.sqlalchemy import create_outbox
from tests.orm.marks import on_mariadb, on_postgresql, on_sqlite
from tests.orm.test_catalog import UNREADABLE
from tests.orm.test_outbox import commands, settled  # noqa: F401
from verify.orm.store import listing, price, rows


@pytest.fixture
def notices(apps, own, commands):  # noqa: F811
    """`notices(read, *writes)` is whether a cached read is loaded again after writes that no cache watches."""
    app = apps(own)

    def check(read, *writes):
        function = app.query(f"read{app.loads}", rows(read) if isinstance(read, str) else read)
        assert commands.relay_once() == 0
        settled(app).loaded(function, 1, 1)
        assert not app.loaded(function, 1)
        own.sql(*writes)
        assert commands.relay_once() == 0 and commands.pending() == 0
        return bool(settled(app).loaded(function, 1))

    check.install = lambda *tables: commands.outbox("--install", "--triggers", *tables) == 0
    check.commands = commands
    return check


@on_postgresql
def test_policies_inheritance_partitions_and_replication(own, notices):
    own.sql(
        "ALTER TABLE tag ENABLE ROW LEVEL SECURITY",
        "CREATE TABLE parent (n INT)",
        "CREATE TABLE child () INHERITS (parent)",
        "CREATE TABLE event (n INT) PARTITION BY RANGE (n)",
        "CREATE TABLE early PARTITION OF event FOR VALUES FROM (0) TO (9)",
    )
    assert notices.install()
    own.sql("UPDATE tag SET name = 'hidden' WHERE id = 2")
    assert "hidden" not in str(own.sql("SELECT payload FROM seawall_outbox"))
    assert notices("SELECT * FROM tag WHERE id = :v", "UPDATE tag SET name = 'x' WHERE id = 1")
    assert notices("SELECT * FROM parent WHERE n = :v", "INSERT INTO child VALUES (1)")
    replica = "SET LOCAL session_replication_role = replica"
    assert notices("SELECT * FROM event WHERE n = :v", replica, "INSERT INTO early VALUES (1)")
    assert notices("SELECT * FROM event WHERE n = :v", "TRUNCATE early")
    assert notices.commands.outbox("--install", "--drop-triggers", "event") == 0
    own.sql("INSERT INTO event VALUES (1)", "TRUNCATE early")
    assert notices.commands.pending() == 0


@on_postgresql
def test_no_second_outbox_hides_the_first(own, notices):
    own.sql("CREATE SCHEMA postgres")  # which is ahead of public in this user's search path
    with own.engine.begin() as connection:
        create_outbox(connection)
    assert notices.install("product")
    assert own.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'seawall_outbox'") == [("public",)]
    assert notices(price, "UPDATE product SET price = 0 WHERE id = 1")


@pytest.mark.parametrize("kind", list(UNREADABLE))
def test_a_value_that_json_cannot_hold(own, notices):
    sort, value = UNREADABLE[own.kind]
    own.sql(f"ALTER TABLE product ADD COLUMN extra {sort.replace('TEXT', 'VARCHAR(9)')}")
    assert notices.install()
    read = "SELECT price FROM product WHERE id = :v"
    assert notices(read, f"UPDATE product SET price = 0, extra = {value} WHERE id = 1")


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_writes_go_on_after_a_column_is_dropped(own, notices):
    assert notices.install()
    own.sql("UPDATE review SET stars = 1", "ALTER TABLE review DROP COLUMN stars")
    assert notices("SELECT id FROM review WHERE product_id = :v", "DELETE FROM review WHERE id = 1")


def test_renewal_leaves_no_gap_and_touches_only_what_changed(own, notices, capsys):
    assert notices.install()
    own.sql("ALTER TABLE tag ADD COLUMN weight INTEGER")
    capsys.readouterr()
    assert notices.commands.outbox("--triggers") == 0
    script = capsys.readouterr().out
    assert script.rindex("CREATE TRIGGER") < script.index("DROP TRIGGER") and "product" not in script
    own.database.run_in_console(script)
    assert notices.commands.outbox("--triggers") == 0 and " TRIGGER " not in capsys.readouterr().out
    assert not notices("SELECT id FROM tag WHERE weight = :v", "UPDATE tag SET weight = 2 WHERE id = 1")


@pytest.mark.parametrize("kind", ["sqlite", "mariadb"])
def test_renewal_after_names_change_hands(own, notices):
    create = "CREATE TABLE note (a INT, b INT)"
    own.sql(create)
    assert notices.install("note")
    own.sql("ALTER TABLE note RENAME TO former", create)
    assert notices.install("note")
    own.sql(*(f"ALTER TABLE note RENAME COLUMN {old} TO {new}" for old, new in ("ac", "ba", "cb")))
    assert notices.install("note")
    assert notices("SELECT b FROM note WHERE a = :v", "INSERT INTO note (a, b) VALUES (1, 2)")


@on_mariadb
def test_a_cascade_from_a_table_that_was_not_named(own, notices):
    assert notices.install("product")
    assert notices(listing, "DELETE FROM category WHERE id = 1")


@on_mariadb
def test_a_sequence_gets_no_trigger(own, notices):
    own.sql("CREATE SEQUENCE numbers")
    assert notices.install()


@on_mariadb
def test_a_relay_takes_no_row_before_its_commit(own, notices):
    assert notices.install("tag")
    url = own.database.url + "?init_command=SET+tx_isolation=0,innodb_lock_wait_timeout=0"
    with own.engine.begin() as writer:
        writer.execute(sa.text("UPDATE tag SET name = 'x'"))
        assert notices.commands.relay_once("--database", url) == 0
    assert notices.commands.pending() == 3


@on_sqlite
def test_a_full_text_index_keeps_working(own, notices):
    own.sql("CREATE VIRTUAL TABLE words USING fts5(body)")
    assert notices.install()
    own.database.run_in_console("INSERT INTO words VALUES ('tea'); INSERT INTO words (words) VALUES ('optimize');")
    assert own.sql("SELECT body FROM words WHERE words MATCH 'tea'") == [("tea",)]


@on_sqlite
def test_a_row_that_replaces_another_by_entering_a_partial_index(own, notices):
    own.sql("CREATE UNIQUE INDEX best ON review (product_id) WHERE stars = 1")
    assert notices.install()
    assert notices("SELECT * FROM review WHERE id = :v", "UPDATE OR REPLACE review SET stars = 1 WHERE id = 2")
