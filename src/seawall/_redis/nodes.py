"""A Redis server as both drivers see it: how to greet it, and the ways in which talking to it fails."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable
from typing import Any

import hiredis

from seawall._base.log import log
from seawall._base.steps import Signal
from seawall._redis.url import Address, Endpoint, Login, show
from seawall.errors import RedisError, Refused, TimedOut, Unreachable

_NUMBERS, _TEXTS = (int, float), frozenset({bytes, str})
_pack_text: Callable[[tuple[bytes | str, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]


def pack(command: tuple[bytes | str | int | float, ...]) -> bytes:
    """hiredis prints a number without checking for an error, so a signal or a full stack there would crash Python."""
    if _TEXTS.issuperset(map(type, command)):
        return _pack_text(command)  # type: ignore[arg-type]
    return _pack_text(tuple([p if type(p) is bytes or not isinstance(p, _NUMBERS) else f"{p}" for p in command]))


INFO = pack(("INFO",))  # with no sections: Redis 6 takes only one, and must still tell us its version
IDENTITY = [pack(("INFO", "server")), pack(("INFO", "replication"))]  # not every server takes two sections at once
_KEEPIDLE: int = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]  # Linux, or macOS
_UNKNOWN_AUTHORITY = range(18, 22)  # OpenSSL's verdicts on a self-signed certificate, or one whose issuer it lacks
_WRONG_NAME = (62, 64)  # and on a good certificate of another host name, or of another address
NOT_YET: Any = False  # what a parser gives while a reply is incomplete
LARGE = 512 * 1024  # bytes of commands. Redis's limits on their size can be set as low as 1 MB
_LATE = 0.25  # of the timeout
_REFUSAL = 0.5  # for this long after Redis has refused a connection, we ask for no other


class Broken(Unreachable):
    """The connection ended. It may only have been idle for too long, so a new one is worth a try."""


class Closed(Unreachable):
    """The cache is closed, or its connections belong to the parent process. That says nothing about Redis."""


class Crowded(Unreachable):
    """There was no connection to be had for this command. The node's other connections may be working."""


class Declined(Unreachable):
    """The server is there, and refuses a command without which a cache cannot use it."""


class Moving(Unreachable):
    """The slot of a key of the monitor's is on its way to another shard."""


class Unauthorized(Unreachable):
    """A new connection was turned away, as when a token has expired. Those that are open stay logged in."""


class LockedOut(Unauthorized, Crowded):
    """The same for a connection that was to carry calls, which go on over the others."""


class Dropped(Unreachable):
    """Redis greeted a new connection and ended it at this command, as it does with a value that is too large."""


class Slow(Unreachable):
    """The command was not sent, since the node answers too slowly to be of use."""

    verdict: Signal | None = None  # while that is only suspected: fires once it is known


class Replaced(Unreachable):
    """A new connection found another server, or a restarted one, at the node's address."""


