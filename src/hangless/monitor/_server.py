"""The monitor's main loop. It sleeps until a rank speaks, a process ends, or a tick comes."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hangless.diagnosis._finding import Finding
from hangless.diagnosis._notices import failure_notices
from hangless.diagnosis._post_mortem import post_mortem
from hangless.monitor import _protocol as protocol
from hangless.monitor._arbiter import Arbiter
from hangless.monitor._heartbeats import Heartbeats
from hangless.monitor._inspector import Inspector
from hangless.monitor._judge import Judge
from hangless.monitor._observer import Observer, Watched
from hangless.record import _folders as folders
from hangless.record._reader import LedgerReader
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause

_TICK = 0.25
# After news, looks come faster for a while: some findings hold only a moment later.
_QUICK_TICK, _QUICK_FOR = 0.02, 0.12
_SHORTEST_GAP = 0.005


class Server:
    def __init__(self, listener: socket.socket, job: protocol.JobInfo) -> None:
        self._job = job
        self._observer = Observer(job)
        self._inspector = Inspector(self._observer, self._tell, self._wake)
        self._judge = Judge(self._observer, self._tell, self._has_stacks, self._announce)
        self._heartbeats = Heartbeats(self._observer, self._inspector, self._judge.decided, self._say)
        self._arbiter = Arbiter(self._observer)
        self._connections: dict[socket.socket, int | None] = {}
        self._by_rank: dict[int, socket.socket] = {}
        self._followed: set[int] = set()
        self._quick_until = 0.0
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._selector = selectors.DefaultSelector()
        self._on_readable(listener, partial(self._accept, listener))
        self._on_readable(self._wake_fd, partial(os.eventfd_read, self._wake_fd))

    def serve(self) -> None:
        self._observer.discover()
        while self._handle_events(0):  # Ranks have been talking since before this process began.
            pass
        self._prune()
        while self._connections or any(watched.active for watched in self._observer.ranks.values()):
            self._follow_processes()
            quick = time.monotonic() < self._quick_until
            if self._handle_events(_QUICK_TICK if quick else _TICK):
                quick = True
                self._quick_until = time.monotonic() + _QUICK_FOR
            unfollowed = any(w.active and w.pidfd is None for w in self._observer.ranks.values())
            if self._observer.read_headers() or quick or unfollowed or self._judge.expects_news:
                began = time.monotonic()
                self._inspector.look_ahead(self._judge.look())
                # Many alarmed ranks must not turn this into a busy loop.
                time.sleep(max(_SHORTEST_GAP, min(time.monotonic() - began, _QUICK_TICK)))
            self._arbiter.check()
            self._heartbeats.check()
        self._finish()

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

    def _on_end(self, watched: Watched, pidfd: int) -> None:
        self._selector.unregister(pidfd)
        watched.probe()
        # A forked child may keep its socket open.
        if connection := self._by_rank.get(watched.peer.rank):
            connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        if connection := protocol.accept(listener):
            self._connections[connection] = None
            self._on_readable(connection, partial(self._read, connection))

    def _read(self, connection: socket.socket) -> None:
        try:
            while received := protocol.receive(connection, protocol.FromRank):
                self._on_message(connection, *received)
        except EOFError:
            self._selector.unregister(connection)
            self._arbiter.withdraw(connection)
            rank = self._connections.pop(connection)
            if rank is not None and self._by_rank.get(rank) is connection:
                del self._by_rank[rank]
            connection.close()

    def _on_message(self, connection: socket.socket, message: protocol.FromRank, fds: list[int]) -> None:
        if isinstance(message, protocol.Join):
            self._arbiter.join(connection, message)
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
            self._inspector.on_answer(rank, message.stacks)
        protocol.send(connection, protocol.Heard(self._judge.may_excuse))

    def _tell(self, rank: int, message: protocol.Message) -> bool:
        if rank in self._by_rank and protocol.send(self._by_rank[rank], message):
            return True
        if isinstance(message, protocol.Log):
            self._say(message.text)
        return False

    def _has_stacks(self, finding: Finding, repeated: bool) -> bool:
        ranks = finding.inspect
        if repeated:  # Only a cycle is worth a new look: the thread that could have broken it may end.
            known = self._observer.ranks
            answering = (r for r in ranks if r in known and not known[r].stopped and not known[r].gil_held)
            ranks = tuple(answering) if finding.verdict.cause is Cause.DEADLOCK else ()
        ready = self._inspector.ready(ranks)
        if not ready:
            self._quick_until = time.monotonic() + _QUICK_FOR
        return ready

    def _announce(self, job: JobSnapshot, finding: Finding) -> None:
        """Said from here as well, since a launcher may kill the ranks before any prints its error."""
        ledgers = {rank: watched.ledger for rank, watched in self._observer.ranks.items()}
        limits = {rank: ledger.identity.heartbeat_timeout for rank, ledger in ledgers.items() if ledger}
        if not self._job.quiet:
            self._say(finding.verdict.message, *failure_notices(job, finding, limits))

    @staticmethod
    def _say(*texts: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, "".join(f"hangless monitor: {text}\n" for text in texts).encode(errors="replace"))

    def _prune(self) -> None:
        for folder in {self._job.ledger_folder, self._job.report_folder}:
            if folder:
                folders.prune(Path(folder).parent)

    def _finish(self) -> None:
        """Covers the failure that nobody waited for, because the launcher killed the others first."""
        if self._judge.decided:
            return
        job = self._judge.full_snapshot()
        if verdict := post_mortem(job):
            filed = self._judge.file(job, verdict)
            if not self._job.quiet and not any(group.verdict for rank in job.ranks for group in rank.groups):
                self._say(filed.message)
        elif self._job.ledger_folder and all(r.left or (r.death and r.death.status == 0) for r in job.ranks):
            folders.remove(Path(self._job.ledger_folder))
