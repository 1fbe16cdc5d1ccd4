"""A request reads its own writes, whichever of its threads or tasks made them, and other requests keep their hits."""

import asyncio
import contextlib
import contextvars
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from asgiref.sync import sync_to_async
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession

from seawall._core.scope import current
from tests.orm.marks import on_sqlite
from verify.orm.store import Product, Review, Tag, price

pytestmark = on_sqlite

CHANGE = sa.text("UPDATE product SET price = 0 WHERE id = 1")


class Local(orm.DeclarativeBase):
    pass


class Note(Local):
    __table__ = Review.__table__.to_metadata(Local.metadata)


class Noted(Local):
    __table__ = Product.__table__.to_metadata(Local.metadata)
    notes = orm.relationship(Note, lazy="write_only")


for table in Product.metadata.tables["category"], Product.metadata.tables["tag"]:
    table.to_metadata(Local.metadata)


def summary(session):
    counts = (
        sa.select(sa.func.count()).select_from(sa.table(name)).scalar_subquery() for name in ("review", "tagging")
    )
    return tuple(session.execute(sa.select(Product.price, *counts).filter_by(id=1)).one())


def brought_in(session):
    session.expunge(product := session.get(Product, 1))
    product.price = 0
    session.add(product)


PENDING = {
    "add": lambda session: session.add(Review(product_id=1)),
    "delete": lambda session: session.delete(session.get(Review, 1)),
    "attribute": lambda session: setattr(session.get(Product, 1), "price", 0),
    "merge": lambda session: session.merge(Product(id=1, price=0)),
    "collection": lambda session: (lambda tag, product: product.tags.append(tag))(
        session.get(Tag, 2), session.get(Product, 1)
    ),
    "write-only collection": lambda session: (lambda note, noted: noted.notes.add(note))(Note(), session.get(Noted, 1)),
    "a detached object": brought_in,
}


@pytest.mark.parametrize("change", PENDING)
@pytest.mark.parametrize("past", ["new", "closed", "committed"])
def test_changes_that_autoflush_would_send(app, change, past):
    summaries = app.cached("summary", ignore=["session"])(summary)

    def another_request():
        with app.Session() as session:
            return summaries(session)

    def work():
        with app.Session() as session:
            if past != "new":
                session.get(Product, 2).price = 1
                session.close() if past == "closed" else session.commit()
            before = summaries(session)
            PENDING[change](session)
            assert (app.run(another_request), app.loads) == (before, 1)
            assert summaries(session) == summary(session) != before
            session.rollback()
            assert (summaries(session), app.loads) == (before, 2)
        assert current.get() is None

    app.run(work)


def test_a_session_that_is_dropped_or_unwatched_skips_nothing(apps, plain):
    app = apps(plain)
    prices = app.query("price", price)

    def work():
        app.Session().add(Review(product_id=1))
        gc.collect()
        with orm.Session(plain.engine) as unwatched:
            unwatched.get(Product, 1).price = 0
            assert (prices(1), prices(1), app.loads) == (10, 10, 1)

    app.run(work)


@pytest.mark.parametrize("flush", [True, False])
@pytest.mark.parametrize("opens", ["def", "async def"])
def test_a_write_in_a_fastapi_dependency(apps, plain, flush, opens):
    app, api, seen = apps(plain), FastAPI(), []
    prices = app.cached("price:{id}", ignore=["session"])(price)

    def in_a_thread():
        with app.Session() as session:
            yield session

    async def on_the_loop():
        with app.Session() as session:
            yield session

    database = Depends(in_a_thread if opens == "def" else on_the_loop)

    def charge(session=database):
        session.get(Product, 1).price = 0
        if flush:
            session.flush()

    @api.get("/read")
    def read(session=database):
        return prices(session, 1)

    @api.get("/write", dependencies=[Depends(charge)])
    def write(session=database):
        seen.append((app.run(client.get, "/read").json(), app.loads))
        return prices(session, 1)

    with TestClient(api) as client:
        assert [client.get(path).json() for path in ("/read", "/write", "/read")] == [10, 0, 10]
    assert (seen, app.loads) == ([(10, 1)], 2)


def in_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def in_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


