"""Keeps track of a host's ranks from outside, through their ledgers and /proc, and makes snapshots."""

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
from hangless.monitor.local._launched import awaited_peers, early_departure
from hangless.monitor.net._messages import MAX_HISTORY
from hangless.record import _folders as folders
from hangless.record._layout import UnreadableError
from hangless.record._reader import Header, LedgerReader, open_ledger
from hangless.record._report import FILE_NAME
from hangless.record._snapshot import Death, JobSnapshot, RankSnapshot, Stacks, State
from hangless.system import _procfs as procfs

# A watchdog writes five heartbeats a second. Once it has missed two, we look for the reason.
_SILENCE_TIMEOUT = 0.45
# A longer gap between two readings means that the reader was suspended, so no more of it is counted.
MAX_COUNTED_GAP = 1.0
# A silent watchdog that has woken this often is waiting for the GIL.
_MIN_WAKEUPS_FOR_GIL = 8
# Finished groups are forgotten once a rank has more groups than this.
_MAX_REMEMBERED_GROUPS = 128
# Stacks are dropped once the rank has made a later call, but not within this time: a rank may be absent
# from one group and busy in another, and its stacks must last until their verdict.
_MIN_STACK_LIFETIME = 5.0


def finished_groups(ranks: tuple[RankSnapshot, ...]) -> set[str]:
    """The healthy groups that all members have left. Empty while too few exist to be worth forgetting."""
    if not any(len(rank.groups) > _MAX_REMEMBERED_GROUPS for rank in ranks):
        return set()
    groups = [group for rank in ranks for group in rank.groups if group.left and not group.verdict]
    left = Counter(group.key for group in groups)
    return {group.key for group in groups if left[group.key] == len(group.members)}


def _death_from(wait_status: int | None, at: float) -> Death:
    if wait_status is None:
        return Death(at)
    if not os.WIFSIGNALED(wait_status):
        return Death(at, status=os.WEXITSTATUS(wait_status))
    return Death(at, signal_name(os.WTERMSIG(wait_status)))


def _unless_outdated(stacks: Stacks | None, rank: RankSnapshot) -> Stacks | None:
    """None for the stacks of a wait that is long over. A later verdict would show them as current."""
    if stacks is None or time.monotonic() < stacks.taken_at + _MIN_STACK_LIFETIME:
        return stacks
    times = (call.finished_at if call.state is State.DONE else call.issued_at for call in rank.operations)
    return None if any(at > stacks.taken_at for at in times) else stacks


def _news_marks(header: Header) -> tuple[int, ...]:
    """What changes with a new note or a stall. Notes move when they are compacted, in a new generation."""
    return header.generation, header.notes_end, header.stalled_at


