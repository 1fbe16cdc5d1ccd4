"""Blocking connections to Redis."""

from __future__ import annotations

import contextlib
import queue
import socket
import struct
import sys
from typing import Any

from seawall.core.errors import Unreachable
from seawall.runtime.nodes import NOT_YET, Node, keep_alive, new_parser

MOST_CONNECTIONS = 64  # per node; a connection is held for one round trip only


class Connection:
    def __init__(self, node: Node) -> None:
        self.era = node.era
        self._parser = new_parser()
        self._timeout = 0.0
        if isinstance(node.address, str):
            self.socket = socket.socket(socket.AF_UNIX)
        else:
            self.socket = socket.create_connection(node.address, node.timeout)
        try:
            self.socket.settimeout(node.timeout)
            if isinstance(node.address, str):
                self.socket.connect(node.address)
            else:
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(self.socket)
                if (tls := node.endpoint.tls_context) is not None:
                    self.socket = tls.wrap_socket(self.socket, server_hostname=node.address[0])
            greeting, count = node.greeting()
            if count:
                self.send(greeting, node.timeout)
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
    def __init__(self, node: Node) -> None:
        self._node = node
        self._idle: list[Connection] = []
        self._open: set[Connection] = set()
        self._closed = False
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(MOST_CONNECTIONS):
            self._permits.put(None)

    def take(self) -> Connection:
        try:
            self._permits.get(True, self._node.timeout)
        except queue.Empty:
            raise TimeoutError from None
        try:
            while True:
                try:
                    connection = self._idle.pop()
                except IndexError:
                    break
                if connection.era == self._node.era:
                    return connection
                self._discard(connection)
            if self._closed:
                raise Unreachable("the cache is closed")
            connection = Connection(self._node)
        except BaseException:
            self._permits.put(None)
            raise
        self._open.add(connection)
        return connection

    def give(self, connection: Connection, *, reusable: bool) -> None:
        if reusable:
            self._idle.append(connection)
        else:
            self._discard(connection)
        self._permits.put(None)
        if self._closed:
            self.close()

    def interrupt(self) -> None:
        """Wake the threads that wait for a reply."""
        for connection in self._open.copy().difference(self._idle):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    def disown(self) -> None:
        """In a forked child: let go of the sockets, which stay open for the parent."""
        for connection in self._open.copy():
            self._discard(connection)

    def _discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.socket.close()
