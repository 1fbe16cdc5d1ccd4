"""Instances that a loader is given, and writes from other tasks. `test_django_objects.py` runs this in a process."""

import asyncio
import copy
import pickle

import django
import pytest

django.setup()

from asgiref.sync import async_to_sync, sync_to_async  # noqa: E402
from django.db import router, transaction  # noqa: E402
from django.db.models import Count, Prefetch  # noqa: E402
from django.http import HttpRequest  # noqa: E402
from django.utils.functional import SimpleLazyObject  # noqa: E402

from seawall.django import cache  # noqa: E402
from tests.orm.django_cases import elsewhere, tables  # noqa: E402, F401
from verify.orm.site import models  # noqa: E402
from verify.orm.site.models import Book, Category, Product, Review  # noqa: E402

products = Product.objects


@pytest.fixture(autouse=True)
def rows(tables):  # noqa: F811
    with transaction.atomic():
        models.refill()


@pytest.fixture(params=["def", "async"])
def cached(request):
    """`cached(read)` is a function of one ignored argument, with a count of its loads."""

    def make(read):
        def load(given):
            call.loads += 1
            return read(given)

        async def aload(given):
            return await sync_to_async(load)(given)

        decorate = cache.cached(f"it{abs(hash(request.node.name))}", ttl="1h", ignore=["given"])
        function = decorate(load) if request.param == "def" else async_to_sync(decorate(aload))

        def call(given):
            return function(given)

        call.loads = 0
        return call

    return make


def first():
    return products.get(pk=1)


def price(product):
    return product.price


def stars(product):
    return sorted(review.stars for review in product.reviews.all())


def reprice():
    products.filter(pk=1).update(price=0)


def review():
    Review.objects.create(product_id=1, stars=9)


def in_request():
    request = HttpRequest()
    request.user = SimpleLazyObject(first)
    assert request.user.pk
    return request


def refreshed():
    product = first()
    products.filter(pk=1).update(sku="other")
    product.refresh_from_db()
    return product


def undeferred():
    product = products.defer("price").get(pk=1)
    assert product.price is not None
    return product


def evaluated(queryset):
    len(queryset)
    return queryset


def without_book():
    hasattr(product := first(), "book")
    return product


def with_a_note():
    (product := first()).note = Review.objects.count()
    return product


# How to get it, what the loader reads of it, a change to that, and whether other changes leave it cached.
CASES = {
    "row": (first, price, reprice, True),
    "one of many": (lambda: next(products.order_by("pk").iterator()), price, reprice, True),
    "request.user": (in_request, lambda request: request.user.price, reprice, True),
    "refreshed": (refreshed, price, reprice, False),
    "deferred": (undeferred, price, reprice, True),
    "raw": (lambda: products.raw("SELECT * FROM site_product WHERE id = 1")[0], price, reprice, False),
    "parent table": (lambda: Book.objects.get(pk=3), price, lambda: products.filter(pk=3).update(price=0), True),
    "uuid key": (
        lambda: Review.objects.get(stars=1) if Review.objects.filter(stars=1) else Review.objects.get(stars=0),
        lambda review: review.stars,
        lambda: Review.objects.filter(stars=1).update(stars=0),
        True,
    ),
    "select_related": (
        lambda: products.select_related("category").get(pk=1),
        lambda product: product.category.name,
        lambda: Category.objects.filter(pk=1).update(name="x"),
        True,
    ),
    "prefetched": (lambda: products.prefetch_related("reviews").get(pk=1), stars, review, True),
    "many to many": (
        lambda: products.prefetch_related("tags").get(pk=1),
        lambda product: len(product.tags.all()),
        lambda: first().tags.add(3),
        True,
    ),
    "to_attr": (
        lambda: products.prefetch_related(Prefetch("reviews", Review.objects.filter(stars=9), "best")).get(pk=1),
        lambda product: len(product.best),
        review,
        False,
    ),
    "annotation": (lambda: products.annotate(n=Count("reviews")).get(pk=1), lambda product: product.n, review, True),
    "one to one that is missing": (
        without_book,
        lambda product: hasattr(product, "book"),
        lambda: Book(product_ptr_id=1).save_base(raw=True),
        True,
    ),
    "another attribute": (with_a_note, lambda product: product.note, review, False),
    "queryset": (lambda: evaluated(Review.objects.filter(product=1)), len, review, True),
    "empty values": (lambda: evaluated(Review.objects.filter(product=1, stars=9).values()), len, review, True),
}


@pytest.mark.parametrize("case", CASES)
def test_the_value_depends_on_what_the_object_holds(cached, case):
    get, read, change, is_exact = CASES[case]
    function, given = cached(read), get()
    assert (function(given), function(given), function.loads) == (before := read(given), before, 1)
    if is_exact:
        products.filter(pk=6).update(price=1)
        assert (function(get()), function.loads) == (before, 1)
    change()
    assert function(get()) == read(get()) != before


@pytest.mark.parametrize("case", CASES)
def test_an_object_that_is_older_than_its_last_change_is_not_stored(cached, case):
    get, read, change, _ = CASES[case]
    function, old = cached(read), get()
    change()
    assert function(old) == read(old)
    assert function(get()) == read(get()) != read(old)


def changed(product):
    product.price = 0
    return product


def rolled_back():
    with transaction.atomic():
        reprice()
        product = first()
        transaction.set_rollback(True)
    return product


@pytest.mark.parametrize(
    "get",
    [lambda: changed(first()), rolled_back, lambda: Product(pk=1, price=0), lambda: changed(copy.copy(first()))],
)
def test_an_object_that_differs_from_its_row_is_not_stored(cached, get):
    function = cached(price)
    assert (function(get()), function(first())) == (0, 10)


def test_pickles_and_copies_have_no_trace_of_seawall():
    queryset = evaluated(products.select_related("category").prefetch_related("reviews"))
    assert b"seawall" not in pickle.dumps(queryset)
    assert list(pickle.loads(pickle.dumps(queryset))) == list(copy.deepcopy(queryset)) == copy.deepcopy(list(queryset))


def test_a_router_is_asked_once_for_each_query(monkeypatch):
    class Router:
        asked = 0

        def db_for_read(self, model, **hints):
            self.asked += 1

    monkeypatch.setattr(router, "routers", [counter := Router()])
    first(), list(products.values()), list(products.filter(pk=0))
    assert counter.asked == 3


def test_an_atomic_block_reads_what_the_tasks_inside_it_have_written():
    prices = cache.cached("own", ttl="1h")(lambda: first().price)

    async def main():
        await asyncio.gather(products.filter(pk=1).aupdate(price=0))
        return await sync_to_async(prices)()

    assert prices() == 10
    with transaction.atomic():
        assert (async_to_sync(main)(), prices(), elsewhere(prices)) == (0, 0, 10)


@pytest.mark.parametrize("style", ["def", "async"])
def test_a_hit_does_not_hide_unsaved_changes(style):
    loads = []

    def load(product):
        loads.append(product.price)
        return product.price

    async def aload(product):
        return load(product)

    decorate = cache.cached(style + ":unsaved:{product.id}", ttl="1h")
    price = decorate(load) if style == "def" else async_to_sync(decorate(aload))
    clean, changed = products.get(pk=1), products.get(pk=1)
    changed.price = 0
    assert [price(each) for each in (clean, clean, clean, changed, clean)] == [10, 10, 10, 0, 10]
    assert loads == [10, 0]