class RankProcess:
    """A handle on one rank's process and ledger, with what was last seen of them."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.ledger: LedgerReader | None = None
        self.header: Header | None = None
        """The ledger's header as it was last read."""
        self.death: Death | None = None
        self.stopped = False
        """A signal or a debugger has stopped the process."""
        self.gil_held = False
        """The watchdog is silent because another thread does not release the GIL."""
        self.silent_for = 0.0
        """The seconds for which the heartbeat has been seen not to change."""
        self.stacks: Stacks | None = None
        self.dump_fd: int | None = None
        """The file that the rank writes a stack to when it gets its dump signal."""
        self.pidfd: int | None = None
        self.trace_lock = threading.Lock()
        """Held while our py-spy pauses the rank, so that `probe` does not take that for a debugger."""
        self.dump_lock = threading.Lock()
        """Guards the dump file, in which the stacks of two dumps at once could not be told apart."""
        self._header_read_at = time.monotonic()
        self._sleeps_before_silence: int | None = None
        with contextlib.suppress(OSError):  # It is gone, or the kernel has no pidfds. `probe` covers both.
            pidfd = _native.pidfd(peer.pid)
            # Checked after the opening, so that the pid cannot be reused in between.
            status = procfs.status_of(peer.pid)
            if status and status.started != peer.started:
                os.close(pidfd)
            else:
                self.pidfd = pidfd
        self.probe()

    def adopt_pidfd(self, pidfd: int) -> None:
        """Takes over a pidfd that the rank sent. It tells how the rank ended, even before we started."""
        if self.pidfd is not None:
            os.close(pidfd)
            return
        self.pidfd = pidfd
        if self.death:
            self.death = _death_from(procfs.reaped_status(pidfd), self.death.at)

    @property
    def active(self) -> bool:
        """Whether the rank has neither died nor left the job."""
        return self.death is None and not (self.ledger and self.ledger.left)

    @property
    def has_watchdog(self) -> bool:
        """Whether the rank has joined the job, and is still in it."""
        return self.active and self.ledger is not None

    def owns_pid(self) -> bool:
        """Whether the rank's pid still belongs to it. Any thread may ask."""
        try:
            status = procfs.status_of(self.peer.pid)
        except OSError:
            return False
        return status is not None and status.started == self.peer.started

    def kill(self) -> None:
        """Sends SIGKILL to the rank, and not to a process that has since been given its pid."""
        # A Python that was built against old kernel headers lacks the function, and a sandbox may refuse it.
        if self.pidfd is not None and hasattr(signal, "pidfd_send_signal"):
            with contextlib.suppress(OSError):
                signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)
                return
        with contextlib.suppress(ProcessLookupError):
            if self.owns_pid():
                os.kill(self.peer.pid, signal.SIGKILL)

    def probe(self) -> None:
        """Updates `death` and `stopped` from /proc."""
        if self.death:
            return
        try:
            status = procfs.status_of(self.peer.pid)
        except OSError:  # We may be out of descriptors, which says nothing about the rank.
            return
        if status is None or status.started != self.peer.started or status.state == procfs.DEAD:
            reaped = None if self.pidfd is None else procfs.reaped_status(self.pidfd)
            self.death = _death_from(reaped, time.monotonic())
            self.stopped = False
        # A large process takes long to free its memory. It counts as dead from the moment it begins to.
        elif status.state == procfs.ZOMBIE or (status.exiting and status.wait_status):
            self.death = _death_from(status.wait_status, time.monotonic())
            self.stopped = False
        else:
            is_debugged = status.state == procfs.TRACED and not self.trace_lock.locked()
            self.stopped = status.state == procfs.STOPPED or is_debugged

    def read_header(self) -> bool:
        """Reads only the ledger's header, which is cheap. Returns whether there is a new note or a stall."""
        if self.ledger is None:
            return False
        before = self.header
        header = self.ledger.header()
        now = time.monotonic()
        if before and before.heartbeat_at == header.heartbeat_at:
            self.silent_for += min(now - self._header_read_at, MAX_COUNTED_GAP)
        else:
            self.silent_for = 0.0
            self.gil_held = False
            self._sleeps_before_silence = None
        self.header = header
        self._header_read_at = now
        if self.active and now - header.heartbeat_at / 1e9 > _SILENCE_TIMEOUT:
            self._explain_silence(header.watchdog_thread)
        return not before or _news_marks(before) != _news_marks(header)

    def _explain_silence(self, watchdog: int) -> None:
        """Finds out whether the rank is dead or stopped, or its watchdog waits for the GIL.

        A thread that waits for the GIL wakes every few milliseconds. One that is stuck elsewhere does not.
        """
        self.probe()
        sleeps = procfs.times_slept(self.peer.pid, watchdog) if watchdog else 0
        if self._sleeps_before_silence is None or self.stopped:
            self._sleeps_before_silence = sleeps
        self.gil_held = sleeps - self._sleeps_before_silence >= _MIN_WAKEUPS_FOR_GIL

    def snapshot(self, history: int) -> RankSnapshot:
        """The rank's state, with up to `history` past calls."""
        self.probe()  # First: the ledger of a rank that was seen dead is then known to be final.
        rank = self.ledger.snapshot(history) if self.ledger else self._snapshot_without_ledger()
        return replace(
            rank,
            death=self.death,
            stopped=self.stopped,
            gil_held=self.gil_held,
            stacks=_unless_outdated(self.stacks, rank),
        )

    def _snapshot_without_ledger(self) -> RankSnapshot:
        left = early_departure(self.peer.pid) if self.death else None
        return RankSnapshot(self.peer.rank, pid=self.peer.pid, has_ledger=False, left=left)

    def close(self) -> None:
        for fd in (self.pidfd, self.dump_fd, self.ledger.fd if self.ledger else None):
            if fd is not None:
                os.close(fd)


