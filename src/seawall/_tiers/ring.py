"""A file of records that the processes of one host share, with no lock.

    [ head: 64 bytes ][ index: buckets of 4 slots ][ ring of records ]

A writer moves the head, writes its record there and points a slot at it; the ring's oldest records are overwritten.
Each record holds its key and a checksum, so whatever a race, a kill or a damaged file leaves behind is a miss. With
no lock, a stalled process holds up nobody. It is read with `pread`, since a process that maps a file dies of SIGBUS
when the file is cut short or its disk is full.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
import tempfile
import time
from pathlib import Path

from xxhash import xxh3_64_digest, xxh3_64_intdigest

_HEAD = 64
_SLOT = struct.Struct("<IIQ")  # part of the key's hash, the record's length, and its offset since the ring began
_BUCKET = 4 * _SLOT.size
_BYTES_PER_BUCKET = 768
_UNUSED_FOR = 86400
_MEMORY = "/dev/shm"  # noqa: S108 - we check the owner of the folder that we use in it


class Ring:
    """Raises `OSError` if the file cannot be had. After that, every failure is a miss."""

    def __init__(self, name: str, size: int) -> None:
        self._buckets = size // _BYTES_PER_BUCKET
        self._start = _HEAD + self._buckets * _BUCKET
        self.capacity = size - self._start
        self.head = 0  # as of our last write
        self.path = _private_folder() / name
        # A file object, which closes when the last thread lets go of it and so never leaves one a reused number.
        self._file = open(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)  # noqa: SIM115
        self._fd = self._file.fileno()
        os.utime(self._fd)
        # The same for all who share the file. Two hosts that happened to have one id would only get more notices.
        self.id = xxh3_64_digest(repr((socket.gethostname(), name, os.fstat(self._fd)[1:3])).encode()).hex().encode()
        for other in self.path.parent.glob("*.ring"):
            with contextlib.suppress(OSError):
                if other.stat().st_mtime < time.time() - _UNUSED_FOR:
                    other.unlink()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def get(self, key: bytes) -> tuple[bytes, int] | None:
        """The data under a key, and where in the ring it is."""
        hashed = xxh3_64_intdigest(key)
        tag = hashed >> 32
        try:
            for found, length, offset in _SLOT.iter_unpack(
                os.pread(self._fd, _BUCKET, _HEAD + hashed % self._buckets * _BUCKET)
            ):
                if found == tag and length <= self.capacity:
                    record = os.pread(self._fd, length, self._start + offset % self.capacity)
                    if record.startswith(key, 8) and record.startswith(xxh3_64_digest(record[8:])):
                        return record[8 + len(key) :], offset
        except (OSError, struct.error):
            pass
        return None

    def put(self, key: bytes, data: bytes) -> None:
        """No key may be the start of another."""
        body, fd, capacity = key + data, self._fd, self.capacity
        length = 8 + len(body)
        if length > capacity // 8:
            return
        hashed = xxh3_64_intdigest(key)
        tag, bucket = hashed >> 32, _HEAD + hashed % self._buckets * _BUCKET
        offset = 0
        try:
            offset = int.from_bytes(os.pread(fd, 7, 0), "little")
            if offset % capacity + length > capacity:
                offset += -offset % capacity
            self._move_head(offset + length)
            if os.pwrite(fd, xxh3_64_digest(body) + body, self._start + offset % capacity) < length:
                raise OSError
            slots = list(_SLOT.iter_unpack(os.pread(fd, _BUCKET, bucket).ljust(_BUCKET, b"\0")))
            # Our own slot, or else an impossible one, or else the oldest.
            way = min(
                range(4),
                key=lambda i: (slots[i][0] != tag, 0 < slots[i][2] + slots[i][1] <= self.head + capacity, slots[i][2]),
            )
            os.pwrite(fd, _SLOT.pack(tag, length, offset), bucket + way * _SLOT.size)
        except OSError:  # no room on the disk, so go round in the part that we have
            with contextlib.suppress(OSError):
                self._move_head(offset + -offset % capacity)

    def _move_head(self, offset: int) -> None:
        self.head = offset % (1 << 56)
        os.pwrite(self._fd, self.head.to_bytes(7, "little"), 0)


def _private_folder() -> Path:
    base = os.environ.get("SEAWALL_HOST_DIR") or (_MEMORY if os.access(_MEMORY, os.W_OK) else tempfile.gettempdir())
    folder = Path(base, f"seawall-{os.geteuid()}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder that only this user can open")
    return folder
