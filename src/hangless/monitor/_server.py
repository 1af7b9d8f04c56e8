"""The monitor's loop, and its connections to the ranks of its host.

Each turn of the loop waits for events, steps the mode, checks the ranks' heartbeats and idleness,
and serves `hangless status`. An event is a message, the end of a rank's process, or the arrival of stacks.
"""

from __future__ import annotations

import os
import selectors
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from hangless.monitor import _protocol as protocol
from hangless.monitor._heartbeat import FD as HEARTBEAT_FD
from hangless.monitor._heartbeat import MonitorHeartbeat
from hangless.monitor._hosts import Network
from hangless.monitor._single_host import SingleHost
from hangless.monitor.idle._watch import IdleWatch
from hangless.monitor.local._heartbeats import Heartbeats
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.monitor.local._stack_collector import StackCollector
from hangless.monitor.shrink._arbiter import Arbiter
from hangless.monitor.shrink._waiters import Waiters
from hangless.monitor.status._local import LocalStatus
from hangless.monitor.status._server import OtherHosts, StatusServer
from hangless.monitor.verdicts._notifier import Notifier
from hangless.monitor.verdicts._stderr import StderrPrinter
from hangless.record import _folders as folders
from hangless.record._event_settings import EventSettings
from hangless.record._layout import UnreadableError
from hangless.record._reader import LedgerReader
from hangless.system import _unix_socket as unix_socket
from hangless.telemetry._publisher import Publisher


class Mode(Protocol):
    """The part of the loop that differs between a job on one host and a job on several.

    The mode is `SingleHost` until a `Networked` message makes it `ClusterNode`, and never changes back.
    `is_over` says that every rank of this host has left or died, and that none is still connected.
    """

    @property
    def may_be_late(self) -> bool:
        """Whether a verdict may rightly be late, so that ranks should go on waiting for it."""

    @property
    def remote_status(self) -> OtherHosts | None:
        """What reads the other hosts for `hangless status`, if there are any."""

    def may_exit(self, *, is_over: bool) -> bool:
        """Whether the loop should end."""

    def sleep_time(self) -> float:
        """How long the loop may wait for an event before the next step."""

    def on_alarm(self) -> None:
        """Called when a rank of this host has seen a fault or a timeout."""

    def on_leaving(self, connection: socket.socket) -> None:
        """Takes over the connection of a rank that has closed its end, and closes it when the rank may go."""

    def step(self, *, had_events: bool, ranks_changed: bool, is_over: bool) -> None:
        """Does the work that is due. `ranks_changed` says that a rank has ended or disconnected."""

    def finish(self) -> None:
        """Prints the post-mortem if there is one, and cleans up. Called once, after the loop."""