@pytest.mark.parametrize("elsewhere", [in_pool, in_thread])
@pytest.mark.parametrize("opens", ["session", "connection"])
def test_a_write_on_another_thread(apps, plain, elsewhere, opens):
    app, seen = apps(plain), []
    prices = app.cached("price", ignore=["through"])(lambda through: through.scalar(sa.select(Product.price)))

    def work():
        with app.Session() if opens == "session" else app.engine.begin() as through:
            seen.append(prices(through))
            elsewhere(lambda: through.execute(CHANGE))
            seen.append(prices(through))
            elsewhere(lambda: seen.append(prices(through)))

    app.run(work)
    assert seen == [10, 0, 0]


THREADS = {
    "to_thread": lambda work: asyncio.to_thread(work),
    "asgiref": lambda work: sync_to_async(work)(),
    "run_in_executor": lambda work: asyncio.get_running_loop().run_in_executor(None, work),
}


@pytest.mark.parametrize(
    ("way", "opens"), [*((way, "task") for way in THREADS), ("to_thread", "thread"), ("asgiref", "thread")]
)
def test_a_write_on_a_thread_that_a_task_awaits(apps, plain, way, opens):
    app, there = apps(plain), THREADS[way]
    prices = app.cached("price:{id}", ignore=["session"])(price)

    async def main():
        with app.Session() if opens == "task" else await there(app.Session) as session:
            before = await there(lambda: prices(session, 1))
            await there(lambda: session.execute(CHANGE))
            return before, await there(lambda: prices(session, 1))

    assert app.run(asyncio.run, main()) == (10, 0)


def awaitable_prices(app):
    @app.cache.cached("price", ttl=60, ignore=["through"])
    async def prices(through):
        app.loads += 1
        return await through.scalar(sa.select(Product.price).filter_by(id=1))

    return prices


@pytest.mark.parametrize("opens", ["session", "session that has committed", "connection"])
def test_a_write_in_a_child_task(apps, plain, opens):
    app = apps(plain, "async")
    prices = awaitable_prices(app)

    async def main():
        async with app.async_engine.connect() if opens == "connection" else AsyncSession(app.async_engine) as through:
            if opens == "session that has committed":
                await through.execute(sa.text("DELETE FROM review"))
                await through.commit()
            before = await prices(through)
            await asyncio.create_task(through.execute(CHANGE))
            return before, await prices(through), await asyncio.create_task(prices(through))

    assert app.run(lambda: app.wait(main())) == (10, 0, 0)


def test_requests_that_share_a_long_lived_parent_keep_their_hits(apps, plain):
    app = apps(plain, "async")
    prices = awaitable_prices(app)

    async def serve(jobs):
        async with AsyncSession(app.async_engine) as session:
            while True:
                job, done = await jobs.get()
                done.set_result(await job(session))

    async def main():
        async def ask(jobs, job):
            jobs.put_nowait((job, done := asyncio.Future()))
            return await done

        async with AsyncSession(app.async_engine) as own:
            await asyncio.to_thread(int)
            writer, reader = asyncio.Queue(), asyncio.Queue()
            requests = [asyncio.create_task(serve(jobs)) for jobs in (writer, reader)]
            assert await ask(reader, prices) == 10
            await ask(writer, lambda session: session.execute(CHANGE))
            assert (await ask(reader, prices), await prices(own), app.loads) == (10, 10, 1)
            await ask(writer, AsyncSession.rollback)
            await own.execute(sa.text("DELETE FROM review"))
            await own.commit()
            await own.execute(CHANGE)
            assert (await ask(reader, prices), app.loads) == (10, 1)
            for request in requests:
                request.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await request

    app.run(lambda: app.wait(main()))


def test_many_open_sessions_cost_no_more_than_a_few(apps, plain):
    app = apps(plain)
    prices = app.query("price", price)

    def work():
        sessions = [app.Session() for _ in range(200)]
        assert (prices(1), prices(1), app.loads) == (10, 10, 1) and len(current.get().bypasses) < 50
        sessions[100].add(Review(product_id=1))
        sessions += [app.Session() for _ in range(200)]
        assert (prices(1), app.loads) == (10, 2)

    app.run(work)


@pytest.mark.parametrize("flush", [True, False])
def test_a_childs_write_after_the_opener_has_rolled_back(app, flush):
    prices = app.cached("price:{id}", ignore=["session"])(price)

    def change(session):
        session.get(Product, 1).price = 0
        if flush:
            session.flush()

    def work():
        with app.Session() as session:
            change(session)
            session.rollback()
            assert prices(session, 1) == 10
            contextvars.copy_context().run(change, session)  # as a child task would
            assert prices(session, 1) == 0

    app.run(work)
