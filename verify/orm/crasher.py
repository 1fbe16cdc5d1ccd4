"""Writers that are killed around their commit.

`python -m verify.orm.crasher SETTINGS` reads a line for each writer. It forks that, and prints how it ended. A writer
pauses when its change is open and nothing is committed yet, so that a reader can try to cache the old row again.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from seawall import Cache
from seawall.orm.commits import Commit
from seawall.orm.transaction import Transaction
from seawall.sqlalchemy import watch

WAYS = ["session", "async session", "autocommit", "django atomic", "django autocommit"]


class Crasher:
    """With `opens=False`, the writers cannot open their changes, as when Redis is out of reach."""

    def __init__(self, database, redis_url, namespace, way="session", *, outbox=False, opens=True):
        where = {"url": database.url, "async_url": database.async_url, "django": database.django}
        settings = json.dumps([where, redis_url, namespace, way, outbox, opens])
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, settings],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def set_price(self, id, price, step="close", meanwhile=lambda: None):
        """Kill the writer as it comes to a method of `Commit`, or after this many calls and returns inside its commit.

        Returns None if it was killed, and otherwise how many of those it took.
        """
        print(json.dumps([id, price, step]), file=self._process.stdin, flush=True)
        while (line := self._process.stdout.readline()) == "open\n":
            meanwhile()
            print(file=self._process.stdin, flush=True)
        return None if line == "killed\n" else int(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def writer(where, redis_url, namespace, way, outbox):
    """A function that commits a statement. No connection is made before it is called."""
    if way.startswith("django"):
        import django
        from django.db import connection, transaction

        seawall = {"URL": redis_url, "NAMESPACE": namespace, "OUTBOX": outbox, "RELAY": False}
        os.environ["SEAWALL_TEST_SITE"] = json.dumps({"database": where["django"], "seawall": seawall})
        os.environ["DJANGO_SETTINGS_MODULE"] = "verify.orm.site.settings"
        django.setup()

        def execute(sql):
            connection.cursor().execute(sql)

        return transaction.atomic(execute) if way == "django atomic" else execute

    def in_session(sql):
        with orm.Session(engine) as session, session.begin():
            session.execute(sa.text(sql))

    async def in_async_session(sql):
        async with AsyncSession(engine) as session, session.begin():
            await session.execute(sa.text(sql))

    if way == "async session":
        engine = create_async_engine(where["async_url"])
    else:
        engine = sa.create_engine(where["url"], **{"isolation_level": "AUTOCOMMIT"} if way == "autocommit" else {})
    watch(Cache(redis_url, namespace=namespace), engine, outbox=outbox, relay=False)
    return (lambda sql: asyncio.run(in_async_session(sql))) if way == "async session" else in_session


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def write_and_die(write, sql, step, *, opens):
    steps, open_change, commit = 0, Commit.open, Transaction.commit

    def count(*_):
        nonlocal steps
        if (steps := steps + 1) == step:
            die()

    def open_and_pause(self, names):
        if opens:
            open_change(self, names)
        os.write(1, b"open\n")
        os.read(0, 1)

    def counted_commit(self, run=None):
        if self.has_written():
            sys.setprofile(count)
        commit(self, run)

    def confirm_and_report(self, confirm=Commit.confirm):
        confirm(self)
        sys.setprofile(None)
        os.write(1, b"%d\n" % steps)
        os._exit(0)

    Commit.open, Commit.confirm, Transaction.commit = open_and_pause, confirm_and_report, counted_commit
    if isinstance(step, str):
        setattr(Commit, step, die)
    write(sql)


def main(where, redis_url, namespace, way, outbox, opens):
    write = writer(where, redis_url, namespace, way, outbox)
    for line in sys.stdin:
        if not line.strip():  # it was meant for a writer that died as it paused
            continue
        id, price, step = json.loads(line)
        if (child := os.fork()) == 0:
            try:
                write_and_die(write, f"UPDATE product SET price = {price:d} WHERE id = {id:d}", step, opens=opens)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print("killed" if status == -signal.SIGKILL else f"failed with {status}", flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
