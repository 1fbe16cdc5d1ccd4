"""The driver that carries steps out by blocking the calling thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from seawall._base.interruptions import raise_if_interruption
from seawall._base.log import log
from seawall._base.steps import Run, Send, Spawn, Steps, Wait
from seawall._core.scope import current, leave
from seawall._redis.nodes import Closed, Node
from seawall._redis.sockets import Connection, Pool
from seawall._runtime.forks import ALIVE
from seawall.errors import Unreachable

T = TypeVar("T")


class _Parcel:
    __slots__ = ("commands", "count", "replies")

    def __init__(self, commands: bytes, count: int) -> None:
        self.commands = commands
        self.count = count
        self.replies: list[Any] | None = None


class BlockingDriver:
    def __init__(self, now: Callable[[], float], gate: Any, after_job: Callable[[], object] = tuple) -> None:
        self._now = now
        self._after_job = after_job  # lets frameworks give back the connections that they opened for a job's thread
        self._gate = gate
        self._pools: dict[Node, Pool] = {}
        self._lanes: dict[tuple[Node, float], tuple[Any, deque[_Parcel]]] = {}
        self._warned = False

    def run(self, job: Steps[T]) -> T:
        outcome: Any = None
        error: BaseException | None = None
        thrown = None
        try:
            while True:
                if error is None:
                    step = job.send(outcome)
                else:
                    thrown, error = error, None
                    step = job.throw(thrown)
                try:
                    if type(step) is Send:
                        outcome = self._send(step)
                    elif type(step) is Run:
                        token = current.set(step.scope or current.get())
                        try:
                            outcome = step.function(*step.arguments)
                        finally:
                            leave(token)
                    elif type(step) is Wait:
                        self._wait(step)
                    elif type(step) is Spawn:
                        self.spawn(self._cleaned_up(step.job), "job", step.context)
                except BaseException as raised:
                    error = raised
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        except BaseException as failure:
            job.close()  # in case it was this loop that was interrupted
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            if isinstance(thrown, StopIteration) and type(failure) is RuntimeError and failure.__cause__ is thrown:
                raise thrown from None
            raise
        finally:
            thrown = None  # or the traceback and this frame would keep each other alive

    def spawn(self, job: Steps[Any], role: str, context: contextvars.Context | None = None) -> threading.Thread:
        thread = threading.Thread(
            target=(context or contextvars.Context()).run, args=(self.run, job), name=f"seawall-{role}", daemon=True
        )
        thread.start()
        return thread

    def interrupt(self) -> None:
        for pool in list(self._pools.values()):
            pool.interrupt()

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()

    def disown(self) -> None:
        for pool in list(self._pools.values()):
            pool.disown()

    def _cleaned_up(self, job: Steps[Any]) -> Steps[None]:
        try:
            yield from job
        finally:
            self._after_job()

    def _check_for_loop(self) -> None:
        if asyncio._get_running_loop() is not None and not self._warned:
            self._warned = True
            ours = os.path.dirname(os.path.dirname(__file__))
            stack = traceback.extract_stack()
            frames = [frame for frame in stack if not frame.filename.startswith((ours, "<seawall"))] or stack
            log.warning(
                "A blocking call of Seawall, at %s:%s, holds up an event loop while it waits for Redis. In async code, "
                "cache an `async def`, and await the methods that start with an a, such as ainvalidate.",
                frames[-1].filename,
                frames[-1].lineno,
            )

    def _send(self, step: Send) -> list[list[Any]]:
        self._check_for_loop()
        if len(step.parts) == 1:
            node, commands, count = step.parts[0]
            if step.combinable and self._gate[ALIVE]:
                return [self._send_combined(node, _Parcel(commands, count), step)]
            return [self._finish(node, self._begin(node, commands, step), count)]
        # Send to every node before reading from any, so that they all work at once.
        begun = []
        try:
            for node, commands, count in step.parts:
                begun.append((node, self._begin(node, commands, step), count))
            started = self._now()
            outcome = []
            while begun:
                node, connection, count = begun.pop(0)
                if isinstance(connection, Connection) and (waited := self._now() - started) > 0.1:
                    with contextlib.suppress(OSError):  # `receive` will report it
                        connection.set_timeout(max(_timeout(node, step) - waited, 0.05))  # they must not add up
                outcome.append(self._finish(node, connection, count))
            return outcome
        finally:
            for node, connection, _ in begun:
                if isinstance(connection, Connection):
                    node.pool.give(connection, reusable=False)

    def _send_combined(self, node: Node, own: _Parcel, step: Send) -> list[Any]:
        """Threads take turns, and each sends the commands of all that are waiting (flat combining)."""
        key = node, step.patience
        turn, waiting = self._lanes.get(key) or self._lanes.setdefault(key, (threading.RLock(), deque()))
        waiting.append(own)
        with turn:
            if own.replies is None:
                parcels = [waiting.popleft() for _ in range(len(waiting))]
                if own not in parcels:  # the thread that took it was interrupted
                    parcels.append(own)
                connection = self._begin(node, b"".join([parcel.commands for parcel in parcels]), step)
                replies = self._finish(node, connection, sum([parcel.count for parcel in parcels]))
                for parcel in parcels:
                    parcel.replies, replies = replies[: parcel.count], replies[parcel.count :]
        return own.replies  # type: ignore[return-value]

    def _begin(self, node: Node, commands: bytes, step: Send) -> Connection | Unreachable:
        if not self._gate[ALIVE]:
            return Closed("the cache is closed")
        if node.pool is None:
            node.pool = self._pools.setdefault(node, Pool(node))
        try:
            connection: Connection = node.pool.take(step.patience or node.timeout)
        except OSError as error:
            return _failure(node, error, sent=False)
        try:
            connection.send(commands, _timeout(node, step))
        except BaseException as error:
            node.pool.give(connection, reusable=False)
            if not isinstance(error, OSError):
                raise
            return _failure(node, error, sent=True)
        return connection

    def _finish(self, node: Node, connection: Connection | Unreachable, count: int) -> list[Any]:
        if not isinstance(connection, Connection):
            return [connection] * count
        replies = None
        try:
            replies = connection.receive(count)
        except OSError as error:
            return [_failure(node, error, sent=True)] * count
        finally:
            # After any interruption a reply may still be on its way, and must not reach the next caller.
            node.pool.give(connection, reusable=replies is not None)
        return replies

    def _wait(self, step: Wait) -> None:
        lock = threading.Lock()
        lock.acquire()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # woken twice
                lock.release()

        for signal in step.signals:
            signal.wakers.add(wake)
        try:
            while not any(signal.fired for signal in step.signals) and (left := step.until - self._now()) > 0:
                lock.acquire(timeout=min(left, 3600))
        finally:
            for signal in step.signals:
                signal.wakers.discard(wake)


def _timeout(node: Node, step: Send) -> float:
    return step.patience or node.timeout + step.blocks


def _failure(node: Node, error: OSError, *, sent: bool) -> Unreachable:
    raise_if_interruption(error)  # a signal handler's TimeoutError is an OSError too
    return node.failed(error, sent=sent)
