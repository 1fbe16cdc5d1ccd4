"""The proxy's settings and its command line, and a gateway in this process under settings of the test's own."""

import asyncio
import contextlib
import sqlite3
import uuid

import httpx
import pytest
from aiohttp import web

from seawall.cli import main
from seawall.web.proxy.config import parse, read_file
from tests.web.servers import gateway
from tests.web.support import expire_pages

UPSTREAM = 'upstream = "http://127.0.0.1:3000"\n'  # only ever checked, never asked
GUARD = UPSTREAM + '[routes."/p/{id}".guard]\nquery = "SELECT 1"\n'
NAMED = GUARD + 'name = "p:{id}"\n'


@pytest.fixture(autouse=True)
def no_environment(monkeypatch):
    for name in "URL", "NAMESPACE", "TOKEN":
        monkeypatch.delenv(f"SEAWALL_{name}", raising=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "upstream: it is missing. Give --upstream"),
        ('upstream = "localhost:3000"', "upstream: it must be a scheme, host and port alone"),
        ('upstream = "http://127.0.0.1/app"', "upstream: it must be"),
        ("upstream = ", "is not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        (UPSTREAM + "worker = 2", "worker: there is no such key. Did you mean workers?"),
        (UPSTREAM + 'workers = "2"', "workers: it must be a whole number, as in workers = 2."),
        (UPSTREAM + "workers = 2", "workers: several need Redis"),
        (UPSTREAM + 'url = "redis://127.0.0.1"', 'namespace: it is missing. Add namespace = "shop".'),
        (UPSTREAM + 'listen = "127.0.0.1"', "listen: '127.0.0.1' must end in a port"),
        (UPSTREAM + 'listen = "shop.test:80"', "listen: 'shop.test' must be an IP address"),
        ('upstream = "http://localhost:8080"', "listen: the proxy would be its own upstream"),
        (UPSTREAM + 'listen = "0.0.0.0:3000"', "listen: the proxy would be its own upstream"),
        (UPSTREAM + 'token = "short"', "token: it needs 16 or more"),
        (UPSTREAM + 'token = "${NO_SUCH_VARIABLE}"', "token: the environment variable NO_SUCH_VARIABLE is not set"),
        (UPSTREAM + 'token = "$NO_SUCH_VARIABLE"', "token: the environment variable NO_SUCH_VARIABLE is not set"),
        *[
            (UPSTREAM + f'token = "{token}"', "Write an environment variable as ${NAME}")
            for token in (
                "${SEAWALL_PURGE_TOKEN:-}",
                "$seawall_purge_token",
                "$(cat</run/secrets/token)",
                "%SEAWALL_PURGE_TOKEN%",
                "{{seawall_purge_token}}",
                "{env.SEAWALL_PURGE_TOKEN}",
                "env:SEAWALL_PURGE_TOKEN",
                "SEAWALL_PURGE_TOKEN",
                "<your-secret-token-here>",
                "/run/secrets/seawall_token",
            )
        ],
        (UPSTREAM + "timeout = 60000", 'timeout: a bare number is seconds. Write "60000ms"'),
        (UPSTREAM + '[routes]\n"/admin/.*" = false', 'Write "/admin/*"'),
        (UPSTREAM + '[routes]\n"/admin/*" = "off"', "false, without quotes"),
        (UPSTREAM + '[routes."/a"]\nvary = ["X-Forwarded-For"]', "would tell no clients apart"),
        (UPSTREAM + 'timeout = "soon"', "timeout='soon' is not a duration"),
        (UPSTREAM + 'local_memory = "lots"', "local_memory='lots' is not a size"),
        (UPSTREAM + 'ignore_cookies = "_ga"', "ignore_cookies='_ga' must be a list"),
        (UPSTREAM + '[routes]\n"/a" = "5"', "routes['/a'].ttl='5' is not a duration"),
        (UPSTREAM + '[routes."/a"]\ntll = 5', 'routes."/a".tll: there is no such key. Did you mean ttl?'),
        (UPSTREAM + '[routes."/a"]\nworkers = 5', "Move it to the top of the file"),
        (UPSTREAM + "[routes]\nworkers = 5", "Move it to the top of the file"),
        (GUARD, 'routes."/p/{id}".guard.name: it is missing'),
        (GUARD + 'name = "p:{key}"\ndatabase = "sqlite://"', "uses {key}"),
        (NAMED + 'database = "shop.db"', "guard.database: it must be a SQLAlchemy URL"),
        (NAMED + 'database = "sqlite+aiosqlite://"', "guard.database: name a blocking driver"),
        (NAMED + 'database = "sqlite://"\nid = "integer"', 'guard.id: write "int", "uuid" or'),
        (NAMED + 'database = "sqlite://"\ncapacity = 0', "guard: capacity=0 must be"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_reported_by_its_key(tmp_path, capsys, text, message):
    (file := tmp_path / "seawall.toml").write_text(text)
    assert main(["proxy", "--check", "--config", str(file)]) == 2
    assert message in capsys.readouterr().err


def test_a_file_as_editors_save_it(tmp_path, capsys):
    file = tmp_path / "seawall.toml"
    file.write_bytes(UPSTREAM.replace("\n", "\r\n").encode("utf-8-sig"))
    assert parse(read_file(file)).host == "127.0.0.1"
    file.write_bytes(UPSTREAM.encode("utf-16"))
    assert main(["proxy", "--check", "--config", str(file)]) == 2
    assert "is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["$@", "${@}"])
def test_environment_variables_with_and_without_braces(monkeypatch, form):
    monkeypatch.setenv("SECRET", "0123456789$ABCDEF")
    secret = form.replace("@", "SECRET")
    given = {"token": secret, "url": f"redis://:{secret}@127.0.0.1", "version": secret, "namespace": "shop"}
    config = parse({"upstream": "http://127.0.0.1:3000", **given})
    assert (config.token, config.cache_options["url"]) == ("0123456789$ABCDEF", "redis://:0123456789$ABCDEF@127.0.0.1")
    assert config.page_options["version"].startswith("0123456789$ABCDEF ")
    assert parse({"upstream": "http://127.0.0.1:3000", "token": config.token}).token == config.token


def test_flags_override_the_file(tmp_path, monkeypatch):
    served = []
    monkeypatch.setattr("seawall.web.proxy.server.serve", served.append)
    (file := tmp_path / "seawall.toml").write_text(UPSTREAM + 'timeout = 5\nroutes = { "/a" = 1, "/b" = 2 }')
    main(["proxy", "--config", str(file), "--timeout", "7", "--route", "/b=5m", "--route", "/c=off"])
    assert (served[0].timeout, served[0].routes) == (7, {"/a": 1, "/b": "5m", "/c": False})


def test_invalidate_says_when_it_did_nothing(own_rig, capsys):
    connection = ["--url", own_rig.url, "--namespace", "shop"]
    assert main(["invalidate", *connection]) == 2
    assert main(["invalidate", "a", "--url", "memory://", "--namespace", "shop"]) == 2
    own_rig.server.pause()
    assert main(["invalidate", "a", *connection]) == 1
    assert "Redis did not confirm" in capsys.readouterr().err


def test_an_expired_page_stands_in_for_an_upstream_that_is_gone(origin):
    async def hang_up(request):
        request.transport.close()
        return web.Response()

    async def scenario():
        async with gateway(origin, routes={"/*": "1m"}) as (app, client):
            origin.says("/strict", headers={"Cache-Control": "max-age=60, must-revalidate"})
            paths = ["/a", "/strict", "/purged", "/error"]
            for path in paths:
                await client.get(path)
            expire_pages(app.cache)
            await app.apurge("/purged")
            origin.handlers = dict.fromkeys(paths, hang_up)
            origin.says("/error", status=500)
            assert [(await client.get(path)).status_code for path in paths] == [200, 502, 502, 500]

    asyncio.run(scenario())


def test_a_silent_upstream_a_trusted_front_and_no_token(origin):
    async def scenario():
        origin.handlers["/silent"] = lambda _: asyncio.Event().wait()
        async with gateway(origin, timeout="50ms") as (_, client):
            assert (await client.get("/silent")).status_code == 504
            assert (await client.request("PURGE", "/a", headers={"Authorization": "Bearer "})).status_code == 403
        async with gateway(origin, trust_forwarded=True, keep_host=False) as (_, client):
            await client.get("/a", headers={"X-Forwarded-Proto": "https", "X-Forwarded-For": "192.0.2.1"})
        asked = origin.asked[-1].headers
        assert (asked["X-Forwarded-Proto"], asked["X-Forwarded-For"]) == ("https", "192.0.2.1, 127.0.0.1")
        assert (asked["Host"], asked["X-Forwarded-Host"]) == (f"127.0.0.1:{origin.port}", "shop.test")

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("kind", "stored", "known", "unknown"),
    [
        ("uuid", uuid.UUID(int=255).hex, uuid.UUID(int=255), uuid.UUID(int=1)),
        ("[a-zé-]+", "café", "café", "tea"),
        ("[a-z]+", "Café", "cafe", "tea"),
    ],
)
def test_guards_for_other_ids(origin, tmp_path, kind, stored, known, unknown):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.execute("CREATE TABLE p AS SELECT ? AS id", [stored])
    guard = {"name": "p:{id}", "database": f"sqlite:///{tmp_path}/db", "query": "SELECT id FROM p", "id": kind}

    async def scenario():
        async with gateway(origin, routes={"/p/{id}": {"guard": guard}}) as (app, client):
            assert await app._guards["/p/{id}"].bloom.await_ready()
            assert [(await client.get(f"/p/{id}")).status_code for id in (known, unknown, "A!")] == [200, 404, 400]
            await app.cache.aset_mode("on", check=0.01)
            assert (await client.get(f"/p/{unknown}")).status_code == 404
            await app.cache.aset_mode("off", function="pages")
            assert (await client.get(f"/p/{unknown}")).status_code == 200

    asyncio.run(scenario())


def test_the_settings_for_request_headers_and_no_limit_on_bodies(origin):
    routes = {"/*": "1m", "/teams/*": {"ttl": "1m", "vary": ["X-Team"]}}

    async def scenario():
        async with gateway(origin, routes=routes, ignore_headers=["X-Screen-*"], max_request_body=0) as (_, client):

            async def texts(path, name):
                return [(await client.get(path, headers={name: value})).text for value in "aba"]

            assert await texts("/a", "X-Team") == ["1", "2", "3"]
            assert await texts("/b", "X-Screen-Width") == ["1", "1", "1"]
            assert await texts("/teams/c", "X-Team") == ["1", "2", "1"]
            assert (await client.post("/form", content=b"a=1")).status_code == 200

    asyncio.run(scenario())


@pytest.mark.parametrize("vary", [{"Vary": "X-Forwarded-For"}, {}])
def test_a_page_for_one_address_does_not_go_to_another(origin, vary):
    async def mine(request):
        address = request.headers["X-Forwarded-For"]
        return web.Response(text=address[-1] if vary else address, headers=vary)

    async def scenario():
        origin.handlers["/mine"] = mine
        async with gateway(origin, routes={"/*": "1m"}) as (app, _):
            for address in "192.0.2.1", "192.0.2.2":  # only what the scope says; nothing is sent there
                async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(address, 1))) as client:
                    assert (await client.get("http://shop.test/mine")).text[-1] == address[-1]

    asyncio.run(scenario())


