"""What the processes of a run share: the database, a few flags, and the history that each writes.

All times are on the monotonic clock, which is one for the whole machine. A call is timed from before it begins and
a confirmation from after it returns, so a slow machine can hide a stale read but cannot make one up.
"""

import mmap
import os
import struct
from pathlib import Path

import msgspec

from verify.service import READS, row_of

KINDS = sorted({*READS, *(kind for kinds in READS.values() for kind in kinds)})
IDS = 4096
FLOOD = 10**9  # ids from here on are asked for once, many at a time
_FLAGS = 64


class Record(msgspec.Struct, array_like=True, tag=True):
    pass


class Reads(Record):
    """Each with its start, its end, the function, the id and what it returned."""

    calls: list[tuple[float, float, str, int, tuple[tuple[str, int, float], ...]]]


class Span(Record):
    began: float
    ended: float


class Load(Span):
    kind: str
    id: int
    asked: float  # no later than the start of the call that led to it


class Write(Span):
    row: str
    version: int
    confirmed: bool
    is_wide: bool  # it may have invalidated other rows too


class Stall(Span):
    """The process did not run."""


class Outage(Record):
    """The process says that it has lost Redis, or has it back."""

    time: float
    is_over: bool


class Failure(Record):
    text: str


class Tally(Record):
    """What the cache has counted so far."""

    counts: dict[str, int]


class Hello(Record):
    slot: int
    outage_ttl: float


_decode = msgspec.msgpack.Decoder(Reads | Load | Write | Stall | Outage | Failure | Tally | Hello).decode


class History:
    """One process's file. A record is one write, so a kill loses none that was finished, and it needs no lock."""

    def __init__(self, folder):
        self._file = os.open(Path(folder, f"{os.getpid()}.history"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def add(self, record):
        data = msgspec.msgpack.encode(record)
        os.write(self._file, struct.pack("I", len(data)) + data)


def read_histories(folder):
    """The records of each process."""
    histories = []
    for path in sorted(Path(folder).glob("*.history")):
        data, at, records = memoryview(path.read_bytes()), 0, []
        while at + 4 <= len(data) and (end := at + 4 + struct.unpack_from("I", data, at)[0]) <= len(data):
            records.append(_decode(data[at + 4 : end]))
            at = end
        histories.append(records)
    return histories


class Shared:
    """A file of counters that all processes map. Each counter has one writer."""

    def __init__(self, folder):
        with Path(folder, "shared").open("a+b") as file:
            file.truncate(8 * (_FLAGS + len(KINDS) * IDS))
            self._counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.flooding = self._counters[:1]
        self.healthy_beats = self._counters[1:_FLAGS]  # of each worker

    def place(self, kind, id):
        return _FLAGS + KINDS.index(kind) * IDS + int(row_of(kind, id).partition(":")[2]) % IDS

    def version(self, kind, id):
        return self._counters[self.place(kind, id)]

    def commit(self, kind, id):
        self._counters[self.place(kind, id)] += 1
        return self.version(kind, id)
