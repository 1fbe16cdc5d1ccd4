"""The host tier: entries that the workers of one host share.

To the directory those workers are one holder, with one inbox. Each entry has the position in that inbox at which it
was valid, and the time until which the host holds its names. Every worker judges an entry by its own view of the inbox,
so nothing has to be deleted in time, or at all.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Protocol

from seawall._base.log import log
from seawall._codec.entry import FORMAT, Entry, unpack
from seawall._keys.names import UNSTORED, VARIANT, digest
from seawall._tiers.history import History
from seawall._tiers.ring import Ring

SMALLEST = 1 << 20
_HEAD = struct.Struct(">Qd")  # the position, and the end of the hold on Redis's clock


class InboxReader(Protocol):
    epoch: bytes
    inbox: int
    clock_offset: float


class Stamps(Protocol):
    by_name: dict[str, bytes]


class Host:
    """It never raises and never waits. `record`, `record_earlier` and `restart` are called under the engine's lock."""

    def __init__(self, reader: InboxReader, stamps: Stamps, which: object, size: int) -> None:
        self._reader = reader
        self._stamps = stamps
        self._file_name = f"{digest(repr((FORMAT, which, size)), 18)}.ring"
        self._size = size
        self.history = History()
        self.wants_earlier = False  # the last miss was of an entry that is older than our knowledge of the inbox

    @functools.cached_property
    def ring(self) -> Ring | None:
        try:
            return Ring(self._file_name, self._size)
        except OSError as error:
            log.warning("The host tier is off: %s. Point SEAWALL_HOST_DIR at a folder that it can write to.", error)
            return None

    def get(self, key: str, now: float, *, is_use: bool = True) -> tuple[Entry, float] | None:
        """The entry and the end of its hold, if that has not come and no notice that we have applied voids it."""
        ring, reader, history = self.ring, self._reader, self.history
        # The epoch first and last: the history is of one epoch only.
        epoch = reader.epoch
        if ring is None or (found := ring.get(place := _place(ring, epoch, key))) is None:
            return None
        data, offset = found
        (position, held_until), now_at = _HEAD.unpack_from(data), reader.inbox
        entry = unpack(key[VARIANT:], data[_HEAD.size :], reader.clock_offset)
        if entry is None or now + reader.clock_offset >= held_until:
            return None
        if position < now_at and history.changed(entry.names(), position):
            self.wants_earlier = position < history.floor and not history.exhausted
            return None
        # A function's invalidation is broadcast, and so is in no inbox. Its stamp shows it.
        stamps = self._stamps.by_name
        for name, stamp in entry.needs.items():
            if name < UNSTORED and stamps.get(name) != stamp:
                return None
        if reader.epoch is not epoch:
            return None
        # An entry in use is written again before the ring runs past it.
        if is_use and ring.head - offset > ring.capacity * 0.75:
            ring.put(place, data)
        return entry, held_until - reader.clock_offset

    def put(self, key: str, data: bytes, epoch: bytes, position: int, held_until: float) -> None:
        """Store a packed entry that no notice up to that position voids."""
        if (ring := self.ring) is not None:
            ring.put(_place(ring, epoch, key), _HEAD.pack(position, held_until + self._reader.clock_offset) + data)

    def record(self, position: int, names: Sequence[str]) -> None:
        self.history.record(position, names)

    def record_earlier(self, floor: int, events: Sequence[tuple[int, Sequence[str]]]) -> None:
        """Take the notices that the inbox has up to `floor`, latest first."""
        self.wants_earlier = False
        for position, names in events:
            if not self.history.record_earlier(position, names):
                break
        self.history.note_end(floor)

    def restart(self, position: int) -> None:
        self.history.restart(position)


def _place(ring: Ring, epoch: bytes, key: str) -> bytes:
    """An entry's key in the ring. It ends in a byte that UTF-8 never uses, so none is the start of another."""
    return b"%b%b%b\xff" % (ring.id, epoch, key.encode())
