"""The Redis backend: the core's requests as commands and scripts. `keys` has the layout."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from itertools import count
from typing import Any

import msgspec

from seawall._base.steps import Steps
from seawall._base.units import milliseconds
from seawall._core.engine import Engine
from seawall._core.ports import FILL_LEASE, READER_LEASE, Claim, News, Stamps, Ticket
from seawall._core.requests import Request
from seawall._keys.names import HIDING, INTERNAL, NOTICE, VARIANT
from seawall._redis.keys import Keys, script
from seawall._redis.nodes import pack
from seawall._redis.router import Router, checked
from seawall.errors import Unreachable

LOG_LENGTH = 100_000  # names
_EVENTS_AT_ONCE = 200
_LISTEN = 0.2  # Redis may add a tenth of a second, and two such waits must fit in a reader lease
_PASS = 3.0

_ANNOUNCE, _CLAIM, _ERASE, _EXTEND, _FILL, _FOLLOW, _LEAVE, _RELEASE, _NOTIFY, _STAMP = map(
    script, ("announce", "claim", "erase", "extend", "fill", "follow", "leave", "release", "notify", "stamp")
)
_READER_LEASE, _FILL_LEASE = milliseconds(READER_LEASE), milliseconds(FILL_LEASE)
# HGET, packed by hand as it is on every hit's path. The field is "e" and the variant, with which a key starts.
_READ = b"*3\r\n$4\r\nHGET\r\n$%%d\r\n%%b\r\n$%d\r\ne%%.%db\r\n" % (VARIANT + 1, VARIANT)
_encode_names = msgspec.msgpack.Encoder().encode
_decode_names = msgspec.msgpack.Decoder(list[str]).decode


class RedisBackend:
    def __init__(self, engine: Engine, router: Router) -> None:
        self._engine = engine
        self.router = router
        self.keys = Keys(engine.settings.namespace)
        self.id = os.urandom(8).hex().encode()  # this process, as a reader and as a holder of fill leases
        self._lag = milliseconds(engine.settings.replica_lag)
        self._leases = count()
        self._inbox_position = b"0"
        self._stamp_read = functools.lru_cache(2048)(functools.partial(_stamp_read, self.keys))

    def is_recovering(self) -> bool:
        return self.router.is_recovering()

    def read(self, keys: Sequence[str], names: Sequence[str]) -> Steps[list[Any]]:
        prefix, places, commands = self.keys.names, [], []
        for key in map(str.encode, keys):
            places.append(place := prefix + key[VARIANT:])
            commands.append(_READ % (len(place), place, key))
        for name in names:
            place, command = self._stamp_read(name)
            places.append(place)
            commands.append(command)
        return self.router.send(places, commands, shareable=True)

    def claim(self, request: Request, seen: bytes, keep: float) -> Steps[Claim]:
        names = request.tags
        key, lease, sent = self.keys.of(request.name), b"%b%x" % (self.id, next(self._leases)), self._engine.now()
        keys, commands = self._stamp_commands(names, keep)
        keys.append(key)
        commands.append(_CLAIM((key,), request.variant, os.urandom(8), lease, _FILL_LEASE, seen))
        *stamps, (verdict, stamp, lag, stored) = checked((yield from self.router.send(keys, commands)))
        return Claim(
            self._stamps(names, stamps, lag),
            stamp,
            lease if verdict == b"won" else None,
            verdict == b"busy",
            stored,
            sent + keep,
        )

    def acquire_stamps(self, names: Sequence[str], keep: float) -> Steps[Stamps]:
        return self._stamps(names, checked((yield from self.router.send(*self._stamp_commands(names, keep)))), None)

    def fill(self, request: Request, stamp: bytes, data: bytes, keep: float) -> Steps[bool]:
        key = self.keys.of(request.name)
        stored, waiters = yield from self.router.call(
            key, _FILL((key,), request.variant, stamp, data, milliseconds(keep))
        )
        if waiters:
            yield from self._notify(waiters, request.key)
        return bool(stored)

    def release(self, request: Request, lease: bytes, *, passed: bool) -> Steps[None]:
        key = self.keys.of(request.name)
        command = _RELEASE((key,), request.variant, lease, milliseconds(_PASS) if passed else 0)
        if waiters := (yield from self.router.call(key, command)):
            yield from self._notify(waiters, request.key)

    def extend(self, leases: Sequence[tuple[Request, bytes]]) -> Steps[None]:
        keys = [self.keys.of(request.name) for request, _ in leases]
        commands = [
            _EXTEND((k,), request.variant, lease, _FILL_LEASE) for k, (request, lease) in zip(keys, leases, strict=True)
        ]
        yield from self.router.send(keys, commands)

    def announce(self, names: Sequence[str], topic: str) -> Steps[Ticket]:
        """On one primary, announcing and deleting are one script. A Cluster needs each step on its own."""
        keys = tuple(self.keys.of(name) for name in names if not name.startswith(INTERNAL))
        if keys and self.router.endpoint.topology == "cluster":
            yield from self.first_announce(names)
            checked((yield from self.router.send(keys, [_ERASE((key,), self._lag) for key in keys])))
            return (yield from self.second_announce(names, topic))
        return (yield from self._log(names, keys, topic))

    def first_announce(self, names: Sequence[str]) -> Steps[None]:
        """Whoever takes a stamp that is made after the delete will then find the name in the log."""
        yield from self._log(names, (), "")

    def second_announce(self, names: Sequence[str], topic: str) -> Steps[Ticket]:
        """Whoever read an old entry between the first announcement and the delete now drops it."""
        return self._log(names, (), topic)

    def follow(self, epoch: bytes, position: int, *, renew: bool, listen: bool) -> Steps[News]:
        keys = self.keys
        commands = [_FOLLOW(keys.shared, self.id, epoch, position, _READER_LEASE if renew else 0, _EVENTS_AT_ONCE)]
        listen = listen and bool(epoch)
        if listen:
            wait = ("COUNT", _EVENTS_AT_ONCE, "BLOCK", milliseconds(_LISTEN))
            commands.append(
                pack(("XREAD", *wait, "STREAMS", keys.log, keys.inbox + self.id, position, self._inbox_position))
            )
        replies = yield from self.router.send(
            [keys.log] * len(commands), commands, shareable=not listen, blocks=_LISTEN + 0.1 if listen else 0.0
        )
        if isinstance(replies[0], Unreachable) and (node := self.router.owner(keys.log)).ready:
            self.router.take_out(node, replies[0])
        epoch_now, head, time, entries, switches = checked(replies)[0]
        news = News(epoch_now, head, events(entries), time / 1e6, switches=switches or b"")
        for stream, entries in (replies[1] or ()) if listen else ():
            if stream == keys.log:
                news.events += events(entries)
            else:
                news.topics = [fields[-1].decode(errors="replace") for _, fields in entries]
                self._inbox_position = entries[-1][0]
        return news

    def readers_behind(self, position: int) -> Steps[list[str]]:
        readers = self.keys.readers
        ids = yield from self.router.call(
            readers, pack(("ZRANGE", readers, "-inf", f"({position}", "BYSCORE", "LIMIT", 0, 4))
        )
        return [id.decode(errors="replace") for id in ids if id != self.id]

    def events_up_to(self, epoch: bytes, position: int) -> Steps[list[tuple[int, list[str]]]]:
        log = self.keys.log
        # The epoch after the events, to show that they are not from a later log.
        commands = [pack(("XREVRANGE", log, position, "-", "COUNT", 500)), pack(("HGET", self.keys.state, "epoch"))]
        earlier, still = checked((yield from self.router.send([log, log], commands)))
        return events(earlier) if still == epoch else []

    def leave(self) -> Steps[None]:
        yield from self.router.call(self.keys.log, _LEAVE(self.keys.shared, self.id))

    def event(self, names: Sequence[str], topic: str) -> tuple[bytes | int, ...]:
        """The first arguments of a script that includes `_announce.lua`."""
        return self.id, topic.encode(), _encode_names(names), len(names), LOG_LENGTH

    def _log(self, names: Sequence[str], doomed: tuple[bytes, ...], topic: str) -> Steps[Ticket]:
        functions = [self.keys.stamp(n)[1] for n in names if n.startswith(INTERNAL) and not n.startswith(NOTICE)]
        command = _ANNOUNCE(self.keys.shared + doomed, *self.event(names, topic), self._lag, *functions)
        return ticket_of(*(yield from self.router.call(self.keys.log, command)))

    def _stamp_commands(self, names: Sequence[str], keep: float) -> tuple[list[bytes], list[bytes]]:
        keys, commands = [], []
        for name in names:
            key, suffix = self.keys.stamp(name)
            keys.append(key)
            commands.append(_STAMP((key,), suffix, os.urandom(8), 0 if suffix else max(milliseconds(keep), 1)))
        return keys, commands

    def _stamps(self, names: Sequence[str], replies: list[Any], lag: int | None) -> Stamps:
        lags = [left for left in (lag, *(left for _, left in replies)) if left is not None]
        by_name = {name: stamp for name, (stamp, _) in zip(names, replies, strict=True)}
        return Stamps(by_name, self._engine.now() + max(lags) / 1000 if lags else 0.0)

    def _notify(self, waiters: bytes, topic: str) -> Steps[None]:
        """If this fails, they find out by polling."""
        inboxes = tuple(self.keys.inbox + waiter for waiter in waiters.split())
        yield from self.router.send(inboxes[:1], [_NOTIFY(inboxes, topic)])


def ticket_of(epoch: bytes, position: int, awaited: int, unsettled: int, hiding: bytes | None = None) -> Ticket:
    prefixes = hiding.decode().split(f":{HIDING[1:]}")[1:] if hiding else ()
    return Ticket(epoch, position, bool(awaited), unsettled / 1000, prefixes)


def _stamp_read(keys: Keys, name: str) -> tuple[bytes, bytes]:
    key, suffix = keys.stamp(name)
    return key, pack((b"HGET", key, b"s" + suffix))


def events(entries: list[Any]) -> list[tuple[int, list[str]]]:
    """Read entries of the log. One that cannot be read has no names, which a reader takes for a gap."""
    result = []
    for entry_id, fields in entries:
        try:
            names = _decode_names(fields[-1])
        except (msgspec.DecodeError, UnicodeDecodeError):
            names = []
        result.append((int(entry_id.partition(b"-")[0]), names))
    return result
