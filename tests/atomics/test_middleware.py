import asyncio
from wsgiref.validate import validator

import httpx
import pytest

from seawall import ConfigError
from seawall.atomics import ASGIQuota, WSGIQuota
from seawall.atomics.middleware import by_address

PREFLIGHT = {"origin": "http://site.test", "access-control-request-method": "POST"}


def answer(request):
    """Headers and a body. /cors answers as CORS middleware does, and /view as a view that runs for any method."""
    headers = [("content-type", "text/plain")]
    body = {"/cors": b"OK", "/view": b"all the data", "/plain": b""}.get(path(request))
    if path(request) in ("/cors", "/view"):
        headers.append(("access-control-allow-origin", "*"))
    return (headers, b"hello") if body is None else ([*headers, ("content-length", str(len(body)))], body)


async def asgi_app(scope, receive, send):
    headers, body = answer(scope)
    encoded = ((name.encode(), value.encode()) for name, value in headers)
    await send({"type": "http.response.start", "status": 200, "headers": encoded})
    await send({"type": "http.response.body", "body": body})


def wsgi_app(environ, start_response):
    headers, body = answer(environ)
    start_response("200 OK", headers)
    return [body]


def path(request):
    return request.get("path") or request["PATH_INFO"]


@pytest.fixture(params=["asgi", "wsgi"])
def serve(request):
    """`serve(options, ...)` wraps the app once for each, innermost first, and gives a function that requests it."""

    def make(*layers):
        app = asgi_app if request.param == "asgi" else wsgi_app
        for options in layers:
            app = (ASGIQuota if request.param == "asgi" else WSGIQuota)(app, **options)

        async def ask(method, target, address, **more):
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(address, 1))) as client:
                return await client.request(method, f"http://test{target}", **more)

        def get(target="/", address="192.0.2.1", method="GET", **more):
            if request.param == "asgi":
                return asyncio.run(ask(method, target, address, **more))
            with httpx.Client(transport=httpx.WSGITransport(validator(app), remote_addr=address)) as client:
                return client.request(method, f"http://test{target}", **more)

        return get

    return make


def test_answers_429_with_headers_once_a_client_has_used_its_quota(boxed, sandbox, serve):
    get = serve({"quota": boxed.quota("web", limit=2, per="1h")})
    first, _, refused = get(), get(), get()
    assert (first.text, first.headers["content-type"], first.headers["ratelimit-remaining"]) == (
        "hello",
        "text/plain",
        "1",
    )
    assert "retry-after" not in first.headers
    assert (refused.status_code, refused.headers["ratelimit-limit"], refused.headers["cache-control"]) == (
        429,
        "2",
        "no-store",
    )
    assert 3500 < int(refused.headers["retry-after"]) == int(refused.headers["ratelimit-reset"]) <= 3600
    assert refused.text == f"Too Many Requests. Try again in {refused.headers['retry-after']} s.\n"
    assert get(method="HEAD").content == b""
    assert get(address="192.0.2.2").status_code == 200
    sandbox.advance(int(refused.headers["retry-after"]))
    assert get().status_code == 200


def test_subject_and_cost_come_from_the_request(boxed, serve):
    quota = boxed.quota("web", limit=9, per="1h")
    get = serve(
        {"quota": quota, "subject": lambda r: None if path(r) == "/up" else "all", "cost": lambda r: len(path(r))}
    )
    assert "ratelimit-limit" not in get("/up").headers
    assert [get("/search").status_code, get("/search", "192.0.2.2").status_code] == [200, 429]
    assert quota.peek("all").remaining == 2


def test_of_two_quotas_the_inner_one_writes_the_headers(boxed, serve):
    get = serve({"quota": boxed.quota("a", limit=1, per="1h")}, {"quota": boxed.quota("b", limit=9, per="1h")})
    assert [get().headers.get_list("ratelimit-limit") for _ in range(2)] == [["1"], ["1"]]


@pytest.mark.parametrize(("policy", "status"), [("raise", 503), ("admit", 200)])
def test_an_outage(boxed, sandbox, serve, policy, status):
    get = serve({"quota": boxed.quota("web", limit=1, per="1h", when_unreachable=policy)})
    with sandbox.outage():
        assert get().status_code == status


