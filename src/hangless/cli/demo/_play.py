"""Plays one fault on real ranks, and records what each waiting rank saw and when.

Under watch no rank raises the verdict, so the job's report is awaited instead.

Ranks write what they see to files, since some never end. All times are on the host's monotonic clock.
"""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import msgspec
import torch.distributed as dist

from hangless import CollectiveError, Verdict
from hangless._options import WATCH
from hangless.cli._terminal import CommandError
from hangless.cli.bench._jobs import rank_failure, scratch_folder, start_job
from hangless.cli.bench._monitors import await_monitor, await_other_host, simulate_host
from hangless.cli.demo._faults import (
    CULPRIT,
    WORLD_SIZE,
    Fault,
    NotPlayedError,
    RankSetup,
    fill_recorder,
    sleep_for_ever,
    step,
)
from hangless.rank._job import running_jobs
from hangless.record._report import FILE_NAME, read_report
from hangless.record._verdict import Cause
from hangless.testing.processes._launch import Ranks

# The timeout of the default group, which has to cover the start of the ranks on a loaded machine.
_SETUP_TIMEOUT = timedelta(seconds=120)
# Steps before the fault, so that the verdict has a history to refer to.
_HEALTHY_STEPS = 3
# A rank that has no exception after twice the group's timeout plus this counts as still blocked.
_EXTRA_TIMEOUT = 10.0
# Even with a short timeout, a host must be silent this long to count as lost, so that a busy one is not.
_MIN_UNREACHABLE_AFTER = 3.0
# The pause between looks at the ranks' files. It affects no figure, as the ranks note their own times.
_POLL_INTERVAL = 0.05
# The pause between looks for a report. A figure may be this much too long.
_REPORT_POLL_INTERVAL = 0.005


class CallResult(msgspec.Struct, frozen=True):
    """How one rank's call ended."""

    at: float
    error: str | None = None
    """The exception's type and text; None if the call returned."""
    verdict: Verdict | None = None
    interrupted: bool = False


@dataclass
class FaultRun:
    """The waiting ranks in one play of a fault. Each has a result, has crashed or is still blocked."""

    fault_at: float = 0.0
    """When the fault happened; 0 until it has."""
    results: dict[int, CallResult] = field(default_factory=dict)
    crashed: list[int] = field(default_factory=list)
    blocked: list[int] = field(default_factory=list)
    not_played: str | None = None
    """Why the fault cannot be played on this backend or machine, if it cannot."""


@dataclass(frozen=True)
class Reported:
    """The verdict in a watched job's report, and the seconds from the fault until that report appeared."""

    verdict: Verdict
    seconds: float


@dataclass(frozen=True)
class _Plan:
    """What the ranks of one play are told. They write their files to `folder`."""

    fault: Fault
    backend: str
    timeout: float
    folder: Path
    is_watched: bool = False
    earlier_calls: int = 0
    """Calls before the healthy steps, which only fill the Flight Recorder."""

    def deadline(self, fault_at: float) -> float:
        """When to stop waiting for the fault's outcome."""
        return fault_at + 2 * self.timeout + _EXTRA_TIMEOUT


def play(fault: Fault, backend: str, timeout: float, *, keep_report: bool = False) -> FaultRun:
    """Run a job with this fault until no waiting rank is blocked or time is up, then kill it."""
    with scratch_folder() as folder:
        plan = _Plan(fault, backend, timeout, folder)
        with start_job(_run_rank, WORLD_SIZE, plan, keep_report=keep_report) as ranks:
            while True:
                run = _read_progress(fault, ranks, folder)
                if run.not_played:
                    return run
                if run.fault_at and (not run.blocked or time.monotonic() > plan.deadline(run.fault_at)):
                    return run
                time.sleep(_POLL_INTERVAL)


def play_watched(
    fault: Fault, timeout: float, *, earlier_calls: int = 0, keep_report: bool = False
) -> Reported | None:
    """Run a job with this fault on stock Gloo under watch, until it has a report. None if none comes."""
    with scratch_folder() as folder:
        plan = _Plan(fault, "gloo", timeout, folder, is_watched=True, earlier_calls=earlier_calls)
        with start_job(_run_rank, WORLD_SIZE, plan, keep_report=keep_report) as ranks:
            while not (run := _read_progress(fault, ranks, folder)).fault_at:
                if run.not_played:
                    raise CommandError(run.not_played)
                time.sleep(_REPORT_POLL_INTERVAL)
            return _await_report(plan, run.fault_at)


