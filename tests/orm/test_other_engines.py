"""Engines that come and go beside the application's own: those of jobs, and those of migrations."""

import gc
import weakref
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy.ext.asyncio import create_async_engine

from seawall import Cache
from seawall.ext import process_of
from seawall.orm.schema_cache import SchemaCache
from seawall.sqlalchemy import watch
from tests.orm.marks import blocking, on_sqlite
from verify.orm.store import price

PRICE = sa.text("SELECT price FROM product WHERE id = 1")


def engine_for(store, style):
    if style == "def":
        return sa.create_engine(store.database.url)
    return create_async_engine(store.database.async_url).sync_engine


def read(engine):
    with engine.connect() as connection:
        return connection.scalar(PRICE)


@on_sqlite
def test_dropped_engines_are_freed_and_leave_nothing_to_pile_up(app, plain, style):
    def job():
        watch(app.cache, engine := engine_for(plain, style), queries="1h")
        with engine.begin() as connection:
            connection.execute(sa.text("UPDATE product SET price = price + 1 WHERE id = 1"))
        assert [(read(engine),)] == [(read(engine),)] == plain.sql(PRICE.text)
        if style == "async":
            engine.dispose()
        return weakref.ref(engine)

    for _ in range(4):
        dropped = app.run(job)
        gc.collect()
        assert dropped() is None
    assert len(process_of(app.cache).state(SchemaCache, list)) == 1


@blocking
@on_sqlite
def test_an_engine_does_not_go_by_the_catalog_of_a_dropped_one(app, plain, own):
    own.sql("CREATE TABLE note (id INTEGER PRIMARY KEY, product INTEGER REFERENCES product ON DELETE CASCADE)")

    def tables(store):
        watch(app.cache, engine := engine_for(store, "def"))
        read(engine)
        return set(engine.dialect._seawall.schema_cache().layouts[""].schema.tables)

    before = tables(plain)
    gc.collect()
    assert tables(own) - before == {"note"}


def test_a_migration_on_an_engine_of_its_own_invalidates(app, plain, style):
    cached = app.query("price", price)

    def migrate():
        with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)) as operations:
            operations.execute("UPDATE product SET price = 77 WHERE id = 1")
        engine.dispose()

    engine = engine_for(plain, style)
    assert app.run(cached, 1) == 10
    app.run(migrate)
    assert app.run(cached, 1) == 77


@blocking
@on_sqlite
@pytest.mark.parametrize("url", ["sqlite:///./{}", "sqlite:///file:{}?uri=true"])
def test_so_does_one_that_spells_the_path_another_way(app, plain, monkeypatch, url):
    cached, path = app.query("price", price), Path(plain.engine.url.database)
    monkeypatch.chdir(path.parent)
    assert app.run(cached, 1) == 10
    engine = sa.create_engine(url.format(path.name))
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)) as operations:
        operations.execute("UPDATE product SET price = 77 WHERE id = 1")
    engine.dispose()
    assert app.run(cached, 1) == 77


@blocking
@on_sqlite
def test_a_migration_of_another_database_is_left_alone(app, own):
    engine = engine_for(own, "def")
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)) as operations:
        operations.execute("UPDATE product SET price = 77")
    assert "_seawall" not in vars(engine.dialect)
    engine.dispose()


@on_sqlite
def test_an_engine_that_has_migrated_can_then_be_watched_as_the_application_likes(app, plain, style):
    engine = engine_for(plain, style)

    def change(statement):
        with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)) as operations:
            operations.execute(statement)

    app.run(change, "UPDATE product SET price = 77")
    with Cache("memory://", namespace="another") as cache:
        watch(cache, engine, queries="1h", exclude=["tag"])
        assert [app.run(read, engine) for _ in range(3)] == [77] * 3 and cache.stats().total.hits
        app.run(change, "UPDATE product SET price = 78")
        assert app.run(read, engine) == 78
    app.run(engine.dispose)
