"""Keeps track of a host's ranks from outside, and turns what it sees into snapshots."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from hangless import _native
from hangless.diagnosis._text import signal_name
from hangless.monitor._protocol import JobInfo, Peer
from hangless.monitor.net._messages import MAX_HISTORY
from hangless.record import _folders as folders
from hangless.record._layout import UnreadableError
from hangless.record._reader import Header, LedgerReader, open_ledger
from hangless.record._snapshot import Death, JobSnapshot, RankSnapshot, Stacks
from hangless.system import _procfs as process

# A watchdog beats five times a second.
_SILENT_AFTER = 0.45
# A longer gap between two readings means that the observer was not running.
MAX_COUNTED_GAP = 1.0
_FORGET_GROUPS_BEYOND = 128


def finished_groups(ranks: tuple[RankSnapshot, ...]) -> set[str]:
    """The groups that all members have left, once there are enough of them to be worth forgetting."""
    if not any(len(rank.groups) > _FORGET_GROUPS_BEYOND for rank in ranks):
        return set()
    groups = [group for rank in ranks for group in rank.groups if group.left and not group.verdict]
    left = Counter(group.key for group in groups)
    return {group.key for group in groups if left[group.key] == len(group.members)}


def _death_from(wait_status: int | None, at: float) -> Death:
    if wait_status is None:
        return Death(at)
    if not os.WIFSIGNALED(wait_status):
        return Death(at, status=os.WEXITSTATUS(wait_status))
    number = os.WTERMSIG(wait_status)
    return Death(at, signal_name(number))


class RankProcess:
    """One rank."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.ledger: LedgerReader | None = None
        self.header: Header | None = None
        self.death: Death | None = None
        self.stopped = False
        self.tracing = threading.Lock()
        """Held while py-spy pauses the rank, which is then not stopped by anyone's debugger."""
        self.dumping = threading.Lock()
        self.gil_held = False
        self.stacks: Stacks | None = None
        self.silent_for = 0.0
        self.dump_fd: int | None = None
        self.pidfd: int | None = None
        self._read_at = time.monotonic()
        self._slept_at_silence: int | None = None
        with contextlib.suppress(OSError):  # Gone, or a kernel without them: `probe` covers both.
            pidfd = _native.pidfd(peer.pid)
            status = process.status_of(peer.pid)
            if status and status.started != peer.started:
                os.close(pidfd)
            else:
                self.pidfd = pidfd
        self.probe()

    def adopt(self, pidfd: int) -> None:
        """The rank's own pidfd, which tells how it ended even if that was before we began."""
        if self.pidfd is not None:
            os.close(pidfd)
            return
        self.pidfd = pidfd
        if self.death:
            self.death = _death_from(process.reaped_status(pidfd), self.death.at)

    @property
    def active(self) -> bool:
        return self.death is None and not (self.ledger and self.ledger.left)

    def owns_pid(self) -> bool:
        """Whether the rank's pid still belongs to it. Any thread may ask."""
        try:
            status = process.status_of(self.peer.pid)
        except OSError:
            return False
        return status is not None and status.started == self.peer.started

    def kill(self) -> None:
        """Sends SIGKILL to the rank, and not to a process that has since been given its pid."""
        with contextlib.suppress(ProcessLookupError):
            # A Python that was built against old kernel headers lacks the function.
            if self.pidfd is not None and hasattr(signal, "pidfd_send_signal"):
                signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)
            elif self.owns_pid():
                os.kill(self.peer.pid, signal.SIGKILL)

    def probe(self) -> None:
        if self.death:
            return
        try:
            status = process.status_of(self.peer.pid)
        except OSError:
            return
        if status is None or status.started != self.peer.started or status.state == "X":
            reaped = None if self.pidfd is None else process.reaped_status(self.pidfd)
            self.death = _death_from(reaped, time.monotonic())
        # A large process takes long to free its memory; it is dead from the moment it begins to.
        elif status.state == "Z" or (status.exiting and status.wait_status):
            self.death = _death_from(status.wait_status, time.monotonic())
        self.stopped = (
            not self.death
            and status is not None
            and (status.state == "T" or (status.state == "t" and not self.tracing.locked()))
        )

    def read_header(self) -> bool:
        """The cheap check. Returns whether the rank has news or a stalled call."""
        if self.ledger is None:
            return False
        before, self.header, now = self.header, self.ledger.header(), time.monotonic()
        if before and before.heartbeat_at == self.header.heartbeat_at:
            self.silent_for += min(now - self._read_at, MAX_COUNTED_GAP)
        else:
            self.silent_for, self.gil_held, self._slept_at_silence = 0.0, False, None
        self._read_at = now
        if self.active and now - self.header.heartbeat_at / 1e9 > _SILENT_AFTER:
            self._ask_why_silent(self.header.watchdog_thread)
        return not before or (before.notes_end, before.stalled_at) != (
            self.header.notes_end,
            self.header.stalled_at,
        )

    def _ask_why_silent(self, watchdog: int) -> None:
        """A thread that waits for the GIL wakes every few milliseconds; one stuck elsewhere does not."""
        self.probe()
        slept = process.times_slept(self.peer.pid, watchdog) if watchdog else 0
        if self._slept_at_silence is None or self.stopped:
            self._slept_at_silence = slept
        self.gil_held = slept - self._slept_at_silence >= 8

    def snapshot(self, history: int) -> RankSnapshot:
        self.probe()  # First: the ledger of a rank seen dead is then known to be final.
        bare = RankSnapshot(self.peer.rank, pid=self.peer.pid, has_ledger=False)
        return replace(
            self.ledger.snapshot(history) if self.ledger else bare,
            death=self.death,
            stopped=self.stopped,
            gil_held=self.gil_held,
            stacks=self.stacks,
        )

    def close(self) -> None:
        for fd in (self.pidfd, self.dump_fd, self.ledger.fd if self.ledger else None):
            if fd is not None:
                os.close(fd)


