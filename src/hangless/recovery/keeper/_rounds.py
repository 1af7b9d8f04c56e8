"""The keeper's loop: it collects the ranks' answers, agrees with the other hosts, and sends the next plan."""

from __future__ import annotations

import time
from collections.abc import Callable

from msgspec.structs import replace

from hangless.recovery.keeper._disk import DiskWriter
from hangless.recovery.keeper._hosts import MAX_CHECK_INTERVAL
from hangless.recovery.keeper._meeting import Meeting, Site
from hangless.recovery.keeper._schedule import RoundReport, Schedule, merge, overdue_after, report_of
from hangless.recovery.keeper._slots import SnapshotId
from hangless.recovery.keeper._state import KeeperState

# The usual time from the ranks' answers to their next plan, on one host.
_LOCAL_LATENCY = 0.002
# A write to disk holds up the rounds, since it reads the committed slot. After this it is given up.
_DISK_TIMEOUT = 1800.0
_DISK_CHECK_INTERVAL = 0.1
# After a copy has failed, snapshots are committed without the mirror for at least this long.
_MIRROR_RETRY_DELAY = 120.0
_STOP = RoundReport(0, False, is_whole=False, is_last=False, cost=0.0, step_time=0.0, wants_stop=True)


class Rounds:
    """Runs the rounds of one attempt, on the thread that calls `run`."""

    def __init__(
        self,
        site: Site,
        state: KeeperState,
        meeting: Meeting,
        disk: DiskWriter,
        notify: Callable[[str], None],
    ) -> None:
        self._site = site
        self._state = state
        self._meeting = meeting
        self._disk = disk
        self._notify = notify
        self._schedule = Schedule(_LOCAL_LATENCY + (MAX_CHECK_INTERVAL if site.hosts.count > 1 else 0.0))
        self._retries_mirror_at = 0.0
        self._mirror_error = ""

    def run(self) -> None:
        """Returns when all loops have ended. Raises CancelledError once the keeper is closed."""
        state = self._state
        while True:
            report = self._agree(self._own_report())
            if report.wants_stop:
                state.stop_snapshots()
                return
            if not self._is_loop_ending():  # Else another host may have given its write up.
                self._disk.check_last()
            snapshot = state.snapshot_at(report.step, report.is_over)
            if report.is_whole and self._meeting.has_mirror:
                report = self._mirror(snapshot, report)
            with state.while_open():
                if report.is_whole:
                    state.commit(snapshot)
                    if (report.wants_saving or report.is_last) and not report.is_over:
                        self._disk.begin(snapshot, self._site.share)
                if report.is_last:
                    return
                step = self._schedule.next_step(report, state.every)
                for rank in state.clients:
                    state.lend(rank, step, overdue_after(report, step, state.every))

    def _own_report(self) -> RoundReport:
        answers = self._state.await_answers()
        if answers is None:
            return _STOP
        deadline = time.monotonic() + _DISK_TIMEOUT
        while self._disk.is_writing and time.monotonic() < deadline:
            if self._is_loop_ending():  # The ranks wait to take their last snapshot, which matters more.
                with self._state.while_open():
                    self._disk.cancel()
                break
            self._disk.pause(_DISK_CHECK_INTERVAL)
            self._state.sleep(0)
        return replace(merge(list(map(report_of, answers))), wants_saving=self._disk.is_due)

    def _is_loop_ending(self) -> bool:
        return any(position.has_ended for position in self._state.positions().values())

    def _agree(self, report: RoundReport) -> RoundReport:
        current = max((position.step for position in self._state.positions().values()), default=0)
        own = replace(report, current_step=current)
        return self._site.hosts.reduce(own, RoundReport, merge, self._state.sleep)

    def _mirror(self, snapshot: SnapshotId, report: RoundReport) -> RoundReport:
        """Copies the snapshot of the host before this one, and agrees again on whether the round is whole."""
        meeting = self._meeting
        source = meeting.mirrored
        if self._mirror_error:
            # That host has answered in a later round, so the link was at fault. A lost host gets a verdict.
            if source.host_name not in meeting.out_of_reach:
                self._notify(
                    f"snapshots cannot be mirrored from {self._mirror_error}. "
                    "They would be lost with that host."
                )
            meeting.out_of_reach.add(source.host_name)
            self._mirror_error = ""
        has_failed = source.host_name in meeting.out_of_reach
        # That host has answered in this round, so it is not lost. The loop must not wait for it again.
        if has_failed and not (
            time.monotonic() >= self._retries_mirror_at and meeting.is_connected_to(source)
        ):
            return self._agree(report)
        try:
            for rank in source.ranks:
                meeting.fetch(source, rank, snapshot, self._state.committed, self._state.sleep)
        except OSError as error:
            # Without the copy there is no commit. That host may be lost, and its copy here is the older.
            self._mirror_error = str(error)
            self._retries_mirror_at = time.monotonic() + _MIRROR_RETRY_DELAY
            return self._agree(replace(report, is_whole=False))
        meeting.out_of_reach.discard(source.host_name)
        return self._agree(report)
