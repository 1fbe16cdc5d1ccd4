"""What `bench.web` serves. Each factory builds one contender, in its server's process."""

import os
import random

SIZES = {"small": 2048, "large": 100 * 1024}
ROUTES = {"/pages/*": "1h"}


def _page(size):
    words = random.Random(1).choices([f"<li>Product {number}</li>" for number in range(500)], k=size // 10)
    return "".join(words)[:size].encode()


PAGES = {name: _page(size) for name, size in SIZES.items()}
_BY_PATH = {f"/pages/{name}": page for name, page in PAGES.items()}


def _cache():
    from seawall import Cache

    return Cache(os.environ["BENCH_REDIS"], namespace=f"bench{os.getpid()}")


def _bare(extra):
    fixed = {
        path: [(b"content-type", b"text/html; charset=utf-8"), (b"content-length", b"%d" % len(page)), *extra]
        for path, page in _BY_PATH.items()
    }

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200, "headers": fixed[scope["path"]]})
            await send({"type": "http.response.body", "body": _BY_PATH[scope["path"]]})

    return app


def bare():
    return _bare([])


def bare_with_headers():
    """A constant with the four headers that a hit has besides, to show what the server charges for those."""
    etag = b'"%b"' % (b"x" * 20)
    return _bare([(b"etag", etag), (b"vary", b"Accept-Encoding"), (b"age", b"1"), (b"cache-status", b"seawall; hit")])


def _fastapi():
    from fastapi import FastAPI
    from fastapi.responses import HTMLResponse

    app = FastAPI()

    @app.get("/pages/{name}", response_class=HTMLResponse)
    async def page(name: str):
        return PAGES[name]

    return app


def seawall_asgi():
    from seawall.web import ASGIPageCache

    return ASGIPageCache(_fastapi(), _cache(), ROUTES)


def seawall_added():
    from seawall.web import ASGIPageCache

    app = _fastapi()
    app.add_middleware(ASGIPageCache, cache=_cache(), routes=ROUTES)
    return app


def fastapi_cache():
    from fastapi import FastAPI
    from fastapi.responses import HTMLResponse
    from fastapi_cache import FastAPICache
    from fastapi_cache.backends.inmemory import InMemoryBackend
    from fastapi_cache.decorator import cache

    app = FastAPI()
    FastAPICache.init(InMemoryBackend())

    @app.get("/pages/{name}", response_class=HTMLResponse)
    @cache(expire=3600)
    async def page(name: str):
        return PAGES[name].decode()

    return app


def _flask(decorate):
    from flask import Flask

    app = Flask(__name__)

    def page(name):
        return PAGES[name]

    app.get("/pages/<name>")(decorate(app, page))
    return app


def seawall_wsgi():
    from seawall.web import WSGIPageCache

    app = _flask(lambda _, page: page)
    app.wsgi_app = WSGIPageCache(app.wsgi_app, _cache(), ROUTES)
    return app


def flask_caching():
    from flask_caching import Cache

    config = {"CACHE_TYPE": "RedisCache", "CACHE_REDIS_URL": os.environ["BENCH_REDIS"]}
    return _flask(lambda app, page: Cache(app, config=config).cached(timeout=3600)(page))
