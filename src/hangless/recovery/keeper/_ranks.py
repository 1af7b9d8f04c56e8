"""The keeper's side of the conversation with its own ranks. One thread reads all their messages."""

from __future__ import annotations

import contextlib
import secrets
import selectors
import socket
from collections.abc import Callable

from hangless.recovery._messages import FromRank, keeper_address
from hangless.system import _unix_socket as unix_socket
from hangless.system._threads import start_thread

# After this, `close` leaves the thread behind. It may be stuck on a network disk.
_JOIN_TIMEOUT = 5.0


class RankServer:
    """Accepts the ranks' connections, and hands each message to a function."""

    def __init__(self, handle: Callable[[socket.socket, FromRank], None]) -> None:
        self.secret = secrets.token_hex(16)
        """Names the socket. It is new for each attempt, so that no rank of an earlier one is heard."""
        self._handle = handle
        self._listener = unix_socket.listen(keeper_address(self.secret))
        self._connections: list[socket.socket] = []
        self._wake_reader, self._wake_writer = socket.socketpair()
        self.hang_ups, self._hang_up_writer = socket.socketpair()
        """Gets a byte whenever a rank hangs up, as it does on leaving its loop. Each rank does so once."""
        self._hang_up_writer.setblocking(False)
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._thread = start_thread("keeper", self._serve)

    def _serve(self) -> None:
        try:
            while self._wake_reader not in (ready := [key.fileobj for key, _ in self._selector.select()]):
                if self._listener in ready and (accepted := unix_socket.accept(self._listener)):
                    self._connections.append(accepted)
                    self._selector.register(accepted, selectors.EVENT_READ)
                for connection in self._connections:
                    if connection in ready:
                        self._read(connection)
            for connection in self._connections:  # A rank that has just died may have left a snapshot.
                self._read(connection)
        finally:
            # A process that was forked from this one may hold the sockets open too.
            for each in (self._listener, *self._connections):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def _read(self, connection: socket.socket) -> None:
        try:
            while received := unix_socket.receive(connection, FromRank):
                self._handle(connection, received[0])
        except EOFError:
            with contextlib.suppress(KeyError):
                self._selector.unregister(connection)  # It stays open, since another thread may be sending.
            with contextlib.suppress(BlockingIOError):
                self._hang_up_writer.send(b"!")

    def stop(self) -> None:
        """Handles what has been sent so far, and then hangs up on the ranks."""
        self._wake_writer.send(b"!")
        self._thread.join(_JOIN_TIMEOUT)

    def close(self) -> None:
        """Frees the descriptors. It comes after `stop`, once no other thread sends."""
        if not self._thread.is_alive():
            pairs = (self._wake_reader, self._wake_writer, self.hang_ups, self._hang_up_writer)
            for each in (self._listener, *pairs, *self._connections):
                each.close()
