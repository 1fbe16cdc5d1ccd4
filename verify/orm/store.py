"""A small schema with one of everything, and an application on it that is either blocking or async.

Tests are written as blocking code. In the async style `App.run` runs them in a greenlet, as `AsyncSession.run_sync`
does, so the engine, the driver and the cached functions are the async ones.
"""

import asyncio
import contextvars
import functools
import uuid

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Mapped, mapped_column, relationship
from sqlalchemy.util import await_only, greenlet_spawn

from seawall import Cache
from seawall.sqlalchemy import watch
from verify.servers.rigs import settle

EXACT = sa.String(20).with_variant(mysql.VARCHAR(20, collation="utf8mb4_bin"), "mysql")
CASE_BLIND = sa.String(20).with_variant(sa.String(20, collation="NOCASE"), "sqlite")  # MariaDB's default is


class Base(orm.DeclarativeBase):
    pass


def key(target, action="CASCADE", **options):
    return mapped_column(sa.ForeignKey(target, ondelete=action, onupdate="CASCADE"), **options)


tagging = sa.Table(
    "tagging",
    Base.metadata,
    sa.Column("product_id", sa.ForeignKey("product.id", ondelete="CASCADE", onupdate="CASCADE"), primary_key=True),
    sa.Column("tag_id", sa.ForeignKey("tag.id", ondelete="CASCADE"), primary_key=True),
)


class Category(Base):
    __tablename__ = "category"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(CASE_BLIND)
    products: Mapped[list["Product"]] = relationship(back_populates="category", passive_deletes=True)


class Product(Base):
    __tablename__ = "product"
    id: Mapped[int] = mapped_column(primary_key=True)
    sort: Mapped[str] = mapped_column(EXACT, server_default="plain")
    category_id: Mapped[int | None] = key("category.id", "SET NULL")
    sku: Mapped[str | None] = mapped_column(EXACT, unique=True)
    price: Mapped[int] = mapped_column(server_default="1")
    active: Mapped[bool] = mapped_column(server_default=sa.true())
    category: Mapped[Category | None] = relationship(back_populates="products")
    reviews: Mapped[list["Review"]] = relationship(back_populates="product", cascade="all", passive_deletes=True)
    tags: Mapped[list["Tag"]] = relationship(secondary=tagging, back_populates="products")
    __mapper_args__ = {"polymorphic_on": "sort", "polymorphic_identity": "plain"}  # noqa: RUF012


class Book(Product):
    __tablename__ = "book"
    id: Mapped[int] = key("product.id", primary_key=True)
    pages: Mapped[int | None]
    __mapper_args__ = {"polymorphic_identity": "book"}  # noqa: RUF012


class Review(Base):
    __tablename__ = "review"
    id: Mapped[int] = mapped_column(primary_key=True)
    product_id: Mapped[int] = key("product.id")
    stars: Mapped[int | None]
    token: Mapped[uuid.UUID | None]
    product: Mapped[Product] = relationship(back_populates="reviews")


class Tag(Base):
    __tablename__ = "tag"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str | None] = mapped_column(EXACT)
    products: Mapped[list[Product]] = relationship(secondary=tagging, back_populates="tags")


