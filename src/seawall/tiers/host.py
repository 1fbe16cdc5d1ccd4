"""The host tier: entries that the workers of one host share, each with the log position at which it was valid.

Every reader judges an entry by its own view of the log, so nothing has to be deleted in time, or at all.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from seawall.core.calls import Call
from seawall.core.engine import Engine, log
from seawall.core.entry import FORMAT, Entry, unpack
from seawall.core.errors import RedisError
from seawall.core.names import VARIANT, digest
from seawall.core.steps import Steps
from seawall.runtime.nodes import pack
from seawall.tiers.history import History
from seawall.tiers.redis import LOG_LENGTH, RedisTier, events
from seawall.tiers.ring import Ring

SMALLEST = 1 << 20
_EVENTS_AT_ONCE = 500


class Host:
    def __init__(self, engine: Engine, redis: RedisTier, size: int) -> None:
        self._engine = engine
        self._redis = redis
        self._size = size
        self._history = History()
        self._recalling = False
        self.wants_recall = False

    @functools.cached_property
    def ring(self) -> Ring | None:
        endpoint = self._redis.router.endpoint
        which = (FORMAT, str(endpoint), endpoint.service, endpoint.login, self._engine.settings.namespace, self._size)
        try:
            return Ring(f"{digest(repr(which), 18)}.ring", self._size)
        except OSError as error:
            log.warning("The host tier is off: %s. Point SEAWALL_HOST_DIR at a folder that it can write to.", error)
            return None

    def get(self, name: str, key: str) -> Entry | None:
        ring, reader, history = self.ring, self._engine.reader, self._history
        # The epoch first and last: the history is of one epoch only.
        epoch = reader.epoch
        if ring is None or (found := ring.get(place := _place(epoch, key))) is None:
            return None
        data, offset = found
        position, now_at = int.from_bytes(data[:8]), reader.position
        entry = unpack(data[8:], reader.clock_offset)
        if entry is None or (position < now_at and history.changed((name, *entry.needs), position)):
            self.wants_recall = position < history.floor and not history.exhausted and not self._recalling
            return None
        if reader.epoch is not epoch:
            return None
        # An entry in use is written again before the ring or the log runs past it.
        if ring.head - offset > ring.capacity * 0.75 or now_at - position > LOG_LENGTH // 4:
            ring.put(place, max(position, now_at).to_bytes(8) + data[8:])
        return entry

    def put(self, call: Call, data: bytes, epoch: bytes, position: int) -> None:
        if self.ring is not None:
            self.ring.put(_place(epoch, call.key), position.to_bytes(8) + data)

    def peek(self, key: str) -> Entry | None:
        """The entry under a call's key, if it is valid, without counting as a use."""
        ring, reader = self.ring, self._engine.reader
        found = ring and ring.get(_place(reader.epoch, key))
        entry = found and unpack(found[0][8:], reader.clock_offset)
        if not found or not entry or self._history.changed((key[VARIANT:], *entry.needs), int.from_bytes(found[0][:8])):
            return None
        return entry

    def record(self, position: int, names: Sequence[str]) -> None:
        self._history.record(position, names)

    def restart(self, position: int) -> None:
        self._history.restart(position)

    def recall(self) -> Steps[None]:
        engine, history, key = self._engine, self._history, self._redis.keys.log
        self.wants_recall, self._recalling = False, True
        try:
            with engine.lock:
                epoch, floor = engine.reader.epoch, history.floor
            command = pack(("XREVRANGE", key, floor, "-", "COUNT", _EVENTS_AT_ONCE))
            # The epoch after the events, to show that they are not from a later log.
            commands = [command, pack(("HGET", self._redis.keys.state, "epoch"))]
            earlier, still = yield from self._redis.router.send([key, key], commands)
            for position, names in [] if isinstance(earlier, RedisError) or still != epoch else events(earlier):
                with engine.lock:
                    if engine.reader.epoch != epoch or not history.record_earlier(position, names):
                        break
            if history.floor == floor and not isinstance(earlier, RedisError):
                history.exhausted = True
        finally:
            self._recalling = False


def _place(epoch: bytes, key: str) -> bytes:
    """An entry's key in the ring. It ends in a byte that UTF-8 never uses, so none is the start of another."""
    return b"%b%b\xff" % (epoch, key.encode())
