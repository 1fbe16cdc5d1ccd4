"""Telling every process of a namespace something: a passing message, or the operators' switches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from seawall._base.steps import Steps
from seawall._core.invalidation import Receipt
from seawall._keys.names import NOTICE
from seawall._redis.nodes import pack
from seawall._redis.scripts import Script
from seawall.ext.process import Process, runtime_of

_SWITCH = Script(Path(__file__).parent / "lua" / "switch.lua")


class Channel:
    """Messages that reach the running processes as an invalidation does. No topic may be the start of another."""

    def __init__(self, process: Process, topic: str) -> None:
        self._process = process
        self._prefix = NOTICE + topic

    def name(self, text: str) -> str:
        """The name whose invalidation sends this message, for one that has to travel with other names."""
        return self._prefix + text

    def send(self, text: str, *, wait: bool) -> Steps[Receipt]:
        """With `wait`, it returns once the listeners have had it, in all processes that hold values."""
        return self._process.invalidate([self.name(text)], wait=wait)

    def listen(self, listener: Callable[[str], object], *, may_pause: bool = False) -> None:
        """It is called under the cache's lock, so it must not block. `may_pause` is as in `Process.on_applied`."""

        def on_applied(names: Sequence[str]) -> None:
            for name in names:
                if name.startswith(self._prefix):
                    listener(name.removeprefix(self._prefix))

        self._process.on_applied(on_applied, may_pause=may_pause)


class StoredSwitches:
    """One document for the namespace, which a process has read before it answers a call. It is empty at first."""

    def __init__(self, process: Process) -> None:
        runtime = runtime_of(process)
        self._redis, self._reader = runtime.redis, runtime.engine.reader
        self._in_memory = b""

    def read(self) -> Steps[bytes]:
        if (redis := self._redis) is None:
            return self._in_memory
        return (yield from redis.router.call(redis.keys.common, pack(("HGET", redis.keys.common, "switches")))) or b""

    def swap(self, old: bytes, new: bytes) -> Steps[bool]:
        """False if another process has replaced `old` first."""
        if (redis := self._redis) is not None:
            return bool((yield from redis.router.call(redis.keys.common, _SWITCH((redis.keys.common,), old, new))))
        if old == self._in_memory:
            self._in_memory = new
        return self._in_memory is new

    def on_read(self, listener: Callable[[bytes], None]) -> None:
        """Give it the document whenever the process hears from Redis. It is called under the cache's lock."""
        if self._redis is not None:
            self._reader.on_switches(listener)

    def refresh(self) -> Steps[None]:
        """Hear from Redis now, as a call would. A fault of Redis is left for the next call to report."""
        yield from self._reader.renew()