@pytest.mark.parametrize("head", [b"HTTP/1.0 200 OK", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: identity"])
def test_a_body_that_ends_with_its_connection_is_not_kept(origin, caplog, head):
    async def dying(request):
        request.transport.write(head + b"\r\n\r\n<html>half a pa")
        request.transport.close()
        return web.Response()

    async def scenario():
        origin.handlers = {"/a": dying, "/b": dying}
        async with gateway(origin, routes={"/*": "1m"}) as (_, client):
            assert [(await client.get(path)).text for path in ("/a", "/b")] == ["<html>half a pa"] * 2
            origin.says("/a", text="whole")
            assert (await client.get("/a")).text == "whole"

    asyncio.run(scenario())
    assert caplog.text.count("Have the upstream send a Content-Length") == 1


@pytest.mark.parametrize("codings", ["gzip", "gzip, chunked", "gzip\r\nTransfer-Encoding: chunked"])
def test_a_body_in_another_transfer_coding_is_not_taken_for_the_content(origin, caplog, codings):
    async def coded(request):
        head = f"HTTP/1.1 200 OK\r\nTransfer-Encoding: {codings}\r\n\r\n"
        request.transport.write(head.encode() + b"2\r\n\x1f\x8b\r\n0\r\n\r\n")
        request.transport.close()
        return web.Response()

    async def scenario():
        origin.handlers["/a"] = coded
        async with gateway(origin, routes={"/*": "1m"}) as (_, client):
            assert (await client.get("/a")).status_code == 502
            assert (await client.post("/b", headers={"Transfer-Encoding": "gzip, chunked"})).status_code == 501

    asyncio.run(scenario())
    assert "other than chunked" in caplog.text


def test_an_upstream_that_stops_reading_an_upload_times_out(origin):
    async def endless():
        while True:
            yield bytes(100_000)

    async def scenario():
        origin.handlers["/deaf"] = lambda _: asyncio.Event().wait()
        async with gateway(origin, timeout="200ms") as (_, client), asyncio.timeout(30):
            assert (await client.post("/deaf", content=endless())).status_code == 504

    asyncio.run(scenario())


@pytest.mark.parametrize("other", [{"keep_host": False}, {"trust_forwarded": True}])
def test_proxies_that_ask_differently_share_no_pages(origin, rig, namespace, other):
    async def text(**settings):
        url = f"{rig.url}?timeout=10"
        async with gateway(origin, url=url, namespace=namespace, routes={"/*": "1m"}, **settings) as (_, client):
            return (await client.get("/a")).text

    assert [asyncio.run(text(**settings)) for settings in ({}, other, {})] == ["1", "2", "1"]
