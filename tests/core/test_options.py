"""URLs, durations and options: what is wrong fails at once and says what to write."""

import asyncio
import socket
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall import Cache, ConfigError, UnsupportedValue
from seawall._base.units import seconds, size
from seawall._redis.url import Login, parse
from tests.support.staging import engine_of


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0.5, 0.5),
        (0.0005, 0.001),
        ("1m30s", 90),
        ("1h 30m", 5400),
        ("500ms", 0.5),
        ("1.5d", 129600),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations(given, expected):
    assert seconds(given, "ttl") == expected


@pytest.mark.parametrize(
    "ttl", ["1m30", "5", "", "5 minutes", "-5s", "5M", 0, -1, "0s", None, True, float("nan"), float("inf"), 10**400]
)
def test_a_bad_ttl(ttl):
    with pytest.raises(ConfigError, match=r"ttl=.*such as"):
        Cache("memory://", namespace="n").cached(ttl=ttl)


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99), st.integers(1, 999))
def test_text_and_timedelta_agree(h, m, s, ms):
    expected = timedelta(hours=h, minutes=m, seconds=s, milliseconds=ms)
    assert seconds(f"{h}h{m}m{s}s{ms}ms", "ttl") == pytest.approx(seconds(expected, "ttl"))


@given(st.text("0123456789.mshd -e", max_size=8) | st.floats())
def test_anything_is_a_duration_above_zero_or_an_error(value):
    try:
        assert 0.001 <= seconds(value, "ttl") < 4e8
    except ConfigError as error:
        assert "ttl=" in str(error)


def test_sizes():
    assert [size(s, "x") for s in (0, 100, "64MB", "1.5 gib", "2KB")] == [0, 100, 64 << 20, 3 << 29, 2048]


def test_jitter_only_shortens(seawall_sandbox, memory):
    @memory.cached(ttl=1000)
    def number(n):
        return n

    number.many(range(300))
    loads = []
    for step in 899, 51, 51:
        seawall_sandbox.advance(step)
        number.many(range(300))
        loads.append(seawall_sandbox.loads())
    assert loads[0] == 300 and 380 < loads[1] < 520 and loads[2] == 600


def test_an_outer_value_expires_with_the_inner(seawall_sandbox, memory, source):
    def page():
        return memory.get_or_load("page", lambda: memory.get_or_load("row", lambda: source.read(1), ttl=10), ttl="1h")

    page()
    source.rows[1] = "v2"
    seawall_sandbox.advance(11)
    assert page() == "v2"


def test_urls():
    assert parse("valkey://h").addresses == (("h", 6379),)
    assert parse("redis://u:p%40ss@[::1]:7/3").login == Login("u", "p@ss", 3)
    assert parse("unix://:pw@/run/r.sock?db=2").addresses == ("/run/r.sock",)
    sentinel = parse("rediss+sentinel://:pw@a,b:1/main/4?sentinel_password=a+b&timeout=250ms")
    assert (sentinel.addresses, sentinel.service, sentinel.tls) == ((("a", 26379), ("b", 1)), "main", {})
    assert (sentinel.login.db, sentinel.sentinel_login.password, sentinel.timeout) == (4, "a+b", 0.25)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (None, "must be text"),
        ("localhost:6379", "Write redis://host"),
        ("http://:hunter2@h", "Write redis://host"),
        ("redis://", "needs a host"),
        ("redis://:hunter2@h:port", "port from 1"),
        ("redis://:hunter2", "needs a host"),
        ("redis://:hunter2/x@h", "Escape it"),
        ("redis://:x?hunter2@h", "Escape it"),
        ("redis://:hunter2#@h", "Escape it"),
        ("redis://h/shop", "database number"),
        ("redis://a,b", "Several hosts"),
        ("redis+cluster://a/1", "only 0"),
        ("redis+sentinel://a,b", "names the service"),
        ("redis://h?socket_timeout=1", "These are known"),
        ("redis://h?ssl_ca_certs=x", "rediss"),
        ("rediss://h?ssl_ca_certs=/no/such", "not a file"),
        ("unix://relative", "three slashes"),
        ("memory://x", "just memory://"),
    ],
)
def test_a_bad_url(url, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Cache(url, namespace="n")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [
        *({"namespace": "a:b"}, {"namespace": ""}, {"local_memory": "64"}, {"local_memory": 0}, {"secret": "short"}),
        *({"outage_ttl": -1}, {"replica_lag": "soon"}, {"host_memory": "64MB"}),
    ],
)
def test_a_bad_cache_option(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Cache("memory://", **{"namespace": "n", **options})


def test_common_slips(memory):
    with pytest.raises(ConfigError, match="needs a ttl"):
        memory.cached(len)
    with pytest.raises(ConfigError, match="key is a template"):
        memory.cached(key=lambda id: f"p:{id}", ttl="5m")
    with pytest.raises(UnsupportedValue, match="needs `aget_or_load`"):
        memory.get_or_load("x", lambda: asyncio.sleep(0), ttl=1)
    with pytest.raises(TypeError, match=r"^aget_or_load\(\) takes a function .* not its result \(int\)"):
        asyncio.run(memory.aget_or_load("x", 5, ttl=1))
    with pytest.raises(TypeError, match=r"Put a \* before it"):
        memory.invalidate(["a", "b"])
    with pytest.raises(TypeError, match="names as text"):
        memory.invalidate(42)
    with pytest.raises(ConfigError, match="not a bare string"):
        memory.get_or_load("x", int, ttl=1, tags="abc")


def test_making_and_decorating_do_no_io(monkeypatch):
    monkeypatch.setattr(socket, "socket", pytest.fail)
    monkeypatch.setattr(threading.Thread, "start", pytest.fail)
    with Cache("redis://localhost", namespace="n") as cache:
        assert cache.cached("n:{number}", ttl=1)(lambda number: 1).key(1) == "n:1"


def test_lambda_gets_no_local_tier_by_default(monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "f")
    assert not engine_of(Cache("redis://localhost", namespace="n")).reader.holds
    assert engine_of(Cache("redis://localhost", namespace="n", local_memory="1MB")).reader.holds


def test_importing_loads_no_optional_dependency():
    optional = {"redis", "django", "sqlalchemy", "pydantic", "pytest", "prometheus_client", "opentelemetry", "aiohttp"}
    code = "import seawall; seawall.Cache('memory://', namespace='n').get_or_load('k', int, ttl=1)"
    code += "; import sys; print(*sys.modules)"
    assert not optional & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
