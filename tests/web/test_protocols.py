"""What ASGI and PEP 3333 allow a server or an application to do, and common ones seldom do."""

import asyncio
import itertools
import sys
from wsgiref.validate import validator

import flask
import pytest
from werkzeug.test import Client

from seawall import Cache
from seawall.web import ASGIPageCache, WSGIPageCache
from tests.web.support import expire_pages
from verify.servers.rigs import eventually

ROUTES = {"/products/*": "5m", "/shopping": "5m"}
START, BODY = "http.response.start", "http.response.body"
TEXT = ("Content-Type", "text/plain")


@pytest.fixture
def cache():
    with Cache("memory://", namespace="test") as cache:
        yield cache


def ask(app, path="/products/1", headers=(), **scope):
    """The messages that an ASGI application sends."""
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    asyncio.run(app({"type": "http", "method": "GET", "path": path, "headers": headers, **scope}, receive, send))
    return sent


def counting(*headers):
    numbers = itertools.count(1)

    async def app(scope, receive, send):
        await send({"type": START, "status": 200, "headers": headers})
        await send({"type": BODY, "body": b"%d" % next(numbers)})

    return app


def number(*arguments, **scope):
    return int(ask(*arguments, **scope)[-1]["body"])


@pytest.mark.parametrize("name", [b"Cookie", b"Authorization", b"Accept-Language"])
def test_a_server_may_keep_the_case_of_header_names(cache, name):
    app = ASGIPageCache(counting((b"cache-control", b"public"), (b"vary", name)), cache, ROUTES)
    assert [number(app, headers=[[name, value]]) for value in (b"a", b"b") * 2] == [1, 2] * 2
    assert ask(app, headers=[[name, b"a"], [b"If-None-Match", b"*"]])[0]["status"] == 304


@pytest.mark.parametrize("path", ["/shop/products/1", "/products/1"])
@pytest.mark.parametrize("url", ["/shop/products/1", "/products/1"])
def test_a_purge_may_leave_out_the_root_path(cache, path, url):
    app = ASGIPageCache(counting(), cache, ROUTES)
    assert [number(app, path, root_path="/shop") for _ in range(2)] == [1, 1]
    app.purge(url)
    assert number(app, path, root_path="/shop") == 2


@pytest.mark.filterwarnings("ignore:.*never awaited")
def test_a_purge_that_is_not_awaited_is_not_lost(cache):
    app = ASGIPageCache(counting(), cache, ROUTES)
    assert number(app) == 1
    app.apurge("/products/1")
    eventually(lambda: number(app) == 2)


def test_a_root_path_ends_at_a_slash(cache):
    app = ASGIPageCache(counting(), cache, ROUTES)
    assert [number(app, "/shopping", root_path="/shop") for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    "messages",
    [
        [{"type": START}, {"type": "http.response.pathsend", "path": "/srv/list.txt"}],
        [{"type": START}, {"type": "http.response.early_hint", "links": [b"</a.css>"]}, {"type": BODY}],
        [{"type": START, "trailers": True}, {"type": BODY}, {"type": "http.response.trailers", "headers": []}],
    ],
    ids=["pathsend", "early hint", "trailers"],
)
def test_a_response_that_uses_an_extension_passes_whole(cache, messages):
    async def extended(scope, receive, send):
        await send({**messages[0], "status": 200})
        for message in messages[1:]:
            await send(message)

    app = ASGIPageCache(extended, cache, ROUTES)
    assert [ask(app)[1:] for _ in range(3)] == [messages[1:]] * 3


def test_a_write_that_fails_after_its_response_still_invalidates_last(cache):
    page = counting()

    async def shop(scope, receive, send):
        await page(scope, receive, send)
        if scope["method"] == "PUT":
            await asyncio.to_thread(ask, app)  # before the commit
            raise LookupError("in a background task")

    app = ASGIPageCache(shop, cache, ROUTES)
    with pytest.raises(LookupError):
        ask(app, method="PUT")
    assert number(app) == 3


def test_a_commit_at_flask_s_teardown_is_not_hidden_by_a_read_before_it(cache):
    app, price = flask.Flask(__name__), ["1"]
    app.wsgi_app = WSGIPageCache(app.wsgi_app, cache, ROUTES)
    app.route("/products/1", methods=["GET", "PUT"])(lambda: price[0])

    @app.teardown_request
    def commit(_):
        if flask.request.method == "PUT":
            assert app.test_client().get("/products/1").text == "1"
            price[0] = "2"

    app.test_client().put("/products/1")
    assert app.test_client().get("/products/1").text == "2"


@pytest.mark.parametrize("style", ["generator", "write"])
def test_a_write_invalidates_before_its_first_byte(cache, style):
    events = []

    def generator(environ, start_response):
        start_response("200 OK", [])
        yield b"done"

    def write(environ, start_response):
        start_response("200 OK", [])(b"done")
        return []

    def send(chunk):
        events.append(row())

    row = cache.cached("row", ttl=60, tags=["page:/a"])(lambda: events.append("loaded") or "sent")
    row()
    app = WSGIPageCache({"generator": generator, "write": write}[style], cache)
    for chunk in app({"REQUEST_METHOD": "PUT", "PATH_INFO": "/a"}, lambda *_: send):
        send(chunk)
    assert events == ["loaded", "loaded", "sent"]


def test_work_on_close_comes_after_the_page(cache):
    app, closed = flask.Flask(__name__), []
    app.wsgi_app = validator(WSGIPageCache(validator(app.wsgi_app), cache, ROUTES))

    @app.get("/products/1")
    def product():
        response = flask.Response("page")
        response.call_on_close(lambda: closed.append(True))
        return response

    with app.test_client().get("/products/1") as got:
        assert (got.headers["cache-status"], closed) == ("seawall; fwd=miss; stored", [])
        assert got.text == "page"
    assert closed == [True]


def test_an_error_page_takes_the_place_of_what_was_begun(cache):
    def failing(environ, start_response):
        start_response("200 OK", [TEXT, ("Content-Length", "9")])
        yield b"half"
        try:
            raise LookupError
        except LookupError:
            start_response("500 Failed", [TEXT], exc_info=sys.exc_info())
        yield b"sorry"

    got = Client(WSGIPageCache(failing, cache, ROUTES)).get("/products/1")
    assert (got.status_code, got.text) == (500, "sorry")


def test_a_304_through_write_is_not_for_the_client(cache):
    def old(environ, start_response):
        if "HTTP_IF_NONE_MATCH" in environ:
            start_response("304 Not Modified", [])(b"")
        else:
            start_response("200 OK", [("ETag", '"1"'), ("Content-Length", "4")])(b"page")
        return []

    client = Client(WSGIPageCache(old, cache, ROUTES))
    client.get("/products/1")
    expire_pages(cache)
    assert client.get("/products/1").headers["cache-status"] == "seawall; fwd=stale; fwd-status=304; stored"


@pytest.mark.parametrize("variable", ["REMOTE_USER", "SSL_CLIENT_S_DN", "SSL_CLIENT_CERT"])
def test_a_client_that_only_the_server_names_gets_its_own_page(cache, variable):
    def mine(environ, start_response):
        start_response("200 OK", [TEXT])
        return [environ[variable].encode()]

    client = Client(WSGIPageCache(mine, cache, ROUTES))
    assert [client.get("/products/1", environ_base={variable: name}).text for name in ("ann", "bob")] == ["ann", "bob"]
