"""How a group's ranks come by the same memory: its first rank waits for all, then hands it out.

No store is involved, so groups can still be made when the store's host is gone.
"""

from __future__ import annotations

import os
import select
import socket

from hangless import _native
from hangless.monitor._protocol import Message, Peer
from hangless.system import _unix_socket as unix_socket


class _Members(Message, frozen=True, tag="_Roster"):
    peers: tuple[Peer, ...]


class Meeting:
    def __init__(self, address: str, me: Peer, size: int, *, hosting: bool) -> None:
        self._address, self._me, self._size = address, me, size
        self._listener = unix_socket.listen(address) if hosting else None
        self._connections: dict[socket.socket, Peer | None] = {}

    def poll(self) -> tuple[int, tuple[Peer, ...]] | None:
        """The group's memory and its members, once all are here."""
        return self._gather_members(self._listener) if self._listener else self._join()

    def pause(self, seconds: float) -> None:
        sockets = select.poll()
        for source in filter(None, [self._listener, *self._connections]):
            sockets.register(source, select.POLLIN)
        sockets.poll(seconds * 1000)

    def close(self) -> None:
        for source in filter(None, [self._listener, *self._connections]):
            source.close()

    def _read(self, connection: socket.socket, expected: type[Message]) -> tuple[Message, list[int]] | None:
        try:
            return unix_socket.receive(connection, expected)
        except EOFError:  # Why it left is for the diagnosis to say.
            del self._connections[connection]
            connection.close()
            return None

    def _gather_members(self, listener: socket.socket) -> tuple[int, tuple[Peer, ...]] | None:
        while connection := unix_socket.accept(listener):
            self._connections[connection] = None
        for connection in list(self._connections):
            if (received := self._read(connection, Peer)) and isinstance(received[0], Peer):
                self._connections[connection] = received[0]
        peers = (self._me, *filter(None, self._connections.values()))
        if len(peers) < self._size:
            return None
        memory = _native.memfd("hangless")
        for connection in self._connections:
            unix_socket.send(connection, _Members(peers), [memory])
        return memory, peers

    def _join(self) -> tuple[int, tuple[Peer, ...]] | None:
        if not self._connections and (connection := unix_socket.connect(self._address)):
            self._connections[connection] = None
            unix_socket.send(connection, self._me)
        for connection in list(self._connections):
            if (received := self._read(connection, _Members)) and isinstance(received[0], _Members):
                if not received[1]:
                    raise OSError(f"hangless: process {os.getpid()} has no file descriptor left for a group")
                return received[1][0], received[0].peers
        return None
