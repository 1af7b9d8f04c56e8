"""Finds this user's running jobs by the ledgers that their processes hold open, wherever those lie."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil

from hangless.cli._terminal import CommandError, print_notice
from hangless.record._layout import UnreadableError
from hangless.record._notes import Identity
from hangless.record._open_files import ledgers_held_by
from hangless.record._reader import LedgerReader, open_ledger
from hangless.record._versions import NewerFormatError
from hangless.system._procfs import status_of

# A monitor is recognised by this in its command line.
_MONITOR_MODULE = "hangless.monitor._start"


@dataclass
class RunningJob:
    """The part of a running job that is on this host."""

    name: str
    world_size: int
    host: str
    folder: str | None = None
    ledgers: dict[int, list[str]] = field(default_factory=dict)
    """For each rank, paths under /proc that lead to its ledger for as long as some process holds it."""
    pids: dict[int, int] = field(default_factory=dict)
    """By rank, the pids of the ranks that are still in the job."""
    monitor: int | None = None
    """The pid of this host's monitor."""
    spans_hosts: bool = False
    role: str = ""
    """Empty for a job that was launched. See `JobInfo.role`."""
    first_rank: int = 0
    """The lowest rank in the job's groups, on any host."""

    @property
    def command(self) -> str:
        """The script and its arguments, without the interpreter."""
        words = _command_line(self.pids[min(self.pids)]) if self.pids else []
        if words and os.path.basename(words[0]).startswith("python"):
            words = words[2:] if words[1:2] == ["-u"] else words[1:]
        return " ".join(words)


def own_processes() -> Iterator[int]:
    """The pids of this user's other processes."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                yield pid


def _command_line(pid: int) -> list[str]:
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


def _is_alive(identity: Identity) -> bool:
    """Whether the rank's process still runs. The start time tells it from another with the same pid."""
    status = status_of(identity.pid)
    return status is not None and status.started == identity.started and status.state not in "ZX"


def running_jobs() -> list[RunningJob]:
    """Return this user's jobs on this host, oldest first. It takes no lock and contacts no process."""
    jobs: dict[str, RunningJob] = {}
    of_later_releases: dict[str, int] = {}
    for pid in own_processes():
        for path, folder in ledgers_held_by(pid):
            try:
                with contextlib.closing(open_ledger(path)) as ledger:
                    _add_ledger(jobs, ledger, pid, path, folder)
            except NewerFormatError as error:
                of_later_releases.setdefault(str(error), pid)
            except (OSError, UnreadableError):
                continue
    for why, pid in of_later_releases.items():
        print_notice(f"process {pid} has {why}")
    # The monitor of a host whose ranks have finished stays while other hosts go on.
    return [job for _, job in sorted(jobs.items()) if job.pids or (job.monitor and job.spans_hosts)]


def _add_ledger(
    jobs: dict[str, RunningJob], ledger: LedgerReader, holder: int, path: str, folder: str | None
) -> None:
    """Add what one open ledger tells about its job. `holder` is the pid of the process that has it open."""
    identity = ledger.identity
    needs_snapshot = identity.job not in jobs
    job = jobs.setdefault(identity.job, RunningJob(identity.job, identity.world_size, identity.host))
    job.folder = job.folder or folder
    job.role = identity.role
    job.ledgers.setdefault(identity.rank, []).append(path)
    if holder == identity.pid:
        if not ledger.left and _is_alive(identity):
            job.pids[identity.rank] = identity.pid
    elif not job.monitor and any(_MONITOR_MODULE in word for word in _command_line(holder)):
        job.monitor = holder
        needs_snapshot = True  # An earlier ledger may be that of a rank which is still starting.
    if needs_snapshot:
        rank = ledger.snapshot()
        job.spans_hosts |= rank.spans_hosts
        job.first_rank = min((member for group in rank.groups for member in group.members), default=0)


def _has_process(job: RunningJob, pid: int) -> bool:
    """Whether `pid` is one of the job's ranks, its monitor, or a rank's ancestor, such as the launcher."""
    family = {job.monitor, *job.pids.values()}
    for rank in job.pids.values():
        with contextlib.suppress(psutil.Error):
            family.update(parent.pid for parent in psutil.Process(rank).parents())
    return pid in family


def launched_first(jobs: list[RunningJob]) -> list[RunningJob]:
    """Return the jobs without side groups and helpers, unless there are no others."""
    return [job for job in jobs if not job.role] or jobs


class NoSuchJobError(CommandError):
    """No running job has the name or pid that was given."""


def choose_job(jobs: list[RunningJob], wanted: str) -> RunningJob:
    """Return the one job that `wanted` stands for, or raise CommandError.

    It may be the pid of one of the job's processes, or else the start of its name or of the name's last part.
    """
    # A pid has at most seven digits. Eight are the date that a job's name begins with.
    is_pid = wanted.isascii() and wanted.isdecimal() and len(wanted) < 8
    matches = launched_first([job for job in jobs if is_pid and _has_process(job, int(wanted))])
    if not matches:
        matches = [
            job
            for job in jobs
            if job.name.startswith(wanted) or job.name.rpartition("-")[2].startswith(wanted)
        ]
    if len(matches) == 1:
        return matches[0]
    names = ", ".join(job.name for job in matches or jobs)
    if matches:
        raise CommandError(f"{wanted!r} fits several jobs: {names}")
    running = f"; running: {names}" if jobs else ""
    hint = f"\nfor a job that was started without hangless, try 'status --pid {wanted}'" if is_pid else ""
    raise NoSuchJobError(f"no running job has the name or pid {wanted!r}{running}{hint}")
