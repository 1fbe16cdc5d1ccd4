"""Lua scripts, called by their hash."""

from __future__ import annotations

import hashlib
from pathlib import Path

from seawall.runtime.nodes import pack

_loaders: dict[bytes, bytes] = {}


class Script:
    """A `.lua` file. A line `-- include NAME` stands for the file NAME beside it.

    Every script must be safe to run twice: when a connection breaks, the router cannot know whether it ran.
    """

    def __init__(self, path: Path) -> None:
        lines = path.read_text(encoding="utf-8").splitlines()
        source = "\n".join(
            (path.parent / line.split()[2]).read_text(encoding="utf-8") if line.startswith("-- include ") else line
            for line in lines
        ).encode()
        self._sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
        _loaders[self._sha] = pack((b"SCRIPT", b"LOAD", source))

    def __call__(self, keys: tuple[bytes, ...], *arguments: bytes | str | int | float) -> bytes:
        return pack((b"EVALSHA", self._sha, len(keys), *keys, *arguments))


def loader_for(command: bytes) -> bytes:
    """The command that teaches a server the script which `command` calls."""
    return _loaders[command[:80].split(b"\r\n")[4]]
