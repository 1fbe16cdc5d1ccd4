"""A pool that runs out while a commit waits with a pinned connection gets a spare, if the server has room for one."""

import asyncio
import dataclasses
import types

import pytest
import sqlalchemy as sa

from seawall import Cache
from seawall.ext import process_of
from seawall.orm import capacity
from seawall.orm.commits import Commit
from seawall.sqlalchemy import watch
from seawall.sqlalchemy.engines import tracker_of
from tests.orm.marks import blocking, on_postgresql, on_sqlite
from tests.support.staging import PATIENCE, results, start
from verify.orm.store import Product
from verify.servers.rigs import eventually

INSERT = sa.text("INSERT INTO product (price) VALUES (7)")
LAST_KEY = {"postgresql": "lastval()", "mysql": "LAST_INSERT_ID()", "sqlite": "last_insert_rowid()"}
TWO = {"pool_size": 2, "max_overflow": 0, "pool_timeout": 0.01}


@pytest.fixture
def meanwhile(monkeypatch, slow):
    """`meanwhile(*steps)` makes the next wait last for these steps, and returns a list that gets their results."""

    def stage(*steps):
        def take_step(commit, seconds, plain=Commit.is_confirmed_within):
            if not left:
                return plain(commit, seconds)
            seen.append(left.pop(0)())
            return False

        left, seen = list(steps), []
        monkeypatch.setattr(Commit, "is_confirmed_within", take_step)
        return seen

    return stage


def count_connections(engine):
    """A list whose one number is of those that are open now and were not before."""
    count = [0]
    sa.event.listen(engine, "connect", lambda *_: count.append(count.pop() + 1))
    sa.event.listen(engine, "close", lambda *_: count.append(count.pop() - 1))
    return count


def is_served(engine):
    try:
        with engine.connect() as connection:
            return connection.scalar(sa.text("SELECT 5")) == 5
    except sa.exc.TimeoutError:
        return False


def on_connection(connection):
    connection.execute(INSERT)
    connection.commit()


def by_itself(connection):
    connection.execution_options(isolation_level="AUTOCOMMIT").execute(INSERT)


def in_session(connection):
    with sa.orm.Session(connection) as session:
        session.add(Product(price=7))
        session.commit()


def insert_beside_another(engine, insert=on_connection):
    """With a pinned connection and one more taken. Returns whether it can still be asked for the key."""
    with engine.connect(), engine.connect() as connection:
        connection.info["user"] = "ann"
        insert(connection)
        return connection.scalar(sa.text(f"SELECT max(id) = {LAST_KEY[engine.name]} FROM product"))


def causes(cache):
    return " ".join(finding.cause for finding in process_of(cache).findings())


@pytest.mark.parametrize("insert", [on_connection, by_itself, in_session])
def test_others_are_served_and_the_pool_ends_up_as_it_was(apps, plain, style, meanwhile, insert):
    def work():
        assert insert_beside_another(app.engine, insert)
        with app.engine.connect(), app.engine.connect():
            return is_served(app.engine)

    app = apps(plain, style, engine=TWO)
    count = count_connections(app.engine)
    seen = meanwhile(*[lambda: (app.run(is_served, app.engine), *count)] * 2)
    assert not app.run(work)
    assert seen == [(True, 3)] * 2 and count == [2] and app.engine.pool.checkedout() == 0


@on_postgresql
def test_so_they_are_in_the_middle_of_a_session_that_commits_each_statement(apps, plain, style, meanwhile):
    def work():
        with app.engine.connect():
            app.write(INSERT)

    app = apps(plain, style, engine=TWO | {"isolation_level": "AUTOCOMMIT"})
    seen = meanwhile(lambda: app.run(is_served, app.engine))
    app.run(work)
    assert seen == [True]


@on_postgresql
def test_a_caller_that_is_queueing_already_is_served(apps, plain, style, stuck):
    async def awaited():
        async with app.async_engine.connect(), app.async_engine.connect() as connection:
            await connection.execute(INSERT)
            queueing = asyncio.ensure_future(sa.util.greenlet_spawn(is_served, app.engine))
            committing = asyncio.ensure_future(connection.commit())
            assert await queueing and not committing.done()
            while not waits:
                await asyncio.sleep(0)
            waits[0].acknowledge("stuck")
            await committing

    app = apps(plain, style, engine=TWO | {"pool_timeout": PATIENCE})
    if style == "async":
        waits = stuck.begin()
        app.run(lambda: app.wait(awaited()))
    else:
        with app.engine.connect(), app.engine.connect() as connection:
            connection.execute(INSERT)
            queueing = start(is_served, app.engine)
            with stuck.during(connection.commit):
                assert results([queueing]) == [True]


@on_sqlite
def test_none_is_opened_until_the_pool_runs_out(apps, plain, style, meanwhile):
    def work():
        with app.engine.connect() as connection:
            on_connection(connection)

    app, taken = apps(plain, style, engine=TWO), []
    count = count_connections(app.engine)
    take = lambda: taken.append(app.engine.connect())  # noqa: E731
    seen = meanwhile(count.copy, take, take, count.copy, lambda: is_served(app.engine))
    app.run(work)
    assert seen == [[1], None, None, [3], False]
    assert count == [2]  # the spare was still in use, so the committing connection went in its place
    app.run(lambda: [each.close() for each in taken])
    assert count == [2] and app.engine.pool.checkedout() == 0


@on_postgresql
def test_the_question_to_the_server_leaves_no_transaction(apps, plain, style, meanwhile):
    app = apps(plain, style, engine=TWO)
    seen = meanwhile(lambda: plain.sql("SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'"))
    assert app.run(insert_beside_another, app.engine) and seen == [[(0,)]]