ROWS = {
    "category": [{"id": n, "name": name} for n, name in enumerate(["Tea", "Books", "tea"], 1)],
    "product": [
        {
            "id": n,
            "category_id": (n + 1) // 2,
            "sku": f"s{n}",
            "price": 10 * n,
            "sort": "book" if n in (3, 4) else "plain",
        }
        for n in range(1, 7)
    ],
    "book": [{"id": 3, "pages": 100}, {"id": 4, "pages": 200}],
    "review": [
        {"id": n, "product_id": (n + 1) // 2, "stars": n, "token": uuid.UUID(int=n << 100)} for n in range(1, 6)
    ],
    "tag": [{"id": n, "name": name} for n, name in enumerate(["new", "old", "New"], 1)],
    "tagging": [{"product_id": 1, "tag_id": 1}, {"product_id": 2, "tag_id": 2}, {"product_id": 3, "tag_id": 1}],
}


def prepared(engine):
    if engine.name == "sqlite":

        @sa.event.listens_for(engine, "connect")
        def pragmas(connection, _):
            cursor = connection.cursor()
            for pragma in ("foreign_keys = ON", "journal_mode = WAL", "synchronous = OFF"):
                cursor.execute(f"PRAGMA {pragma}")
            cursor.close()

    return engine


class Store:
    def __init__(self, database):
        self.database = database
        self.kind = database.kind
        self.engine = prepared(sa.create_engine(database.url))
        Base.metadata.create_all(self.engine)
        self.sql("CREATE VIEW cheap AS SELECT id, category_id FROM product WHERE price < 25")

    def refill(self):
        with self.engine.begin() as connection:
            for table in reversed(Base.metadata.sorted_tables):
                connection.execute(table.delete())
            for name, rows in ROWS.items():
                connection.execute(Base.metadata.tables[name].insert(), rows)
            if self.kind == "postgresql":
                for name in ("category", "product", "review", "tag"):
                    connection.exec_driver_sql(f"SELECT setval('{name}_id_seq', 100)")

    def sql(self, *statements):
        with self.engine.begin() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
            return result.all() if result.returns_rows else None

    def close(self):
        self.engine.dispose()


class App:
    def __init__(self, database, rig, namespace, style, *, first=True, engine=None, cache=None, **options):
        self.cache = Cache(f"{rig.url}?timeout=10", namespace=namespace, **(cache or {}))
        if first:
            settle(rig, self.cache)
        self.kind = database.kind
        self._runner = asyncio.Runner() if style == "async" else None
        if self._runner:
            self.async_engine = create_async_engine(database.async_url, **(engine or {}))
            self.engine = prepared(self.async_engine.sync_engine)
        else:
            self.engine = prepared(sa.create_engine(database.url, **(engine or {})))
        self.Session = orm.sessionmaker(self.engine)
        watch(self.cache, self.Session, **options)
        self.loads = 0

    def run(self, function, /, *args):
        """In a context of its own, like a request."""
        if self._runner is None:
            return contextvars.Context().run(function, *args)
        if sa.util.concurrency.in_greenlet():
            task = asyncio.get_running_loop().create_task(
                greenlet_spawn(function, *args), context=contextvars.Context()
            )
            return await_only(task)
        return self._runner.run(greenlet_spawn(function, *args), context=contextvars.Context())

    def cached(self, key, **options):
        """Like `cache.cached`, for a blocking function that is called within `run`."""

        def decorate(plain):
            @functools.wraps(plain)
            def counted(*args):
                self.loads += 1
                return plain(*args)

            function = self.cache.cached(key, ttl="1h", **options)(self.styled(counted))
            call = functools.wraps(function)(lambda *args: self.wait(function(*args)))
            call.plain = plain
            return call

        return decorate

    def styled(self, plain):
        @functools.wraps(plain)
        async def awaited(*args, **kwargs):
            return await greenlet_spawn(plain, *args, **kwargs)

        return awaited if self._runner else plain

    def wait(self, result):
        return await_only(result) if self._runner else result

    def query(self, name, read):
        """A cached `read(session, *args)` in a session of its own."""

        @self.cached(name + ":{args}")
        def function(*args):
            with self.Session() as session:
                return read(session, *args)

        return function

    def write(self, change):
        """Commit `change(session)`, or a statement."""

        def work():
            with self.Session.begin() as session:
                return change(session) if callable(change) else session.execute(_statement(change)) and None

        return self.run(work)

    def ask(self, function, *args):
        """The cached answer, which must be the true one, and whether it had to be loaded."""
        before = self.loads
        answer = self.run(function, *args)
        loaded = self.loads > before
        assert answer == self.run(function.plain, *args)
        return answer, loaded

    def loaded(self, function, *argument_list):
        """Those of the arguments whose answers were not cached."""
        return [argument for argument in argument_list if self.ask(function, argument)[1]]

    def close(self):
        self.run(self.engine.dispose)
        if self._runner:
            self._runner.run(self.cache.aclose())
            self._runner.close()
        self.cache.close()


def _statement(statement):
    return sa.text(statement) if isinstance(statement, str) else statement


def price(session, id):
    product = session.get(Product, id)
    return product and product.price


def listing(session, category):
    query = sa.select(Product.id, Product.price).where(Product.category_id == category).order_by(Product.id)
    return [tuple(row) for row in session.execute(query)]


def rows(statement):
    return lambda session, value: sorted(map(repr, session.execute(sa.text(statement), {"v": value})))
