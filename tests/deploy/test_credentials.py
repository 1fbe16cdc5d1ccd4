"""Tokens that expire. As with AWS IAM, a connection that has logged in stays so, and a new one needs today's token."""

import asyncio
import os
import threading

import pytest

from seawall import Cache, ConfigError
from seawall._redis.credentials import Credentials
from seawall.cli import main
from tests.core.test_invalidation import product_in
from tests.storms.test_avalanche import lines
from tests.support.staging import redis_of, results, start
from verify.servers.gateway import Gateway
from verify.servers.rigs import Single, eventually


class Tokens(Single):
    def __init__(self):
        super().__init__()
        self.loops = set()
        self.rotate()

    def rotate(self, *still_valid):
        token = f"hunter2-{os.urandom(4).hex()}"
        passwords = [f">{each}" for each in (token, *still_valid)]
        self.at("").execute_command("ACL", "SETUSER", "app", "on", "resetpass", *passwords, "~*", "+@all")
        self.token = token

    def disconnect(self):
        self.at("").client_kill_filter(user="app")

    def logins(self):
        return self.at("").info("commandstats").get("cmdstat_auth", {"calls": 0})["calls"]

    def current(self):
        return "app", self.token

    async def awaited(self):
        self.loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return self.current()


@pytest.fixture(scope="module")
def tokens():
    with Tokens() as rig:
        yield rig


@pytest.mark.parametrize("function", ["current", "awaited"])
def test_each_new_connection_has_the_present_token(tokens, connect, source, caplog, monkeypatch, function):
    tokens.loops.clear()
    earlier, begun, fetch = tokens.logins(), [], Credentials.fetch
    monkeypatch.setattr(Credentials, "fetch", lambda self: begun.append(self) or fetch(self))
    cache = connect(tokens, credentials=getattr(tokens, function), local_memory=0)
    product, plain = product_in(cache, source), getattr(cache, "target", cache)

    async def ask():
        return await plain.aclient().acl_whoami()

    for _ in range(3):
        assert product(1) == "v1" and cache.invalidate("other")
        # A background thread that is still logging in must not be overtaken by two rotations.
        eventually(lambda: tokens.logins() - earlier >= len(begun))
        tokens.rotate(tokens.token)  # as with real ones, a thread that has just fetched the last can still log in
        tokens.disconnect()
    assert plain.client().acl_whoami() == asyncio.run(ask()) == "app"
    assert source.reads == [1] and len(tokens.loops) <= 1 and not caplog.records


def test_a_connection_that_is_logged_out_is_replaced(tokens, connect, source, caplog):
    with Gateway([tokens.server.port]) as gateway:
        cache = connect(tokens) and connect(gateway, credentials=tokens.current, local_memory=0)
        product, refusals = product_in(cache, source), ["NOAUTH Authentication required."]
        assert product(1) == product(1) == "v1"
        gateway.refuses = lambda command: refusals.pop() if refusals and command[0] == b"HGET" else None
        assert product(1) == "v1" and source.reads == [1] and not refusals and not caplog.records
        cache.close()


def test_open_connections_outlive_a_token_in_the_url(tokens, connect, source, caplog, monkeypatch):
    connect(tokens)
    monkeypatch.setattr(tokens, "url", tokens.url.replace("//", f"//app:{tokens.token}@"))
    cache = connect(tokens, local_memory=0)
    product, plain = product_in(cache, source), getattr(cache, "target", cache)
    assert product(1) == "v1" and plain.invalidate("other")
    eventually(lambda: any(c["user"] == "app" and "b" in c["flags"] for c in tokens.at("").client_list()))
    tokens.rotate()

    async def nothing():
        return "loaded"

    assert asyncio.run(plain.aget_or_load("new loop", nothing, ttl=60)) == "loaded"
    refreshed = redis_of(cache).router.request_refresh()
    eventually(lambda: refreshed.fired)
    callers = [start(lambda: (product(1), plain.invalidate("other").confirmed)) for _ in range(20)]
    assert results(callers) == [("v1", True)] * 20 and source.reads == [1]
    assert (lines(caplog, "refuses new connections"), lines(caplog, "unreachable")) == (1, 0)
    tokens.disconnect()
    eventually(lambda: product(1) and lines(caplog, "unreachable"))
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: 1 / 0, "the credentials function raised ZeroDivisionError"),
        (lambda: "hunter2", "must return (username, password) as text, and returned a str"),
        (lambda: ("app", b"hunter2"), "returned a tuple of str, bytes"),
        (lambda: ("app", "hunter2"), "Check what the credentials function returns"),
    ],
)
def test_a_function_that_gives_no_login_is_an_outage_with_its_cause(tokens, connect, source, caplog, function, cause):
    assert product_in(connect(tokens, credentials=function, settled=False), source)(1) == "v1"
    assert caplog.text.count(cause) == 1 and "hunter2" not in caplog.text


def test_the_last_token_is_used_while_the_function_hangs(tokens, connect, source, caplog):
    is_working = threading.Event()
    is_working.set()
    cache = connect(tokens, credentials=lambda: is_working.wait() and tokens.current(), timeout=2, local_memory=0)
    product = product_in(cache, source)
    assert product(1) == "v1"
    is_working.clear()
    tokens.disconnect()
    assert product(1) == "v1" and source.reads == [1] and not caplog.records
    is_working.set()


def test_caches_with_one_function_share_connections(tokens, connect):
    first, second = (connect(tokens, credentials=tokens.current) for _ in range(2))
    assert all(getattr(cache, "target", cache).invalidate("any") for cache in (first, second))
    assert redis_of(first).router.only.pools.calls is redis_of(second).router.only.pools.calls


def test_the_commands_take_a_function_by_name(tokens, tmp_path, monkeypatch, capsys):
    (tmp_path / "tokens_of_shop.py").write_text(f"def login(): return {tokens.current()}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    tokens.at("").execute_command("ACL", "LOG", "RESET")
    given = ["--url", f"{tokens.url}?timeout=10", "--namespace", "shop", "--credentials"]
    assert main(["stats", *given, "tokens_of_shop:login"]) == 0
    tokens.rotate()
    assert main(["stats", *given, "tokens_of_shop:login"]) == 1
    assert main(["stats", *given, "tokens_of_shop:missing"]) == 2
    assert "--credentials must name a function" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "credentials", "message"),
    [("redis://localhost", ("app", "word"), "must be a function"), ("redis://:word@localhost", tuple, "not both")],
)
def test_wrong_options(url, credentials, message):
    with pytest.raises(ConfigError, match=message):
        Cache(url, namespace="shop", credentials=credentials)
