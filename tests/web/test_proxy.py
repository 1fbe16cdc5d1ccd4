"""`seawall proxy` as a process with two workers, between a real client and a real backend."""

import asyncio
import contextlib
import hashlib
import os
import signal
import sqlite3
import ssl
import threading
from types import SimpleNamespace

import httpx
import pytest
import trustme
from aiohttp import WSMsgType, web
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from seawall.cli import main
from seawall.testing.server import free_port
from tests.web.servers import Origin, allow_many_sockets, crowd, exchange, serving
from verify.servers.rigs import eventually

TOKEN = "0123456789abcdef"
SETTINGS = """
upstream = "{upstream}"
url = "{url}?timeout=10"
namespace = "gateway"
workers = 2
host_memory = "8MB"
token = "${{TOKEN}}"
max_request_body = "4MB"

[routes]
"/pages/*" = "5m"
"/products/search" = false

[routes."/products/{{id}}"]
ttl = "5m"

[routes."/products/{{id}}".guard]
name = "product:{{id}}"
database = "sqlite:///{database}"
query = "SELECT id FROM products WHERE ':a' != ''"
capacity = 10_000
"""


@pytest.fixture(scope="module")
def origin():
    with contextlib.closing(Origin()) as origin:
        yield origin


@pytest.fixture(scope="module")
def proxy(origin, shared_rig, tmp_path_factory):
    allow_many_sockets()
    folder, port, url = tmp_path_factory.mktemp("proxy"), free_port(), shared_rig("single").url
    database = sqlite3.connect(folder / "shop.db", isolation_level=None)
    database.executescript("CREATE TABLE products (id); INSERT INTO products VALUES (1), (2)")
    (file := folder / "seawall.toml").write_text(
        SETTINGS.format(upstream=origin.url, url=url, database=folder / "shop.db")
    )
    # Each request has a connection of its own, so that they reach both workers.
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers={"Connection": "close"}, timeout=30, trust_env=False
    )
    with (
        serving(["seawall", "proxy", "--config", str(file), "--listen", str(port)], port, TOKEN=TOKEN) as child,
        client,
    ):
        yield SimpleNamespace(port=port, client=client, get=client.get, database=database, url=url, file=file)
    assert child.returncode == 0
    database.close()


def chunked(*parts, pause=None, then=None):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for part in parts:
            await response.write(part)
            while pause is not None and not pause.is_set():
                await asyncio.sleep(0.005)
        if then == "break":
            request.transport.close()
        return response

    return handler


def test_a_thousand_requests_for_a_cold_page_reach_the_backend_once(proxy, origin):
    origin.handlers["/pages/cold"] = chunked(b"fre", b"sh", pause=(sent := threading.Event()))
    answers = asyncio.run(crowd(proxy.port, "/pages/cold", 1000, sent.set))
    assert sum(answer.endswith(b"\r\n\r\nfresh") for answer in answers) >= 999  # the first may come in chunks
    assert origin.count("/pages/cold") == 1


@pytest.mark.parametrize(
    ("method", "given", "status", "forwarded"),
    [
        ("OPTIONS", "0", 200, []),
        ("TRACE", "0", 501, []),
        ("OPTIONS", "3", 200, ["2"]),
        ("TRACE", "1", 200, ["0"]),
        ("OPTIONS", "many", 200, ["many"]),
        ("GET", "0", 200, ["0"]),
    ],
)
def test_the_proxy_counts_as_a_hop_for_max_forwards(proxy, origin, method, given, status, forwarded):
    path = f"/hops/{method}/{given}"
    assert proxy.client.request(method, path, headers={"Max-Forwards": given}).status_code == status
    assert [request.headers["Max-Forwards"] for request in origin.asked if request.path == path] == forwarded


def test_requests_are_forwarded_as_they_came(proxy, origin):
    async def digest(request):
        body = await request.content.read()
        return web.Response(text=hashlib.sha256(body).hexdigest(), headers={"Set-Cookie": "id=1"}, status=201)

    origin.handlers["/up/a b/c"] = digest
    body = bytes(range(256)) * 10_000
    headers = {"X-Name": "é".encode(), "X-Forwarded-Host": "evil.test", "X-Forwarded-For": "192.0.2.1"}
    for content in body, iter([body[:5], body[5:]]):
        got = proxy.client.put("/up/a%20b%2Fc?z=%2F&a", content=content, headers=headers)
        proxy.client.cookies.clear()
        assert (got.status_code, got.text) == (201, hashlib.sha256(body).hexdigest())
        asked = origin.asked[-1]
        assert (asked.raw_path, asked.headers["X-Name"]) == ("/up/a%20b%2Fc?z=%2F&a", "é")
        assert asked.headers["Host"] == asked.headers["X-Forwarded-Host"] == f"127.0.0.1:{proxy.port}"
        assert asked.headers["X-Forwarded-For"] == "127.0.0.1"
        assert "Cookie" not in asked.headers


