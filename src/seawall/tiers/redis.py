"""The Redis tier: the core's requests as commands and scripts. `keys` has the layout."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from itertools import count
from typing import Any

import msgspec

from seawall.core.calls import Call
from seawall.core.engine import Engine
from seawall.core.entry import Entry
from seawall.core.errors import Unreachable
from seawall.core.names import HIDING, INTERNAL, NOTICE, VARIANT
from seawall.core.ports import FILL_LEASE, READER_LEASE, Claim, News, Signed, Ticket
from seawall.core.steps import Steps
from seawall.core.units import milliseconds
from seawall.runtime.nodes import pack
from seawall.runtime.router import Router, checked
from seawall.tiers.keys import Keys, script

LOG_LENGTH = 100_000  # names
_EVENTS_AT_ONCE = 200
_LISTEN = 0.2  # Redis may add a tenth of a second, and two such waits must fit in a reader lease
_PASS = 3.0

_ANNOUNCE, _CLAIM, _ERASE, _EXTEND, _FILL, _FOLLOW, _LEAVE, _RELEASE, _RING, _SIGN = map(
    script, ("announce", "claim", "erase", "extend", "fill", "follow", "leave", "release", "ring", "sign")
)
_READER_LEASE, _FILL_LEASE = milliseconds(READER_LEASE), milliseconds(FILL_LEASE)
# HGET, packed by hand as it is on every hit's path. The field is "e" and the variant, with which a key starts.
_READ = b"*3\r\n$4\r\nHGET\r\n$%%d\r\n%%b\r\n$%d\r\ne%%.%db\r\n" % (VARIANT + 1, VARIANT)
_encode_names = msgspec.msgpack.Encoder().encode
_decode_names = msgspec.msgpack.Decoder(list[str]).decode


class RedisTier:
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

    def claim(self, call: Call, names: Sequence[str], keep: float) -> Steps[Claim]:
        key, lease, sent = self.keys.of(call.name), b"%b%x" % (self.id, next(self._leases)), self._engine.now()
        keys, commands = self._signing(names, keep)
        keys.append(key)
        commands.append(_CLAIM((key,), call.variant, os.urandom(8), lease, _FILL_LEASE, call.seen))
        *signed, (verdict, stamp, lag, stored) = checked((yield from self.router.send(keys, commands)))
        return Claim(
            self._signed(names, signed, lag),
            stamp,
            lease if verdict == b"won" else None,
            verdict == b"busy",
            stored,
            sent + keep,
        )

    def sign(self, names: Sequence[str], keep: float) -> Steps[Signed]:
        return self._signed(names, checked((yield from self.router.send(*self._signing(names, keep)))), None)

    def fill(self, call: Call, claim: Claim, entry: Entry, keep: float) -> Steps[bool]:
        key, data = self.keys.of(call.name), entry.pack(self._engine.reader.clock_offset)
        stored, waiters = yield from self.router.call(
            key, _FILL((key,), call.variant, claim.stamp, data, milliseconds(keep))
        )
        if waiters:
            yield from self._ring(waiters, call.key)
        return bool(stored)

    def release(self, call: Call, lease: bytes, *, passed: bool) -> Steps[None]:
        key = self.keys.of(call.name)
        command = _RELEASE((key,), call.variant, lease, milliseconds(_PASS) if passed else 0)
        if waiters := (yield from self.router.call(key, command)):
            yield from self._ring(waiters, call.key)

    def extend(self, leases: Sequence[tuple[Call, bytes]]) -> Steps[None]:
        keys = [self.keys.of(call.name) for call, _ in leases]
        commands = [
            _EXTEND((k,), call.variant, lease, _FILL_LEASE) for k, (call, lease) in zip(keys, leases, strict=True)
        ]
        yield from self.router.send(keys, commands)

    def announce(self, names: Sequence[str], bell: str) -> Steps[Ticket]:
        """On one primary, announcing and deleting are one script. A Cluster needs each step on its own."""
        keys = tuple(self.keys.of(name) for name in names if not name.startswith(INTERNAL))
        if keys and self.router.endpoint.topology == "cluster":
            yield from self.first_announce(names)
            checked((yield from self.router.send(keys, [_ERASE((key,), self._lag) for key in keys])))
            return (yield from self.second_announce(names, bell))
        return (yield from self._log(names, keys, bell))

    def first_announce(self, names: Sequence[str]) -> Steps[None]:
        """Whoever takes a stamp that is made after the delete will then find the name in the log."""
        yield from self._log(names, (), "")

    def second_announce(self, names: Sequence[str], bell: str) -> Steps[Ticket]:
        """Whoever read an old entry between the first announcement and the delete now drops it."""
        return self._log(names, (), bell)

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
                news.bells = [fields[-1].decode(errors="replace") for _, fields in entries]
                self._inbox_position = entries[-1][0]
        return news

    def leave(self) -> Steps[None]:
        yield from self.router.call(self.keys.log, _LEAVE(self.keys.shared, self.id))

    def event(self, names: Sequence[str], bell: str) -> tuple[bytes | int, ...]:
        """The first arguments of a script that includes `_announce.lua`."""
        return self.id, bell.encode(), _encode_names(names), len(names), LOG_LENGTH

    def _log(self, names: Sequence[str], doomed: tuple[bytes, ...], bell: str) -> Steps[Ticket]:
        functions = [self.keys.stamp(n)[1] for n in names if n.startswith(INTERNAL) and not n.startswith(NOTICE)]
        command = _ANNOUNCE(self.keys.shared + doomed, *self.event(names, bell), self._lag, *functions)
        return ticket_of(*(yield from self.router.call(self.keys.log, command)))

    def _signing(self, names: Sequence[str], keep: float) -> tuple[list[bytes], list[bytes]]:
        keys, commands = [], []
        for name in names:
            key, suffix = self.keys.stamp(name)
            keys.append(key)
            commands.append(_SIGN((key,), suffix, os.urandom(8), 0 if suffix else max(milliseconds(keep), 1)))
        return keys, commands

    def _signed(self, names: Sequence[str], replies: list[Any], lag: int | None) -> Signed:
        signed = Signed()
        for name, (stamp, left) in zip(names, replies, strict=True):
            signed.stamps[name] = stamp
            if left is not None and (lag is None or left > lag):
                lag = left
        if lag is not None:
            signed.lag_ends = self._engine.now() + lag / 1000
        return signed

    def _ring(self, waiters: bytes, topic: str) -> Steps[None]:
        """If this fails, they find out by polling."""
        inboxes = tuple(self.keys.inbox + waiter for waiter in waiters.split())
        yield from self.router.send(inboxes[:1], [_RING(inboxes, topic)])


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
