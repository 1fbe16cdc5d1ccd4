"""The steps round a commit: its change is opened before it, and readers are awaited once nothing is held."""

import asyncio
import contextvars
import threading

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession

from seawall.orm.commits import Commit
from tests.orm.marks import blocking, on_mariadb, on_sqlite
from tests.orm.test_sqlalchemy import guarded
from tests.support.staging import engine_of
from verify.orm.crasher import Crasher
from verify.orm.store import Product, price
from verify.servers.rigs import eventually

CHANGE = sa.text("UPDATE product SET price = 0 WHERE id = 1")


def after_opening(monkeypatch, action):
    def open_and_act(commit, names, open_change=Commit.open):
        open_change(commit, names)
        seen.append(contextvars.Context().run(action))

    seen = []
    monkeypatch.setattr(Commit, "open", open_and_act)
    return seen


@pytest.mark.parametrize(
    ("kind", "way"),
    [("sqlite", "session"), ("postgresql", "async session"), ("mariadb", "autocommit"), ("sqlite", "django atomic")],
)
def test_a_killed_writer_leaves_no_old_value(apps, own, rig, namespace, way):
    app = apps(own)
    prices = app.query("price", price)
    app.loaded(prices, 1, 2, 3, 4)
    with Crasher(own.database, rig.url, namespace, way) as crasher:
        for id, step in enumerate(["open", "close", "confirm"], 1):
            assert crasher.set_price(id, 0, step, meanwhile=lambda id=id: reload(app, prices, id)) is None
    assert [app.ask(prices, id)[0] for id in (1, 2, 3)] == [10, 0, 0] and app.ask(prices, 4) == (40, False)


def reload(app, prices, id):
    """A writer waits for no reader before its commit, so the app may serve its copy for a moment longer."""
    eventually(lambda: app.ask(prices, id)[1])


@pytest.mark.parametrize("level", ["usual", "AUTOCOMMIT"])
def test_nothing_is_stored_between_the_opening_and_the_commit(apps, plain, style, level, monkeypatch):
    reader, writer = apps(plain), apps(plain, style, engine={} if level == "usual" else {"isolation_level": level})
    prices = reader.query("price", price)
    reader.ask(prices, 3)  # the first read of its kind is not stored while any change to its table is open
    seen = after_opening(monkeypatch, lambda: [reader.ask(prices, id) for id in (1, 1, 2, 2)])
    writer.write(CHANGE)
    assert seen == [[(10, True), (10, True), (20, True), (20, False)]]
    assert reader.loaded(prices, 1, 1) == [1]


@on_mariadb
@pytest.mark.parametrize("statement", ["UPDATE plain SET n = 1", "CALL reprice()", "CREATE TABLE more (n INT)"])
def test_a_statement_that_commits_by_itself_is_opened_too(apps, own, statement, monkeypatch):
    own.sql("CREATE TABLE plain (n INT) ENGINE=MyISAM", "CREATE PROCEDURE reprice() COMMIT")
    app = apps(own)
    prices = app.query("price", price)
    app.ask(prices, 1)
    with app.Session() as session:
        session.execute(CHANGE)
        seen = after_opening(monkeypatch, lambda: [app.ask(prices, 1), app.ask(prices, 1)])
        session.execute(sa.text(statement))
    assert seen == [[(10, True), (10, True)]] and app.loaded(prices, 1, 1) == [1]


@on_sqlite
@blocking
def test_a_guard_that_is_built_between_the_opening_and_the_commit_gets_its_row(apps, app, plain, monkeypatch):
    worker = apps(plain, guards={"product:{id}": "product"})
    seen = after_opening(monkeypatch, lambda: guarded(app, "product:{id}", Product.id)[1])
    worker.write("INSERT INTO product (id) VALUES (7777)")
    assert app.ask(seen[0], 7777) == (7777, True)


