"""Keeps the ranks that are leaving until another host knows how they left.

A rank's end may be the end of its monitor too: the rank may be the first process of a container, or a
scheduler may kill what is left of its step. So a rank that leaves closes only its half of the connection,
and waits for `PassedOn`.
"""

from __future__ import annotations

import socket
from collections import deque

from hangless.monitor._protocol import PassedOn
from hangless.system import _unix_socket as unix_socket


class Leavers:
    """The connections of the ranks that wait. Each gets a number, which a `Receipt` refers to."""

    def __init__(self) -> None:
        self.count = 0
        """The number of the last rank that has left."""
        self._waiting: deque[tuple[int, socket.socket]] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, connection: socket.socket) -> None:
        self.count += 1
        self._waiting.append((self.count, connection))

    def release(self, up_to: int) -> None:
        """Lets the ranks go that have this number or a lower one."""
        while self._waiting and self._waiting[0][0] <= up_to:
            _, connection = self._waiting.popleft()
            with connection:
                unix_socket.send(connection, PassedOn())
