"""The shop's API and pages."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from html import escape
from typing import Annotated

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, Field

from seawall import RedisError
from seawall.web import ASGIPageCache

from . import shoppers
from .catalogue import Item, Session, cache, engine, listing, product
from .database import CATEGORIES, Product
from .lookups import LARGEST, Id, found

FEATURED = range(1, 501)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with cache:
        await product.warm(FEATURED)  # every worker asks, and each product is loaded once
        yield
    await engine.dispose()


app = FastAPI(title="Seawall shop", lifespan=lifespan)
app.add_middleware(ASGIPageCache, cache=cache, routes={"/": "5m", "/products/*": "5m"})
app.include_router(shoppers.router)


class Price(BaseModel):
    price: int = Field(ge=0, le=LARGEST)


class NewItem(Price):
    name: str = Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    category: int = Field(ge=1, le=CATEGORIES)


@app.exception_handler(RequestValidationError)
async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
    return JSONResponse({"detail": [f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()]}, 400)


@app.exception_handler(RedisError)
async def unavailable(_: Request, error: RedisError) -> JSONResponse:
    """Only quotas and carts need Redis. The catalogue goes on without it."""
    return JSONResponse({"detail": "Try again shortly."}, 503)


@app.get("/items/{id}")
async def get_item(id: Id) -> Item:
    return found(await product(id))


@app.post("/items/{id}")
async def set_price(id: Id, change: Price) -> Item:
    async with Session.begin() as session:
        row = found(await session.get(Product, id))
        row.price = change.price
    return Item.of(row)


@app.post("/items", status_code=201)
async def add_item(new: NewItem) -> Item:
    async with Session.begin() as session:
        session.add(row := Product(**new.model_dump()))
    return Item.of(row)


@app.get("/categories/{id}")
async def get_category(id: Id, page: Annotated[int, Query(ge=1, le=10_000)] = 1) -> list[Item]:
    return await listing(found(id if 1 <= id <= CATEGORIES else None), page)


@app.get("/", response_class=HTMLResponse)
async def home() -> str:
    return html("Seawall shop", f"{links(await listing(1))}<p><a href='/docs'>Try the API</a></p>")


@app.get("/products/{id}", response_class=HTMLResponse)
async def product_page(id: Id) -> str:
    item = found(await product(id))
    related = links((await listing(item.category))[:5])
    return html(item.name, f"<p><b>${item.price / 100:.2f}</b></p><h2>New in this category</h2>{related}")


@app.get("/stats")
async def stats() -> dict[str, object]:
    """What this worker's cache has done."""
    return {"worker": os.getpid(), **{name: asdict(counts) for name, counts in cache.stats().functions.items()}}


def links(items: list[Item]) -> str:
    rows = (f"<li><a href='/products/{i.id}'>{escape(i.name)}</a> ${i.price / 100:.2f}</li>" for i in items)
    return f"<ul>{''.join(rows)}</ul>"


def html(title: str, body: str) -> str:
    style = "font: 18px/1.5 system-ui; max-width: 40em; margin: 3em auto"
    return f"<!doctype html><title>{escape(title)}</title><body style='{style}'><h1>{escape(title)}</h1>{body}"
