"""What `hangless run` knows of one *attempt*, which is one start of the ranks.

It sees how the processes end, and finds their jobs' ledgers and reports through the run's folder. An attempt
may hold several jobs, one after another. Ranks are numbered as the launcher numbered them.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hangless.diagnosis._text import clean, compose, ranks, signal_name
from hangless.diagnosis.model._job_index import is_blameless, received_at, recovered_since, shared_verdict
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.record._event_claims import EventClaims
from hangless.record._folders import ledgers_in
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._report import FILE_NAME, read_report
from hangless.record._run_folder import Arrival, LaunchedRank, RunFolder
from hangless.record._snapshot import Death, Failure, JobSnapshot, Membership, RankSnapshot
from hangless.record._verdict import Cause, Verdict
from hangless.system._procfs import status_of

# This many of a rank's last calls show whether it has got over a verdict.
_HISTORY = 16


class Exit(NamedTuple):
    """A rank's exit code, negative for a signal, and when the launcher first saw it."""

    code: int
    seen_at: float

    def __str__(self) -> str:
        return f"died of {signal_name(-self.code)}" if self.code < 0 else f"exited with status {self.code}"

    def as_death(self) -> Death:
        if self.code < 0:
            return Death(self.seen_at, signal_name(-self.code))
        return Death(self.seen_at, status=self.code)


def _exit_code(pid: int) -> int | None:
    """Return a child's exit code, negative for a signal, or None while it runs. The launcher reaps it.

    Raises ChildProcessError if `pid` is not an unreaped child of this process.
    """
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _launcher_ranks(arrivals: list[Arrival], job: str, numbers: set[int]) -> set[int]:
    """Translate ranks of `job` into the numbers that the launcher gave those processes."""
    return {
        arrival.launcher_rank
        for arrival in arrivals
        if arrival.job == job and arrival.rank in numbers and arrival.launcher_rank is not None
    }


