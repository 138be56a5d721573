"""A loopback TCP proxy that breaks on command."""

import random
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

LOOPBACK = "127.0.0.1"
READ_BYTES = 256 * 1024
SLOW_READ_BYTES = 4 * 1024
_COMMIT = b"COMMIT\0"  # as a PostgreSQL client sends it


@dataclass(eq=False)
class _Connection:
    client: socket.socket
    server: socket.socket
    losing_reply: threading.Event | None = None

    def cut(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Passes each connection to any of `upstreams` that accepts it, as a load balancer does."""

    def __init__(self, *upstreams: str) -> None:
        self.upstreams = list(upstreams)
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        self.address = f"{LOOPBACK}:{self.port}"
        self._connections: set[_Connection] = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._commit_to_lose: list[threading.Event] = []
        self.bits_per_s = 0  # each way, for all connections together; 0: no limit
        self.ended = 0  # connections
        self._upward, self._downward = threading.Lock(), threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.upstreams = []
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self) -> int:
        """Ends the open connections, and returns how many there were."""
        connections = list(self._connections)
        for connection in connections:
            connection.cut()
        return len(connections)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """As if the server had gone."""
        upstreams, self.upstreams = self.upstreams, []
        self.cut()
        try:
            yield
        finally:
            self.upstreams = upstreams

    @contextmanager
    def silent(self) -> Iterator[None]:
        """As if packets were dropped: nothing arrives, not even a close, until it is resent."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def lose_commit_reply(self, timeout_s: float) -> bool:
        """Passes on the next COMMIT and ends its connection in place of the answer."""
        lost = threading.Event()
        self._commit_to_lose[:] = [lost]
        happened = lost.wait(timeout_s)
        self._commit_to_lose.clear()
        return happened

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client:
            self._flowing.wait()
            if (server := self._dial()) is None:
                return
            with server:
                connection = _Connection(client, server)
                self._connections.add(connection)
                replies = threading.Thread(
                    target=self._pump, args=(connection, server, client), daemon=True
                )
                replies.start()
                self._pump(connection, client, server)
                replies.join()
                self._connections.discard(connection)
                self.ended += 1

    def _dial(self) -> socket.socket | None:
        upstreams = self.upstreams
        for upstream in random.sample(upstreams, len(upstreams)):
            with suppress(OSError):
                return socket.create_connection((LOOPBACK, int(upstream.rpartition(":")[2])))
        return None

    def _pump(self, connection: _Connection, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(SLOW_READ_BYTES if self.bits_per_s else READ_BYTES):
                self._flowing.wait()
                if rate := self.bits_per_s:
                    with self._upward if source is connection.client else self._downward:
                        time.sleep(8 * len(data) / rate)
                if source is connection.server and connection.losing_reply:
                    connection.losing_reply.set()
                    break
                if source is connection.client and self._commit_to_lose and _COMMIT in data:
                    with suppress(IndexError):  # Another connection was quicker.
                        connection.losing_reply = self._commit_to_lose.pop()
                sink.sendall(data)
        self._flowing.wait()
        connection.cut()
