"""The Redis backend: the core's requests as commands and scripts. `keys` has the layout."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any

import msgspec

from seawall._base.steps import Steps
from seawall._base.units import milliseconds
from seawall._codec.entry import Entry
from seawall._core.engine import Engine
from seawall._core.ports import (
    FILL_LEASE,
    HOLD,
    OPEN_CHANGE,
    Claim,
    Hold,
    Mail,
    MarksQuestion,
    News,
    Notice,
    Progress,
    Ticket,
)
from seawall._core.requests import Request
from seawall._keys.names import HIDING, INTERNAL, NOTICE, UNSTORED, VARIANT
from seawall._redis.keys import NO_BRACES, Keys, script
from seawall._redis.losses import CHECKED_AFTER
from seawall._redis.nodes import pack
from seawall._redis.refusals import reason_for_suspension
from seawall._redis.router import Router, checked
from seawall._redis.scripts import Script
from seawall.errors import RedisError, Refused, Unreachable

BROADCAST_LENGTH = 100_000  # names, as in _tell.lua
_AT_ONCE = 1000  # names in one script, which should not hold Redis up for more than a few milliseconds
_STAMPS_AT_ONCE = 250
_LISTEN = 25.0  # an idle process sends nothing else. Some proxies end a connection that is silent for 30 seconds
_LIKELY_HOLDERS = 8
_FEW_MARKS = 32  # names whose marks cost less to read than a second round trip would
_INTACT = b"\0\0"  # as in _state.lua
_PASS = 3.0
_RUNNING = b"running"
_NEVER = 2**53  # a position after which nothing is marked

_ACKNOWLEDGE, _CLAIM, _CLOSE, _ERASE, _EXTEND, _FILL = map(
    script, ("acknowledge", "claim", "close", "erase", "extend", "fill")
)
_FOLLOW, _HOLD, _INVALIDATE, _LEAVE, _NOTIFY, _POST, _RELEASE, _STAMP, _SUBSCRIBE = map(
    script, ("follow", "hold", "invalidate", "leave", "notify", "post", "release", "stamp", "subscribe")
)
_STAMP_AND_HOLD = script("stamp_and_hold")
_FILL_LEASE = milliseconds(FILL_LEASE)

_Claiming = tuple[tuple[bytes, ...], tuple[str, bytes, bytes]]  # the keys and the arguments of `claim` in _claim.lua
_NO_CLAIM: _Claiming = (), ("", b"", b"")


def _start(lua: Script, arguments: int) -> bytes:
    """What comes before the key in a call with one key."""
    return lua((b"",), *[b""] * arguments).partition(b"$0\r\n")[0]


# HGET, packed by hand as it is on every hit's path. The field is "e" and the variant, with which a key starts.
_READ = b"*3\r\n$4\r\nHGET\r\n$%%d\r\n%%b\r\n$%d\r\ne%%.%db\r\n" % (VARIANT + 1, VARIANT)
# Likewise the script that is on every miss's path.
_TEXT, _VARIANT = b"$%d\r\n%b\r\n", b"$%d\r\n%%b\r\n" % VARIANT
_FILL_WITH = _start(_FILL, 4) + _TEXT + _VARIANT + 3 * _TEXT
_decode_names = msgspec.msgpack.Decoder(list[str]).decode


class RedisBackend:
    def __init__(self, engine: Engine, router: Router) -> None:
        self._engine = engine
        self.router = router
        self.keys = keys = Keys(engine.settings.namespace)
        self.id = os.urandom(8).hex().encode()  # this process, as a reader and as the owner of fill leases
        self._lag = milliseconds(engine.settings.replica_lag)
        self._leases = count()
        self._woken_at = b"0"
        self._wrote = -math.inf  # when we last invalidated something
        self._acknowledged_at = ""  # the server that our last acknowledgement went to
        self._told_lately: tuple[bytes, ...] = ()  # inboxes
        self._stamp_read = functools.lru_cache(2048)(functools.partial(_stamp_read, keys))
        self._position_read = pack(("HMGET", keys.state, "position", "marks", "marks from"))
        self._floor_read = pack(("HGET", keys.state, "floor"))
        self._marks_starts = [pack(("HMGET", marks)).partition(b"\r\n")[2] for marks in keys.marking[-2:]]
        self._hold, self._close = _HOLD.bound(keys.marking), _CLOSE.bound(keys.marking)
        self._stamp_and_hold = _STAMP_AND_HOLD.bound(keys.marking)
        self._invalidate, self._follow = _INVALIDATE.bound(keys.shared), _FOLLOW.bound(keys.shared)

    @functools.cached_property
    def holder(self) -> bytes:
        """What the directory lists for us: this process, or all that share its host tier."""
        host = self._engine.host
        return self.id if host is None or host.ring is None else host.ring.id

    def is_recovering(self) -> bool:
        return self.router.is_recovering()

    def read(self, keys: Sequence[str], names: Sequence[str]) -> Steps[list[Any]]:
        places, commands = self._entry_reads(keys)
        for name in names:
            place, command = self._stamp_read(name)
            places.append(place)
            commands.append(command)
        return self._send_reads(places, commands)

    def question_about(self, entry: Entry, function: str) -> MarksQuestion:
        names = pack((_INTACT, *entry.names())).partition(b"\r\n")[2]
        return MarksQuestion(function, entry.needs.get(function, b""), len(entry.needs) + 1, names)

    def read_unless_marked(self, key: str, question: MarksQuestion, since: int) -> Steps[tuple[Any, int]]:
        """The position comes before the marks, and the floor after them, so the answer needs no script."""
        (places, commands), home = self._entry_reads((key,)), self.keys.functions
        commands += self._stamp_read(question.function)[1], self._position_read
        commands += self._marks_reads(question, (0, 1)) if question.count <= _FEW_MARKS else ()
        data, stamp, state, *answers = yield from self._send_reads(places + [home] * (len(commands) - 1), commands)
        if stamp != question.stamp or type(state) is not list or None in state or type(data) is not bytes:
            return data, 0
        position, generation, began = map(int, state)
        if position != since:
            if not answers:  # the older generation has only marks from before the newer began
                asked = self._marks_reads(question, (generation % 2,) if since >= began else (0, 1))
                answers = yield from self._send_reads([home] * len(asked), asked)
            *marks, floor = answers
            if type(floor) is not bytes or not all(type(each) is list and each[0] for each in marks):
                return data, 0
            if max(map(int, chain((floor,), *(filter(None, each) for each in marks)))) > since:
                return data, 0
        return data, position

    def claim(self, request: Request, seen: bytes, keep: float) -> Steps[Claim]:
        key, lease, sent = self.keys.of(request.name), b"%b%x" % (self.id, next(self._leases)), self._engine.now()
        since, claim = self._engine.ledger.position, ((key,), (request.variant, lease, seen))
        hold, reply = yield from self._hold_after([request.name], since, request.tags, keep, claim)
        verdict, stamp, lag, found = reply
        if verdict == b"stored":
            return Claim(stamp, stored=found, hold=hold)
        if verdict == b"busy":  # the age is in whole milliseconds, by a clock that may run a little slower than ours
            return Claim(stamp, busy=found[0], hold=hold, busy_since=sent - (max(found[1], 0) + 1) / 950)
        assert hold is not None
        if lag is not None:
            self._note_lag(hold, lag)
        return Claim(stamp, lease if verdict == b"won" else None, None, None, hold, sent + keep)

    def hold(self, names: Sequence[str], since: int, stamped: Sequence[str] = (), keep: float = 0.0) -> Steps[Hold]:
        hold, _ = yield from self._hold_after(names, since, stamped, keep, None)
        assert hold is not None
        return hold

    def fill(self, request: Request, stamp: bytes, data: bytes, keep: float) -> Steps[bool]:
        key = self.keys.of(request.name)
        kept = b"%d" % milliseconds(keep)
        command = _FILL_WITH % (
            len(key),
            key,
            request.variant.encode(),
            len(stamp),
            stamp,
            len(data),
            data,
            len(kept),
            kept,
        )
        ((stored, waiters),) = checked((yield from self.router.send((key,), (command,))))
        if waiters:
            yield from self._notify(waiters, request.key)
        return bool(stored)

    def release(self, request: Request, lease: bytes, *, passed: bool) -> Steps[bool]:
        key = self.keys.of(request.name)
        command = _RELEASE((key,), request.variant, lease, milliseconds(_PASS) if passed else 0)
        if waiters := (yield from self.router.call(key, command)):
            yield from self._notify(waiters, request.key)
        return waiters is not None

    def extend(self, leases: Sequence[tuple[Request, bytes]]) -> Steps[None]:
        keys = [self.keys.of(request.name) for request, _ in leases]
        commands = [
            _EXTEND((k,), request.variant, lease, _FILL_LEASE) for k, (request, lease) in zip(keys, leases, strict=True)
        ]
        replies = yield from self.router.send(keys, commands)
        if keys := [self.keys.outcome(lease) for (_, lease), reply in zip(leases, replies, strict=True) if reply == 0]:
            # NX: the load may have ended meanwhile.
            commands = [pack(("SET", key, _RUNNING, "PX", _FILL_LEASE, "NX")) for key in keys]
            yield from self.router.send(keys * 2, commands + [pack(("PEXPIRE", key, _FILL_LEASE)) for key in keys])

    def hand_over(self, lease: bytes, data: bytes) -> Steps[None]:
        key = self.keys.outcome(lease)
        yield from self.router.call(key, pack(("SET", key, data, "PX", _FILL_LEASE)))

    def progress(self, request: Request, lease: bytes) -> Steps[Progress]:
        key, outcome = self.keys.of(request.name), self.keys.outcome(lease)
        commands = pack(("HGET", key, "l" + request.variant)), pack(("GET", outcome))
        holder, data = checked((yield from self.router.send((key, outcome), commands)))
        if data is not None and data != _RUNNING:
            return Progress(is_running=False, has_ended=True, entry=data)
        if holder is None or not holder.endswith(b" " + lease):
            return Progress(data is not None, has_ended=False)
        has_lapsed = int(holder.partition(b"/")[0]) / 1000 < self._engine.now() + self._engine.reader.clock_offset
        return Progress(not has_lapsed, has_lapsed)

    def is_sharded(self) -> bool:
        return self.router.is_sharded

    def is_opaque(self) -> bool:
        return self.router.is_opaque

    def is_reachable(self, name: str) -> bool:
        if not self.router.is_sharded or name.startswith((INTERNAL, UNSTORED)):
            return True
        node = self.router.owner(self.keys.of(name))
        return node.failure is None or node is self.router.owner(self.keys.state)

    def invalidate(self, names: Sequence[str], token: str, change: str = "", patience: float = 0.0) -> Steps[Ticket]:
        """On one primary, marking, deleting and telling are one script. A Cluster needs each step on its own."""
        stored = [name for name in names if not name.startswith((INTERNAL, UNSTORED))]
        keys, undeleted = tuple(map(self.keys.of, stored)), {}
        deleted: Iterable[tuple[bytes, object]] = ()
        # A replica's lag counts from the commit, which may come at any time while the change is open.
        lag = self._lag and self._lag + milliseconds(OPEN_CHANGE) * bool(change)
        if keys and self.router.is_sharded:
            yield from self.mark(names, change, patience)
            erased = yield from self.router.send(keys, [_ERASE((key,), lag) for key in keys], patience=patience)
            undeleted = {
                name: reply for name, reply in zip(stored, erased, strict=True) if isinstance(reply, RedisError)
            }
            # The change is not opened again: if it has run out since the delete, its close has to find that out.
            deleted, keys, change = zip(keys, erased, strict=True), (), ""
        inboxes, writer = self.writer(names, token)
        command = self._invalidate(inboxes + keys, *writer, lag, change, b"", *names)
        replies = yield from self.router.send((self.keys.state,), (command,), patience=patience)
        if keys and isinstance(replies[0], Refused) and replies[0].code == "CROSSSLOT":
            # The router has just learnt that there are shards.
            return (yield from self.invalidate(names, token, change, patience))
        ticket = ticket_of(*checked(replies)[0])
        ticket.undeleted = undeleted
        if self.router.is_opaque:
            self.router.deletes.note(ticket.epoch, deleted)
        return ticket

    def mark(self, names: Sequence[str], change: str, patience: float) -> Steps[None]:
        """Whoever takes a stamp that is made after the delete will then find the mark."""
        command = self._invalidate((), b"", b"", b"", b"", 0, 0, change, b"mark", *names)
        checked((yield from self.router.send((self.keys.state,), (command,), patience=patience)))

    def writer(self, names: Sequence[str], token: str) -> tuple[tuple[bytes, ...], tuple[bytes | str | int, ...]]:
        """The keys that follow the home keys in a script that calls `tell`, and its first arguments.

        The keys are the inboxes that it is likeliest to need, each of which spares a `post`.
        """
        self._wrote = self._engine.now()
        inboxes = (self.keys.inbox + self.holder, *self._told_lately)
        is_shown = not names[0].startswith((NOTICE, UNSTORED))  # operators see neither messages nor names of copies
        return inboxes, (self.id, self.holder, token, int(is_shown), len(inboxes))

    def post(self, holders: Sequence[bytes], patience: float) -> Steps[None]:
        inboxes = tuple(self.keys.inbox + holder for holder in holders)
        self._told_lately = tuple(dict.fromkeys(inboxes + self._told_lately))[:_LIKELY_HOLDERS]
        commands = [
            _POST(self.keys.shared + inboxes[i : i + _AT_ONCE], *holders[i : i + _AT_ONCE])
            for i in range(0, len(holders), _AT_ONCE)
        ]
        yield from self.router.send([self.keys.state] * len(commands), commands, patience=patience)

    def close_change(self, names: Sequence[str], change: str) -> Steps[Ticket | None]:
        command = self._close((), change, *names)
        replies = yield from self.router.send((self.keys.state,), (command,))
        epoch, position, broadcast, is_covered, hiding = checked(replies)[0]
        return (
            Ticket(epoch, int(position), broadcast=(int(broadcast), 0), hiding=_prefixes(hiding))
            if is_covered
            else None
        )

    def changing(self) -> Steps[list[str]]:
        fields = yield from self.router.call(self.keys.state, pack(("HKEYS", self.keys.state)))
        return [field[2:].decode(errors="replace") for field in fields if field.startswith(b"o:")]

    def function_with(self, stamp: bytes) -> Steps[str]:
        """The name of the function that has this stamp, or ""."""
        flat = yield from self.router.call(self.keys.functions, pack(("HGETALL", self.keys.functions)))
        return INTERNAL + flat[flat.index(stamp) - 1][2:].decode(errors="replace") if stamp in flat else ""

    def subscribe(self, prefix: str) -> Steps[bytes]:
        """Have all names with this prefix broadcast. Returns the epoch for which that holds."""
        return self.router.call(self.keys.state, _SUBSCRIBE(self.keys.shared, prefix))

    def follow(self, epoch: bytes, broadcast: int, inbox: int, lease: float) -> Steps[News]:
        state, holder = self.keys.state, self.holder if self._engine.reader.holds else b""
        known = self._engine.ledger.position
        command = self._follow(
            (self.keys.inbox + self.holder,), self.id, holder, epoch, broadcast, inbox, milliseconds(lease)
        )
        replies = yield from self.router.send((state,), (command,), shareable=True)
        if isinstance(replies[0], Unreachable) and (node := self.router.owner(state)).ready:
            self.router.take_out(node, replies[0])
        if checked(replies)[0][0] == epoch == self._engine.reader.epoch and int(replies[0][1]) < known:
            # Redis has lost writes, though no connection has ended: a proxy has moved us to a replica that lagged.
            yield from self.router.call(state, pack(("HDEL", state, "epoch")))
            return (yield from self.follow(epoch, broadcast, inbox, lease))
        epoch, position, time, is_mixed, switches, broadcast, for_all, inbox, for_us = replies[0]
        news = epoch, time / 1e6, int(position), bool(is_mixed), switches or b""
        refusal = ""
        if is_mixed and not self._engine.reader.is_suspended:
            refusal = yield from reason_for_suspension(self.router, self.keys, time / 1e6)
        return News(*news, broadcast, notices(for_all), inbox, notices(for_us), refusal)

    def listen(
        self, broadcast: int, inbox: int, replies: Sequence[tuple[bytes, bytes]] | None, pause: float
    ) -> Steps[Mail]:
        keys, commands = self.keys, []
        if replies is not None:
            by_writer: dict[bytes, bytes] = {}
            for reply_to, kind in replies:
                wake = keys.wake + reply_to[:16]
                by_writer[wake] = by_writer.get(wake, b"") + b"%b%b%b " % (reply_to[16:], self.id, kind)
            commands.append(_ACKNOWLEDGE((keys.holders, *by_writer), self.id, self.holder, inbox, *by_writer.values()))
            if (server := self.router.owner(keys.state).identity) != self._acknowledged_at:
                # A new server may lack the script, which we would learn only once the XREAD behind it has ended.
                yield from self.router.send((keys.state,), (commands.pop(),))
                self._acknowledged_at = server
        streams = (keys.broadcast, keys.inbox + self.holder, keys.wake + self.id)
        # Before its first renewal a process has no place in its inbox, where a host may have old notices.
        positions = broadcast, inbox or milliseconds(self._engine.now() + self._engine.reader.clock_offset) * 1000
        wait = ("XREAD", "COUNT", "1000", "BLOCK", milliseconds(pause or _LISTEN), "STREAMS")
        first = 1 if pause else 0
        commands.append(pack((*wait, *streams[first:], *positions[first:], self._woken_at)))
        answers = yield from self.router.send([keys.state] * len(commands), commands, blocks=_LISTEN + 0.1)
        if isinstance(answers[-1], Unreachable) and (node := self.router.owner(keys.state)).ready:
            self.router.take_out(node, answers[-1])
        found = dict(checked(answers[-1:])[0] or ())
        acknowledgements, fills = [], []
        for self._woken_at, (kind, text, *_) in found.get(streams[2], ()):
            if kind == b"a":
                acknowledgements += text.decode(errors="replace").split()
            else:
                fills.append(text.decode(errors="replace"))
        return Mail(notices(found.get(streams[0], ())), notices(found.get(streams[1], ())), acknowledgements, fills)

    def inbox_up_to(self, position: int) -> Steps[list[Notice]]:
        inbox = self.keys.inbox + self.holder
        return notices((yield from self.router.call(inbox, pack(("XREVRANGE", inbox, position, "-", "COUNT", 500)))))

    def leave(self) -> Steps[None]:
        keys = self.keys
        yield from self.router.call(keys.state, _LEAVE((keys.holders, keys.inbox + self.holder), self.id, self.holder))

    def _entry_reads(self, keys: Sequence[str]) -> tuple[list[bytes], list[bytes]]:
        prefix, places, commands = self.keys.names, [], []
        for key in map(str.encode, keys):
            places.append(place := prefix + key[VARIANT:].translate(NO_BRACES))
            commands.append(_READ % (len(place), place, key))
        return places, commands

    def _marks_reads(self, question: MarksQuestion, generations: Sequence[int]) -> list[bytes]:
        """The last reads the floor."""
        starts = [self._marks_starts[each] for each in generations]
        return [*(b"*%d\r\n%b%b" % (question.count + 3, start, question.packed) for start in starts), self._floor_read]

    def _send_reads(self, places: list[bytes], commands: list[bytes]) -> Steps[list[Any]]:
        router = self.router
        # Where failovers are hidden, the hold that follows each read is counted.
        if router.tally is not None and not router.is_opaque and self._engine.now() < self._wrote + CHECKED_AFTER:
            return self._send_counted(places, commands)
        return router.send(places, commands, shareable=True, in_order=True)

    def _send_counted(self, places: list[bytes], commands: list[bytes]) -> Steps[list[Any]]:
        """A last command to the home slot brings the tally, so a writer never reads what it has lately deleted."""
        state = self.keys.state
        replies = yield from self.router.send([*places, state], [*commands, pack(("EXISTS", state))], shareable=True)
        return replies[:-1]

    def _hold_after(
        self, names: Sequence[str], since: int, stamped: Sequence[str], keep: float, claim: _Claiming | None
    ) -> Steps[tuple[Hold | None, Any]]:
        """Send the claim and take the stamps, and then hold. Returns the hold, and the claim's reply.

        The directory must be asked after the stamps are taken, or a change could open in between and go unnoticed. On
        one primary a script does both. With shards the hold follows in a second round trip, unless the claim shows that
        we are not going to load.
        """
        router, sent, random = self.router, self._engine.now(), os.urandom(8) if stamped or claim else b""
        functions: dict[str, None] = {}
        tags: dict[str, bytes] = {}
        for name in stamped:
            if name.startswith(INTERNAL):
                functions[name] = None
            else:
                tags[name] = self.keys.of(name)
        held = list(dict.fromkeys((*functions, *tags, *names)))
        kept = b"%d" % max(milliseconds(keep), 1) if tags else b""
        is_together = bool(tags or claim) and not router.is_sharded
        taken: Iterable[tuple[str, Any]] = ()
        answer = None
        if (tags or claim) and not is_together:
            taken, answer = yield from self._stamp_on_shards(tags, random, kept, claim)
            if answer is not None and answer[0] in (b"stored", b"busy"):
                return None, answer

        holder = self.holder if self._engine.reader.is_listed else b""
        commands, size = [], _STAMPS_AT_ONCE if is_together and tags else _AT_ONCE
        for start in range(0, len(held), size):
            some = held[start : start + size]
            asked = holder, b"%d" % since, random, b"%d" % (len(functions) - start), *some
            if is_together:
                keys = tuple(filter(None, map(tags.get, some))) if tags else ()
                key, arguments = claim if claim and not start else _NO_CLAIM
                commands.append(self._stamp_and_hold(keys + key, kept, *arguments, *asked))
            else:
                commands.append(self._hold((), *asked))
        places = [self.keys.state] * len(commands)
        replies = yield from router.send(places, commands, shareable=not is_together, in_order=True)
        if is_together and router.is_sharded:  # which these commands have only just shown
            return (yield from self._hold_after(names, since, stamped, keep, claim))

        hold = self._hold_from(checked(replies), held, size, sent + HOLD if holder else 0.0)
        for name, (stamp, lag) in taken:
            hold.stamps[name] = stamp
            if lag is not None:
                self._note_lag(hold, lag)
        return hold, answer or replies[0][-1]

    def _hold_from(self, replies: list[Any], held: Sequence[str], size: int, until: float) -> Hold:
        """Each reply is about `size` of the names."""
        hold, start = Hold(replies[0][0], int(replies[0][1]), until), 0
        for epoch, _, floor, broadcast, marked, stamps, lag, _ in replies:
            hold.floor = max(hold.floor, int(floor) if epoch == hold.epoch else _NEVER)
            hold.broadcast = int(broadcast)
            for number, mark in marked or ():
                name = held[start + number - 1]
                hold.marks[name] = math.inf if mark < 0 else max(mark, hold.marks.get(name, 0))
            for number, stamp in enumerate(stamps, start):
                hold.stamps[held[number]] = stamp
            if lag is not None:
                self._note_lag(hold, lag)
            start += size
        return hold

    def _stamp_on_shards(
        self, tags: dict[str, bytes], random: bytes, kept: bytes, claim: _Claiming | None
    ) -> Steps[tuple[Iterable[tuple[str, Any]], Any]]:
        """Returns each tag with its stamp and lag, and the claim's reply."""
        keys = list(tags.values())
        commands = [_STAMP((key,), random, kept) for key in keys]
        if claim is not None:
            keys += claim[0]
            commands.append(_CLAIM(claim[0], random, *claim[1]))
        replies = checked((yield from self.router.send(keys, commands)))
        answer = None if claim is None else replies.pop()
        return zip(tags, replies, strict=True), answer

    def _note_lag(self, hold: Hold, milliseconds_left: int) -> None:
        hold.lag_ends = max(hold.lag_ends, self._engine.now() + milliseconds_left / 1000)

    def _notify(self, waiters: bytes, key: str) -> Steps[None]:
        """If this fails, they find out by polling."""
        streams = tuple(self.keys.wake + waiter for waiter in waiters.split())
        yield from self.router.send(streams[:1], [_NOTIFY(streams, key)])


