"""Decides when `hangless run` ends the other ranks of a failed job, and what it prints at the end.

Torchrun ends all ranks as soon as one fails, often before any has its verdict. The supervisor holds it back.
It finds the job's ledgers and report through the arrivals file, to which each rank adds a line when it joins
a job. An *attempt* is one start of the ranks, and may hold several jobs, one after another. Ranks are
numbered as the launcher numbered them.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from hangless.cli._terminal import print_notice, print_text, print_verdict
from hangless.diagnosis._post_mortem import post_mortem
from hangless.diagnosis._text import ranks, signal_name
from hangless.diagnosis.model._job_index import is_blameless, received_at, shared_verdict
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.record._folders import ledgers_in
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._report import FILE_NAME, read_report
from hangless.record._run_folder import Arrival, RunFolder
from hangless.record._snapshot import Death, JobSnapshot, Membership
from hangless.record._verdict import Cause, Verdict

# After a verdict, the ranks get this long to end by themselves, so that their handlers and `finally` blocks
# can run. Then the launcher ends them. It also bounds the wait for a report once all ranks are gone.
_EXIT_TIMEOUT = 2.0
# If no verdict comes this long after a failure, the launcher ends the ranks anyway. It is long enough for a
# monitor that is still starting, on a busy machine.
_VERDICT_TIMEOUT = 5.0
# The pause between looks for the monitor's report.
_POLL_INTERVAL = 0.02


class _Exit(NamedTuple):
    """A rank's exit code, negative for a signal, and when the supervisor first saw it."""

    code: int
    seen_at: float


def _exit_code(pid: int) -> int | None:
    """Return a child's exit code, negative for a signal, or None while it runs. The launcher reaps it.

    Raises ChildProcessError if `pid` is not an unreaped child of this process.
    """
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _describe_exit(code: int) -> str:
    return f"died of {signal_name(-code)}" if code < 0 else f"exited with status {code}"


def _launcher_ranks(arrivals: list[Arrival], job: str, ranks: set[int]) -> set[int]:
    """Translate ranks of `job` into the numbers that the launcher gave those processes."""
    return {
        arrival.launcher_rank
        for arrival in arrivals
        if arrival.job == job and arrival.rank in ranks and arrival.launcher_rank is not None
    }


