"""A loader that is given a mapped object depends on its row and its loaded relations, as of when they were read."""

import dataclasses
import functools
import pickle
import types

import pytest
import sqlalchemy as sa
from fastapi import Depends, FastAPI, HTTPException
from fastapi.testclient import TestClient
from flask import Flask, g
from sqlalchemy import orm
from werkzeug.local import LocalProxy

from seawall.ext import process_of
from tests.orm.marks import on_sqlite
from verify.orm.store import Base, Book, Category, Product, Review
from verify.servers.rigs import eventually


@dataclasses.dataclass(slots=True)
class Line:
    product: Product


def request(app, function, get, **options):
    """Calls the function as a request would: with an object that a session of its own has just read."""

    def call(id):
        with app.Session(**options) as session:
            return function(get(session, id))

    def plain(id):
        with app.Session(**options) as session:
            return function.plain(get(session, id))

    call.plain = plain
    return call


def product(session, id):
    return session.get(Product, id)


def price_of(app):
    return app.cached("price:{product.id}")(lambda product: product.price)


def test_the_value_depends_on_that_row_alone(app):
    prices = request(
        app, price_of(app), lambda session, id: session.scalars(sa.select(Product).order_by("id")).all()[id - 1]
    )
    assert app.loaded(prices, 1, 2, 1, 2) == [1, 2]
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.loaded(prices, 1, 2, 1) == [1]


WRAPPINGS = {
    "alone": (lambda product: product, lambda given: given),
    "list": (lambda product: [1, product], lambda given: given[1]),
    "long list": (lambda product: [Line(product), *([] for _ in range(3000))], lambda given: given[0].product),
    "dict": (lambda product: {"a": {product: 1}}, lambda given: next(iter(given["a"]))),
    "dataclass": (Line, lambda given: given.product),
    "request": (lambda product: types.SimpleNamespace(state={"user": product}), lambda given: given.state["user"]),
    "closure": (lambda product: lambda: product, lambda given: given()),
    "default": (lambda product: lambda product=product: product, lambda given: given()),
    "partial": (lambda product: functools.partial(dict, it=product), lambda given: given()["it"]),
    "proxy": (lambda product: LocalProxy(lambda: product), lambda given: given),
    "row": (
        lambda product: orm.object_session(product).execute(sa.select(Product).filter_by(id=product.id)).one(),
        lambda given: given[0],
    ),
}


@on_sqlite
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_it_is_found_inside_an_ignored_argument(app, wrapping):
    wrap, unwrap = WRAPPINGS[wrapping]
    function = app.cached("price", ignore=["given"])(lambda given: unwrap(given).price)
    prices = request(app, function, lambda session, id: wrap(product(session, id)))
    assert app.loaded(prices, 1, 1) == [1]
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.ask(prices, 1) == (0, True)


@on_sqlite
def test_the_last_of_a_long_list_counts(app):
    function = app.cached("last", ignore=["given"])(lambda given: given[-1].product.price)
    last = request(app, function, lambda s, _: [*(Line(product(s, 1)) for _ in range(1500)), Line(product(s, 2))])
    assert app.loaded(last, 0, 0) == [0]
    app.write("UPDATE product SET price = 0 WHERE id = 2")
    assert app.ask(last, 0) == (0, True)


@on_sqlite
def test_a_closure_of_get_or_load_and_a_method(apps, plain, monkeypatch):
    app = apps(plain)
    monkeypatch.setattr(Product, "cost", app.cache.cached("cost:{self.id}", ttl=60)(lambda self: self.price), False)

    def both():
        with app.Session() as session:
            held = product(session, 1)
            return held.cost(), app.cache.get_or_load("price", lambda: held.price, ttl=60)

    assert (app.run(both), app.run(both), app.cache.stats().total.loads) == ((10, 10), (10, 10), 2)
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.run(both) == (0, 0)


flask = Flask(__name__)
current_product = LocalProxy(lambda: g.product)


@on_sqlite
@pytest.mark.parametrize("read", [lambda: g.product.price, lambda: current_product.price])
def test_a_global_that_the_loader_names(apps, plain, read):
    app = apps(plain)
    prices = app.cached("price")(read)

    def work():
        with flask.app_context(), app.Session() as session:
            g.product = product(session, 1)
            return prices()

    assert (app.run(work), app.run(work), app.loads) == (10, 10, 1)
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.run(work) == 0


@on_sqlite
def test_an_object_from_before_all_that_the_process_remembers_is_named(apps, plain, caplog, monkeypatch):
    app = apps(plain)
    prices, old = price_of(app), app.run(detached, app.Session(), 1)
    app.cache.clear()
    assert (app.run(prices, old), app.run(prices, old), app.loads, caplog.text) == (10, 10, 2, "")
    monkeypatch.setattr("seawall.orm.loads._LONG_AGO", 0)
    assert app.run(prices, old) == 10 and "a Product that was read too long ago" in caplog.text


