"""The monitor's main loop. It sleeps until a rank speaks, a process ends, or a tick comes."""

from __future__ import annotations

import os
import selectors
import socket
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hangless.diagnosis.model._silent_hosts import with_unseen_ranks
from hangless.monitor import _protocol as protocol
from hangless.monitor._hosts import Network
from hangless.monitor.local._digests import DigestComparer
from hangless.monitor.local._heartbeats import Heartbeats
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.monitor.local._stack_collector import StackCollector, timeout_is_near
from hangless.monitor.shrink._arbiter import Arbiter
from hangless.monitor.shrink._waiters import Waiters
from hangless.monitor.status._local import LocalStatus
from hangless.monitor.status._server import StatusServer
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._notifier import Notifier
from hangless.monitor.verdicts._post_mortem import run_post_mortem
from hangless.monitor.verdicts._stderr import StderrPrinter
from hangless.record import _folders as folders
from hangless.record._reader import LedgerReader
from hangless.record._verdict import Cause
from hangless.system import _unix_socket as unix_socket

if TYPE_CHECKING:
    from hangless.monitor.cluster._node import ClusterNode

_TICK = 0.25
# After news, looks come faster for a while: some findings hold only a moment later.
_QUICK_TICK, _QUICK_FOR = 0.02, 0.12
_SHORTEST_GAP = 0.005
_VERDICT_TAKES = 1.0  # From another host, after this one's ranks have failed.
_COMPARING_TAKES = 3.0  # Ranks that ended well may turn out to have made other CUDA calls than the rest.