def _await_report(plan: _Plan, fault_at: float) -> Reported | None:
    """Wait for the first report of any of the job's hosts."""
    notes = plan.folder.glob("report-folder-*.json")
    folders = {msgspec.json.decode(note.read_bytes(), type=str | None) for note in notes}
    reports = [Path(folder, FILE_NAME) for folder in folders if folder]
    if not reports:
        raise CommandError("the job has no folder for its report; set HANGLESS_DIR to one that is writable")
    while time.monotonic() < plan.deadline(fault_at):
        if report := next(filter(Path.exists, reports), None):
            seconds = time.monotonic() - fault_at
            return Reported(read_report(report).verdict, seconds)
        time.sleep(_REPORT_POLL_INTERVAL)
    return None


def _read_progress(fault: Fault, ranks: Ranks, folder: Path) -> FaultRun:
    """Read what the ranks have written so far. Raise CommandError if one ended before the fault."""
    # Before the files are read, so that a rank that wrote its result and then ended is not taken as crashed.
    ended = [rank for rank, process in enumerate(ranks.processes) if process.poll() is not None]
    if (folder / "not-played").exists():
        return FaultRun(not_played=msgspec.json.decode((folder / "not-played").read_bytes(), type=str))
    if not (folder / "fault-at").exists():
        if ended:
            raise rank_failure(ranks, ended[0])
        return FaultRun()
    run = FaultRun(msgspec.json.decode((folder / "fault-at").read_bytes(), type=float))
    for rank in fault.waiting:
        if (folder / str(rank)).exists():
            run.results[rank] = msgspec.json.decode((folder / str(rank)).read_bytes(), type=CallResult)
        elif rank in ended:
            run.crashed.append(rank)
        else:
            run.blocked.append(rank)
    return run


def _write_atomically(path: Path, value: object) -> None:
    """Write a value as JSON, so that a reader finds either all of it or no file."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(value))
    draft.replace(path)


def _run_rank(rank: int, world_size: int, init_method: str, plan: _Plan) -> None:
    """The main function of each rank: set up, take healthy steps, then do this rank's part in the fault."""
    fault = plan.fault
    folder = plan.folder
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Some faults make Gloo abort the process.
    if fault.on_another_host:
        simulate_host(1 if rank == CULPRIT else 0)
    if fault.cause is Cause.UNREACHABLE:
        # With the default, the remaining monitor would wait for the lost host long after the job has ended.
        os.environ["HANGLESS_UNREACHABLE_AFTER"] = str(max(plan.timeout, _MIN_UNREACHABLE_AFTER))
    if plan.is_watched:
        os.environ[WATCH] = "1"
    dist.init_process_group(plan.backend, init_method, _SETUP_TIMEOUT, world_size, rank)
    if plan.is_watched:
        _write_atomically(folder / f"report-folder-{rank}.json", running_jobs()[0].context.info.report_folder)
    has_monitor = plan.is_watched or plan.backend == "hangless"
    if has_monitor and rank == 0:
        await_monitor()
    if has_monitor and fault.on_another_host and rank == CULPRIT:
        await_other_host(await_monitor())
    dist.barrier()
    # A group of its own, so that the short timeout does not apply to a slow start.
    short_timeout = timedelta(seconds=plan.timeout)
    group = dist.new_group(timeout=short_timeout, group_desc="workers")
    setup = RankSetup(
        rank,
        plan.backend,
        group,
        short_timeout,
        lambda: _write_atomically(folder / "fault-at", time.monotonic()),
    )
    fill_recorder(group, plan.earlier_calls)
    for _ in range(_HEALTHY_STEPS):
        step(setup)

    action = fault.culprit_action if rank == CULPRIT else fault.others_action
    try:
        if rank in fault.waiting:
            _write_atomically(folder / str(rank), _result_of(action, setup))
        else:
            action(setup)
    except NotPlayedError as reason:
        _write_atomically(folder / "not-played", str(reason))
    sleep_for_ever()  # By ending, this rank would free the others, which is the backend's job.


def _result_of(action: Callable[[RankSetup], None], setup: RankSetup) -> CallResult:
    """Run the action, and return how and when it ended."""
    try:
        try:
            action(setup)
        except Exception as error:
            at = time.monotonic()
            verdict = error.verdict if isinstance(error, CollectiveError) else None
            return CallResult(at, f"{type(error).__name__}: {error}", verdict)
        return CallResult(time.monotonic())
    except KeyboardInterrupt:  # Where a wait ignores Ctrl-C, this follows the wait's own exception.
        return CallResult(time.monotonic(), "KeyboardInterrupt", interrupted=True)
