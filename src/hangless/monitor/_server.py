"""The monitor's main loop. It sleeps until a rank speaks, a process ends, or a tick comes."""

from __future__ import annotations

import os
import selectors
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from hangless.monitor import _protocol as protocol
from hangless.monitor._hosts import Network
from hangless.monitor._single_host import SingleHost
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
from hangless.record._reader import LedgerReader
from hangless.system import _unix_socket as unix_socket


class Mode(Protocol):
    """The part of the loop that differs between a job on one host and a job on several."""

    @property
    def may_be_late(self) -> bool: ...
    @property
    def remote_status(self) -> OtherHosts | None: ...
    def may_exit(self, *, is_over: bool) -> bool: ...
    def sleep_time(self) -> float: ...
    def on_alarm(self) -> None: ...
    def step(self, *, had_events: bool, ranks_changed: bool, is_over: bool) -> None: ...
    def finish(self) -> None: ...


class Server:
    def __init__(self, listener: socket.socket, job: protocol.JobInfo) -> None:
        self._job = job
        self._observer = Observer(job)
        self._inspector = StackCollector(self._observer, self._tell, self._wake)
        self._voice = StderrPrinter(self._observer)
        self._herald = Notifier(self._tell, self._voice.announce)
        self._heartbeats = Heartbeats(self._observer, self._inspector, self._herald.decided, self._voice.say)
        self._applicants, self._arbiter = Waiters(self._observer), Arbiter()
        self._mode: Mode = SingleHost(
            self._observer, self._inspector, self._herald, self._voice, self._applicants, self._arbiter
        )
        self._is_stirred = True
        self._connections: dict[socket.socket, int | None] = {}
        self._by_rank: dict[int, socket.socket] = {}
        self._followed: set[int] = set()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._selector = selectors.DefaultSelector()
        self._glimpse = LocalStatus(self._observer, self._tell, self._wake)
        self._visitors = StatusServer(job.name, self._glimpse, self._selector)
        self._on_readable(listener, partial(self._accept, listener))
        self._on_readable(self._wake_fd, partial(os.eventfd_read, self._wake_fd))

    def serve(self) -> None:
        self._observer.discover()
        # Ranks have been talking since before this process began.
        while self._handle_events(0) and isinstance(self._mode, SingleHost):
            pass
        self._prune()
        while not self._mode.may_exit(is_over=not self._is_needed):
            self._follow_processes()
            had_events = self._handle_events(self._mode.sleep_time())
            stirred, self._is_stirred = self._is_stirred, False
            self._mode.step(had_events=had_events, ranks_changed=stirred, is_over=not self._is_needed)
            self._heartbeats.check()
            self._visitors.poll(self._mode.remote_status)
        self._mode.finish()

    @property
    def _is_needed(self) -> bool:
        return bool(self._connections) or any(watched.active for watched in self._observer.ranks.values())

    def _join_star(self, network: Network, fds: list[int]) -> None:
        from hangless.monitor.cluster._node import ClusterNode  # A job on one host never loads ZeroMQ.

        if not isinstance(self._mode, ClusterNode):
            parts = (
                self._observer,
                self._inspector,
                self._herald,
                self._voice,
                self._applicants,
                self._arbiter,
            )
            self._mode = ClusterNode(network, *parts, self._glimpse)
            for fd in self._mode.fds:
                self._on_readable(fd, lambda: None)
        self._mode.learn(network, socket.socket(fileno=fds[0]) if fds else None)

    def _on_readable(self, source: socket.socket | int, action: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _handle_events(self, timeout: float) -> bool:
        events = self._selector.select(timeout)
        for key, _ in events:
            key.data()
        return bool(events)

    def _wake(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

    def _follow_processes(self) -> None:
        for rank, watched in self._observer.ranks.items():
            if rank not in self._followed and watched.pidfd is not None:
                self._followed.add(rank)
                self._on_readable(watched.pidfd, partial(self._on_end, watched, watched.pidfd))

    def _on_end(self, watched: RankProcess, pidfd: int) -> None:
        self._selector.unregister(pidfd)
        watched.probe()
        self._is_stirred = True
        # A forked child may keep its socket open.
        if connection := self._by_rank.get(watched.peer.rank):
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
            self._selector.unregister(connection)
            self._is_stirred = True
            self._applicants.withdraw(connection)
            rank = self._connections.pop(connection)
            if rank is not None and self._by_rank.get(rank) is connection:
                del self._by_rank[rank]
            connection.close()

    def _on_message(self, connection: socket.socket, message: protocol.FromRank, fds: list[int]) -> None:
        if isinstance(message, protocol.Join):
            self._applicants.join(connection, message)
            return
        if isinstance(message, protocol.Networked):
            self._join_star(message.network, fds)
            return
        rank = self._connections[connection]
        if isinstance(message, protocol.Hello):
            self._connections[connection] = message.rank
            self._by_rank[message.rank] = connection
            if len(fds) >= 2:
                watched = self._observer.add_ledger(LedgerReader(fds[0]))
                watched.dump_fd = fds[1]
                for pidfd in fds[2:]:
                    watched.adopt(pidfd)
            for peer in message.peers:
                self._observer.add(peer)
        elif isinstance(message, protocol.Inspected) and rank is not None:
            if not self._glimpse.claim(rank, message.stacks) or self._inspector.awaits(rank):
                self._inspector.on_answer(rank, message.stacks)
        elif isinstance(message, protocol.DiagnosisRequest) and message.alarmed:
            self._mode.on_alarm()
        unix_socket.send(connection, protocol.Ack(self._mode.may_be_late))

    def _tell(self, rank: int, message: protocol.Message) -> bool:
        if rank in self._by_rank and unix_socket.send(self._by_rank[rank], message):
            return True
        if isinstance(message, protocol.Log):
            self._voice.say(message.text)
        return False

    def _prune(self) -> None:
        for folder in {self._job.ledger_folder, self._job.report_folder}:
            if folder:
                folders.prune(Path(folder).parent)