class Supervisor:
    """Tells torchrun's agent when an attempt is over and whether it succeeded.

    It implements the protocol in `compat/_elastic.py`. The agent calls it from its polling loop, on one
    thread.
    """

    def __init__(self, folder: RunFolder, *, keep_survivors: bool) -> None:
        self._folder = folder
        self._keep_survivors = keep_survivors
        self._pids: Mapping[int, int] = {}
        self._summary: Verdict | str | None = None
        self._begin_attempt({})

    def _begin_attempt(self, pids: Mapping[int, int]) -> None:
        self._pids = pids
        self._exits: dict[int, _Exit] = {}
        self._verdict_seen_at: float | None = None
        self._traceback = ""
        self._is_over = False
        self._has_survived = False  # Every rank that no shrink left out has ended well.

    def _arrivals(self) -> list[Arrival]:
        """Read the current attempt's lines of the arrivals file."""
        return [arrival for arrival in self._folder.arrivals() if not arrival.role]

    def is_over(self, pids: Mapping[int, int]) -> bool:
        """Whether the launcher may end and reap the ranks. `pids` is by global rank."""
        if pids != self._pids:  # The launcher has started the ranks, or started them again.
            self._begin_attempt(pids)
        if self._is_over:
            return True
        for rank in pids.keys() - self._exits.keys():
            if (code := _exit_code(pids[rank])) is not None:
                self._exits[rank] = _Exit(code, time.monotonic())
        if self._keep_survivors:
            self._is_over = self._is_over_keeping_survivors()
        else:
            self._is_over = self._is_over_by_default()
        if self._is_over:
            self._kill_leftover_ranks()
        return self._is_over

    def _failures(self) -> dict[int, _Exit]:
        return {rank: ended for rank, ended in self._exits.items() if ended.code != 0}

    def _is_over_by_default(self) -> bool:
        """Whether all ranks have ended, or one has failed and the others have had time for the verdict."""
        if len(self._exits) == len(self._pids):
            return True
        failures = self._failures()
        if not failures:
            return False
        now = time.monotonic()
        if not any(arrival.launcher_rank in failures for arrival in self._arrivals()):
            return True  # No failed rank got as far as a group, so there is no verdict to wait for.
        if self._verdict_seen_at is None and self._verdicts():
            self._verdict_seen_at = now
        if self._verdict_seen_at:
            return now > self._verdict_seen_at + _EXIT_TIMEOUT
        return now > min(failure.seen_at for failure in failures.values()) + _VERDICT_TIMEOUT

    def _is_over_keeping_survivors(self) -> bool:
        """Whether the ranks that no shrink left out have all ended, or have given up on the rest."""
        if not self._exits:
            return False
        arrivals = self._arrivals()
        arrived = {arrival.launcher_rank for arrival in arrivals if arrival.launcher_rank is not None}
        if not self._failures().keys() <= arrived:  # A rank failed before it was in any group.
            return self._is_over_by_default()
        survivors = self._pids.keys() - self._ranks_left_out(arrivals)
        running = (survivors or self._pids.keys()) - self._exits.keys()
        if running:  # Once a victim has given up, culprits that never came are not waited for.
            blamed = self._blamed_ranks(arrivals, (Cause.ABSENT, Cause.FROZEN))
            failed_victims = self._failures().keys() & (survivors - blamed)
            return running <= blamed and bool(failed_victims)
        self._has_survived = bool(survivors) and survivors.isdisjoint(self._failures())
        return True

    def _ranks_left_out(self, arrivals: list[Arrival]) -> set[int]:
        """The ranks that a shrink of the default group left out, and culprits left out of any other group."""
        blamed = self._blamed_ranks(arrivals, tuple(Cause))
        lost: set[int] = set()
        for job, view in self._memberships():
            out = _launcher_ranks(arrivals, job, set(view.members) - set(view.shrunk_to or view.members))
            lost |= out if view.description == "default_pg" else out & blamed
        return lost

    def _blamed_ranks(self, arrivals: list[Arrival], causes: tuple[Cause, ...]) -> set[int]:
        """The culprits of all verdicts that have one of these causes."""
        verdicts = {(job, view.verdict) for job, view in self._memberships() if view.verdict}
        blamed: set[int] = set()
        for job, verdict in verdicts:
            if verdict.cause in causes:
                blamed |= _launcher_ranks(arrivals, job, set(verdict.culprits))
        return blamed

    def _memberships(self) -> list[tuple[str, Membership]]:
        """Each rank's view of each of its groups, with the name of the job."""
        snapshots = self._snapshots().items()
        return [(job, view) for job, snapshot in snapshots for rank in snapshot.ranks for view in rank.groups]

    def _kill_leftover_ranks(self) -> None:
        """Kill stopped ranks, on which the launcher's SIGTERM has no effect, and those left out by a shrink.

        Their pids cannot have been reused: `is_over` has just found each to be an unreaped child, and the
        launcher reaps none until that returns.
        """
        for rank in self._pids.keys() - self._exits.keys():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self._pids[rank])
                if self._has_survived or process.status() == psutil.STATUS_STOPPED:
                    process.kill()

    def _snapshots(self) -> dict[str, JobSnapshot]:
        """Read each job's ledgers, oldest job first, and add how the processes ended, which only we know."""
        arrivals = self._arrivals()
        snapshots = {}
        deaths = {
            self._pids[rank]: Death(at, signal_name(-code)) if code < 0 else Death(at, status=code)
            for rank, (code, at) in self._exits.items()
        }
        for job, folder in {arrival.job: arrival.ledger_folder for arrival in arrivals}.items():
            found = []
            world_size = 0
            for path in ledgers_in(Path(folder)) if folder else ():
                with (
                    contextlib.suppress(OSError, UnreadableError),
                    contextlib.closing(open_ledger(path)) as ledger,
                ):
                    found.append(replace(ledger.snapshot(), death=deaths.get(ledger.identity.pid)))
                    world_size = ledger.identity.world_size
            if found:
                snapshots[job] = with_silent_ranks(JobSnapshot(world_size, time.monotonic(), tuple(found)))
        return snapshots

    def _verdicts(self) -> list[Verdict]:
        """Each job's first verdict, from its report or else as its ranks on this host received it."""
        snapshots = self._snapshots()
        verdicts = []
        for job, folder in {arrival.job: arrival.report_folder for arrival in self._arrivals()}.items():
            try:
                verdicts.append(read_report(Path(folder or os.devnull, FILE_NAME)).verdict)
            except (OSError, UnreadableError):
                own = snapshots[job].ranks if job in snapshots else ()
                held = [view for rank in own for view in rank.groups if shared_verdict(rank.rank, view)]
                first = min(held, key=received_at, default=None)
                if first and first.verdict:
                    verdicts.append(first.verdict)
        return [verdict for verdict in verdicts if not is_blameless(verdict)]

    def on_traceback(self, text: str) -> None:
        """Keep the first traceback that a rank did not print itself, for a failure that has no verdict."""
        self._traceback = self._traceback or text

    def has_succeeded(self, will_restart: bool) -> bool:
        """Close the attempt once all ranks are gone. If a restart follows, print its summary now."""
        failures = self._failures()
        self._summary = self._summarise(failures) if failures or self._has_survived else None
        succeeded = self._has_survived or not failures
        if will_restart and not succeeded:
            self.print_summary()
            self._folder.clear()
            print_notice("starting the ranks again")
        return succeeded

    def _summarise(self, failures: dict[int, _Exit]) -> Verdict | str | None:
        """The verdict on the first rank that failed, or else a sentence about how the attempt ended."""
        if self._has_survived:
            lost = self._ranks_left_out(self._arrivals())
            return f"the job finished without {ranks(lost)}" if lost else None
        rank = min(failures, key=lambda rank: (failures[rank].seen_at, rank))
        how = _describe_exit(failures[rank].code)
        if not any(arrival.launcher_rank == rank for arrival in self._arrivals()):
            return f"rank {rank} {how} before it was in a group of hangless; its own output says why"
        # If nobody waited for the rank, the monitor writes its report only now that all are gone.
        deadline = time.monotonic() + _EXIT_TIMEOUT
        verdicts = self._verdicts()
        while not verdicts and self._snapshots() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            verdicts = self._verdicts()
        if own := self._verdict_on(self._pids[rank]):  # The job may have got over an earlier one.
            return own
        verdicts = verdicts or list(filter(None, map(post_mortem, self._snapshots().values())))
        return verdicts[-1] if verdicts else f"rank {rank} {how}; no collective had failed"

    def _verdict_on(self, pid: int) -> Verdict | None:
        """The verdict that ended this process or that blames it, in the last job that it joined."""
        for snapshot in reversed(self._snapshots().values()):
            rank = next((rank for rank in snapshot.ranks if rank.pid == pid), None)
            if rank is None:
                continue
            if rank.left and rank.left.failure and rank.left.failure.verdict:
                return rank.left.failure.verdict
            held = (shared_verdict(other.rank, view) for other in snapshot.ranks for view in other.groups)
            return next((verdict for verdict in held if verdict and rank.rank in verdict.culprits), None)
        return None

    def print_summary(self) -> None:
        """Print the last attempt's verdict or summary, unless it has been printed already."""
        summary = self._summary
        self._summary = None
        if not self._is_over:  # The launcher was told to stop.
            summary = summary or next(reversed(self._verdicts()), None)
        if isinstance(summary, Verdict):
            print_verdict(f"hangless: {summary.message}", stderr=True)
        elif summary:
            if self._traceback:
                print_text(self._traceback, stderr=True)
            print_notice(summary)
