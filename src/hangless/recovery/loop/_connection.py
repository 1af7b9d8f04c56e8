"""A rank's connection to its keeper, and the memory that it gets from there."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time

from hangless.recovery._messages import (
    FromKeeper,
    FromRank,
    Hello,
    Plan,
    Progress,
    Refused,
    Reserve,
    Reserved,
    Start,
    UnusableSnapshotError,
    Welcome,
    keeper_address,
)
from hangless.system import _unix_socket as unix_socket

# After this, `steps` raises. The keeper answers at once, unless it is reading a slow disk.
_WELCOME_TIMEOUT = 300.0
# After this, the rank takes no more snapshots.
_RESERVE_TIMEOUT = 30.0


class KeeperConnection:
    """Once the keeper has said `Stop` or is gone, `is_stopped` is set and no plan comes any more."""

    def __init__(self, secret: str) -> None:
        connection = unix_socket.connect(keeper_address(secret))
        if connection is None:
            raise ConnectionError("hangless.steps cannot reach hangless run, which may be ending the job")
        self.is_stopped = False
        self.start: Start | None = None
        self.slots: list[int] = []
        """Their descriptors."""
        self._socket = connection
        self._plan: Plan | None = None
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def greet(self, hello: Hello) -> Progress | None:
        """Learns where the loop starts. Returns None if this rank has had a loop already."""
        self.send(hello)
        answer, fds = self._receive(_WELCOME_TIMEOUT) or (None, [])
        if isinstance(answer, Refused):
            raise UnusableSnapshotError(f"hangless: {answer.reason}")
        if answer is None:
            raise ConnectionError(
                "hangless.steps got no answer from hangless run, which may be ending the job"
            )
        if not isinstance(answer, Welcome):
            return None
        self.start = answer.start
        progress = Progress(fds[0])
        progress.close_descriptor()
        self.slots = fds[1:]
        return progress

    def send(self, message: FromRank) -> None:
        if not unix_socket.send(self._socket, message):
            self.is_stopped = True

    def _receive(self, timeout: float) -> tuple[FromKeeper, list[int]] | None:
        deadline = time.monotonic() + timeout
        while self._poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            try:
                if received := unix_socket.receive(self._socket, FromKeeper):
                    return received
            except EOFError:
                self.is_stopped = True
                break
        return None

    def plan(self, timeout: float = 0.0) -> Plan | None:
        """The plan that has not been answered yet. It waits up to `timeout` for one."""
        if self._plan is None and not self.is_stopped and (received := self._receive(timeout)):
            if isinstance(received[0], Plan):
                self._plan = received[0]
            else:
                self._stop(received[0])
        return None if self.is_stopped else self._plan

    def answer(self, message: FromRank) -> None:
        """Answers the plan, and so gives its slot back."""
        self._plan = None
        self.send(message)

    def reserve(self, size: int) -> bool:
        """Whether snapshots of this size fit. It is asked while a plan is open, so no other plan can come."""
        self.send(Reserve(size))
        received = self._receive(_RESERVE_TIMEOUT)
        if received is None or not isinstance(received[0], Reserved):
            self._stop(received[0] if received else None)
        return not self.is_stopped

    def _stop(self, message: FromKeeper | None) -> None:
        self.is_stopped = True
        if isinstance(message, Refused):  # The loop has gone on from another snapshot than other hosts' have.
            raise UnusableSnapshotError(f"hangless: {message.reason}")

    def close(self) -> None:
        self.is_stopped = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A DataLoader's workers hold it open too.
        self._socket.close()
        while self.slots:
            os.close(self.slots.pop())