def ticket_of(
    epoch: bytes,
    position: bytes,
    unsettled: int,
    inbox: int,
    in_inbox: int,
    broadcast: int,
    in_broadcast: int,
    awaited: list[Any],
    hiding: bytes | None,
    to_post: list[bytes],
) -> Ticket:
    leases = {awaited[i].decode(): awaited[i + 1] / 1000 for i in range(0, len(awaited), 2)}
    ours = (inbox, in_inbox), (broadcast, in_broadcast)
    return Ticket(epoch, int(position), unsettled / 1000, *ours, leases, _prefixes(hiding), to_post)


def _prefixes(hiding: bytes | None) -> Sequence[str]:
    return hiding.decode().split(HIDING)[1:] if hiding else ()


def _stamp_read(keys: Keys, name: str) -> tuple[bytes, bytes]:
    key, field = keys.stamp(name)
    return key, pack((b"HGET", key, field))


def notices(entries: Sequence[Any]) -> list[Notice]:
    """Read the entries of an inbox or of the broadcast."""
    result = []
    for entry_id, fields in entries:
        position = int(entry_id.partition(b"-")[0])
        try:
            result.append(Notice(position, names_in(fields), fields[1], int(fields[3]), int(fields[5])))
        except (ValueError, IndexError):
            result.append(Notice(position, ()))
    return result


def names_in(fields: Sequence[bytes]) -> list[str]:
    """Those of a stream's entry, or none if it cannot be read."""
    try:
        return _decode_names(fields[-1])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