class Observer:
    """All known ranks of one job on this host.

    The monitor has one. When it does not answer, watchdogs and `hangless status` use their own.
    """

    def __init__(self, job: JobInfo) -> None:
        self.job = job
        self.ranks: dict[int, RankProcess] = {}
        self._presumed: dict[int, int] = {}
        """The pids, by rank, that are known only from the launcher. The program may number its ranks anew."""

    def add(self, peer: Peer, ledger: LedgerReader | None = None) -> RankProcess:
        """Adds a rank unless it is known. Takes over `ledger`, or else opens the rank's if it can."""
        self._confirm_or_drop_presumed(peer)
        if peer.rank not in self.ranks:
            self.ranks[peer.rank] = RankProcess(peer)
        process = self.ranks[peer.rank]
        if process.ledger is None and ledger is None and peer.ledger_fd >= 0:
            ledger = self._open_ledger(f"/proc/{peer.pid}/fd/{peer.ledger_fd}")
        if process.ledger is None:
            process.ledger = ledger
        elif ledger:
            ledger.close()
        return process

    def _confirm_or_drop_presumed(self, peer: Peer) -> None:
        """Forgets all presumed ranks if this one shows that the job's numbers are not the launcher's."""
        if self._presumed.get(peer.rank) == peer.pid:
            del self._presumed[peer.rank]
        elif peer.rank in self._presumed or peer.pid in self._presumed.values():
            while self._presumed:
                del self.ranks[self._presumed.popitem()[0]]  # Its pidfd stays open: the loop may wait on it.

    def add_ledger(self, ledger: LedgerReader) -> RankProcess:
        """Adds the rank that writes this ledger, and takes the ledger over."""
        return self.add(Peer(ledger.identity.rank, ledger.identity.pid, ledger.identity.started), ledger)

    def _open_ledger(self, path: str | Path) -> LedgerReader | None:
        """Returns None unless the path is a readable ledger of this job."""
        try:
            ledger = open_ledger(path) if os.path.isfile(path) else None
        except (OSError, UnreadableError):
            return None
        if ledger and ledger.identity.job != self.job.name:
            ledger.close()
            return None
        return ledger

    def discover(self) -> None:
        """Adds the ranks that have not introduced themselves, but have a ledger or have been launched."""
        self._discover_ledgers()
        if len(self.ranks) < self.job.world_size:
            ledgers = [process.ledger for process in self.ranks.values() if process.ledger]
            for peer in awaited_peers(self.job, ledgers):
                if peer.rank not in self.ranks:
                    self.ranks[peer.rank] = RankProcess(peer)
                    self._presumed[peer.rank] = peer.pid

    def _discover_ledgers(self) -> None:
        known = {rank for rank, process in self.ranks.items() if process.ledger}
        if self.job.ledger_folder is None or len(known) == self.job.world_size:
            return
        folder = Path(self.job.ledger_folder)
        for path in set(folders.ledgers_in(folder)) - {folders.ledger_path(folder, rank) for rank in known}:
            if ledger := self._open_ledger(path):
                self.add_ledger(ledger)

    @property
    def must_poll(self) -> bool:
        """Whether some rank has no pidfd, so that only polling can show its end."""
        return any(process.active and process.pidfd is None for process in self.ranks.values())

    def ended_well(self) -> bool:
        """Whether every rank has left without an exception, or else exited with status 0."""
        return all(
            not rank.left.failure if rank.left else _exited_with_0(rank) for rank in self.snapshot().ranks
        )

    def remove_ledgers_if_clean(self) -> None:
        """Removes the job's ledger folder, unless it has a report or may be needed to say why a rank died."""
        if not self.job.ledger_folder or os.path.exists(Path(self.job.ledger_folder, FILE_NAME)):
            return
        if all(rank.left or _exited_with_0(rank) for rank in self.snapshot().ranks):
            folders.remove(Path(self.job.ledger_folder))

    def read_headers(self) -> bool:
        """Reads every ledger's header. Returns whether any rank has a new note or a stalled call."""
        has_news = [process.read_header() for process in self.ranks.values()]  # A list, to skip none.
        return any(has_news)

    def snapshot(self, history: int = 0) -> JobSnapshot:
        """The state of this host's ranks, with up to `history` past calls for each."""
        ranks = tuple(process.snapshot(history) for _, process in sorted(self.ranks.items()))
        if finished := finished_groups(ranks):
            self.forget_groups(finished)
        return JobSnapshot(self.job.world_size, time.monotonic(), ranks)

    def snapshot_for_diagnosis(self, in_full: bool) -> JobSnapshot:
        """A snapshot for a diagnosis of this host alone. `in_full` adds the history for a report."""
        return self.snapshot(MAX_HISTORY // max(1, len(self.ranks)) if in_full else 0)

    def groups_spanning_hosts(self, keys: Collection[str]) -> set[str]:
        """Those of the given groups that have a member on another host."""
        if not keys:
            return set()
        ledgers = (process.ledger for process in self.ranks.values() if process.ledger)
        groups = {group.key: group for ledger in ledgers for group in ledger.groups() if group.key in keys}
        return {key for key, group in groups.items() if not all(rank in self.ranks for rank in group.members)}

    def forget_groups(self, finished: set[str]) -> None:
        """Leaves these groups out of later snapshots."""
        for process in self.ranks.values():
            if process.ledger:
                process.ledger.forget_groups(finished)

    def close(self) -> None:
        while self.ranks:
            _, process = self.ranks.popitem()
            process.close()


def _exited_with_0(rank: RankSnapshot) -> bool:
    return rank.death is not None and rank.death.status == 0