class Node:
    def __init__(self, endpoint: Endpoint, address: Address, login: Login, *, checked: bool = True) -> None:
        self.endpoint = endpoint
        self.address = address
        self.timeout = endpoint.timeout
        self.late_after = endpoint.timeout * _LATE
        self.suspect: Callable[[], object] = tuple  # has it probed, since a reply is late
        self.login = login
        self.is_checked = checked  # the monitor's own connections talk to whoever answers
        self.is_stranger = not checked  # it has never answered, so the URL may be wrong
        self.identity = ""  # as of the last refresh
        self.ready = False
        self.failure: Unreachable | None = None  # why it is out
        self.slowness: Slow | None = None  # why it is out for those who have a source to go to
        self.strikes = 0
        self.era = 0  # connections of an earlier era are dropped
        self.peer: tuple[object, ...] | None = None  # the IP address and port of its latest blocking connection
        self.pools: Any = None  # the blocking driver's
        self._refused = -math.inf

    def __str__(self) -> str:
        return show(self.address)

    def greeting(self, given: tuple[str, str] | str | None) -> tuple[bytes, int]:
        """The commands that open a connection, and their count. `given` is what the login's `credentials` gave."""
        if isinstance(given, str):
            raise self._unauthorized(given)
        login, commands = self.login, []
        username, password = given or ("", login.password)
        if (username := username or login.username) or password:
            commands.append(pack(("AUTH", *filter(None, [username]), password)))
        if login.db:
            commands.append(pack(("SELECT", login.db)))
        if self.is_checked:
            commands += IDENTITY
        return b"".join(commands), len(commands)

    def check(self, replies: list[Any]) -> str:
        """The identity in the replies to the greeting. A restart or failover ends all connections, so each is seen."""
        for number, reply in enumerate(replies):
            if not isinstance(reply, RedisError):
                continue
            if not _is_refusal(reply) and ((self.login.is_given and number == 0) or str(reply).startswith("NOAUTH")):
                raise self._unauthorized(self._wrong_login())
            raise self.turned_away(reply)
        if (found := identity(parse_info(*replies)) if self.is_checked else "") != self.identity:
            raise Replaced(f"the server at {self} has changed")
        return found

    def turned_away(self, reply: RedisError) -> Unreachable:
        text = str(reply)
        if text.startswith(("WRONGPASS", "NOAUTH")) or "AUTH" in text:
            return Unreachable(f"{self}: {self._wrong_login()}")
        if _is_refusal(reply):
            return Crowded(self._note_refusal(text)) if self.is_checked else Unauthorized(f"{self}: {text}")
        if text.startswith(("ASK ", "MOVED ", "TRYAGAIN ")):
            return Moving(f"{self}: {text}")
        if text.startswith(("NOPERM", "ERR", "OOM")):
            return Declined(f"{self} refuses a command that Seawall needs: {text}")
        return Unreachable(f"{self}: {text}")

    def recent_refusal(self) -> Crowded | None:
        return Crowded(f"{self} takes no more connections") if time.monotonic() < self._refused + _REFUSAL else None

    def failed(self, error: BaseException, *, sent: bool) -> Unreachable:
        """What a socket's error means."""
        if isinstance(error, Unreachable):
            return error
        hint = self._tls_hint(error) if self.is_stranger and not isinstance(self.address, str) else ""
        if isinstance(error, TimeoutError | BlockingIOError):
            return TimedOut(f"{self} did not answer within {self.timeout:g} s{hint}", outcome_unknown=sent)
        return (Broken if sent else Unreachable)(f"{self}: {error or type(error).__name__}{hint}", outcome_unknown=sent)

    def _wrong_login(self) -> str:
        """Not the reply itself: a server that does not know AUTH repeats its arguments."""
        source = "the URL" if self.login.credentials is None else "what the credentials function returns"
        return f"the user name or password is wrong, missing or not expected. Check {source}"

    def _unauthorized(self, reason: str) -> Unauthorized:
        return LockedOut(self._note_refusal(reason)) if self.is_checked else Unauthorized(f"{self}: {reason}")

    def _note_refusal(self, reason: str) -> str:
        if self._refused == -math.inf:
            log.warning("Redis at %s refuses new connections, so calls share those that are open: %s", self, reason)
        self._refused = time.monotonic()
        return f"{self}: {reason}"

    def _tls_hint(self, error: BaseException) -> str:
        if self.endpoint.tls is None:
            return ". If it wants TLS, write rediss for redis in the URL" * isinstance(error, ConnectionResetError)
        if getattr(error, "verify_code", None) in _UNKNOWN_AUTHORITY:
            return ". Name its authority's file with ssl_ca_certs in the URL"
        return ". If it has no TLS, write redis for rediss in the URL" * isinstance(error, TimeoutError)


def hang_up(node: Node, replies: list[Any], error: Exception) -> Exception:
    """Why a connection ended after these replies. Past `maxclients`, Redis says so once and hangs up."""
    if not (replies and _is_refusal(replies[0])):
        return error
    return node.turned_away(replies[0])


def _is_refusal(reply: object) -> bool:
    return isinstance(reply, Refused) and str(reply).startswith("ERR max number of clients")


def is_for_another_name(error: OSError) -> bool:
    return getattr(error, "verify_code", None) in _WRONG_NAME


def keep_alive(sock: Any) -> None:
    """Load balancers and NAT forget an idle connection without a word, and its next command would time out."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, _KEEPIDLE, 30)


def new_parser() -> Any:
    return hiredis.Reader(protocolError=ConnectionError, replyError=Refused)


def parse_info(*replies: object) -> dict[str, str]:
    lines = b"\n".join([reply for reply in replies if isinstance(reply, bytes)]).decode(errors="replace").splitlines()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def identity(info: dict[str, str]) -> str:
    """Changes whenever the server may have lost writes: `run_id` on a restart, `master_replid2` on a promotion."""
    return f"{run_id(info)}.{info.get('master_replid2')}"


def run_id(info: dict[str, str]) -> str:
    """Where there is none, as in Dragonfly, the replication id stands in: a restart or a promotion changes that too."""
    return next((found for field in ("run_id", "master_replid") if (found := info.get(field, "")).strip("0")), "")


def is_replica(info: dict[str, str]) -> bool:
    """A managed service may name no role."""
    return info.get("role", "master") != "master"


def hides_failovers(info: dict[str, str]) -> bool:
    """Redis itself always gives both. Whatever leaves one out may also stay the same while its data goes back."""
    return not info.get("run_id", "").strip("0") or "master_replid2" not in info
