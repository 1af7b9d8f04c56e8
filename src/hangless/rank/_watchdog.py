"""The thread in each rank that writes heartbeats, asks the monitor for verdicts, and applies them."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable

from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.monitor import _protocol as protocol
from hangless.monitor._hosts import Network
from hangless.monitor.local._observer import MAX_COUNTED_GAP, Observer
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._notifier import Notifier
from hangless.monitor.verdicts._warnings import responsive_ranks
from hangless.rank._context import RankContext
from hangless.rank._monitor_client import MonitorClient
from hangless.rank._registry import GroupRegistry
from hangless.rank._supervised import SupervisedGroup
from hangless.rank.process._motion import MotionSensor
from hangless.rank.process._stacks import StackDump, take_stacks
from hangless.rank.process._tracer import Tracer
from hangless.record import _layout as layout
from hangless.record._events import Event, EventKind
from hangless.record._reader import LedgerReader
from hangless.record._snapshot import JobSnapshot
from hangless.system import _sigterm_delay as sigterm_delay
from hangless.system._threads import start_thread

_log = logging.getLogger("hangless")
# Between two rounds, and so between two heartbeats. The monitor's limit for silence builds on it.
_ROUND_INTERVAL = 0.2
# Between two rounds, and two requests, while a group has only just begun to wait for its verdict.
_URGENT_INTERVAL = 0.05
# After this, a group's wait is no longer urgent: a verdict that can be proved has come by then.
_URGENT_TIMEOUT = 2.0
# Between two requests after that, and while a call is only slow. They check that the monitor answers.
_REQUEST_INTERVAL = 1.0
# After this, a group that still waits for its verdict fails without one. No diagnosis takes so long.
_DIAGNOSIS_TIMEOUT = 8.0
# Between two looks of a rank that waits to end. It polls, since it may be in a signal handler.
_JUDGEMENT_POLL_INTERVAL = 0.005


class Watchdog:
    """Enforces the deadlines of a rank's groups.

    Verdicts come from the host's monitor. While that is silent, the watchdog runs the same diagnosis
    itself, on the ledgers that it can read.
    """

    def __init__(
        self,
        context: RankContext,
        registry: GroupRegistry,
        stack_dump: Callable[[], StackDump],
        is_idle: Callable[[threading.Thread], bool],
    ) -> None:
        """`is_idle` says whether a thread can be left out of the stacks, since it has nothing to run."""
        self._context = context
        self._registry = registry
        self._stack_dump = stack_dump
        self._is_idle = is_idle
        self._tracer = Tracer(context.ledger, is_idle)
        self._monitor = MonitorClient(context.address("monitor"), context.info, self._hello, context.events)
        self._motion = MotionSensor()
        self._fallback_observer = Observer(context.info)
        self._fallback_diagnoser = Diagnoser(context.info, Notifier(self._tell_self), publish=self._publish)
        self._waited_for_verdict: dict[SupervisedGroup, float] = {}
        """For each group that needs a verdict, the seconds since it first did."""
        self._why_undiagnosed = "the diagnosis gave no verdict"
        self._last_request_at = 0.0
        self._last_round_at = 0.0
        self._stopping = False
        self._release: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        # On the caller's thread, which may go on to hold the GIL for good. The monitor must exist by then.
        self._monitor.maintain()
        self._thread = start_thread("watchdog", self._run)
        self._context.ledger.store(layout.WATCHDOG_THREAD, self._thread.native_id or 0)
        self._context.ledger.store(layout.DUMP_SIGNAL, self._stack_dump().number)

    def tell_network(self, network: Network, listener: socket.socket | None) -> None:
        """Passes what is known of the job's hosts on to the monitor. Any thread may call it.

        It takes over `listener`, on which this host's monitor is to answer the others.
        """
        self._monitor.tell_network(network, listener)

    def stop(self, timeout: float, release: Callable[[], None]) -> None:
        """Ends the thread. That calls `release` as its last step, so that nothing is closed under it."""
        self._release = release
        self._stopping = True  # Last: the thread calls `_release` once it sees this.
        self._context.alarm()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def await_judgement(self) -> None:
        """After SIGTERM under Slurm, waits until the monitor no longer needs this rank to live."""
        context = self._context
        if self._thread and self._thread is not threading.current_thread():
            while context.signals.awaits_judgement and not self._stopping:
                time.sleep(_JUDGEMENT_POLL_INTERVAL)

    def close_after_fork(self) -> None:
        self._monitor.close_after_fork()
        self._fallback_observer.close()

    def _hello(self) -> tuple[protocol.Hello, list[int]]:
        """The first message to a monitor, and the descriptors that go with it."""
        context = self._context
        hello = protocol.Hello(context.rank, tuple(context.peers.values()))
        return hello, [context.ledger.fd, self._stack_dump().fd]

    def _run(self) -> None:
        is_urgent = False
        while True:
            was_woken = self._sleep(_URGENT_INTERVAL if is_urgent else _ROUND_INTERVAL)
            if self._stopping:
                break
            try:
                is_urgent = self._round(was_woken)
            except Exception:  # Without this thread no deadline would be enforced.
                _log.exception(
                    "hangless: the watchdog met an error, and goes on. Keep this traceback for a bug report."
                )
                time.sleep(_ROUND_INTERVAL)
        try:
            for message in self._monitor.messages():
                if isinstance(message, protocol.Log):
                    self._handle_message(message)
            self._monitor.leave()
        finally:
            self._monitor.close()
            self._fallback_observer.close()
            self._release()

    def _sleep(self, seconds: float) -> bool:
        """Sleeps until an alarm or a message comes. Returns whether there was an alarm."""
        sources = select.poll()
        sources.register(self._context.alarm_fd, select.POLLIN)
        if self._monitor.socket:
            sources.register(self._monitor.socket, select.POLLIN)
        sources.poll(seconds * 1000)
        with contextlib.suppress(BlockingIOError):
            return bool(os.eventfd_read(self._context.alarm_fd))
        return False

    def _round(self, was_woken: bool) -> bool:
        """Does all that is due. Returns whether the next round should come soon."""
        ledger = self._context.ledger
        ledger.beat()
        self._motion.sample()
        ledger.store(layout.DUMP_SIGNAL, self._stack_dump().number)  # The program may have taken the signal.
        sigterm_delay.renew()
        for message in self._monitor.messages():
            self._handle_message(message)
        while not self._context.deferred.empty():
            self._context.deferred.get()()
        if self._stopping:  # A deferred task has closed the last group.
            return False
        self._monitor.maintain()
        if self._context.links.exist:
            self._context.links.exchange(ledger.stalled_at())

        now = time.monotonic()
        self._poll_groups(now)
        self._context.gpus.update()  # After the polling, which may find a fault, and before the request.
        needs_verdict = bool(self._waited_for_verdict)
        is_urgent = any(seconds < _URGENT_TIMEOUT for seconds in self._waited_for_verdict.values())
        if needs_verdict or self._has_blocked_call():
            self._tracer.renew()  # Before the request, so that the diagnosis finds the trace.
        is_due = now - self._last_request_at > (_URGENT_INTERVAL if is_urgent else _REQUEST_INTERVAL)
        # The first request may have gone to a monitor that was lost.
        was_woken |= is_due and self._context.info.judges_stops and self._context.signals.awaits_judgement
        if was_woken or (is_due and (needs_verdict or self._has_blocked_call())):
            self._last_request_at = now
            self._request_diagnosis(was_woken or needs_verdict)

        for group, seconds in self._waited_for_verdict.items():
            if seconds > _DIAGNOSIS_TIMEOUT:
                group.fail_undiagnosed("the ledger is full" if ledger.lost_notes else self._why_undiagnosed)
        return is_urgent or any(group.needs_polling() for group in self._registry.open_groups())

    def _poll_groups(self, now: float) -> None:
        """Finds the groups that need a verdict, and counts how long each has."""
        # A long gap means that this process was suspended, which counts toward no deadline.
        elapsed = min(now - self._last_round_at, MAX_COUNTED_GAP)
        self._last_round_at = now
        before = self._waited_for_verdict
        self._waited_for_verdict = {
            group: before[group] + elapsed if group in before else 0.0
            for group in self._registry.open_groups()
            if group.poll()
        }

    def _has_blocked_call(self) -> bool:
        """Whether a call has noted, since about the last round, that it is still blocked."""
        return time.monotonic_ns() - self._context.ledger.stalled_at() < _ROUND_INTERVAL * 1e9

    def _request_diagnosis(self, is_alarmed: bool) -> None:
        self._monitor.ask(is_alarmed)
        if self._monitor.is_being_replaced:
            self._handle_message(protocol.Ack(may_be_late=True))
        elif self._monitor.is_silent:
            try:
                self._diagnose_without_monitor()
            except Exception as error:
                self._why_undiagnosed = f"the diagnosis failed with {error!r}"

    def _diagnose_without_monitor(self) -> None:
        """Runs the monitor's diagnosis here. It has no stacks, and its verdicts reach only this rank."""
        observer = self._fallback_observer
        if self._context.rank not in observer.ranks:
            observer.add_ledger(LedgerReader(os.dup(self._context.ledger.fd)))
        for peer in list(self._context.peers.values()):
            observer.add(peer)
        observer.read_headers()
        observer.discover()
        self._fallback_diagnoser.diagnose_now(
            lambda in_full: with_silent_ranks(observer.snapshot_for_diagnosis(in_full))
        )
        self._handle_message(protocol.Ack(self._fallback_diagnoser.may_be_late))

    def _publish(self, job: JobSnapshot, event: Event) -> None:
        """Publishes an event of the diagnosis without a monitor, which every rank makes."""
        # Only one rank's diagnoser passes a verdict on. But each passes on a warning.
        is_first = self._context.rank == min(responsive_ranks(job), default=self._context.rank)
        if event.kind is EventKind.VERDICT or is_first:
            self._context.events.publish(event)

    def _tell_self(self, rank: int, message: protocol.Message) -> bool:
        if rank == self._context.rank:
            self._handle_message(message)
        return True

    def _handle_message(self, message: protocol.Message) -> None:
        ledger = self._context.ledger
        match message:
            case protocol.Ack(may_be_late=True):
                # The diagnosis works and has a reason to wait, so `_DIAGNOSIS_TIMEOUT` must not run out.
                # It cannot be trusted on that if this rank's ledger lacks notes.
                if not ledger.lost_notes:
                    self._waited_for_verdict = {
                        group: min(seconds, _URGENT_TIMEOUT)
                        for group, seconds in self._waited_for_verdict.items()
                    }
            case protocol.Fail(verdict, keys, completed):
                for group in self._registry.open_groups():
                    if group.membership.key in keys:
                        group.fail(verdict, completed)
            case protocol.Gone(rank):
                self._registry.mark_rank_dead(rank)
            case protocol.Trace():
                self._context.sample_calls(True)
                self._tracer.take()
                self._monitor.ask(True)
            case protocol.Inspect():
                self._context.sample_calls(False)  # First: stacks count only if no record is newer.
                stacks = take_stacks(ledger.identity.libraries, self._is_idle)
                self._monitor.send(protocol.Inspected(stacks))
            case protocol.Probe(is_first, sample_for, with_stacks):
                has_moved = self._motion.probe(is_first=is_first, sample_for=sample_for)
                taken = take_stacks(ledger.identity.libraries, self._is_idle) if with_stacks else None
                self._monitor.send(protocol.Probed(has_moved, taken))
            case protocol.StopJudged():
                self._context.signals.note_judged()
            case protocol.Log(text):
                _log.warning(f"hangless: {text}")
