"""What the core needs from the tiers and guards. `seawall.wiring` supplies them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from seawall.core.entry import UNSTAMPED, Entry
from seawall.core.steps import Run, Signal, Steps

if TYPE_CHECKING:
    from seawall.core.calls import Call

# Constants of the protocol: all processes of a namespace must agree on them.
READER_LEASE = 1.0
FILL_LEASE = 2.0


@dataclass(slots=True)
class Signed:
    """Stamps, fresh from Redis."""

    stamps: dict[str, bytes] = field(default_factory=dict)
    lag_ends: float = 0.0  # on our clock: until then a replica may lack the last change to one of the names


@dataclass(slots=True)
class Claim:
    """The answer to "may I load this?"."""

    signed: Signed = field(default_factory=Signed)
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
    bells: list[str] = field(default_factory=list)
    switches: bytes = b""  # what operators have set for the namespace


@dataclass(slots=True)
class Ticket:
    """An invalidation that has reached the log."""

    epoch: bytes
    position: int
    awaited: bool  # other processes hold a lease, and the bell will ring when they have acknowledged
    unsettled: float  # seconds for which leases that Redis has forgotten may still run
    hiding: Sequence[str] = ()  # the prefixes that have hidden names


class SharedTier(Protocol):
    """Redis. Every method but `read` raises `RedisError`."""

    def read(self, keys: Sequence[str], names: Sequence[str]) -> Steps[list[Any]]:
        """The entries under these keys, then the names' stamps: each is bytes, None or a `RedisError`."""

    def claim(self, call: Call, names: Sequence[str], keep: float) -> Steps[Claim]:
        """Take the name's stamp and its fill lease, and sign `names`."""

    def sign(self, names: Sequence[str], keep: float) -> Steps[Signed]:
        """Take the names' stamps, making those that are missing, and keep them for `keep` seconds."""

    def fill(self, call: Call, claim: Claim, entry: Entry, keep: float) -> Steps[bool]:
        """Store the entry and wake those who wait, unless the name's stamp no longer stands."""

    def release(self, call: Call, lease: bytes, *, passed: bool) -> Steps[None]:
        """Give up a fill lease. With `passed`, other processes load side by side for a while."""

    def extend(self, leases: Sequence[tuple[Call, bytes]]) -> Steps[None]: ...

    def announce(self, names: Sequence[str], bell: str) -> Steps[Ticket]:
        """Log the names and delete them. With a `bell`, have it rung when all readers know."""

    def follow(self, epoch: bytes, position: int, *, renew: bool, listen: bool) -> Steps[News]:
        """Acknowledge `position` and fetch what follows it. With `listen`, wait a moment for more."""

    def leave(self) -> Steps[None]:
        """Hand back the reader lease."""

    def is_recovering(self) -> bool:
        """Whether an outage has only just ended."""


class LocalTier(Protocol):
    """Process memory. Its methods are called under the engine's lock."""

    capacity: int

    def get(self, key: str) -> Entry | None: ...

    def put(self, entry: Entry, *, missing: bool) -> None: ...

    def drop(self, entry: Entry) -> None: ...

    def resize(self, entry: Entry, growth: int) -> None: ...

    def invalidate(self, names: Iterable[str]) -> None: ...

    def sweep(self) -> bool:
        """Remove some of the invalidated entries that are left. True when none remain."""


class HostTier(Protocol):
    """Memory that the processes of one host share. It never raises and never waits."""

    wants_recall: bool  # the last miss was of an entry that is older than our knowledge of the log

    def get(self, name: str, key: str) -> Entry | None:
        """The entry, if no event that we have applied voids it."""

    def put(self, call: Call, data: bytes, epoch: bytes, position: int) -> None:
        """Store a packed entry that no event up to that position voids."""

    def record(self, position: int, names: Sequence[str]) -> None:
        """Note an event of the log. Called under the engine's lock, like `restart`."""

    def restart(self, position: int) -> None: ...

    def recall(self) -> Steps[None]:
        """Read a stretch of the log from before we joined it."""


class Watcher(Protocol):
    """Where operations see what the core does, and steer it."""

    def opened(self, call: Call, entry: Entry) -> bool:
        """A local entry is about to be hit. Returns whether it may enter the index. Called under the lock."""

    def dropped(self, entry: Entry) -> None:
        """An entry that `opened` gave a `place` has left the local tier. Called under the lock."""

    def count_hits(self) -> None:
        """Bring every function's `local_hits` up to date."""

    def load(self, call: Call, step: Run) -> Steps[Any]:
        """Carry out the step that calls a loader."""

    def life(self, call: Call, payload: bytes, life: float) -> float:
        """How long a loaded value lives, given how long its policy says."""

    def await_readers(self, ticket: Ticket, bell: Signal, until: float) -> Steps[None]:
        """Wait for the bell, or until that time."""

    def invalidated(self, names: Sequence[str], seconds: float | None) -> None:
        """An invalidation has reached Redis. `seconds` is how long it took, if it was confirmed."""

    def heard(self, switches: bytes, sent: float) -> None:
        """The switches, as Redis had them at some time after `sent`. Called under the lock."""


class Limit(Protocol):
    def permit(self) -> Permit: ...


class Permit(Protocol):
    def acquire(self, until: float, *, blocking: bool, lent: Sequence[Signal]) -> Steps[bool]: ...

    def release(self) -> None: ...


class Guard(Protocol):
    """Knows which arguments have no row behind them. Asked only while the reader lease holds."""

    def denies(self, arguments: tuple[Any, ...]) -> bool: ...

    def wants_sample(self) -> bool:
        """Whether this rejection should be checked against the source."""

    def names(self, arguments: tuple[Any, ...]) -> list[str]:
        """The names that a rejection depends on."""

    def refute(self, name: str) -> Steps[None]:
        """A sampled rejection turned out to exist."""

    def touch(self) -> None:
        """A call came by."""
