"""Lua scripts, called by their hash."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

from seawall._redis.nodes import pack

_loaders: dict[bytes, bytes] = {}


def source_of(path: Path) -> str:
    """The text of a `.lua` file. A line `-- include NAME` stands for the file NAME beside it."""
    return "\n".join(
        (path.parent / line.split()[2]).read_text(encoding="utf-8") if line.startswith("-- include ") else line
        for line in path.read_text(encoding="utf-8").splitlines()
    )


class Script:
    """Lua, as text or as a file for `source_of`. Calling it gives the command that runs it.

    Every script must be safe to run twice: when a connection breaks, the router cannot know whether it ran.
    """

    def __init__(self, lua: Path | str) -> None:
        source = (lua if isinstance(lua, str) else source_of(lua)).encode()
        self._sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
        _loaders[self._sha] = pack((b"SCRIPT", b"LOAD", source))

    def __call__(self, keys: tuple[bytes, ...], *arguments: bytes | str | int | float) -> bytes:
        return pack((b"EVALSHA", self._sha, len(keys), *keys, *arguments))

    def bound(self, keys: tuple[bytes, ...]) -> Callable[..., bytes]:
        """The same with these keys first. They are packed once, which halves the time to make each command."""
        start = pack((b"EVALSHA", self._sha)).partition(b"\r\n")[2]
        fixed = pack(keys).partition(b"\r\n")[2]

        def command(more_keys: tuple[bytes, ...], *arguments: bytes | str | int) -> bytes:
            count, rest = b"%d" % (len(keys) + len(more_keys)), pack(more_keys + arguments)
            parts = 3 + len(keys) + len(more_keys) + len(arguments)
            return b"*%d\r\n%b$%d\r\n%b\r\n%b%b" % (parts, start, len(count), count, fixed, rest[rest.index(b"$") :])

        return command


def loader_for(command: bytes) -> bytes:
    """The command that teaches a server the script which `command` calls."""
    return _loaders[command[:80].split(b"\r\n")[4]]