def test_head_and_conditional_requests(proxy, origin):
    origin.says("/pages/head", text="page")
    cold, page, warm = proxy.client.head("/pages/head"), proxy.get("/pages/head"), proxy.client.head("/pages/head")
    assert [got.headers["content-length"] for got in (cold, page, warm)] == ["4"] * 3
    assert [len(warm.headers.get_list(name)) for name in ("date", "server")] == [1, 1]
    assert proxy.get("/pages/head", headers={"If-None-Match": page.headers["etag"]}).status_code == 304
    assert origin.count("/pages/head") == 2


def test_it_talks_to_its_upstream_alone(proxy, origin):
    with contextlib.closing(Origin()) as other:
        where = other.url.removeprefix("http://")
        for target in f"{other.url}/x", f"//{where}/x", f"/@{where}/x":
            request = f"GET {target} HTTP/1.1\r\nHost: {where}\r\nConnection: close\r\n\r\n"
            assert exchange(proxy.port, request.encode()).startswith(b"HTTP/1.1 200")
        tunnel = f"CONNECT {where} HTTP/1.1\r\nHost: {where}\r\nConnection: close\r\n\r\n"
        assert exchange(proxy.port, tunnel.encode()).startswith(b"HTTP/1.1 400")
        origin.says("/away", status=302, headers={"Location": other.url})
        assert proxy.get("/away").status_code == 302
        with pytest.raises(InvalidStatus):
            connect(f"ws://127.0.0.1:{proxy.port}/away", proxy=None)
        assert not other.asked


def test_a_health_check_needs_no_host(proxy, origin):
    assert exchange(proxy.port, b"GET /health HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.0 200")
    assert origin.asked[-1].headers["Host"] == f"127.0.0.1:{origin.port}"


def test_limits(proxy, origin):
    assert proxy.get("/" + "x" * 9000).status_code == 414
    announced = b"POST /big HTTP/1.1\r\nHost: a\r\nContent-Length: 5000000\r\nConnection: close\r\n\r\n"
    assert exchange(proxy.port, announced).startswith(b"HTTP/1.1 413")
    assert origin.count("/big") == 0


def test_an_upload_that_ends_badly_never_looks_whole(proxy, origin):
    ends = []

    async def upload(request):
        try:
            ends.append(len(await request.content.read()))
        except BaseException:
            ends.append("cut")
            raise
        return web.Response()

    def leaving():
        yield b"part"
        eventually(lambda: origin.count("/upload") == 2)
        raise KeyError

    origin.handlers["/upload"] = upload
    with contextlib.suppress(httpx.TransportError):  # the refusal may come while it is still writing
        assert proxy.client.post("/upload", content=iter([b"x" * 100_000] * 50)).status_code == 413
    with pytest.raises(KeyError):
        proxy.client.post("/upload", content=leaving())
    eventually(lambda: len(ends) == 2)
    assert ends == ["cut"] * 2


def test_a_chunked_page_is_passed_on_at_once_and_then_kept(proxy, origin):
    origin.handlers["/pages/slow"] = chunked(b"a", b"b", pause=(seen := threading.Event()))
    with proxy.client.stream("GET", "/pages/slow") as response:
        parts = response.iter_raw()
        assert next(parts) == b"a"
        seen.set()
        assert b"".join(parts) == b"b"
    again = proxy.get("/pages/slow")
    assert (again.text, again.headers["cache-status"]) == ("ab", "seawall; hit")


def test_a_large_body_passes_through(proxy, origin):
    origin.handlers["/pages/large"] = chunked(*[b"x" * 1_000_000] * 6)
    assert [len(proxy.get("/pages/large").content) for _ in range(2)] == [6_000_000] * 2
    assert origin.count("/pages/large") == 2


def test_a_response_that_breaks_off_does_so_for_the_client_and_is_not_kept(proxy, origin):
    origin.handlers["/pages/cut"] = chunked(b"a", pause=(seen := threading.Event()), then="break")
    with pytest.raises(httpx.TransportError), proxy.client.stream("GET", "/pages/cut") as response:
        for _ in response.iter_raw():
            seen.set()
    origin.says("/pages/cut", text="whole")
    assert proxy.get("/pages/cut").text == "whole"


def test_a_stream_ends_when_its_client_leaves(proxy, origin):
    origin.handlers["/events"] = chunked(b"a", pause=threading.Event())
    with proxy.client.stream("GET", "/events") as response:
        assert next(response.iter_raw()) == b"a"
    eventually(lambda: origin.asked[-1].transport is None)


def test_websockets(proxy, origin):
    async def echo(request):
        socket = web.WebSocketResponse(protocols=["chat"])
        await socket.prepare(request)
        async for message in socket:
            if message.data == "bye":
                await socket.close(code=4001)
            else:
                await (socket.send_str if message.type is WSMsgType.TEXT else socket.send_bytes)(message.data)
        return socket

    origin.handlers["/pages/live"] = echo
    with connect(f"ws://127.0.0.1:{proxy.port}/pages/live", subprotocols=["other", "chat"], proxy=None) as socket:
        assert socket.subprotocol == "chat"
        for message in "é", b"\xff":
            socket.send(message)
            assert socket.recv(30) == message
        socket.send("bye")
        with pytest.raises(ConnectionClosed, match="4001"):
            socket.recv(30)


