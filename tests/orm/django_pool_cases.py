"""Run by `test_django.py`, on PostgreSQL with a pool of two connections."""

import django
import pytest
from psycopg_pool import PoolTimeout

django.setup()

from django.core.signals import request_finished  # noqa: E402
from django.db import connection, transaction  # noqa: E402
from django.db.backends.signals import connection_created  # noqa: E402

from seawall._core import invalidation  # noqa: E402
from seawall.django import invalidate_on_commit  # noqa: E402
from tests.orm.django_threads import elsewhere  # noqa: E402
from verify.orm.site import models  # noqa: E402
from verify.orm.site.models import Product, Review  # noqa: E402
from verify.servers.rigs import eventually  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def tables():
    elsewhere(models.create_tables)


@pytest.fixture(autouse=True)
def rows(tables):
    elsewhere(transaction.atomic(models.refill))


def taken():
    stats = connection.pool.get_stats()
    return stats["pool_size"] - stats["pool_available"]


def change(price=0):
    Product.objects.filter(pk=1).update(price=price)


def price():
    return Product.objects.get(pk=1).price


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.description and cursor.fetchone()[0]


@pytest.mark.parametrize(
    "write",
    [
        change,
        transaction.atomic(change),
        transaction.atomic(lambda: sql("UPDATE site_product SET price = 0")),
        lambda: Product.objects.get(pk=1).save(),
        lambda: Review.objects.all().delete(),
        lambda: invalidate_on_commit("price:1"),
    ],
)
def test_a_commit_waits_for_readers_with_no_connection(stuck, write):
    def request():
        write()
        return sql("SELECT 5")

    with stuck.during(elsewhere, request) as running:
        assert taken() == 0
    assert running.result() == 5 and taken() == 0


def test_hooks_run_after_the_wait_and_may_use_the_database(stuck):
    def request():
        with transaction.atomic():
            change()
            transaction.on_commit(lambda: seen.append(price()))
            transaction.on_commit(lambda: change(1) or seen.append(price()))

    seen = []
    with stuck.during(elsewhere, request):
        assert (taken(), seen) == (0, [])
    assert seen == [0, 1]


def test_the_next_connection_is_set_up_like_any_other(stuck):
    def set_up(**_):
        sql("SET statement_timeout = '7s'")

    def request():
        change()
        return connection.is_usable(), connection.connection.execute("SHOW statement_timeout").fetchone()[0]

    connection_created.connect(set_up)
    try:
        with stuck.during(elsewhere, request) as running:
            assert taken() == 0
    finally:
        connection_created.disconnect(set_up)
    assert running.result() == (True, "7s")


def test_a_request_that_ends_takes_no_other(stuck):
    def request():
        change()
        before = connection.pool.get_stats()["requests_num"]
        request_finished.send(None)
        return connection.connection, connection.pool.get_stats()["requests_num"] - before

    with stuck.during(elsewhere, request) as running:
        assert taken() == 0
    assert running.result() == (None, 0)


def take_driver():
    connection.ensure_connection()
    return connection.connection


def take_through_cursor(get):
    with connection.cursor() as cursor:
        return get(cursor)


def start_reading():
    rows = Product.objects.order_by("pk").iterator(chunk_size=1)
    next(rows)
    return rows


def is_same(driver):
    return driver is connection.connection


@pytest.mark.parametrize(
    ("before", "after", "found"),
    [
        (lambda: sql("SET work_mem = '7MB'"), lambda _: sql("SHOW work_mem"), "7MB"),
        (lambda: sql("SELECT pg_advisory_lock(1)"), lambda _: sql("SELECT pg_advisory_unlock(1)"), True),
        (Product.objects.create, lambda product: sql("SELECT lastval()") == product.pk, True),
        (lambda: Review.objects.create(product_id=1), lambda review: review.product.pk, 1),
        (lambda: Product.objects.get(pk=6).tags.add(1), lambda _: sql("SELECT lastval()") > 0, True),
        (take_driver, is_same, True),
        (lambda: take_through_cursor(lambda cursor: cursor.connection), is_same, True),
        (lambda: take_through_cursor(lambda cursor: cursor.cursor.connection), is_same, True),
        (lambda: connection.cursor(), lambda cursor: cursor.execute("SELECT 5").fetchone()[0], 5),
        (start_reading, lambda rows: len(list(rows)), 5),
    ],
)
def test_a_pinned_connection_is_kept(stuck, before, after, found):
    def request():
        kept = before()
        change()
        return after(kept)

    with stuck.during(elsewhere, request) as running:
        assert taken() == 1
    assert running.result() == found


def test_so_is_one_that_the_application_commits_by_hand(stuck):
    def request():
        transaction.set_autocommit(False)
        change()
        transaction.commit()
        change(1)
        transaction.rollback()
        transaction.set_autocommit(True)
        return price()

    with stuck.during(elsewhere, request) as running:
        assert taken() == 1
    assert running.result() == 0


def sessions():
    return sql("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")


def by_hand():
    transaction.set_autocommit(False)
    Product.objects.create()
    transaction.commit()
    transaction.set_autocommit(True)


@pytest.mark.parametrize(
    "write",
    [
        Product.objects.create,
        transaction.atomic(Product.objects.create),
        lambda: sql("INSERT INTO site_product (active) VALUES (true)"),
        by_hand,
    ],
)
def test_a_pool_that_runs_out_meanwhile_gets_a_spare(stuck, write):
    def request():
        write()
        return sql("SELECT lastval() = max(id) FROM site_product")

    with connection.pool.connection(), stuck.during(elsewhere, request) as running:
        assert elsewhere(sessions) == 3
    assert running.result() is True and taken() == 0
    eventually(lambda: elsewhere(sessions) == 2)
    with connection.pool.connection(), connection.pool.connection(), pytest.raises(PoolTimeout):
        connection.pool.getconn(timeout=0.01)


def test_a_prompt_wait_keeps_the_connection(monkeypatch):
    monkeypatch.setattr(invalidation, "_SLOW", 60)
    assert elsewhere(lambda: change() or taken()) == 1