@on_sqlite
def test_an_object_that_another_process_has_changed_is_not_stored(apps, app, plain):
    prices, old = price_of(app), app.run(detached, app.Session(), 1)
    apps(plain).write("UPDATE product SET price = 0 WHERE id = 1")  # the app holds nothing, and so is not told
    assert (app.run(prices, old), app.ask(request(app, prices, product), 1)) == (10, (0, True))


@on_sqlite
def test_a_process_that_has_idled_through_a_write_stores_its_first_load(apps, app, plain):
    prices, process = request(app, price_of(app), product), process_of(app.cache)
    app.run(detached, app.Session(), 1)
    apps(plain).write("UPDATE product SET price = 0 WHERE id = 1")
    written = process.now()
    eventually(lambda: process.now() > written + 0.2)
    assert app.loaded(prices, 1, 1) == [1]


@on_sqlite
def test_so_does_one_that_was_told_of_the_write(apps, app, plain):
    prices, writer = request(app, price_of(app), product), apps(plain)
    app.loaded(prices, 1, 1)
    for new in range(3):
        writer.write(f"UPDATE product SET price = {new} WHERE id = 1")
        assert app.loaded(prices, 1, 1) == [1]


def with_options(*options, model=Product):
    return lambda session, id: session.get(model, id, options=options)


def detached(session, id):
    found = product(session, id)
    session.close()
    return found


def expunged(session, id):
    session.expunge(found := product(session, id))
    return found


def lazily(session, id):
    found = product(session, id)
    assert found.reviews
    return found


def with_a_note(session, id):
    (found := product(session, id)).note = session.scalar(sa.select(sa.func.sum(Review.stars)))
    return found


def stars(product):
    return sorted(review.stars for review in product.reviews)


OTHER_CATEGORY = "UPDATE category SET name = 'x' WHERE id = 3"
CASES = {
    "many to one": (
        with_options(orm.joinedload(Product.category)),
        lambda product: product.category.name,
        "UPDATE category SET name = 'x' WHERE id = 1",
    ),
    "a child": (with_options(orm.selectinload(Product.reviews)), stars, "UPDATE review SET stars = 0 WHERE id = 1"),
    "a new child": (lazily, stars, "INSERT INTO review (product_id, stars) VALUES (1, 9)"),
    "a child that a filter left out": (
        with_options(orm.selectinload(Product.reviews.and_(Review.stars > 1))),
        stars,
        "UPDATE review SET stars = 7 WHERE id = 1",
    ),
    "many to many": (
        with_options(orm.selectinload(Product.tags)),
        lambda product: sorted(tag.name for tag in product.tags),
        "INSERT INTO tagging VALUES (1, 2)",
    ),
    "two steps away": (
        with_options(orm.joinedload(Review.product).joinedload(Product.category), model=Review),
        lambda review: review.product.category.name,
        "UPDATE category SET name = 'x' WHERE id = 1",
    ),
    "the table of a subclass": (
        lambda session, _: session.get(Book, 3),
        lambda book: book.pages,
        "UPDATE book SET pages = 1 WHERE id = 3",
    ),
    "detached": (detached, lambda product: product.price, "UPDATE product SET price = 0 WHERE id = 1"),
    "expunged": (expunged, lambda product: product.price, "UPDATE product SET price = 0 WHERE id = 1"),
    "an unmapped attribute": (with_a_note, lambda product: int(product.note), "DELETE FROM review WHERE id = 5"),
}


@on_sqlite
@pytest.mark.parametrize("case", CASES)
def test_what_the_object_holds_counts(app, case):
    get, read, change = CASES[case]
    function = request(app, app.cached("it:{given.id}")(lambda given: read(given)), get)
    before, _ = app.ask(function, 1)
    app.write(OTHER_CATEGORY)
    assert app.loaded(function, 1) == []
    app.write(change)
    assert app.ask(function, 1)[0] != before


@on_sqlite
@pytest.mark.parametrize("case", CASES)
def test_an_object_that_is_older_than_its_last_change_is_not_stored(app, case):
    get, read, change = CASES[case]
    function = app.cached("it:{given.id}")(lambda given: read(given))

    def overtaken(session, id):
        given = get(session, id)
        app.write(change)
        return given

    old = app.run(request(app, function, overtaken), 1)
    assert app.ask(request(app, function, get), 1)[0] != old


def changed(session, id):
    (found := product(session, id)).price = 0
    return found


def flushed(session, id):
    found = changed(session, id)
    session.flush()
    return found


def never_committed(session, id):
    found = flushed(session, id)
    session.close()
    return found


def changed_when_detached(session, id):
    (found := detached(session, id)).price = 0
    return found


def unpickled(session, id):
    copy = pickle.loads(pickle.dumps(product(session, id)))
    vars(copy)["price"] = 0
    return copy


