"""The monitor's socket for `hangless status`. It changes nothing, and gives no secret away."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from msgspec import Struct

from hangless.monitor import _protocol as protocol
from hangless.monitor.net._clocks import Offset
from hangless.monitor.net._packing import Packed
from hangless.monitor.status._local import LocalStatus
from hangless.system import _unix_socket as unix_socket
from hangless.system._addresses import local_address


class StatusRequest(protocol.Message, frozen=True, tag="Visit"):
    """The answers are `Heard` at once, then `StatusReply`."""

    stacks: bool = False


class Part(Struct, frozen=True):
    """One host. Its snapshots stay packed, as opening those of a large job would hold the monitor up."""

    packed: Packed | None
    """None if it did not answer."""
    offset: Offset = Offset(0.0, 0.0)
    """From its clock to that of the sight."""
    host: str = ""
    ranks: tuple[int, ...] = ()
    has_finished: bool = False


class StatusReply(protocol.Message, frozen=True, tag="Sight"):
    now: float
    parts: tuple[Part, ...]


class OtherHosts(Protocol):
    def begin(self, visit: str, *, stacks: bool) -> None: ...
    def are_ready(self) -> bool: ...
    def read(self) -> None: ...
    def parts(self) -> list[Part] | None: ...


def status_address(job: str) -> str:
    """Not made from the job's secret, which a visitor lacks. Each end still checks the other's user."""
    return local_address(job, "status")


class StatusServer:
    """All who have asked by the time a visit begins share it, so that many cost no more than one."""

    def __init__(self, job: str, glimpse: LocalStatus, selector: selectors.BaseSelector) -> None:
        self._glimpse, self._selector = glimpse, selector
        self._queue: dict[socket.socket, StatusRequest] = {}
        self._served: list[socket.socket] = []
        self._visit, self._stacks = "", False
        self._own: Part | None = None
        with contextlib.suppress(OSError):  # Visitors then read the ledgers themselves.
            listener = unix_socket.listen(status_address(job))
            self._on_readable(listener, partial(self._accept, listener))

    def _on_readable(self, source: socket.socket, action: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _accept(self, listener: socket.socket) -> None:
        if connection := unix_socket.accept(listener):
            self._on_readable(connection, partial(self._read, connection))

    def _read(self, connection: socket.socket) -> None:
        try:
            while received := unix_socket.receive(connection, StatusRequest):
                self._queue[connection], fds = received
                for fd in fds:
                    os.close(fd)
                unix_socket.send(connection, protocol.Ack())
        except EOFError:
            self._queue.pop(connection, None)
            self._selector.unregister(connection)
            connection.close()

    def poll(self, others: OtherHosts | None) -> None:
        """Stacks come first. Then all hosts are read at once, so that their histories overlap."""
        if not self._visit:
            if not self._queue:
                return
            self._visit, self._stacks = os.urandom(8).hex(), any(v.stacks for v in self._queue.values())
            self._served, self._queue = list(self._queue), {}
            if others:
                others.begin(self._visit, stacks=self._stacks)
        if self._own is None:
            is_ready = not self._stacks or self._glimpse.has_stacks(self._visit)
            if (others and not others.are_ready()) or not is_ready:
                return
            if others:
                others.read()
            self._own = Part(self._glimpse.read(with_stacks=self._stacks))
        if (parts := others.parts() if others else []) is not None:
            sight = StatusReply(time.monotonic(), (self._own, *parts))
            for connection in self._served:
                unix_socket.send(connection, sight)
            self._visit, self._served, self._own = "", [], None
