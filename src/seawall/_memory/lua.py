"""What runs the scripts on `memory://`: the Lua that Redis has, over a dict, on the cache's own clock.

Only the commands that the scripts use are here.
"""

from __future__ import annotations

import math
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from itertools import islice
from typing import Any, TypeVar

from seawall._base.steps import Steps, at_once
from seawall._core.engine import Engine
from seawall._redis.nodes import new_parser
from seawall._redis.scripts import loader_for
from seawall._redis.url import Endpoint
from seawall.errors import ConfigError, Refused, Unreachable

T = TypeVar("T")

_WALL_CLOCK = time.time() - time.monotonic()
_states: dict[tuple[int, object], Any] = {}
_lock = threading.RLock()  # scripts run one at a time, and no fork falls inside one
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def state_of(endpoint: Endpoint, build: Callable[[], T]) -> T:
    """The one result of `build` for this `memory://` or sandbox. Like a server's data, it outlives a `close`."""
    key = id(endpoint), build
    with _lock:
        if key not in _states:
            _states[key] = build()
            weakref.finalize(endpoint, _states.pop, key, None)
        return _states[key]  # type: ignore[no-any-return]


def import_lua(needed_by: str) -> Any:
    try:
        return import_module("lupa.lua51")
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{needed_by} need lupa on memory://, which is where a sandbox and Django's test runner put a cache. "
            "Install it with: pip install 'seawall[memory]'"
        ) from error


def is_down(engine: Engine) -> bool:
    return bool(getattr(engine.backend, "is_down", False))


class Server:
    def __init__(self) -> None:
        lua51 = import_lua("Quotas, counters, locks, atomic values and the Django cache backend")
        self._type_of = lua51.lua_type
        self._data = _Hashes()
        self._scripts: dict[bytes, Any] = {}
        self._lua = lua = lua51.LuaRuntime(encoding=None, unpack_returned_tuples=True)
        scope = lua.globals()
        scope[b"redis"] = lua.table_from({b"call": self._call, b"error_reply": lambda text: Refused(text.decode())})
        # Redis's `struct` and Python's agree on the one type that the scripts use: the big-endian double.
        scope[b"struct"] = lua.table_from(
            {b"pack": struct.pack, b"unpack": lambda form, data, at=1: struct.unpack_from(form, data, at - 1)}
        )

    def send(self, engine: Engine, keys: Sequence[bytes], commands: Sequence[bytes]) -> Steps[list[Any]]:
        if is_down(engine):
            return at_once([Unreachable("an outage is staged") for _ in commands])
        with _lock:
            return at_once([self._run(command, engine.now() + _WALL_CLOCK) for command in commands])

    def _run(self, command: bytes, now: float) -> Any:
        self._data.advance(now)
        name, *arguments = _parsed(command)
        if name != b"EVALSHA":
            return self._data.call(name, *arguments)
        sha, key_count, *arguments = arguments
        if sha not in self._scripts:
            source = _parsed(loader_for(command))[2].replace(b"#!lua", b"--", 1)
            self._scripts[sha] = self._lua.eval(b"function(KEYS, ARGV)\n%b\nend" % source)
        table, keys = self._lua.table_from, int(key_count)
        reply = self._scripts[sha](table(arguments[:keys]), table(arguments[keys:]))
        return list(reply.values()) if self._type_of(reply) == "table" else reply

    def _call(self, *command: bytes) -> Any:
        reply = self._data.call(*command)
        return self._lua.table_from(reply) if isinstance(reply, list) else reply


class _Hashes:
    """Each public method is the Redis command of that name. False is how Lua sees a missing value."""

    def __init__(self) -> None:
        self._hashes: dict[bytes, dict[bytes, bytes]] = {}
        self._expiry: dict[bytes, float] = {}
        self._now = 0.0
        self._sweep_in = 0

    def advance(self, now: float) -> None:
        self._now = now
        self._sweep_in -= 1
        if self._sweep_in < 0:
            self.unlink(*[key for key, expiry in self._expiry.items() if expiry <= now])
            self._sweep_in = len(self._expiry) + 100

    def call(self, name: bytes, *arguments: bytes) -> Any:
        if arguments and self._expiry.get(arguments[0], math.inf) <= self._now:
            self.unlink(arguments[0])
        return getattr(self, name.decode().lower())(*arguments)

    def time(self) -> list[int]:
        return list(divmod(int(self._now * 1e6), 1_000_000))

    def exists(self, key: bytes) -> int:
        return int(key in self._hashes)

    def unlink(self, *keys: bytes) -> int:
        for key in keys:
            self._expiry.pop(key, None)
        return sum(self._hashes.pop(key, None) is not None for key in keys)

    def scan(self, _cursor: bytes, _match: bytes, pattern: bytes, *_count: bytes) -> list[Any]:
        return [b"0", [key for key in self._hashes if fnmatchcase(key, pattern)]]

    def pexpireat(self, key: bytes, when: bytes) -> None:
        self._expiry[key] = int(when) / 1000

    def persist(self, key: bytes) -> None:
        self._expiry.pop(key, None)

    def hget(self, key: bytes, field: bytes) -> bytes | bool:
        return self._hashes.get(key, {}).get(field, False)

    def hmget(self, key: bytes, *fields: bytes) -> list[bytes | bool]:
        return [self.hget(key, field) for field in fields]

    def hlen(self, key: bytes) -> int:
        return len(self._hashes.get(key, ()))

    def hset(self, key: bytes, *pairs: bytes) -> None:
        self._hashes.setdefault(key, {}).update(zip(pairs[::2], pairs[1::2], strict=True))

    def hdel(self, key: bytes, *fields: bytes) -> None:
        for field in fields:
            self._hashes.get(key, {}).pop(field, None)

    def hrandfield(self, key: bytes, most: int) -> list[bytes]:
        """Those that were written first, which a dict can give without copying itself. They then go to the back."""
        stored = self._hashes.get(key, {})
        fields = list(islice(stored, most))
        for field in fields:
            stored[field] = stored.pop(field)
        return fields


def _parsed(command: bytes) -> list[bytes]:
    parser = new_parser()
    parser.feed(command)
    return parser.gets()  # type: ignore[no-any-return]
