"""Acts on a rank whose watchdog has stopped writing its heartbeat.

Silence alone only gets the rank's stacks printed, since it may be in a long call that holds the GIL. If
one of its groups has a verdict that the rank cannot take, it is killed, because it would never raise.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from hangless.diagnosis._event import event_of
from hangless.diagnosis._notices import silence_notice
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.monitor.local._stack_collector import StackCollector
from hangless.record import _layout as layout
from hangless.record._events import Event, EventKind
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict

# A shorter silence may be the ordinary time between two heartbeats, whatever the user has set.
_MIN_HEARTBEAT_TIMEOUT = 0.5


class Heartbeats:
    """Enforces the option `heartbeat_timeout` on this host's ranks."""

    def __init__(
        self,
        observer: Observer,
        stack_collector: StackCollector,
        decided: Mapping[str, Verdict],
        print_notice: Callable[[str], None],
        publish: Callable[[Event], None],
    ) -> None:
        """`decided` has the verdict of each group that has failed. Its owner keeps adding to it."""
        self._observer = observer
        self._stack_collector = stack_collector
        self._decided = decided
        self._print_notice = print_notice
        self._publish = publish
        # For each rank, the last heartbeat before the silence that was reported, so that it is only once.
        self._reported: dict[int, int] = {}

    def check(self) -> None:
        active = [process for process in self._observer.ranks.values() if process.active]
        job_is_suspended = all(process.stopped for process in active)
        for process in active:
            if process.ledger and process.header and process.header.phase == layout.RUNNING:
                timeout = process.ledger.identity.heartbeat_timeout
                if process.silent_for >= max(timeout, _MIN_HEARTBEAT_TIMEOUT):
                    self._on_silence(process, process.header.heartbeat_at, timeout, job_is_suspended)

    def _on_silence(
        self, process: RankProcess, last_heartbeat: int, timeout: float, job_is_suspended: bool
    ) -> None:
        rank = process.peer.rank
        verdict = self._undelivered_verdict(process)
        if verdict is None and job_is_suspended:
            process.silent_for = 0.0
            return
        if verdict is None and self._reported.get(rank) == last_heartbeat:
            return
        if not self._stack_collector.collect([rank]):
            return  # A later check will find the stacks there.
        snapshot = process.snapshot(0)
        has_resumed = process.ledger and process.ledger.header().heartbeat_at != last_heartbeat
        if snapshot.death or snapshot.left or has_resumed:
            return
        self._reported[rank] = last_heartbeat
        notice = silence_notice(snapshot, process.silent_for, timeout, verdict)
        self._print_notice(notice)
        job = JobSnapshot(self._observer.job.world_size, time.monotonic(), (snapshot,))
        self._publish(event_of(EventKind.WARNING, Verdict(Cause.FROZEN, (rank,), notice), job))
        if verdict:
            process.silent_for = 0.0
            process.kill()

    def _undelivered_verdict(self, process: RankProcess) -> Verdict | None:
        """The verdict of a failed group that the rank still takes for healthy."""
        # A watched group's verdict raises nothing, so a rank loses nothing by missing it.
        groups = (group for group in process.snapshot(0).groups if not group.watched)
        keys = (group.key for group in groups if not group.left and not group.verdict)
        return next((self._decided[key] for key in keys if key in self._decided), None)