class Server:
    def __init__(self, listener: socket.socket, job: protocol.JobInfo) -> None:
        self._job = job
        self._observer = Observer(job)
        self._inspector = StackCollector(self._observer, self._tell, self._wake)
        self._comparer = DigestComparer(self._observer)
        self._voice = StderrPrinter(self._observer)
        self._herald = Notifier(self._tell, self._voice.announce)
        self._judge = Diagnoser(job, self._herald, self._has_stacks)
        self._heartbeats = Heartbeats(self._observer, self._inspector, self._herald.decided, self._voice.say)
        self._applicants, self._arbiter = Waiters(self._observer), Arbiter()
        self._star: ClusterNode | None = None
        self._is_stirred = True
        self._connections: dict[socket.socket, int | None] = {}
        self._by_rank: dict[int, socket.socket] = {}
        self._followed: set[int] = set()
        self._quick_until = 0.0
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._selector = selectors.DefaultSelector()
        self._glimpse = LocalStatus(self._observer, self._tell, self._wake)
        self._visitors = StatusServer(job.name, self._glimpse, self._selector)
        self._on_readable(listener, partial(self._accept, listener))
        self._on_readable(self._wake_fd, partial(os.eventfd_read, self._wake_fd))

    def serve(self) -> None:
        self._observer.discover()
        # Ranks have been talking since before this process began.
        while self._handle_events(0) and not self._star:
            pass
        self._prune()
        while self._is_needed and not self._star:
            self._watch_alone()
        if self._star:
            self._watch_with_others(self._star)
        else:
            self._finish()

    @property
    def _is_needed(self) -> bool:
        return bool(self._connections) or any(watched.active for watched in self._observer.ranks.values())

    def _watch_alone(self) -> None:
        self._follow_processes()
        quick = time.monotonic() < self._quick_until
        if self._handle_events(_QUICK_TICK if quick else _TICK):
            quick = True
            self._quick_until = time.monotonic() + _QUICK_FOR
        if self._star:
            return
        self._judge.suspicions.add(self._comparer.compare())
        if self._observer.read_headers() or quick or self._observer.must_poll or self._judge.expects_news:
            began = time.monotonic()
            self._observer.discover()
            job = self._judge.look(lambda in_full: with_unseen_ranks(self._observer.own_snapshot(in_full)))
            if timeout_is_near(job):
                self._inspector.spy_ahead(job)
            # Many alarmed ranks must not turn this into a busy loop.
            time.sleep(max(_SHORTEST_GAP, min(time.monotonic() - began, _QUICK_TICK)))
        self._arbitrate()
        self._heartbeats.check()
        self._visitors.poll(None)

    def _arbitrate(self) -> None:
        for petition in self._applicants.changes():
            self._arbiter.hear(b"", petition)
            if decision := self._arbiter.answer_to(petition):
                self._applicants.answer(decision)
        if self._arbiter.groups:
            for _, decision in self._arbiter.settle(self._observer.snapshot()):
                self._applicants.answer(decision)

    def _watch_with_others(self, star: ClusterNode) -> None:
        """It stays after its ranks, as a hub or an arbiter may have to."""
        needed_at = time.monotonic()
        while star.farewell is None:
            self._follow_processes()
            self._handle_events(star.nap())
            stirred, self._is_stirred = self._is_stirred, False
            star.step(stirred=stirred, is_over=not self._is_needed)
            self._heartbeats.check()
            self._visitors.poll(star.canvass)
            if self._is_needed:
                needed_at = time.monotonic()
            elif star.farewell is None and not self._voice.is_muted:
                has_more_to_say = time.monotonic() < needed_at + self._more_to_say_within(star)
                if not has_more_to_say:
                    self._voice.mute()
        if star.farewell.post_mortem and not self._job.quiet:
            self._voice.say(star.farewell.post_mortem)
        self._voice.mute()
        if not star.farewell.failed and not self._herald.has_ruled:
            self._remove_ledgers()
        star.close()

    def _more_to_say_within(self, star: ClusterNode) -> float:
        if self._herald.has_ruled:
            return 0.0
        if not self._observer.ended_well():
            return _VERDICT_TAKES
        return _COMPARING_TAKES if star.has_digests_to_compare() else 0.0

    def _join_star(self, network: Network, fds: list[int]) -> None:
        if self._star is None:
            from hangless.monitor.cluster._node import ClusterNode  # A job on one host never loads ZeroMQ.

            parts = self._observer, self._inspector, self._herald, self._applicants, self._arbiter
            self._star = ClusterNode(network, *parts, self._glimpse)
            for fd in self._star.fds:
                self._on_readable(fd, lambda: None)
        self._star.learn(network, socket.socket(fileno=fds[0]) if fds else None)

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
        elif isinstance(message, protocol.DiagnosisRequest) and message.alarmed and self._star:
            self._star.alarm()
        may_be_late = self._star.may_be_late if self._star else self._judge.may_be_late
        unix_socket.send(connection, protocol.Ack(may_be_late))

    def _tell(self, rank: int, message: protocol.Message) -> bool:
        if rank in self._by_rank and unix_socket.send(self._by_rank[rank], message):
            return True
        if isinstance(message, protocol.Log):
            self._voice.say(message.text)
        return False

    def _has_stacks(self, ranks: Collection[int]) -> bool:
        ready = self._inspector.ready(ranks)
        if not ready:
            self._quick_until = time.monotonic() + _QUICK_FOR
        return ready

    def _prune(self) -> None:
        for folder in {self._job.ledger_folder, self._job.report_folder}:
            if folder:
                folders.prune(Path(folder).parent)

    def _finish(self) -> None:
        """Covers the failure that nobody waited for, because the launcher killed the others first."""
        if self._judge.decided:
            return
        job = self._observer.own_snapshot(in_full=True)
        failed, verdict = run_post_mortem(job, self._judge, spans_hosts=False)
        if not failed:
            self._remove_ledgers()
        elif verdict and not self._job.quiet:
            # After a mismatch that was found this late, all ranks have ended well.
            is_launchers = self._job.launcher_speaks and verdict.cause is not Cause.MISMATCH
            if not is_launchers:
                self._voice.say(verdict.message)

    def _remove_ledgers(self) -> None:
        ranks = self._observer.snapshot().ranks
        if self._job.ledger_folder and all(r.left or (r.death and r.death.status == 0) for r in ranks):
            folders.remove(Path(self._job.ledger_folder))