@on_sqlite
def test_a_column_that_is_announced_between_the_opening_and_the_commit_is_not_missed(apps, own, monkeypatch):
    old, new = apps(own), apps(own)
    old.write("UPDATE category SET name = 'x' WHERE id = 1")
    reader = engine_of(old.cache).reader
    monkeypatch.setattr(reader, "_apply_broadcast", only_on_this_thread(reader._apply_broadcast))
    own.sql("ALTER TABLE tag ADD COLUMN weight INTEGER DEFAULT 0")
    query = sa.text("SELECT name FROM tag WHERE weight = :v")
    light = new.query("light", lambda session, weight: session.scalars(query, {"v": weight}).all())
    opened = after_opening(monkeypatch, lambda: new.loaded(light, 0, 0))
    old.write("UPDATE tag SET name = 'light' WHERE id = 1")
    assert opened == [[0, 0]] and new.loaded(light, 0) == [0]


def only_on_this_thread(apply):
    """The follower is slow, so the writer hears only what it asks for."""
    ours = threading.get_ident()
    return lambda notices: threading.get_ident() != ours or apply(notices)


def in_session(app):
    with app.Session() as session:
        session.execute(CHANGE)
        session.commit()


def with_hook(app):
    def hook(_):
        hooks.append(kept.scalar(sa.select(Product.price).filter_by(id=1)))

    with app.Session() as session:
        hooks, kept = [], session.connection()
        sa.event.listen(session, "after_commit", hook)
        session.execute(CHANGE)
        session.commit()
    assert hooks == [0]


def in_block(app):
    async def awaited():
        async with app.async_engine.begin() as connection:
            await connection.execute(CHANGE)

    if app.engine.dialect.is_async:
        app.wait(awaited())
    else:
        with app.engine.begin() as connection:
            connection.execute(CHANGE)


def on_connection(app):
    with app.engine.connect() as connection:
        connection.execute(CHANGE)
        connection.commit()


def in_block_of_connection(app):
    with app.engine.connect() as connection, connection.begin():
        connection.execute(CHANGE)


def by_itself(app):
    with app.engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").execute(CHANGE)


def in_session_on_connection(app):
    with app.engine.connect() as connection, sa.orm.Session(connection) as session:
        session.get(Product, 1).price = 0
        session.commit()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
@pytest.mark.parametrize(
    "commit",
    [in_session, with_hook, in_block, on_connection, in_block_of_connection, by_itself, in_session_on_connection],
)
def test_a_commit_waits_for_readers_with_no_lock_and_no_connection(app, plain, commit, stuck):
    with stuck.during(app.run, commit, app):
        assert app.engine.pool.checkedout() == 0
        assert plain.sql("UPDATE product SET price = price WHERE id = 1 RETURNING price") == [(0,)]
    assert app.engine.pool.checkedout() == 0 and not engine_of(app.cache).notifications._confirmations


@on_sqlite
def test_a_commit_inside_a_block_is_confirmed_before_it_returns(app, monkeypatch):
    def work():
        with app.engine.begin() as connection:
            connection.execute(CHANGE)
            connection.commit()
            assert len(confirmed) == 1
        with app.engine.connect() as connection:
            connection.execute(CHANGE)
            connection.commit()
            assert len(confirmed) == 2

    confirmed, confirm = [], Commit.confirm
    monkeypatch.setattr(Commit, "confirm", lambda commit: confirmed.append(confirm(commit)))
    app.run(work)


@on_sqlite
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_task_that_is_cancelled_while_it_waits_leaves_its_session_usable(apps, plain, stuck, has_hook):
    async def work():
        async with AsyncSession(app.async_engine) as session:
            if has_hook:
                sa.event.listen(session.sync_session, "after_commit", lambda _: None)
            await session.execute(CHANGE)
            committing = asyncio.ensure_future(session.commit())
            while not waits:
                await asyncio.sleep(0)
            committing.cancel()
            with pytest.raises(asyncio.CancelledError):
                await committing
            await session.rollback()
            return await session.scalar(sa.select(Product.price).filter_by(id=1))

    app = apps(plain, "async")
    waits = stuck.begin()
    assert app.run(lambda: app.wait(work())) == 0
    assert not engine_of(app.cache).notifications._confirmations
