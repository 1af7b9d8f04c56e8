"""The keeper's loop: it collects the ranks' answers, agrees with the other hosts, and sends the next plan."""

from __future__ import annotations

import time
from collections.abc import Callable

from msgspec.structs import replace

from hangless.recovery.keeper._disk import DiskWriter
from hangless.recovery.keeper._hosts import MAX_CHECK_INTERVAL
from hangless.recovery.keeper._meeting import Meeting, Site
from hangless.recovery.keeper._schedule import RoundReport, Schedule, merge, report_of
from hangless.recovery.keeper._slots import SnapshotId
from hangless.recovery.keeper._state import KeeperState

# The usual time from the ranks' answers to their next plan, on one host.
_LOCAL_LATENCY = 0.002
# A write to disk holds up the rounds, since it reads the committed slot. After this it is given up.
_DISK_TIMEOUT = 1800.0
_DISK_CHECK_INTERVAL = 0.1
# After the mirror has failed, snapshots are committed without it for this long.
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
        self._mirror_failed_at: float | None = None

    def run(self) -> None:
        """Returns when all loops have ended. Raises CancelledError once the keeper is closed."""
        state = self._state
        while True:
            report = self._agree(self._own_report())
            if report.wants_stop:
                state.stop_snapshots()
                return
            self._disk.check_last()
            snapshot = state.snapshot_at(report.step, report.is_over)
            if report.is_whole and self._meeting.has_mirror:
                # Without the copy there is no commit. That host may be lost, and its copy here is the older.
                report = self._agree(replace(report, is_whole=self._mirror(snapshot)))
            with state.while_open():
                if report.is_whole:
                    state.committed = snapshot
                    if (report.wants_saving or report.is_last) and not report.is_over:
                        self._disk.begin(snapshot, self._site.share)
                if report.is_last:
                    return
                step = self._schedule.next_step(report, state.every)
                for rank in state.clients:
                    state.lend(rank, step)

    def _own_report(self) -> RoundReport:
        answers = self._state.await_answers()
        if answers is None:
            return _STOP
        deadline = time.monotonic() + _DISK_TIMEOUT
        while self._disk.is_writing and time.monotonic() < deadline:
            self._disk.pause(_DISK_CHECK_INTERVAL)
            self._state.sleep(0)
        return replace(merge(list(map(report_of, answers))), wants_saving=self._disk.is_due)

    def _agree(self, report: RoundReport) -> RoundReport:
        current = max((position.step for position in self._state.positions().values()), default=0)
        own = replace(report, current_step=current)
        return self._site.hosts.reduce(own, RoundReport, merge, self._state.sleep)

    def _mirror(self, snapshot: SnapshotId) -> bool:
        """Copies the snapshot of the host before this one. Returns whether the round may be committed."""
        failed_at = self._mirror_failed_at
        if failed_at is not None and time.monotonic() < failed_at + _MIRROR_RETRY_DELAY:
            return True  # That host has answered in this round, so it is not lost but only out of reach.
        source = self._meeting.mirrored
        try:
            for rank in source.ranks:
                self._meeting.fetch(source, rank, snapshot, self._state.committed, self._state.sleep)
        except OSError as error:
            if failed_at is None:
                self._notify(f"snapshots cannot be mirrored from {error}. They would be lost with that host.")
            self._mirror_failed_at = time.monotonic()
            return False
        self._mirror_failed_at = None
        return True
