"""What the core needs from Redis, or from what stands in for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from seawall._base.steps import Steps
from seawall._codec.entry import UNSTAMPED
from seawall._core.requests import Request

# Constants of the protocol: all processes of a namespace must agree on them.
READER_LEASE = 1.0
FILL_LEASE = 2.0


@dataclass(frozen=True, slots=True)
class Stamps:
    """Stamps, fresh from Redis."""

    by_name: dict[str, bytes] = field(default_factory=dict)
    lag_ends: float = 0.0  # on our clock: until then a replica may lack the last change to one of the names


@dataclass(slots=True)
class Claim:
    """The answer to "may I load this?"."""

    stamps: Stamps = field(default_factory=Stamps)
    stamp: bytes = UNSTAMPED  # of the name itself
    lease: bytes | None = None  # the fill lease, if we won it
    busy: bool = False  # another process holds the fill lease
    stored: bytes | None = None  # an entry that the caller has not seen yet
    kept_until: float = 0.0  # Redis keeps the stamps at least until then


@dataclass(slots=True)
class News:
    """A stretch of the log."""

    epoch: bytes
    head: int  # the log's last position when the lease was granted
    events: list[tuple[int, list[str]]]  # each with the position of its last name
    time: float  # on Redis's clock
    topics: list[str] = field(default_factory=list)  # of the notifications for this process
    switches: bytes = b""  # what operators have set for the namespace


@dataclass(slots=True)
class Ticket:
    """An invalidation that has reached the log."""

    epoch: bytes
    position: int
    awaited: bool  # other processes hold a lease, and we are notified when they have acknowledged
    unsettled: float  # seconds for which leases that Redis has forgotten may still run
    hiding: Sequence[str] = ()  # the prefixes that have hidden names


class Backend(Protocol):
    """Every method but `read` raises `RedisError`."""

    def read(self, keys: Sequence[str], names: Sequence[str]) -> Steps[list[Any]]:
        """The entries under these keys, then the names' stamps: each is bytes, None or a `RedisError`."""

    def claim(self, request: Request, seen: bytes, keep: float) -> Steps[Claim]:
        """Take the stamps of the name and its tags, and the fill lease. An entry that starts as `seen` is no use."""

    def acquire_stamps(self, names: Sequence[str], keep: float) -> Steps[Stamps]:
        """Take the names' stamps, making those that are missing, and keep them for `keep` seconds."""

    def fill(self, request: Request, stamp: bytes, data: bytes, keep: float) -> Steps[bool]:
        """Store a packed entry and wake those who wait, unless the name's stamp no longer stands."""

    def release(self, request: Request, lease: bytes, *, passed: bool) -> Steps[None]:
        """Give up a fill lease. With `passed`, other processes load side by side for a while."""

    def extend(self, leases: Sequence[tuple[Request, bytes]]) -> Steps[None]: ...

    def announce(self, names: Sequence[str], topic: str) -> Steps[Ticket]:
        """Log the names and delete them. With a `topic`, have us notified under it when all readers know."""

    def readers_behind(self, position: int) -> Steps[list[str]]:
        """Some of the other processes that have yet to acknowledge this position."""

    def follow(self, epoch: bytes, position: int, *, renew: bool, listen: bool) -> Steps[News]:
        """Acknowledge `position` and fetch what follows it. With `listen`, wait a moment for more."""

    def events_up_to(self, epoch: bytes, position: int) -> Steps[list[tuple[int, list[str]]]]:
        """A stretch of the log that ends at this position, latest first. It is empty if the epoch has ended."""

    def leave(self) -> Steps[None]:
        """Hand back the reader lease."""

    def is_recovering(self) -> bool:
        """Whether an outage has only just ended."""
