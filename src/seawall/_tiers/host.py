"""The host tier: entries that the workers of one host share, each with the log position at which it was valid.

Every reader judges an entry by its own view of the log, so nothing has to be deleted in time, or at all.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from seawall._base.log import log
from seawall._codec.entry import FORMAT, Entry, unpack
from seawall._keys.names import VARIANT, digest
from seawall._tiers.history import History
from seawall._tiers.ring import Ring

SMALLEST = 1 << 20
_REWRITTEN_AFTER = 25_000  # positions; a quarter of the log


class LogReader(Protocol):
    epoch: bytes
    position: int
    clock_offset: float


class Host:
    """It never raises and never waits. `record`, `record_earlier` and `restart` are called under the engine's lock."""

    def __init__(self, reader: LogReader, which: object, size: int) -> None:
        self._reader = reader
        self._file_name = f"{digest(repr((FORMAT, which, size)), 18)}.ring"
        self._size = size
        self.history = History()
        self.wants_earlier = False  # the last miss was of an entry that is older than our knowledge of the log

    @functools.cached_property
    def ring(self) -> Ring | None:
        try:
            return Ring(self._file_name, self._size)
        except OSError as error:
            log.warning("The host tier is off: %s. Point SEAWALL_HOST_DIR at a folder that it can write to.", error)
            return None

    def get(self, key: str, *, is_use: bool = True) -> Entry | None:
        """The entry, if no event that we have applied voids it."""
        ring, reader, history = self.ring, self._reader, self.history
        # The epoch first and last: the history is of one epoch only.
        epoch = reader.epoch
        if ring is None or (found := ring.get(place := _place(epoch, key))) is None:
            return None
        data, offset = found
        position, now_at = int.from_bytes(data[:8]), reader.position
        entry = unpack(key[VARIANT:], data[8:], reader.clock_offset)
        if entry is None or (position < now_at and history.changed(entry.names(), position)):
            self.wants_earlier = position < history.floor and not history.exhausted
            return None
        if reader.epoch is not epoch:
            return None
        # An entry in use is written again before the ring or the log runs past it.
        if is_use and (ring.head - offset > ring.capacity * 0.75 or now_at - position > _REWRITTEN_AFTER):
            ring.put(place, max(position, now_at).to_bytes(8) + data[8:])
        return entry

    def put(self, key: str, data: bytes, epoch: bytes, position: int) -> None:
        """Store a packed entry that no event up to that position voids."""
        if self.ring is not None:
            self.ring.put(_place(epoch, key), position.to_bytes(8) + data)

    def record(self, position: int, names: Sequence[str]) -> None:
        self.history.record(position, names)

    def record_earlier(self, floor: int, events: Sequence[tuple[int, list[str]]]) -> None:
        """Take the events that the log has up to `floor`, latest first."""
        self.wants_earlier = False
        for position, names in events:
            if not self.history.record_earlier(position, names):
                break
        self.history.note_end(floor)

    def restart(self, position: int) -> None:
        self.history.restart(position)


def _place(epoch: bytes, key: str) -> bytes:
    """An entry's key in the ring. It ends in a byte that UTF-8 never uses, so none is the start of another."""
    return b"%b%b\xff" % (epoch, key.encode())
