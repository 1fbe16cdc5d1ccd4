"""A pool of 5 connections, while inserts with pinned connections wait for a stopped reader."""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import django
import sqlalchemy as sa
from django.db import connection

import seawall.django
from bench.fleet_support import paced, spread
from bench.support import table
from seawall import Cache
from seawall.orm.spares import Spares
from seawall.sqlalchemy import watch
from verify.servers.databases import PostgreSQL
from verify.servers.rigs import Single

POOL = 5
INSERT = "INSERT INTO site_product (active) VALUES (true)"
SESSIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'writer'"


def keep_reading(database_url, redis_url):
    engine, cache = sa.create_engine(database_url), Cache(redis_url, namespace="pools")
    watch(cache, engine)

    @cache.cached("count", ttl="1h")
    def count():
        with engine.connect() as reading:
            return reading.exec_driver_sql("SELECT count(*) FROM site_product").scalar()

    while True:
        count()
        time.sleep(0.005)


def through_sqlalchemy(database):
    def request(sql):
        with engine.connect() as taken:
            taken.exec_driver_sql(sql)
            taken.commit()

    engine = sa.create_engine(f"{database.url}?application_name=writer", pool_size=POOL, max_overflow=0)
    watch(seawall.django.cache, engine)
    return request, engine.dispose


def through_django(_):
    def request(sql):
        with contextlib.closing(connection), connection.cursor() as cursor:
            cursor.execute(sql)

    return request, connection.close_pool


def timed(request, sql):
    started = time.perf_counter()
    request(sql)
    return time.perf_counter() - started


def trials(request, reader, plain, options):
    inserts, selects, peak = [], [], 0
    with ThreadPoolExecutor(100) as threads:
        for _ in range(options.trials):
            time.sleep(random.uniform(0.5, 0.7))  # the reader holds the count again, and is anywhere in its lease
            os.kill(reader.pid, signal.SIGSTOP)
            for _ in paced(options.rate, 0.2):
                inserts.append(threads.submit(timed, request, INSERT))
                selects.append(threads.submit(timed, request, "SELECT 1"))
                peak = max(peak, plain.exec_driver_sql(SESSIONS).scalar())
            time.sleep(0.3)
            os.kill(reader.pid, signal.SIGCONT)
    longest = spread([each.result() for each in inserts])[2]
    return *spread([each.result() for each in selects]), longest, peak, plain.exec_driver_sql(SESSIONS).scalar()


def rows(database, reader, options):
    with sa.create_engine(database.url, isolation_level="AUTOCOMMIT").connect() as plain:
        for label, through in ("Django", through_django), ("SQLAlchemy", through_sqlalchemy):
            request, close = through(database)
            request(INSERT)
            with mock.patch.object(Spares, "open_if_needed", lambda *_: None):
                yield label, "no", *trials(request, reader, plain, options)
            yield label, "yes", *trials(request, reader, plain, options)
            close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30, help="times that the reader is stopped")
    parser.add_argument("--rate", type=int, default=100, help="inserts a second, and as many of SELECT 1")
    options = parser.parse_args()
    with PostgreSQL() as server, Single() as rig:
        database = server.create()
        pooled = {"OPTIONS": {"pool": {"min_size": POOL, "max_size": POOL}, "application_name": "writer"}}
        settings = {"database": database.django | pooled, "seawall": {"URL": rig.url, "NAMESPACE": "pools"}}
        os.environ.update(SEAWALL_TEST_SITE=json.dumps(settings), DJANGO_SETTINGS_MODULE="verify.orm.site.settings")
        django.setup()
        from verify.orm.site.models import create_tables

        create_tables()
        connection.close()
        reader = multiprocessing.get_context("spawn").Process(target=keep_reading, args=(database.url, rig.url))
        reader.start()
        try:
            time.sleep(3)
            heads = ["`SELECT 1`: median", "99th percentile", "longest", "longest insert", "connections", "afterwards"]
            table(["", "spares", *heads], rows(database, reader, options))
        finally:
            reader.kill()
            seawall.django.cache.close()


if __name__ == "__main__":
    main()
