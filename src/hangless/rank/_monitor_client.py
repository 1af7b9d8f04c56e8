"""A rank's connection to its host's monitor. Whichever rank finds no monitor starts one."""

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
# After this long without an answer, the watchdog diagnoses by itself. A monitor needs milliseconds.
_ANSWER_TIMEOUT = 0.5
# Added for each rank of a job on several hosts, whose monitor may be busy with the diagnosis of all.
_ANSWER_TIMEOUT_PER_RANK = 2.5e-4
# A new monitor gets this long for its first answer, since it must first start Python.
_START_TIMEOUT = 2.0
# A monitor that is lost sooner than this may be crashing, so it is restarted ever more slowly.
_MIN_HEALTHY_LIFETIME = 5.0
# The delay between two tries to connect doubles, from the first of these to the second.
_MIN_RETRY_DELAY = 0.25
_MAX_RETRY_DELAY = 60.0
# Time for another rank to get from its `bind` to its `listen`.
_LISTEN_DELAY = 0.002


class MonitorClient:
    """Keeps a rank connected to a monitor, without ever blocking on it.

    Once the watchdog runs, only its thread uses this, apart from `tell_network`.
    """

    def __init__(
        self, address: str, job: protocol.JobInfo, hello: Callable[[], tuple[protocol.Hello, list[int]]]
    ) -> None:
        self.socket: socket.socket | None = None
        self._address = address
        self._job = job
        self._hello = hello
        self._starter: subprocess.Popen[bytes] | None = None
        """The child that forks the monitor and exits at once. It must still be reaped."""
        self._answer_due: float | None = None
        """When the oldest request without an answer counts as unanswered."""
        self._next_try_at = 0.0
        self._retry_delay = 0.0
        self._connected_at = 0.0
        self._was_lost = False
        self._has_warned = False
        self.network: Network | None = None
        self._has_sent_network = False
        self._listener: socket.socket | None = None
        """The port for other hosts' monitors, until it has been handed to this host's."""
        self._network_lock = threading.RLock()
        """Keeps the socket and the listener open while any thread sends the network.

        No other lock is taken while it is held.
        """

    @property
    def is_silent(self) -> bool:
        """Whether there is no monitor, or its answer is overdue."""
        return self.socket is None or (self._answer_due is not None and time.monotonic() > self._answer_due)

    def maintain(self) -> None:
        """Connects if there is no connection and a try is due. It starts a monitor if none listens."""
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
        """Sends the monitor what is known of the hosts, now or once connected. It takes over `listener`."""
        with self._network_lock:
            self.network = network
            self._has_sent_network = False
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
            own = []  # The monitor then finds the process by its pid and start time.
        unix_socket.send(connection, hello, fds + own)
        for fd in own:
            os.close(fd)

    def _start(self) -> socket.socket | None:
        """Starts a monitor and connects to it. Only one rank can bind the address, so only one starts it."""
        try:
            listener = unix_socket.listen(self._address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            time.sleep(_LISTEN_DELAY)  # Another rank was first.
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
        """Asks for a diagnosis. `alarmed` says that a group needs a verdict, and is not only slow."""
        if self.socket:
            unix_socket.send(self.socket, protocol.DiagnosisRequest(alarmed))
            timeout = _ANSWER_TIMEOUT
            if self.network:
                timeout += _ANSWER_TIMEOUT_PER_RANK * self._job.world_size
            self._answer_due = self._answer_due or time.monotonic() + timeout

    def send(self, message: protocol.Message) -> None:
        if self.socket:
            unix_socket.send(self.socket, message)

    def messages(self) -> Iterator[protocol.Message]:
        """The messages that have come. It also notices that the monitor is lost."""
        try:
            while self.socket and (received := unix_socket.receive(self.socket, protocol.FromMonitor)):
                self._answer_due = None
                yield received[0]
        except EOFError:
            self._was_lost = True
            if time.monotonic() - self._connected_at > _MIN_HEALTHY_LIFETIME:
                self._next_try_at = 0.0
                self._retry_delay = 0.0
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
        """Closes the parent's sockets in a forked child. The lock's holder may not exist there."""
        self._network_lock = threading.RLock()
        self._disconnect()
        self._close_listener()

    def _disconnect(self) -> None:
        with self._network_lock:
            connection, self.socket = self.socket, None
            self._has_sent_network = False  # The next monitor must be told again.
            if connection:
                connection.close()
