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
WRITERS = 3  # the workers in the first slots
_NEWS = 64  # the confirmed writes that are listed for each writer, after a counter of them
_FLAGS = 64 + WRITERS * (1 + _NEWS)


class Record(msgspec.Struct, array_like=True, tag=True):
    pass


class Span(Record):
    began: float
    ended: float


class Read(Span):
    name: str
    id: int
    seen: tuple[tuple[str, int, float], ...]


class Load(Span):
    kind: str
    id: int
    asked: float  # no later than the start of the call that led to it


class Write(Span):
    row: str
    version: int
    confirmed: bool
    is_wide: bool  # it may have invalidated other rows too


class Opening(Record):
    """A writer is about to open a change, which stays open for a while if it cannot close it."""

    time: float
    row: str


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


_decode = msgspec.msgpack.Decoder(Read | Load | Write | Opening | Stall | Outage | Failure | Tally | Hello).decode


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
        self.doomed = self._counters[1 : 1 + WRITERS]  # such a writer dies after its next commit within a change
        self.healthy_beats = self._counters[1 + WRITERS : 64]  # of each worker
        self._news = [self._counters[at : at + 1 + _NEWS] for at in range(64, _FLAGS, 1 + _NEWS)]
        self._heard = [news[0] for news in self._news]

    def announce(self, writer, kind, id):
        """Tell the readers of a confirmed write."""
        news = self._news[writer]
        news[1 + news[0] % _NEWS] = KINDS.index(kind) * IDS + id % IDS
        news[0] += 1

    def news(self):
        """The kinds and ids that were announced since this was last asked."""
        found = []
        for writer, news in enumerate(self._news):
            first, self._heard[writer] = self._heard[writer], news[0]
            found += [divmod(news[1 + at % _NEWS], IDS) for at in range(first, self._heard[writer])[-_NEWS:]]
        return [(KINDS[kind], id) for kind, id in found]

    def place(self, kind, id):
        return _FLAGS + KINDS.index(kind) * IDS + int(row_of(kind, id).partition(":")[2]) % IDS

    def version(self, kind, id):
        return self._counters[self.place(kind, id)]

    def commit(self, kind, id):
        self._counters[self.place(kind, id)] += 1
        return self.version(kind, id)
