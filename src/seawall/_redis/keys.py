"""Where things are in Redis.

    seawall:NS:{}NAME        hash: `s` the stamp, `m` the lag mark, and per variant `e` entry, `l` lease, `w` waiters
    seawall:{NS}:state       hash: the epoch, the log's position, the roster, readers' deadlines, guards
    seawall:{NS}:log         stream of invalidated names
    seawall:{NS}:readers     sorted set: each reader's acknowledged position
    seawall:{NS}:writers     sorted set: the positions for which writers wait
    seawall:{NS}:functions   hash: the stamp and lag mark of each function
    seawall:{NS}:inbox:ID    stream that wakes one process

A Cluster hashes a whole key if its first braces are empty, so braces in a name mean nothing to it.
"""

from pathlib import Path

from seawall._keys.names import INTERNAL
from seawall._redis.scripts import Script


def script(name: str) -> Script:
    return Script(Path(__file__).parent / "lua" / f"{name}.lua")


class Keys:
    def __init__(self, namespace: str) -> None:
        self.names = f"seawall:{namespace}:{{}}".encode()
        self.home = f"seawall:{{{namespace}}}:".encode()  # the prefix of all that shares the log's slot
        self.state, self.log, self.readers, self.writers, self.functions = self.shared = tuple(
            self.home + part for part in (b"state", b"log", b"readers", b"writers", b"functions")
        )
        self.inbox = self.home + b"inbox:"

    def of(self, name: str) -> bytes:
        return self.names + name.encode()

    def stamp(self, name: str) -> tuple[bytes, bytes]:
        """The key that holds a name's stamp, and what follows `s` and `m` in its fields."""
        if name.startswith(INTERNAL):
            return self.functions, b":" + name[1:].encode()
        return self.names + name.encode(), b""
