"""How a group's ranks on one host come to share memory: the first waits for all, and then hands it out.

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
    """The first rank's answer to each of the others. The memory's descriptor comes with it."""

    peers: tuple[Peer, ...]


class Meeting:
    """One rank's side of that exchange. It never blocks, apart from `pause`."""

    def __init__(self, address: str, me: Peer, size: int, *, hosting: bool) -> None:
        self._address = address
        self._me = me
        self._size = size
        self._listener = unix_socket.listen(address) if hosting else None
        self._connections: dict[socket.socket, Peer | None] = {}
        """Each with the rank at its other end, once that has introduced itself."""

    def poll(self) -> tuple[int, tuple[Peer, ...]] | None:
        """The descriptor of the group's memory and the members, once all are here."""
        return self._gather_members(self._listener) if self._listener else self._join()

    def pause(self, seconds: float) -> None:
        """Sleeps, unless a message or a connection comes first."""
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
            received = self._read(connection, Peer)
            if received and isinstance(received[0], Peer):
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
            received = self._read(connection, _Members)
            if received and isinstance(received[0], _Members):
                if not received[1]:  # The kernel drops a descriptor for which there is no room.
                    raise OSError(
                        f"hangless: process {os.getpid()} has no file descriptor left for a group. "
                        "Raise ulimit -n, or destroy the groups that are no longer used."
                    )
                return received[1][0], received[0].peers
        return None
