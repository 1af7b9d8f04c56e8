"""A rank's view of its monitor's process: whether it still works, and the means to end it."""

from __future__ import annotations

import contextlib
import os
import select
import socket

from hangless.monitor import _heartbeat as heartbeat
from hangless.monitor._protocol import Peer
from hangless.monitor.local._observer import RankProcess
from hangless.system import _procfs as procfs


class MonitorProcess:
    """Follows the heartbeat of the monitor at the other end of one connection."""

    def __init__(self, heartbeat_fd: int, connection: socket.socket) -> None:
        """It takes over `heartbeat_fd`."""
        self.silent_for = 0.0
        """The seconds for which the monitor has been seen to make no progress."""
        self._fd = heartbeat_fd
        self._connection = connection
        self._peer: Peer | None = None
        self._turns = 0
        self._processor_time = 0.0

    def check(self, elapsed: float) -> None:
        """Updates `silent_for`. `elapsed` is the time for which this rank has run since the last check."""
        turns, pid = heartbeat.read(self._fd)
        has_moved = turns != self._turns
        self._turns = turns
        self._peer = self._peer or self._identify(pid)
        status = None if has_moved else self._status()
        if status is None:
            self.silent_for = 0.0
            return
        used = status.processor_time - self._processor_time
        self._processor_time = status.processor_time
        if _is_stopped(status):
            self.silent_for += elapsed
        elif turns:
            # A monitor that only waits for a processor is not stuck, and a new one would wait as long.
            self.silent_for += min(used, elapsed) if status.state == procfs.RUNNING else elapsed

    def _identify(self, pid: int) -> Peer | None:
        status = _status_of(pid) if pid else None
        # Checked second: while the monitor's end of the connection is open, the pid is still the monitor's.
        hang_up = select.poll()
        hang_up.register(self._connection, select.POLLRDHUP)
        return Peer(-1, pid, status.started) if status and not hang_up.poll(0) else None

    def _status(self) -> procfs.Status | None:
        status = _status_of(self._peer.pid) if self._peer else None
        return status if status and self._peer and status.started == self._peer.started else None

    @property
    def is_stopped(self) -> bool:
        status = self._status()
        return status is not None and _is_stopped(status)

    def kill(self) -> None:
        """Ends the monitor, so that it can do nothing if it wakes again, and frees its address."""
        if self._peer:
            with contextlib.suppress(OSError), contextlib.closing(RankProcess(self._peer)) as process:
                if process.death is None:
                    process.kill()

    def close(self) -> None:
        os.close(self._fd)


def _status_of(pid: int) -> procfs.Status | None:
    try:
        return procfs.status_of(pid)
    except OSError:  # This rank may be out of descriptors, which says nothing about the monitor.
        return None


def _is_stopped(status: procfs.Status) -> bool:
    return status.state in (procfs.STOPPED, procfs.TRACED)
