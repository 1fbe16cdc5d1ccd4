"""A shop for several uvicorn or gunicorn workers. Its database is the test's Redis."""

import os

import flask
import redis
from fastapi import FastAPI

from seawall import Cache
from seawall.web import ASGIPageCache, WSGIPageCache

NAMESPACE = os.environ["NAMESPACE"]
cache = Cache(f"{os.environ['URL']}?timeout=10", namespace=NAMESPACE)
database = redis.Redis.from_url(os.environ["URL"], socket_timeout=60)


@cache.cached("price:{id}", ttl="5m")
def price(id):
    return int(database.get(f"test {NAMESPACE} price"))


def product():
    if database.incr(f"test {NAMESPACE} renders") == 1:
        database.blpop(f"test {NAMESPACE} go", 50)
    return {"price": price(1)}


fast = FastAPI()
fast.get("/product")(product)
pages = ASGIPageCache(fast, cache, {"/product": "5m"})


async def asgi(scope, receive, send):
    async def sending(message):
        if message["type"] == "http.response.start":
            message["headers"].append((b"worker", b"%d" % os.getpid()))
        await send(message)

    await pages(scope, receive, sending)


plain = flask.Flask(__name__)
plain.get("/product")(product)
wrapped = WSGIPageCache(plain, cache, {"/product": "5m"})


def wsgi(environ, start_response):
    return wrapped(environ, lambda line, headers, *_: start_response(line, [*headers, ("worker", str(os.getpid()))]))
