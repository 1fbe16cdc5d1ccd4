"""Blocking connections to Redis."""

from __future__ import annotations

import contextlib
import queue
import socket
import struct
import sys
import time
import weakref
from typing import Any

from seawall._redis.nodes import NOT_YET, Node, keep_alive, new_parser
from seawall.errors import Unreachable

MOST_CONNECTIONS = 64  # per node; a connection is held for one round trip only
_POLL = 0.05  # a place can also come free with no `give`


class Connection:
    socket: socket.socket

    def __init__(self, node: Node) -> None:
        self.era = node.era
        self._parser = new_parser()
        self._timeout = 0.0

    def open(self, node: Node, timeout: float) -> None:
        if isinstance(node.address, str):
            self.socket = socket.socket(socket.AF_UNIX)
        else:
            self.socket = socket.create_connection(node.address, timeout)
        try:
            self.socket.settimeout(timeout)
            if isinstance(node.address, str):
                self.socket.connect(node.address)
            else:
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(self.socket)
                if (tls := node.endpoint.tls_context) is not None:
                    self.socket = tls.wrap_socket(self.socket, server_hostname=node.address[0])
            greeting, count = node.greeting()
            if count:
                self.send(greeting, timeout)
                node.check(self.receive(count))
        except BaseException:
            self.socket.close()
            raise

    def send(self, commands: bytes, timeout: float) -> None:
        if timeout != self._timeout:
            self.set_timeout(timeout)
        self.socket.sendall(commands)

    def receive(self, count: int) -> list[Any]:
        parser, replies = self._parser, []
        while True:
            if not (data := self.socket.recv(65536)):
                raise ConnectionResetError("the server closed the connection")
            parser.feed(data)
            while (reply := parser.gets()) is not NOT_YET:
                replies.append(reply)
                if len(replies) == count:
                    return replies

    def set_timeout(self, timeout: float) -> None:
        self._timeout = timeout
        # Python's own timeouts poll before each send and receive, which makes a loopback round trip 40% longer.
        # TLS and gevent sockets have to wait in their own way.
        if sys.platform == "linux" and type(self.socket).__module__ == "socket":
            self.socket.settimeout(None)
            interval = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)
        else:
            self.socket.settimeout(timeout)


class Pool:
    """It counts connections by weak references, so one that an interrupted caller never gives back frees its place."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._idle: list[Connection] = []
        self._open: set[weakref.ref[Connection]] = set()
        self._closed = False
        self._waiting = 0
        self._given_back: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take(self, timeout: float) -> Connection:
        deadline = None
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                if (opened := self._open_one(timeout)) is not None:
                    return opened
                deadline = deadline or time.monotonic() + timeout
                self._wait(deadline)
            else:
                if connection.era == self._node.era:
                    return connection
                self._discard(connection)

    def give(self, connection: Connection, *, reusable: bool) -> None:
        if reusable:
            self._idle.append(connection)
        else:
            self._discard(connection)
        if self._waiting and self._waiting > self._given_back.qsize():
            self._given_back.put(None)
        if self._closed:
            self.close()

    def interrupt(self) -> None:
        """Wake the threads that wait for a reply."""
        for connection in self._connected().difference(self._idle):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    def disown(self) -> None:
        """In a forked child: let go of the sockets, which stay open for the parent."""
        for connection in self._connected():
            self._discard(connection)

    def _open_one(self, timeout: float) -> Connection | None:
        if self._closed:
            raise Unreachable("the cache is closed")
        if len(self._open) >= MOST_CONNECTIONS:
            return None
        connection = Connection(self._node)
        self._open.add(place := weakref.ref(connection, self._open.discard))
        try:
            if len(self._open) > MOST_CONNECTIONS:  # another thread took the last place meanwhile
                return None
            connection.open(self._node, timeout)
        except BaseException:
            self._open.discard(place)
            raise
        return connection

    def _wait(self, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._waiting += 1
        try:
            self._given_back.get(True, min(left, _POLL))
        except queue.Empty:
            pass
        finally:
            self._waiting -= 1

    def _connected(self) -> set[Connection]:
        return {each for place in self._open.copy() if (each := place()) is not None and hasattr(each, "socket")}

    def _discard(self, connection: Connection) -> None:
        self._open.discard(weakref.ref(connection))
        connection.socket.close()