@on_sqlite
@pytest.mark.parametrize(
    "get", [changed, flushed, never_committed, changed_when_detached, unpickled, lambda _, id: Product(id=id, price=0)]
)
def test_an_object_that_differs_from_its_row_is_not_stored(app, get, caplog):
    prices = price_of(app)
    app.run(request(app, prices, product), 2)
    session = app.run(app.Session)
    assert app.run(prices, app.run(get, session, 1)) == 0  # in a context that has nothing to do with the session
    app.run(session.close)
    assert app.ask(request(app, prices, product), 1) == (10, True)
    assert ("Read the object again" in caplog.text) == (get.__name__ in ("unpickled", "<lambda>"))


@on_sqlite
@pytest.mark.parametrize(("style", "expire"), [("def", True), ("def", False), ("async", False)])
def test_a_request_that_has_committed_something_else_still_stores(app, expire):
    def get(session, id):
        found = product(session, id)
        session.add(Category(name="audit"))
        session.commit()
        return found

    prices = request(app, price_of(app), get, expire_on_commit=expire)
    assert app.loaded(prices, 1, 1) == [1]
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.ask(prices, 1) == (0, True)


@on_sqlite
def test_an_object_that_a_batch_shares_counts_for_every_item(apps, plain):
    app = apps(plain)
    total = app.cache.cached("total:{id}", ttl=60, ignore=["base"])(lambda id, base: id + base.price)
    total.batch(lambda ids, base: {id: id + base.price for id in ids})

    def work():
        with app.Session() as session:
            return total.many([1, 2], base=product(session, 1))

    assert app.run(work) == [11, 12]
    app.write("UPDATE product SET price = 0 WHERE id = 1")
    assert app.run(work) == [1, 2]


@pytest.mark.parametrize("kind", ["postgresql", "sqlite"])
def test_a_key_that_the_driver_converts_and_an_sql_expression(app):
    class Local(orm.DeclarativeBase):
        pass

    class ByToken(Local):
        __table__ = reviews = Review.__table__.to_metadata(Local.metadata)
        __mapper_args__ = {"primary_key": [reviews.c.token]}  # noqa: RUF012
        name = orm.deferred(sa.select(sa.func.min(Base.metadata.tables["tag"].c.id)).scalar_subquery())

    def get(session, id):
        return session.scalar(sa.select(ByToken).filter_by(id=id).options(*[orm.undefer(ByToken.name)] * (id == 3)))

    function = request(app, app.cached("r:{given.id}")(lambda given: (given.stars, vars(given).get("name"))), get)
    app.loaded(function, 1, 2, 3)
    app.write("UPDATE review SET stars = 0 WHERE id = 1")
    app.write("DELETE FROM tag WHERE id = 1")
    assert app.loaded(function, 1, 2, 3) == [1, 3]


@on_sqlite
def test_an_endpoint_refuses_a_user_who_has_been_demoted(apps, plain):
    app, api = apps(plain), FastAPI()

    def database():
        with app.Session() as session:
            yield session

    def current_user(session=Depends(database)):  # noqa: B008
        return product(session, 1)

    @api.get("/")
    @app.cache.cached("secret:{user.id}", ttl=60)
    def secret(user=Depends(current_user)):  # noqa: B008
        if not user.active:
            raise HTTPException(403)

    with TestClient(api) as client:
        assert [client.get("/").status_code for _ in range(2)] == [200, 200]
        assert app.cache.stats().total.loads == 1
        app.write("UPDATE product SET active = false WHERE id = 1")
        assert client.get("/").status_code == 403


@pytest.mark.parametrize("kind", ["postgresql"])
def test_an_object_from_a_translated_schema(apps, own, style):
    own.sql("CREATE SCHEMA acme", "CREATE TABLE acme.product (LIKE product INCLUDING ALL)")
    own.sql("INSERT INTO acme.product (id, price) VALUES (1, 77)")
    app = apps(own, style, cache={"vary": {"tenant": lambda: "acme"}})
    function = price_of(app)

    def work():
        with app.Session(bind=app.engine.execution_options(schema_translate_map={None: "acme"})) as session:
            return function(product(session, 1))

    assert (app.run(work), app.run(work), app.loads) == (77, 77, 1)
    app.write("UPDATE acme.product SET price = 0 WHERE id = 1")
    assert app.run(work) == 0


@on_sqlite
@pytest.mark.parametrize("reopened", [False, True])
def test_a_hand_built_object_before_the_first_connection(app, reopened):
    prices = price_of(app)
    if reopened:
        app.cache.close()
    assert [app.run(prices, Product(id=1, price=price)) for price in (1, 2)] == [1, 2]


@on_sqlite
def test_a_hit_does_not_hide_the_changes_of_a_detached_object(app):
    prices = price_of(app)
    outer = app.cached("outer")(lambda: prices(changed))

    def detached():
        with app.Session() as session:
            return product(session, 1)

    clean, changed = app.run(detached), app.run(detached)
    changed.price = 0
    assert [app.run(prices, each) for each in (clean, clean, clean, changed, clean)] == [10, 10, 10, 0, 10]
    assert app.loads == 2 and app.run(outer) == 0
    changed.price = 1
    assert app.run(outer) == 1