class Observer:
    def __init__(self, job: JobInfo) -> None:
        self.job = job
        self.ranks: dict[int, RankProcess] = {}

    def add(self, peer: Peer, ledger: LedgerReader | None = None) -> RankProcess:
        watched = self.ranks.get(peer.rank) or self.ranks.setdefault(peer.rank, RankProcess(peer))
        if watched.ledger is None and ledger is None and peer.ledger_fd >= 0:
            ledger = self._open(f"/proc/{peer.pid}/fd/{peer.ledger_fd}")
        if watched.ledger is None:
            watched.ledger = ledger
        elif ledger:
            ledger.close()
        return watched

    def add_ledger(self, ledger: LedgerReader) -> RankProcess:
        return self.add(Peer(ledger.identity.rank, ledger.identity.pid, ledger.identity.started), ledger)

    def _open(self, path: str | Path) -> LedgerReader | None:
        try:
            ledger = open_ledger(path) if os.path.isfile(path) else None
        except (OSError, UnreadableError):
            return None
        if ledger and ledger.identity.job != self.job.name:
            ledger.close()
            return None
        return ledger

    def discover(self) -> None:
        """Finds the ranks that wrote a ledger but have not spoken to this observer."""
        known = {rank for rank, watched in self.ranks.items() if watched.ledger}
        if self.job.ledger_folder is None or len(known) == self.job.world_size:
            return
        folder = Path(self.job.ledger_folder)
        for path in set(folders.ledgers_in(folder)) - {folders.ledger_path(folder, rank) for rank in known}:
            if ledger := self._open(path):
                self.add_ledger(ledger)

    @property
    def must_poll(self) -> bool:
        """Without a pidfd, nothing says when a rank ends."""
        return any(watched.active and watched.pidfd is None for watched in self.ranks.values())

    def ended_well(self) -> bool:
        ranks = self.snapshot().ranks
        return all(not r.left.failure if r.left else r.death and r.death.status == 0 for r in ranks)

    def remove_ledgers_if_clean(self) -> None:
        ranks = self.snapshot().ranks
        if self.job.ledger_folder and all(r.left or (r.death and r.death.status == 0) for r in ranks):
            folders.remove(Path(self.job.ledger_folder))

    def read_headers(self) -> bool:
        news = [watched.read_header() for watched in self.ranks.values()]
        return any(news)

    def snapshot(self, history: int = 0) -> JobSnapshot:
        ranks = tuple(watched.snapshot(history) for _, watched in sorted(self.ranks.items()))
        if finished := finished_groups(ranks):
            self.forget_groups(finished)
        return JobSnapshot(self.job.world_size, time.monotonic(), ranks)

    def own_snapshot(self, in_full: bool) -> JobSnapshot:
        """For a judge that has no other."""
        return self.snapshot(MAX_HISTORY // max(1, len(self.ranks)) if in_full else 0)

    def spanning(self, keys: Collection[str]) -> set[str]:
        """Those of the groups that have a member on another host."""
        ledgers = (watched.ledger for watched in self.ranks.values() if watched.ledger and keys)
        views = {view.key: view for ledger in ledgers for view in ledger.groups() if view.key in keys}
        return {key for key, view in views.items() if not all(rank in self.ranks for rank in view.members)}

    def forget_groups(self, finished: set[str]) -> None:
        for watched in self.ranks.values():
            if watched.ledger:
                watched.ledger.forget_groups(finished)

    def close(self) -> None:
        while self.ranks:
            self.ranks.popitem()[1].close()
