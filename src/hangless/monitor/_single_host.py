"""What the monitor does in a job on one host: it reads all ranks itself, and diagnoses on the spot.

This is not a cluster of one host, because that would load ZeroMQ.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Collection

from hangless.diagnosis.model._job_index import is_blameless
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.monitor.idle._announcer import IdleAnnouncer
from hangless.monitor.idle._judge import IdleJudge
from hangless.monitor.idle._watch import IdleWatch
from hangless.monitor.local._digests import DigestComparer
from hangless.monitor.local._long_waits import LongWaitSampler
from hangless.monitor.local._observer import Observer
from hangless.monitor.local._stack_collector import StackCollector, timeout_is_near
from hangless.monitor.shrink._arbiter import Arbiter
from hangless.monitor.shrink._waiters import Waiters
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._notifier import Notifier
from hangless.monitor.verdicts._post_mortem import run_post_mortem
from hangless.monitor.verdicts._printing_rule import claims_post_mortem
from hangless.monitor.verdicts._stderr import StderrPrinter
from hangless.monitor.verdicts._stops import StopJudge
from hangless.record._snapshot import JobSnapshot

# While nothing happens, the ledgers' headers are read this often. A watchdog writes about as often.
_POLL_INTERVAL = 0.25
# Some findings hold only a moment after the event that causes them. So for `_FAST_POLL_DURATION`
# after each event, the diagnosis is repeated at the fast interval.
_FAST_POLL_INTERVAL = 0.02
_FAST_POLL_DURATION = 0.12
# The shortest pause after a diagnosis, so that many alarmed ranks cannot cause a busy loop.
_MIN_DIAGNOSIS_DELAY = 0.005


class SingleHost:
    """The monitor's mode until a rank says that the job has other hosts. See `Mode` in `_server.py`."""

    remote_status = None

    def __init__(
        self,
        observer: Observer,
        stack_collector: StackCollector,
        notifier: Notifier,
        printer: StderrPrinter,
        waiters: Waiters,
        arbiter: Arbiter,
        idle_watch: IdleWatch,
    ) -> None:
        self._observer = observer
        self._stack_collector = stack_collector
        self._printer = printer
        self._waiters = waiters
        self._arbiter = arbiter
        self._comparer = DigestComparer(observer)
        self._long_waits = LongWaitSampler(stack_collector.ask_watchdogs)
        self._diagnoser = Diagnoser(
            observer.job, notifier, self._has_stacks, publish=lambda _, event: notifier.publish(event)
        )
        self._stop_judge = StopJudge(
            observer.job,
            self._diagnoser,
            notifier,
            self._has_stacks,
            lambda ranks, _: notifier.release_stopped(ranks),
            spans_hosts=False,
        )
        self._idle_watch = idle_watch
        self._idle_judge = IdleJudge(observer.job, self._diagnoser.write_report, notifier.publish)
        self._idle_announcer = IdleAnnouncer(observer, notifier, printer)
        self._has_run_post_mortem = False
        self._fast_until = 0.0
        self._is_polling_fast = False

    @property
    def may_be_late(self) -> bool:
        return self._diagnoser.may_be_late

    def may_exit(self, *, is_over: bool) -> bool:
        """Ranks that have finished are watched until they exit, since the last may be stuck."""
        return is_over and not self._idle_judge.keeps_watching([self._idle_watch.idleness()])

    def on_alarm(self) -> None:
        """Does nothing: the rank's message is an event, and every event leads to a diagnosis."""

    def on_leaving(self, connection: socket.socket) -> None:
        connection.close()

    def sleep_time(self) -> float:
        # Decided before the sleep, so that every short sleep is followed by a diagnosis.
        self._is_polling_fast = time.monotonic() < self._fast_until
        return _FAST_POLL_INTERVAL if self._is_polling_fast else _POLL_INTERVAL

    def step(self, *, had_events: bool, ranks_changed: bool, is_over: bool) -> None:
        if had_events:
            self._fast_until = time.monotonic() + _FAST_POLL_DURATION
        self._diagnoser.suspicions.add(self._comparer.compare())
        has_news = self._observer.read_headers() or had_events
        needs_polling = self._diagnoser.needs_polling or self._stop_judge.needs_polling
        if has_news or self._is_polling_fast or self._observer.must_poll or needs_polling:
            self._diagnose()
        self._decide_shrinks()
        self._judge_idleness()
        if is_over and not any(process.active for process in self._observer.ranks.values()):
            self._run_post_mortem()  # Now: a launcher does not wait for a monitor that outlasts its ranks.

    def _diagnose(self) -> None:
        began_at = time.monotonic()
        self._observer.discover()
        job = self._diagnoser.diagnose_now(self._snapshot)
        if not self._stop_judge.judge(job, in_full=False):
            self._stop_judge.judge(self._snapshot(True), in_full=True)
        self._long_waits.sample_if_due(job)
        if timeout_is_near(job):
            self._stack_collector.prefetch_native_frames(job)
        # Pause for as long as that took, within limits, to leave the processor to the ranks.
        time.sleep(max(_MIN_DIAGNOSIS_DELAY, min(time.monotonic() - began_at, _FAST_POLL_INTERVAL)))

    def _snapshot(self, in_full: bool) -> JobSnapshot:
        return with_silent_ranks(self._observer.snapshot_for_diagnosis(in_full))

    def _has_stacks(self, ranks: Collection[int]) -> bool:
        is_ready = self._stack_collector.collect(ranks)
        if not is_ready:  # A verdict waits for them, so diagnose again soon.
            self._fast_until = time.monotonic() + _FAST_POLL_DURATION
        return is_ready

    def _decide_shrinks(self) -> None:
        """Passes the ranks' requests straight to this monitor's arbiter, and its decisions back."""
        for request in self._waiters.take_changed_requests():
            self._arbiter.on_request(b"", request)
            if decision := self._arbiter.decision_for(request):
                self._waiters.answer(decision)
        if self._arbiter.groups:
            for _, decision in self._arbiter.decide(self._observer.snapshot()):
                self._waiters.answer(decision)

    def _judge_idleness(self) -> None:
        hosts = [self._idle_watch.idleness()] if self._idle_watch.is_still else []
        if self._idle_judge.is_due(hosts) and (ranks := self._idle_watch.snapshots_with_stacks()):
            job = JobSnapshot(self._observer.job.world_size, time.monotonic(), ranks)
            if notice := self._idle_judge.decide(hosts, job):
                self._idle_announcer.announce(notice)

    def finish(self) -> None:
        self._run_post_mortem()

    def _run_post_mortem(self) -> None:
        """Diagnoses the job that has ended. Only the first call does anything."""
        has_run, self._has_run_post_mortem = self._has_run_post_mortem, True
        if has_run or self._idle_judge.verdict:
            return
        decided = self._diagnoser.decided
        if not all(map(is_blameless, decided.values())):  # The report is written, and the ledgers stay.
            return
        job = self._observer.job
        snapshot = self._observer.snapshot_for_diagnosis(in_full=True)
        failed, verdict = run_post_mortem(snapshot, self._diagnoser, spans_hosts=False)
        if not failed and not decided:
            self._observer.remove_ledgers_if_clean()
        elif verdict and claims_post_mortem(job, verdict):
            self._printer.print(verdict.message)
