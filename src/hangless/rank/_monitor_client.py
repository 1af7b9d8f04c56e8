"""A rank's connection to its host's monitor.

Whichever rank finds no monitor starts one. A monitor that is stopped or stuck is killed, and so replaced too.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

from hangless import _native
from hangless.monitor import _protocol as protocol
from hangless.monitor._hosts import Network
from hangless.monitor._start import start_monitor
from hangless.monitor.net._timing import replacement_time, stuck_timeout
from hangless.rank._monitor_process import MonitorProcess
from hangless.system import _unix_socket as unix_socket
from hangless.telemetry._publisher import Publisher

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
# A longer gap between two readings of the clock means that this rank was suspended. No more of it counts.
_MAX_COUNTED_GAP = 0.3
# After this many monitors in a row have each lasted less than this long, replacing them does not help.
_MAX_EARLY_LOSSES = 4
_EARLY_LOSS_LIFETIME = 60.0
# A rank that leaves waits this long at most for another host to learn how it left. That takes milliseconds,
# unless the monitor is only just starting.
_PASS_ON_TIMEOUT = 2.0
_PASS_ON_POLL_INTERVAL = 0.05
_MONITOR_WAS_LOST = "the monitor was lost and has been started again; the job is not affected"


class MonitorClient:
    """Keeps a rank connected to a monitor, without ever blocking on it.

    Once the watchdog runs, only its thread uses this, apart from `tell_network`.
    """

    _has_left_a_job = False
    """Whether this process has. It is shared by all clients."""

    def __init__(
        self,
        address: str,
        job: protocol.JobInfo,
        hello: Callable[[], tuple[protocol.Hello, list[int]]],
        events: Publisher,
    ) -> None:
        self.socket: socket.socket | None = None
        self._address = address
        self._job = job
        self._hello = hello
        self._events = events
        self._starter: subprocess.Popen[bytes] | None = None
        """The child that forks the monitor and exits at once. It must still be reaped."""
        self._answer_due: float | None = None
        """When the oldest request without an answer counts as unanswered, on `_running_time`."""
        self._running_time = 0.0
        """A clock that stands nearly still while this rank is suspended. `maintain` advances it."""
        self._maintained_at = time.monotonic()
        self._process: MonitorProcess | None = None
        self._early_losses = 0
        self._is_monitor_listening = False
        self._next_try_at = 0.0
        self._retry_delay = 0.0
        self._connected_at = 0.0
        self._was_lost = False
        self._has_warned = False
        self.network: Network | None = None
        self._has_sent_network = False
        self._listener: socket.socket | None = None
        """The port for other hosts' monitors. While a rank keeps it open, they know that this host lives."""
        self._network_lock = threading.RLock()
        """Keeps the socket and the listener open while any thread sends the network.

        No other lock is taken while it is held.
        """

    @property
    def is_silent(self) -> bool:
        """Whether there is no monitor, or its answer is overdue."""
        return self.socket is None or (self._answer_due is not None and self._running_time > self._answer_due)

    @property
    def is_being_replaced(self) -> bool:
        """Whether the monitor is silent, but a new one should answer soon, and is worth waiting for.

        It is in a job on several hosts, where a rank cannot see the others' `grace` blocks by itself.
        """
        if not self.network or self._answer_due is None or self._early_losses >= _MAX_EARLY_LOSSES:
            return False
        patience = replacement_time(self.network.unreachable_after, self._job.world_size)
        return self.is_silent and self._running_time < self._answer_due + patience

    def maintain(self) -> None:
        """Connects if there is no connection and a try is due. It starts a monitor if none listens."""
        if self._starter and self._starter.poll() is not None:
            self._starter = None
        self._kill_monitor_if_stuck()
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
            self._expect_answer(_START_TIMEOUT)

    def _expect_answer(self, timeout: float) -> None:
        self._answer_due = self._answer_due or self._running_time + timeout

    def _kill_monitor_if_stuck(self) -> None:
        """Its connection then closes, and it is replaced like any monitor that has died."""
        now = time.monotonic()
        elapsed = min(now - self._maintained_at, _MAX_COUNTED_GAP)
        self._maintained_at = now
        self._running_time += elapsed
        if self._process is None:
            return
        self._process.check(elapsed)
        network = self.network
        limit = stuck_timeout(network.unreachable_after, self._job.world_size) if network else stuck_timeout()
        # Monitors that are slow one after another, as on a slow disk, are left to finish their work.
        if self._process.silent_for > limit and (
            self._early_losses < _MAX_EARLY_LOSSES or self._process.is_stopped
        ):
            self._process.kill()

    def tell_network(self, network: Network, listener: socket.socket | None) -> None:
        """Sends the monitor what is known of the hosts, now or once connected. It takes over `listener`."""
        with self._network_lock:
            self.network = network
            self._has_sent_network = False
            self._keep_listener(listener)
            self._send_network()

    def _send_network(self) -> None:
        with self._network_lock:
            if self.socket and self.network and not self._has_sent_network:
                fds = [self._listener.fileno()] if self._listener else []
                self._has_sent_network = unix_socket.send(self.socket, protocol.Networked(self.network), fds)

    def _keep_listener(self, listener: socket.socket | None) -> None:
        with self._network_lock:
            if listener:
                self._close_listener()
                self._listener = listener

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
            with open(_native.memfd("hangless-heartbeat"), "rb") as heartbeat:
                self._starter = start_monitor(listener, self._job, heartbeat.fileno(), self._events.settings)
                if self._was_lost and not self._has_warned:
                    self._warn_once(_MONITOR_WAS_LOST)
                    self._events.record_warning(_MONITOR_WAS_LOST)
                connection = unix_socket.connect(self._address)
                if connection:  # The other ranks get the file only once the monitor runs.
                    self._process = MonitorProcess(os.dup(heartbeat.fileno()), connection)
            return connection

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
            self._expect_answer(timeout)

    def send(self, message: protocol.Message) -> None:
        if self.socket:
            unix_socket.send(self.socket, message)

    def messages(self) -> Iterator[protocol.Message]:
        """The messages that have come. It also notices that the monitor is lost."""
        try:
            while self.socket and (received := unix_socket.receive(self.socket, protocol.FromMonitor)):
                self._answer_due = None
                match received:
                    case protocol.Welcome(), [heartbeat_fd]:
                        self._forget_process()
                        self._process = MonitorProcess(heartbeat_fd, self.socket)
                    case protocol.Port(), [listener_fd]:
                        self._is_monitor_listening = True
                        self._keep_listener(socket.socket(fileno=listener_fd))
                    case protocol.Log() as message, _:
                        yield message
                        self.send(protocol.Logged())  # Only now, since the process may end at any moment.
                    case message, _:
                        yield message
        except EOFError:
            self._was_lost = True
            self._expect_answer(_START_TIMEOUT)
            lifetime = time.monotonic() - self._connected_at
            self._early_losses = self._early_losses + 1 if lifetime < _EARLY_LOSS_LIFETIME else 0
            if lifetime > _MIN_HEALTHY_LIFETIME:
                self._next_try_at = 0.0
                self._retry_delay = 0.0
            self._disconnect()

    def leave(self) -> None:
        """Returns once this rank may leave. It must have noted its departure already.

        On several hosts it may leave once another host knows of that, since its end may end the monitor.
        Warnings that come meanwhile cannot be answered, and so are left for the monitor to print.
        """
        deadline = time.monotonic() + _PASS_ON_TIMEOUT
        # A program that makes many short jobs must not wait for the start of each one's monitor.
        should_wait = self.network and (self._is_monitor_listening or not MonitorClient._has_left_a_job)
        MonitorClient._has_left_a_job = True
        self._kill_monitor_if_stopped()
        while should_wait and time.monotonic() < deadline:
            self.maintain()
            sources = select.poll()
            if self.socket:
                self.socket.shutdown(socket.SHUT_WR)  # It tells the monitor that this rank is leaving.
                sources.register(self.socket, select.POLLIN)
            sources.poll(_PASS_ON_POLL_INTERVAL * 1000)
            if any(isinstance(message, protocol.PassedOn) for message in self.messages()):
                return
            self._kill_monitor_if_stopped()

    def _kill_monitor_if_stopped(self) -> None:
        """No rank may be left to replace it later, and it would hold the launcher's pipe for good."""
        if self._process and self._process.is_stopped:
            self._process.kill()

    def _forget_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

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
        self._forget_process()
        with self._network_lock:
            connection, self.socket = self.socket, None
            self._has_sent_network = False  # The next monitor must be told again.
            if connection:
                connection.close()
