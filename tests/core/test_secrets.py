"""Secrets among the arguments reach neither Redis nor the log, and their values can still be invalidated."""

import logging
from dataclasses import dataclass, field

import attrs
import pydantic
import pytest

from seawall import depends_on
from seawall._keys.secrets import sounds_secret

TOKEN, OTHER = "made-up-7f3a9", "made-up-0c1d2"


@dataclass(frozen=True)
class Account:
    name: str
    code: str = field(repr=False)


@attrs.frozen
class Card:
    number: str = attrs.field(repr=False)


class Api(pydantic.BaseModel):
    key: pydantic.SecretStr


class Login(pydantic.BaseModel):
    password: str


def all_of_redis(rig):
    client = rig.client(rig.server)
    read = {b"hash": client.hgetall, b"stream": client.xrange, b"string": client.get, b"set": client.smembers}
    keys = list(client.scan_iter())
    return repr([(key, read.get(client.type(key), lambda key: client.zrange(key, 0, -1))(key)) for key in keys])


@pytest.mark.parametrize(
    ("key", "tags", "parameter", "wrap"),
    [
        (None, [], "token", str),
        ("session:{accessToken}", [], "accessToken", str),
        ("user:{api_key}", ["key:{api_key}"], "api_key", str),
        ("account:{given.code}", [], "given", lambda secret: Account("ann", secret)),
        (None, [], "given", lambda secret: [Account("ann", secret)]),
        (None, [], "given", Card),
        (None, [], "given", pydantic.SecretStr),
        (None, [], "given", lambda secret: Api(key=secret)),
        (None, [], "given", lambda secret: Login(password=secret)),
        (None, [], "given", lambda secret: {"headers": {"Authorization": secret}}),
        (None, [], "given", lambda secret: f"postgresql://app:{secret}@db/shop"),
    ],
)
def test_a_secret_is_not_shown(own_rig, connect, caplog, key, tags, parameter, wrap):
    caplog.set_level(logging.DEBUG)
    cache, loads, scope = connect(own_rig), [], {}
    exec(f"def find({parameter}): loads.append(1); return len(loads)", {"loads": loads, "__name__": "m"}, scope)
    find = cache.cached(key, ttl=60, tags=tags)(scope["find"])
    page = cache.cached("page", ttl=60)(lambda: find(wrap(TOKEN)))
    assert [(page(), find(wrap(TOKEN)), find(wrap(OTHER))) for _ in range(3)] == [(1, 1, 2)] * 3
    assert find.invalidate(wrap(TOKEN))
    assert (page(), find(wrap(OTHER))) == (3, 2)
    shown = [all_of_redis(own_rig), caplog.text, find.key(wrap(TOKEN)), str(cache.explain("page"))]
    assert [text for text in shown if "made-up" in text] == []


def test_a_name_written_by_hand_still_reaches_a_hidden_one(process, source):
    reader, writer = process(), process()
    source.rows[TOKEN] = "v1"
    session = reader.cached("session:{token}", ttl=60)(lambda token: source.read(token))
    for version in "v2", "v3":
        session(TOKEN)
        source.rows[TOKEN] = version
        assert writer.invalidate(f"session:{TOKEN}")  # it has never seen the function
        assert session(TOKEN) == version


def test_a_hidden_name_reaches_what_depends_on_it_by_hand(memory, source):
    session = memory.cached("session:{token}", ttl=60)(lambda token: 1)
    session(TOKEN)

    def load():
        depends_on(f"session:{TOKEN}")
        return source.read(1)

    for version in "v2", "v3":
        source.rows[1] = version
        assert memory.get_or_load("menu", load, ttl=60) == version
        assert memory.get_or_load("bar", lambda: source.read(1), ttl=60, tags=[f"session:{TOKEN}"]) == version
        session.invalidate(TOKEN)


def test_a_guard_hears_of_a_new_secret_id(own_rig, connect):
    cache, rows = connect(own_rig), {"first"}
    known = getattr(cache, "target", cache).bloom("key:{token}", source=lambda: list(rows), capacity=1000)
    exists = cache.cached("key:{token}", ttl=60, guard=known)(lambda token: token.lower() in rows)
    assert known.wait_ready()
    assert [(exists("first"), exists(TOKEN)) for _ in range(3)] == [(True, None)] * 3
    rows.add(TOKEN)
    exists.invalidate(TOKEN)
    assert (exists(TOKEN), exists(TOKEN.upper())) == (True, True)
    assert "made-up" not in all_of_redis(own_rig).lower()


def test_which_names_sound_secret():
    secret = ["token", "refresh_token", "apiKey", "API_KEY", "X-Api-Key", "db_password", "client_secret", "csrftoken"]
    ordinary = ["author", "author_id", "key", "id", "secretary", "tokenizer", "pinned", "passenger", "session"]
    assert [name for name in secret + ordinary if sounds_secret(name)] == secret