@on_sqlite
def test_a_spare_that_cannot_connect_fails_nobody(apps, plain, style, meanwhile):
    def refuse(*_):
        if count == [2]:
            refusals.append(1)
            raise ConnectionRefusedError

    app, refusals = apps(plain, style, engine=TWO), []
    count = count_connections(app.engine)
    sa.event.listen(app.engine, "do_connect", refuse)
    meanwhile(list, list)
    assert app.run(insert_beside_another, app.engine) and app.run(is_served, app.engine)
    assert (refusals, count) == ([1], [2]) and "raised ConnectionRefusedError" in causes(app.cache)


@on_sqlite
def test_a_task_that_is_cancelled_while_it_waits_leaves_no_spare(apps, plain, meanwhile):
    app = apps(plain, "async", engine=TWO)
    count = count_connections(app.engine)
    seen = meanwhile(count.copy, lambda: asyncio.current_task().cancel() and app.wait(asyncio.sleep(0)))
    with pytest.raises(asyncio.CancelledError):
        app.run(insert_beside_another, app.engine)
    assert seen == [[3]] and count == [2]


def as_user(apps, own, style, limit, engine):
    """An application that logs in as a user of its own, to whom this statement sets a limit."""
    name = own.database.django["NAME"]
    if own.kind == "mariadb":
        own.sql(f"CREATE USER {name}", f"GRANT ALL ON {name}.* TO {name}")
    else:
        grants = [f"GRANT ALL ON ALL {what} IN SCHEMA public TO {name}" for what in ("TABLES", "SEQUENCES")]
        own.sql(f"CREATE USER {name}", *grants)
    own.sql(limit.format(name))
    own.close()
    urls = {key: str(sa.make_url(getattr(own.database, key)).set(username=name)) for key in ("url", "async_url")}
    return apps(types.SimpleNamespace(database=dataclasses.replace(own.database, **urls)), style, engine=engine)


@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        ("postgresql", "ALTER ROLE {} CONNECTION LIMIT"),
        ("postgresql", "ALTER DATABASE {} CONNECTION LIMIT"),
        ("mariadb", "ALTER USER {} WITH MAX_USER_CONNECTIONS"),
    ],
)
@pytest.mark.parametrize("allowed", [3, 4])
def test_a_server_that_is_over_half_full_is_left_alone(apps, own, style, meanwhile, limit, allowed):
    app = as_user(apps, own, style, f"{limit} {allowed}", TWO)
    seen = meanwhile(lambda: app.run(is_served, app.engine))
    assert app.run(insert_beside_another, app.engine)
    assert seen == [allowed == 4] and ("Over half" in causes(app.cache)) == (allowed == 3)


@blocking
@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_so_is_one_that_others_have_filled(app, plain):
    setting = "SHOW max_connections" if app.kind == "postgresql" else "SELECT @@max_connections"
    others = sa.create_engine(plain.database.url, poolclass=sa.NullPool)
    with app.engine.connect() as connection:
        link = tracker_of(connection).link
        assert capacity.lack_of_room(link) is None
        taken = [others.connect() for _ in range(int(plain.sql(setting)[0][0]) // 2)]
        cause = capacity.lack_of_room(link)
    for each in taken:
        each.close()
    assert "Over half" in cause


@blocking
@on_postgresql
def test_and_a_pooler_whose_limit_is_unknown(app):
    with app.engine.connect() as connection:
        link = tracker_of(connection).link
        made_up = types.SimpleNamespace(backend_pid=link.driver.info.backend_pid + 1, transaction_status=0)
        assert "pooler" in capacity.lack_of_room(dataclasses.replace(link, driver=types.SimpleNamespace(info=made_up)))


@pytest.mark.parametrize(
    ("url", "size", "cause"), [("sqlite://", 2, "in memory"), ("sqlite:///{}/a", 1, "pool of one")]
)
def test_an_application_that_may_count_on_its_own_connections_gets_none(tmp_path, meanwhile, url, size, cause):
    engine = sa.create_engine(url.format(tmp_path), poolclass=sa.QueuePool, **TWO | {"pool_size": size})
    sa.event.listen(engine, "connect", lambda raw, _: raw.execute("CREATE TABLE product (price INT)"))
    with Cache("memory://", namespace="spares") as cache:
        watch(cache, engine)
        seen, taken = meanwhile(lambda: is_served(engine)), [engine.connect() for _ in range(size)]
        on_connection(taken[0])
        assert seen == [False] and cause in causes(cache)


@on_postgresql
def test_a_caller_that_the_server_refuses_meanwhile_gets_the_waiting_connection(apps, own, style, stuck):
    def commit():
        with app.engine.connect() as connection:
            on_connection(connection)

    async def both():
        committing = asyncio.ensure_future(sa.util.greenlet_spawn(commit))
        while not waits:
            await asyncio.sleep(0)
        return await asyncio.gather(sa.util.greenlet_spawn(is_served, app.engine), committing)

    def note_attempt(*_):
        attempts.append(1)
        if len(attempts) == 3:  # the second was refused
            waits[0].acknowledge("stuck")

    app, attempts, waits = as_user(apps, own, style, "ALTER ROLE {} CONNECTION LIMIT 1", {}), [], stuck.begin()
    sa.event.listen(app.engine, "do_connect", note_attempt)
    if style == "async":
        assert app.run(lambda: app.wait(both())) == [True, None]
    else:
        committing = start(commit)
        eventually(lambda: waits)
        assert results([start(is_served, app.engine), committing]) == [True, None]
    with pytest.raises(Exception, match="too many connections"):
        app.run(insert_beside_another, app.engine)