def test_asgi_passes_other_scopes_and_awaits_its_functions(boxed):
    quota, seen = boxed.quota("web", limit=5, per="1h"), []

    async def app(scope, receive, send):
        seen.append(scope["type"])

    async def subject(scope):
        return "ann"

    for kind in ("lifespan", "websocket", "http"):
        asyncio.run(ASGIQuota(app, quota, subject=subject)({"type": kind}, None, None))
    assert (seen, quota.peek("ann").remaining) == (["lifespan", "websocket", "http"], 4)


def test_an_ipv6_client_cannot_escape_by_changing_its_address():
    assert by_address("2001:db8::1") == by_address("2001:db8::ffff:2") != by_address("2001:db8:0:1::1")
    assert by_address("::ffff:192.0.2.1") == "192.0.2.1"
    assert (by_address(None), by_address("unix:")) == ("", "unix:")


def test_a_cache_is_no_quota(boxed):
    with pytest.raises(ConfigError, match=r"cache\.quota"):
        WSGIQuota(wsgi_app, boxed)


def test_requests_without_an_address_share_a_quota_and_the_log_says_so(boxed, serve, caplog):
    get = serve({"quota": boxed.quota("web", limit=1, per="1h")})
    assert [get(address="").status_code for _ in range(2)] == [200, 429]
    assert caplog.text.count("pass subject=") == 1


def test_a_wrong_cost_is_named_before_the_first_request(boxed, serve):
    with pytest.raises(ConfigError, match="cost must be a whole number"):
        serve({"quota": boxed.quota("web", limit=1, per="1h"), "cost": 0.5})


@pytest.mark.parametrize("smooth", [False, True])
def test_preflights_use_no_quota(anywhere, serve, smooth):
    get = serve({"quota": anywhere.quota("web", limit=6, per="1h", smooth=smooth), "cost": 2})
    for left in "420":
        assert [get("/cors", method="OPTIONS", headers=PREFLIGHT).text for _ in range(2)] == ["OK", "OK"]
        assert get().headers["ratelimit-remaining"] == left
    assert get().status_code == 429


@pytest.mark.parametrize(
    "pose",
    [
        {"target": "/view"},
        {"target": "/plain"},
        {"method": "POST"},
        {"content": b"work"},
        {"headers": {"origin": "http://site.test"}},
        {"headers": {**PREFLIGHT, "authorization": "Bearer x"}},
        {"headers": {**PREFLIGHT, "cookie": "session=x"}},
    ],
    ids=str,
)
def test_a_request_that_poses_as_a_preflight_is_charged(boxed, serve, pose):
    get = serve({"quota": boxed.quota("web", limit=2, per="1h")})
    asked = {"target": "/cors", "method": "OPTIONS", "headers": PREFLIGHT, **pose}
    assert [get(**asked).status_code for _ in range(3)] == [200, 200, 429]


def test_a_slow_preflight_takes_nothing_off_the_next_window(boxed, sandbox):
    quota = boxed.quota("web", limit=2, per="1m")

    def slow(environ, start_response):
        sandbox.advance("1m")
        quota.take("ann")
        return wsgi_app(environ, start_response)

    with httpx.Client(transport=httpx.WSGITransport(WSGIQuota(slow, quota, subject=lambda _: "ann"))) as client:
        assert client.options("http://test/cors", headers=PREFLIGHT).text == "OK"
    assert quota.peek("ann").remaining == 1


@pytest.mark.parametrize(("address", "warnings"), [("10.0.0.7", 1), ("10.9.9.9", 0), ("8.8.8.8", 0)])
def test_the_log_names_a_proxy_whose_address_stands_for_its_clients(boxed, serve, caplog, address, warnings):
    get = serve({"quota": boxed.quota("web", limit=1, per="1h")})
    assert [get(address=address, headers={"x-forwarded-for": "10.9.9.9"}).status_code for _ in "12"] == [200, 429]
    assert caplog.text.count("--forwarded-allow-ips") == warnings