def test_the_endpoints_need_the_token(proxy, origin):
    def texts():
        return {proxy.get("/pages/purged").text for _ in range(6)}

    signed, urls = {"Authorization": f"Bearer {TOKEN}"}, {"urls": ["/pages/purged"]}
    assert texts() == {"1"}
    for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}:
        assert proxy.client.request("PURGE", "/pages/purged", headers=headers).status_code == 401
        assert proxy.client.post("/_seawall/purge", json=urls, headers=headers).status_code == 401
    for body in (
        b"",
        b'{"urls": "/a"}',
        b'{"names": []}',
        b'{"urls": ["a"]}',
        b'{"urls": ["/*"]}',
        b'{"urls": ["\xff"]}',
    ):
        assert proxy.client.post("/_seawall/purge", content=body, headers=signed).status_code == 400
    assert proxy.client.request("PURGE", "/pages/*", headers=signed).status_code == 400
    assert texts() == {"1"}
    assert proxy.client.request("PURGE", "/pages/purged", headers=signed).json()["confirmed"]
    assert texts() == {"2"}
    proxy.client.post("/_seawall/purge", json=urls, headers=signed)
    assert texts() == {"3"}
    proxy.client.post("/_seawall/invalidate", json={"names": ["page:/pages/purged"]}, headers=signed)
    assert texts() == {"4"}
    assert (
        main(["invalidate", "--page", "/pages/purged", "--url", f"{proxy.url}?timeout=10", "--namespace", "gateway"])
        == 0
    )
    assert texts() == {"5"}


def until_guarded(proxy):
    ids = iter(range(10**6, 10**7))
    eventually(lambda: all("guard" in proxy.get(f"/products/{next(ids)}").headers["cache-status"] for _ in range(12)))


def test_the_guard_answers_for_malformed_and_unknown_ids(proxy, origin):
    until_guarded(proxy)
    before = len(origin.asked)
    assert {proxy.get(f"/products/{id}").status_code for id in ("x", "01", "1.0", "٣", "1%0A", "9" * 30)} == {400}
    assert {proxy.get(f"/products/{id}").status_code for id in range(100, 150)} == {404}
    assert len(origin.asked) == before
    assert [proxy.get(f"/products/{id}").status_code for id in (1, 2, "search")] == [200] * 3


@pytest.mark.parametrize(
    ("id", "method", "path", "headers"),
    [
        (11, "PUT", "/products/11", {}),
        (12, "POST", "/products", {"Location": "/products/12"}),
        (13, "POST", "/import", {"Surrogate-Key": "product:13"}),
        (14, "POST", "/products", {}),
        (15, None, None, None),
    ],
)
def test_a_new_row_gets_through_the_guard(proxy, origin, id, method, path, headers):
    until_guarded(proxy)
    assert proxy.get(f"/products/{id}").status_code == 404
    proxy.database.execute("INSERT INTO products VALUES (?)", [id])
    if method is None:
        assert main(["invalidate", f"product:{id}", "--url", f"{proxy.url}?timeout=10", "--namespace", "gateway"]) == 0
    else:
        origin.says(path, headers=headers)
        proxy.client.request(method, path)
    assert {proxy.get(f"/products/{id}").status_code for _ in range(8)} == {200}


def test_a_port_in_use_is_refused(proxy, origin, capsys):
    assert main(["proxy", "--upstream", origin.url, "--listen", str(proxy.port)]) == 1
    assert "Cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_an_upstream_with_tls_is_checked_against_its_own_name(tmp_path):
    authority, tls, port = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), free_port()
    authority.cert_pem.write_to_path(file := str(tmp_path / "ca.pem"))
    with (
        contextlib.closing(Origin(tls)) as origin,
        serving(["seawall", "proxy", "--upstream", origin.url, "--listen", str(port)], port, SSL_CERT_FILE=file),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Host": "shop.test"}, trust_env=False) as client,
    ):
        for issuer, name in (trustme.CA(), "127.0.0.1"), (authority, "shop.test"):
            issuer.issue_cert(name).configure_cert(tls)
            assert client.get("/a", timeout=30).status_code == 502
        assert not origin.asked
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        origin.says("/a", text="page", headers={"Cache-Control": "max-age=60"})
        assert [client.get("/a", timeout=30).text for _ in range(2)] == ["page"] * 2
        assert [asked.headers["Host"] for asked in origin.asked] == ["shop.test"]


def test_a_hangup_starts_no_second_cache(origin):
    port = free_port()
    arguments = ["seawall", "proxy", "--upstream", origin.url, "--listen", str(port), "--route", "/*=5m"]
    with serving(arguments, port) as child:
        for _ in range(5):
            assert exchange(port, b"GET /hangup HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\n1")
            os.killpg(child.pid, signal.SIGHUP)