class Attempt:
    """Reads the state of the ranks on this host, and signals them when told to. It decides nothing."""

    def __init__(self, folder: RunFolder, pids: Mapping[int, int], world_size: int) -> None:
        """`pids` is by global rank. The monitors are told them, to find the ranks that never join the job."""
        self.folder = folder
        self.pids = pids
        self.exits: dict[int, Exit] = {}
        statuses = ((rank, pid, status_of(pid)) for rank, pid in pids.items())
        folder.write_launched(
            [LaunchedRank(rank, pid, now.started, world_size) for rank, pid, now in statuses if now]
        )

    def note_exits(self) -> None:
        """Look which ranks have ended. It must be called before the launcher reaps any."""
        for rank in self.running:
            if (code := _exit_code(self.pids[rank])) is not None:
                self.exits[rank] = Exit(code, time.monotonic())

    @property
    def running(self) -> set[int]:
        return self.pids.keys() - self.exits.keys()

    @property
    def failures(self) -> dict[int, Exit]:
        return {rank: ended for rank, ended in self.exits.items() if ended.code != 0}

    def first_failure(self) -> tuple[int, Exit]:
        """The rank that was first seen to have failed, and how. There must be one."""
        return min(self.failures.items(), key=lambda pair: (pair[1].seen_at, pair[0]))

    def verdict_without_group(self) -> Verdict:
        """Stands in for a verdict if the rank that failed first was in no group, or nobody needed it."""
        rank, how = self.first_failure()
        failure = self.exception_of(rank)
        cause = Cause.DIED if how.code < 0 else Cause.RAISED if failure else Cause.EXITED
        exception = [clean(f"{failure.type}: {failure.text}")] if failure else []
        return Verdict(cause, (rank,), compose(f"{ranks([rank])} {how}", exception))

    def send_signal(self, rank: int, number: int) -> None:
        """Signals the rank with its process group, as torchrun does, if it has one of its own.

        Neither id can have been reused: the launcher reaps no rank until the supervisor lets it.
        """
        pid = self.pids[rank]
        with contextlib.suppress(ProcessLookupError):
            send = os.killpg if os.getpgid(pid) == pid else os.kill
            send(pid, number)

    def arrivals(self) -> list[Arrival]:
        """The arrivals in the launched jobs. Side groups and helper processes are jobs of their own."""
        return [arrival for arrival in self.folder.arrivals() if not arrival.role]

    def arrived(self) -> set[int]:
        """The ranks that have joined a job."""
        return {arrival.launcher_rank for arrival in self.arrivals() if arrival.launcher_rank is not None}

    def handling_error(self) -> dict[int, float]:
        """The running ranks that got the error for a failed group, and have not let it through.

        With each is the end of its last `hangless.grace` block, or 0.
        """
        states = [
            each for each in self.folder.states() if each.got_error and not (each.traceback or each.left)
        ]
        states.sort(key=lambda state: state.grace_until)  # Of a rank's processes, the latest counts.
        until = {state.launcher_rank: state.grace_until for state in states}
        return {rank: until[rank] for rank in self.running if rank in until}

    def ranks_left_out(self) -> set[int]:
        """The ranks that a shrink of the default group left out, and culprits left out of any other group."""
        arrivals = self.arrivals()
        blamed = self.blamed_ranks(tuple(Cause))
        lost: set[int] = set()
        for job, view in self._memberships():
            out = _launcher_ranks(arrivals, job, set(view.members) - set(view.shrunk_to or view.members))
            lost |= out if view.description == "default_pg" else out & blamed
        return lost

    def blamed_ranks(self, causes: tuple[Cause, ...]) -> set[int]:
        """The culprits of all verdicts that have one of these causes."""
        arrivals = self.arrivals()
        verdicts = {(job, view.verdict) for job, view in self._memberships() if view.verdict}
        blamed: set[int] = set()
        for job, verdict in verdicts:
            if verdict.cause in causes:
                blamed |= _launcher_ranks(arrivals, job, set(verdict.culprits))
        return blamed

    def _memberships(self) -> list[tuple[str, Membership]]:
        """Each rank's view of each of its groups, with the name of the job."""
        snapshots = self.snapshots().items()
        return [(job, view) for job, snapshot in snapshots for rank in snapshot.ranks for view in rank.groups]

    def snapshots(self, history: int = 0) -> dict[str, JobSnapshot]:
        """Read each job's ledgers, oldest job first, and add how the processes ended, which only we know."""
        snapshots = {}
        deaths = {self.pids[rank]: ended.as_death() for rank, ended in self.exits.items()}
        for job, folder in {arrival.job: arrival.ledger_folder for arrival in self.arrivals()}.items():
            found = []
            world_size = 0
            for path in ledgers_in(Path(folder)) if folder else ():
                with (
                    contextlib.suppress(OSError, UnreadableError),
                    contextlib.closing(open_ledger(path)) as ledger,
                ):
                    found.append(replace(ledger.snapshot(history), death=deaths.get(ledger.identity.pid)))
                    world_size = ledger.identity.world_size
            if found:
                snapshots[job] = with_silent_ranks(JobSnapshot(world_size, time.monotonic(), tuple(found)))
        return snapshots

    def verdicts(self) -> list[Verdict]:
        """Each job's first verdict, from its report or else as its ranks on this host received it."""
        snapshots = self.snapshots()
        verdicts = []
        for job, folder in {arrival.job: arrival.report_folder for arrival in self.arrivals()}.items():
            try:
                verdicts.append(read_report(Path(folder or os.devnull, FILE_NAME)).verdict)
            except (OSError, UnreadableError):
                own = snapshots[job].ranks if job in snapshots else ()
                held = [view for rank in own for view in rank.groups if shared_verdict(rank.rank, view)]
                first = min(held, key=received_at, default=None)
                if first and first.verdict:
                    verdicts.append(first.verdict)
        return [verdict for verdict in verdicts if not is_blameless(verdict)]

    def snapshots_of(self, launcher_rank: int) -> list[RankSnapshot]:
        """One for each job that a rank of this host has been in, oldest first."""
        pid = self.pids.get(launcher_rank)
        return [rank for job in self.snapshots(_HISTORY).values() for rank in job.ranks if rank.pid == pid]

    def outlived_by(self, launcher_rank: int) -> set[Verdict]:
        """The verdicts that a rank had got over before it failed for a reason of its own.

        An exit status is no such reason: the rank may have cleaned up after a verdict, and then given up.
        """
        failure = self.exception_of(launcher_rank)
        has_own_reason = failure.verdict is None if failure else self.exits[launcher_rank].code < 0
        if not has_own_reason:
            return set()
        own = self.snapshots_of(launcher_rank)
        views = (view for rank in own for view in rank.groups)
        return {
            view.verdict
            for view in views
            if view.verdict and any(recovered_since(rank, received_at(view)) for rank in own)
        }

    def event_claims(self) -> EventClaims | None:
        """The claims on the verdicts of the attempt's last job. None if it has had no job."""
        last = next(reversed(self.arrivals()), None)
        return EventClaims(self.folder, last.job, last.ledger_folder) if last else None

    def exception_of(self, launcher_rank: int) -> Failure | None:
        """The uncaught exception that has ended a rank of this host."""
        in_jobs = (rank.left for rank in self.snapshots_of(launcher_rank))
        at_exit = (state.left for state in self.folder.states() if state.launcher_rank == launcher_rank)
        return next((left.failure for left in (*in_jobs, *at_exit) if left and left.failure), None)

    def verdict_on(self, launcher_rank: int) -> Verdict | None:
        """The verdict that has ended this rank, or else one that blames it in the last job that it joined."""
        for state in self.folder.states():
            if state.launcher_rank == launcher_rank and state.verdict:
                return state.verdict
        for snapshot in reversed(self.snapshots().values()):
            rank = next((rank for rank in snapshot.ranks if rank.pid == self.pids[launcher_rank]), None)
            if rank is None:
                continue
            if rank.left and rank.left.failure and rank.left.failure.verdict:
                return rank.left.failure.verdict
            held = (shared_verdict(other.rank, view) for other in snapshot.ranks for view in other.groups)
            blaming = [verdict for verdict in held if verdict and rank.rank in verdict.culprits]
            outlived = self.outlived_by(launcher_rank) if blaming else set()
            return next((verdict for verdict in blaming if verdict not in outlived), None)
        return None
