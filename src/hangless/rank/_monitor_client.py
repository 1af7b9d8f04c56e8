"""A rank's connection to its host's monitor, which whichever rank finds none starts."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

from hangless import _native
from hangless.monitor import _protocol as protocol
from hangless.monitor._hosts import Network
from hangless.monitor._start import start_monitor
from hangless.system import _unix_socket as unix_socket

_log = logging.getLogger("hangless")
_ANSWER_TIMEOUT = 0.5
_ANSWER_TIMEOUT_PER_RANK = 2.5e-4  # A monitor may be busy with the diagnosis of all hosts.
_START_TIMEOUT = 2.0
# A monitor that is lost sooner than this may be crashing, and is restarted ever more slowly.
_MIN_HEALTHY_LIFETIME = 5.0
_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.25, 60.0


class MonitorClient:
    def __init__(
        self, address: str, job: protocol.JobInfo, hello: Callable[[], tuple[protocol.Hello, list[int]]]
    ) -> None:
        self.socket: socket.socket | None = None
        self._address, self._job, self._hello = address, job, hello
        self._starter: subprocess.Popen[bytes] | None = None
        self._answer_due: float | None = None
        self._next_try_at = self._retry_delay = self._connected_at = 0.0
        self._was_lost = self._has_warned = False
        self.network: Network | None = None
        self._has_sent_network = False
        self._listener: socket.socket | None = None
        self._network_lock = threading.RLock()

    @property
    def is_silent(self) -> bool:
        """A monitor that does not answer is as good as none."""
        return self.socket is None or (self._answer_due is not None and time.monotonic() > self._answer_due)

    def maintain(self) -> None:
        if self._starter and self._starter.poll() is not None:
            self._starter = None
        self._send_network()
        if self.socket or time.monotonic() < self._next_try_at:
            return
        self._next_try_at = time.monotonic() + self._retry_delay
        self._retry_delay = min(max(2 * self._retry_delay, _MIN_RETRY_DELAY), _MAX_RETRY_DELAY)
        try:
            self.socket = unix_socket.connect(self._address) or self._start()
        except OSError as error:
            self._warn_once(f"the monitor could not be started ({error}); verdicts will have less detail")
        if self.socket:
            self._connected_at = time.monotonic()
            self._send_network()  # First, or a new monitor would take its host for the whole job.
            self._send_hello(self.socket)
            self._answer_due = self._answer_due or time.monotonic() + _START_TIMEOUT

    def tell_network(self, network: Network, listener: socket.socket | None) -> None:
        with self._network_lock:
            self.network, self._has_sent_network = network, False
            self._listener = listener or self._listener
            self._send_network()

    def _send_network(self) -> None:
        with self._network_lock:
            if self.socket and self.network and not self._has_sent_network:
                fds = [self._listener.fileno()] if self._listener else []
                self._has_sent_network = unix_socket.send(self.socket, protocol.Networked(self.network), fds)
                if self._has_sent_network:
                    self._close_listener()

    def _close_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def _send_hello(self, connection: socket.socket) -> None:
        hello, fds = self._hello()
        try:
            own = [_native.pidfd(os.getpid())]
        except OSError:
            own = []
        unix_socket.send(connection, hello, fds + own)
        for fd in own:
            os.close(fd)

    def _start(self) -> socket.socket | None:
        try:
            listener = unix_socket.listen(self._address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            time.sleep(0.002)  # Another rank was first, and may be between its bind and its listen.
            return unix_socket.connect(self._address)
        with listener:
            self._reap_starter()
            self._starter = start_monitor(listener, self._job)
            if self._was_lost:
                self._warn_once("the monitor was lost and has been started again; the job is not affected")
            return unix_socket.connect(self._address)

    def _warn_once(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(f"hangless: {text}")

    def ask(self, alarmed: bool) -> None:
        if self.socket:
            unix_socket.send(self.socket, protocol.DiagnosisRequest(alarmed))
            timeout = _ANSWER_TIMEOUT + (
                _ANSWER_TIMEOUT_PER_RANK * self._job.world_size if self.network else 0
            )
            self._answer_due = self._answer_due or time.monotonic() + timeout

    def send(self, message: protocol.Message) -> None:
        if self.socket:
            unix_socket.send(self.socket, message)

    def messages(self) -> Iterator[protocol.Message]:
        try:
            while self.socket and (received := unix_socket.receive(self.socket, protocol.FromMonitor)):
                self._answer_due = None
                yield received[0]
        except EOFError:
            self._was_lost = True
            if time.monotonic() - self._connected_at > _MIN_HEALTHY_LIFETIME:
                self._next_try_at, self._retry_delay = 0.0, 0.0
            self._disconnect()

    def _reap_starter(self) -> None:
        if self._starter:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._starter.wait(_START_TIMEOUT)

    def close(self) -> None:
        self._disconnect()
        self._reap_starter()
        with self._network_lock:
            self._close_listener()

    def close_after_fork(self) -> None:
        """In a forked child, where the lock's holder may not exist."""
        self._network_lock = threading.RLock()
        self._disconnect()
        self._close_listener()

    def _disconnect(self) -> None:
        with self._network_lock:
            connection, self.socket, self._has_sent_network = self.socket, None, False
            if connection:
                connection.close()
