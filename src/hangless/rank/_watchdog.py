"""The thread in each rank that beats, asks for verdicts, and carries them out."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from hangless.diagnosis.model._silent_hosts import with_unseen_ranks
from hangless.monitor import _protocol as protocol
from hangless.monitor._hosts import Network
from hangless.monitor.local._observer import MAX_COUNTED_GAP, Observer
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._notifier import Notifier
from hangless.rank._monitor_client import MonitorClient
from hangless.rank.process._stacks import StackDump, take_stacks
from hangless.record import _layout as layout
from hangless.record._reader import LedgerReader, read_header
from hangless.system._threads import start_thread

if TYPE_CHECKING:
    from hangless.group._group import Group
    from hangless.rank._job import Job

_log = logging.getLogger("hangless")
_TICK, _ALARMED_TICK = 0.2, 0.05
# An alarm is repeated quickly at first. After that, and during a stall, the monitor is only checked on.
_URGENT_FOR, _SLOW_ASKING = 2.0, 1.0
# No diagnosis takes this long, so a group that is still alarmed fails without one.
_LAST_RESORT = 8.0


class Watchdog:
    def __init__(self, job: Job, dump: Callable[[], StackDump]) -> None:
        self._job = job
        self._dump = dump
        self._link = MonitorClient(job.address("monitor"), job.info, self._hello)
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._observer = Observer(job.info)
        self._stand_in = Diagnoser(job.info, Notifier(self._tell_self))
        self._alarmed_for: dict[Group, float] = {}
        self._trouble = "the diagnosis gave no verdict"
        self._asked_at = self._round_at = 0.0
        self._stopping = False
        self._release: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._link.maintain()  # Here, since the caller may go on to hold the GIL for good.
        self._thread = start_thread("watchdog", self._run)
        self._job.ledger.store(layout.WATCHDOG_THREAD, self._thread.native_id or 0)
        self._job.ledger.store(layout.DUMP_SIGNAL, self._dump().number)

    def defer(self, chore: Callable[[], None]) -> None:
        """Takes no lock, so a finalizer may call it. The chore waits for the next tick."""
        self._chores.put(chore)

    def tell_network(self, network: Network, listener: socket.socket | None) -> None:
        """From any thread. Takes over `listener`, on which this host's monitor is to answer the others."""
        self._link.tell_network(network, listener)

    def stop(self, patience: float, release: Callable[[], None]) -> None:
        """The thread calls `release` as it ends, so that nothing is closed under it."""
        self._release, self._stopping = release, True
        self._job.alarm()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(patience)

    def forget(self) -> None:
        self._link.forget()
        self._observer.close()

    def _hello(self) -> tuple[protocol.Hello, list[int]]:
        job = self._job
        return protocol.Hello(job.rank, tuple(job.peers.values())), [job.ledger.fd, self._dump().fd]

    def _run(self) -> None:
        urgent = False
        while True:
            rung = self._sleep(_ALARMED_TICK if urgent else _TICK)
            if self._stopping:
                break
            try:
                urgent = self._round(rung)
            except Exception:  # Without this thread no deadline would be enforced.
                _log.exception("hangless: the watchdog met an error, and goes on")
                time.sleep(_TICK)
        try:
            for message in self._link.messages():
                if isinstance(message, protocol.Log):
                    self._handle_message(message)
        finally:
            self._link.close()
            self._observer.close()
            self._release()

    def _sleep(self, seconds: float) -> bool:
        """Returns whether the alarm rang."""
        sources = select.poll()
        sources.register(self._job.alarm_fd, select.POLLIN)
        if self._link.socket:
            sources.register(self._link.socket, select.POLLIN)
        sources.poll(seconds * 1000)
        with contextlib.suppress(BlockingIOError):
            return bool(os.eventfd_read(self._job.alarm_fd))
        return False

    def _round(self, rung: bool) -> bool:
        job = self._job
        job.ledger.beat()
        job.ledger.store(layout.DUMP_SIGNAL, self._dump().number)
        for message in self._link.messages():
            self._handle_message(message)
        while not self._chores.empty():
            self._chores.get()()
        if self._stopping:
            return False
        self._link.maintain()
        now = time.monotonic()
        elapsed, self._round_at = min(now - self._round_at, MAX_COUNTED_GAP), now
        before = self._alarmed_for
        alarmed = {
            group: before.get(group, -elapsed) + elapsed for group in job.open_groups() if group.poll()
        }
        self._alarmed_for = alarmed
        urgent = any(seconds < _URGENT_FOR for seconds in alarmed.values())
        is_due = now - self._asked_at > (_ALARMED_TICK if urgent else _SLOW_ASKING)
        if rung or (is_due and (alarmed or self._is_stalled())):
            self._asked_at = now
            self._seek_verdict(rung or bool(alarmed))
        for group, seconds in self._alarmed_for.items():
            if seconds > _LAST_RESORT:
                group.fail_undiagnosed("the ledger is full" if job.ledger.lost_notes else self._trouble)
        return urgent or any(group.needs_polling() for group in job.open_groups())

    def _is_stalled(self) -> bool:
        return time.monotonic_ns() - read_header(self._job.ledger.fd).stalled_at < _TICK * 1e9

    def _seek_verdict(self, alarmed: bool) -> None:
        self._link.ask(alarmed)
        if self._link.is_silent:
            try:
                self._stand_in_for_monitor()
            except Exception as error:
                self._trouble = f"the diagnosis failed with {error!r}"

    def _stand_in_for_monitor(self) -> None:
        if self._job.rank not in self._observer.ranks:
            self._observer.add_ledger(LedgerReader(os.dup(self._job.ledger.fd)))
        for peer in list(self._job.peers.values()):
            self._observer.add(peer)
        self._observer.read_headers()
        self._observer.discover()
        self._stand_in.look(lambda in_full: with_unseen_ranks(self._observer.own_snapshot(in_full)))
        self._handle_message(protocol.Ack(self._stand_in.may_be_late))

    def _tell_self(self, rank: int, message: protocol.Message) -> bool:
        if rank == self._job.rank:
            self._handle_message(message)
        return True

    def _handle_message(self, message: protocol.Message) -> None:
        job = self._job
        match message:
            case protocol.Ack(may_be_late=True):
                if not job.ledger.lost_notes:
                    self._alarmed_for = {g: min(s, _URGENT_FOR) for g, s in self._alarmed_for.items()}
            case protocol.Fail(verdict, keys, completed):
                for group in job.open_groups():
                    if group.membership.key in keys:
                        group.fail(verdict, completed)
            case protocol.Gone(rank):
                job.dead.add(rank)
                for group in job.open_groups():
                    group.mark_rank_dead(rank)
            case protocol.Inspect():
                stacks = take_stacks(job.ledger.identity.libraries, job.completer.is_idle)
                self._link.send(protocol.Inspected(stacks))
            case protocol.Log(text):
                _log.warning(f"hangless: {text}")