class Server:
    """The monitor of one job on one host. It makes the monitor's parts, and routes events to them."""

    def __init__(self, listener: socket.socket, job: protocol.JobInfo, events: EventSettings) -> None:
        self._job = job
        self._selector = selectors.DefaultSelector()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK)
        # Each open connection with its rank. That is None before `Hello`, and on a shrink's connection.
        self._connections: dict[socket.socket, int | None] = {}
        self._connection_of: dict[int, socket.socket] = {}
        # The warnings that were sent on each connection, and that its rank has yet to log.
        self._unlogged: dict[socket.socket, deque[str]] = defaultdict(deque)
        self._processes_in_selector: set[RankProcess] = set()
        self._ranks_changed = True
        self._own_heartbeat = MonitorHeartbeat()

        self._observer = Observer(job)
        self._stack_collector = StackCollector(self._observer, self._send, self._wake)
        self._printer = StderrPrinter(self._observer)
        self._events = Publisher(events, self._print_warnings)
        self._notifier = Notifier(
            self._send, self._printer.print_verdict, self._events.publish, job.event_claims()
        )
        self._heartbeats = Heartbeats(
            self._observer,
            self._stack_collector,
            self._notifier.decided,
            self._printer.print,
            self._events.publish,
        )
        self._waiters = Waiters(self._observer)
        self._arbiter = Arbiter()
        self._idle_watch = IdleWatch(self._observer, self._waiters, self._send, self._wake)
        self._local_status = LocalStatus(self._observer, self._send, self._wake)
        self._status_server = StatusServer(job.name, self._local_status, self._selector)
        self._mode: Mode = SingleHost(
            self._observer,
            self._stack_collector,
            self._notifier,
            self._printer,
            self._waiters,
            self._arbiter,
            self._idle_watch,
        )
        self._on_readable(listener, partial(self._accept, listener))
        self._on_readable(self._wake_fd, partial(os.eventfd_read, self._wake_fd))

    def serve(self) -> None:
        """Runs until the job no longer needs this monitor."""
        self._observer.discover()
        # Ranks have been sending since before this process began. Read that first, so that the job is
        # not taken to be over, or to have only this host.
        while self._handle_events(0) and isinstance(self._mode, SingleHost):
            pass
        self._prune_old_jobs()
        while not self._mode.may_exit(is_over=self._is_over):
            self._own_heartbeat.beat()
            self._register_new_pidfds()
            had_events = self._handle_events(self._mode.sleep_time())
            ranks_changed, self._ranks_changed = self._ranks_changed, False
            self._mode.step(had_events=had_events, ranks_changed=ranks_changed, is_over=self._is_over)
            self._heartbeats.check()
            self._idle_watch.poll()
            self._status_server.poll(self._mode.remote_status)
        self._mode.finish()
        self._events.close()

    @property
    def _is_over(self) -> bool:
        return not self._connections and not any(process.active for process in self._observer.ranks.values())

    def _prune_old_jobs(self) -> None:
        for folder in {self._job.ledger_folder, self._job.report_folder}:
            if folder:
                folders.prune(Path(folder).parent)

    def _on_readable(self, source: socket.socket | int, action: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _handle_events(self, timeout: float) -> bool:
        """Waits for events and runs their actions. Returns whether there were any."""
        events = self._selector.select(timeout)
        for key, _ in events:
            key.data()
        return bool(events)

    def _wake(self) -> None:
        """Ends the loop's wait. Any thread may call this."""
        os.eventfd_write(self._wake_fd, 1)

    def _register_new_pidfds(self) -> None:
        """Makes the end of each rank's process an event."""
        for process in self._observer.ranks.values():
            if process not in self._processes_in_selector and process.pidfd is not None:
                self._processes_in_selector.add(process)
                self._on_readable(process.pidfd, partial(self._on_process_end, process, process.pidfd))

    def _on_process_end(self, process: RankProcess, pidfd: int) -> None:
        self._selector.unregister(pidfd)
        if self._observer.ranks.get(process.peer.rank) is not process:  # It was mistaken for that rank.
            return
        process.probe()
        self._ranks_changed = True
        # A child that the rank forked may hold its socket open, and would keep this monitor alive.
        if connection := self._connection_of.get(process.peer.rank):
            connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        if connection := unix_socket.accept(listener):
            self._connections[connection] = None
            self._on_readable(connection, partial(self._read, connection))

    def _read(self, connection: socket.socket) -> None:
        try:
            while received := unix_socket.receive(connection, protocol.FromRank):
                self._on_message(connection, *received)
        except EOFError:
            self._on_disconnect(connection)

    def _on_disconnect(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._ranks_changed = True
        self._waiters.withdraw(connection)
        self._print_warnings(*self._unlogged.pop(connection, ()))
        rank = self._connections.pop(connection)
        if rank is not None and self._connection_of.get(rank) is connection:  # It may have a newer one.
            del self._connection_of[rank]
        if rank is None:
            connection.close()
        else:
            self._mode.on_leaving(connection)

    def _on_message(self, connection: socket.socket, message: protocol.FromRank, fds: list[int]) -> None:
        if isinstance(message, protocol.Join):
            self._waiters.join(connection, message)
            return
        if isinstance(message, protocol.Networked):
            self._on_networked(message.network, fds)
            return
        rank = self._connections[connection]
        if isinstance(message, protocol.Hello):
            self._on_hello(connection, message, fds)
        elif isinstance(message, protocol.Inspected) and rank is not None:
            # Stacks that only `hangless status` asked for must not influence a verdict.
            was_for_status = self._local_status.accept_stacks(rank, message.stacks)
            if not was_for_status or self._stack_collector.awaits(rank):
                self._stack_collector.on_answer(rank, message.stacks)
        elif isinstance(message, protocol.Probed) and rank is not None:
            self._idle_watch.on_answer(rank, message)
        elif isinstance(message, protocol.Logged) and self._unlogged[connection]:
            self._unlogged[connection].popleft()
        elif isinstance(message, protocol.DiagnosisRequest) and message.alarmed:
            self._mode.on_alarm()
        unix_socket.send(connection, protocol.Ack(self._mode.may_be_late))

    def _on_hello(self, connection: socket.socket, hello: protocol.Hello, fds: list[int]) -> None:
        self._connections[connection] = hello.rank
        self._connection_of[hello.rank] = connection
        self._send(hello.rank, protocol.Welcome(), [HEARTBEAT_FD])
        if len(fds) >= 2:
            ledger_fd, dump_fd, *pidfds = fds
            process = self._add_rank(hello, ledger_fd)
            process.dump_fd = dump_fd
            for pidfd in pidfds:
                process.adopt_pidfd(pidfd)
        for peer in hello.peers:
            self._observer.add(peer)

    def _add_rank(self, hello: protocol.Hello, ledger_fd: int) -> RankProcess:
        """Adds the rank that has said hello. It goes without a ledger if that was lost with its disk."""
        try:
            ledger = LedgerReader(ledger_fd)
        except (OSError, UnreadableError):
            os.close(ledger_fd)
            return self._observer.add(next(peer for peer in hello.peers if peer.rank == hello.rank))
        return self._observer.add_ledger(ledger)

    def _on_networked(self, network: Network, fds: list[int]) -> None:
        if isinstance(self._mode, SingleHost):
            self._own_heartbeat.pause()
        from hangless.monitor.cluster._node import ClusterNode  # A job on one host never loads ZeroMQ.

        if not isinstance(self._mode, ClusterNode):
            self._mode = ClusterNode(
                network,
                self._observer,
                self._stack_collector,
                self._notifier,
                self._printer,
                self._waiters,
                self._arbiter,
                self._local_status,
                self._idle_watch,
                self._send,
            )
            for fd in self._mode.fds:
                self._on_readable(fd, lambda: None)  # These only wake the loop. The step reads them.
        self._mode.add_hosts(network, socket.socket(fileno=fds[0]) if fds else None)

    def _send(self, rank: int, message: protocol.Message, fds: Sequence[int] = ()) -> bool:
        """Returns whether the message is on its way. A warning that is not, the monitor prints itself."""
        connection = self._connection_of.get(rank)
        if connection and unix_socket.send(connection, message, fds):
            if isinstance(message, protocol.Log):
                self._unlogged[connection].append(message.text)
            return True
        if isinstance(message, protocol.Log):
            self._print_warnings(message.text)
        return False

    def _print_warnings(self, *texts: str) -> None:
        if texts and not self._job.quiet:
            self._printer.print(*texts)
