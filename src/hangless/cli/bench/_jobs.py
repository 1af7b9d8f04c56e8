"""Starts the jobs of the demo and the benchmarks, and leaves nothing of them behind."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from hangless.cli._terminal import CommandError
from hangless.cli.bench._monitors import JOB_MARK_VARIABLE, end_monitors
from hangless.testing.processes._launch import Ranks, launch, preload

BACKENDS = ("gloo", "hangless")
TITLES = {"gloo": "Gloo", "hangless": "hangless"}

_T = TypeVar("_T")
# How much of a failed process's output is quoted in the error.
_MAX_OUTPUT_LINES = 30


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="hangless-command-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def job_environment(keep_report: bool = False) -> Iterator[tuple[Path, dict[str, str]]]:
    """Provide a scratch folder and the variables for a job's ranks. Afterwards, wait for its monitors to go.

    The job's files go to the scratch folder, unless `keep_report` leaves them in the usual place.
    """
    with scratch_folder() as scratch:
        # The user's settings, such as a timeout, would change what is measured. Empty means unset.
        env = {name: "" for name in os.environ if name.startswith("HANGLESS_") and name != "HANGLESS_DIR"}
        env |= {"GLOO_SOCKET_IFNAME": "lo", JOB_MARK_VARIABLE: str(scratch)}
        if not keep_report:
            env["HANGLESS_DIR"] = str(scratch)
        try:
            yield scratch, env
        finally:
            end_monitors(str(scratch))


@contextlib.contextmanager
def start_job(
    function: Callable[..., object], world_size: int, *args: object, keep_report: bool = False
) -> Iterator[Ranks]:
    """Start ranks that call `function(rank, world_size, init_method, *args)`, and kill them afterwards."""
    # Imports then happen once, in the fork server, and count toward no timing.
    preload(function.__module__, "hangless.c10d._api")
    with job_environment(keep_report) as (_, env), launch(function, world_size, *args, env=env) as ranks:
        yield ranks


def run_job(function: Callable[..., _T], world_size: int, *args: object) -> list[_T]:
    """Run a job that should succeed, and return each rank's result. Raise CommandError if a rank fails.

    There is no time limit here: the timeouts of the job's groups bound it.
    """
    with start_job(function, world_size, *args) as ranks:
        while True:
            codes = [process.poll() for process in ranks.processes]
            if any(codes):
                raise rank_failure(ranks, next(rank for rank, code in enumerate(codes) if code))
            if None not in codes:
                return [outcome.value for outcome in ranks.wait(0)]
            # Wait for one running rank, but look at the others every second, in case one of them fails.
            ranks.processes[codes.index(None)].poll(time.monotonic() + 1)


def rank_failure(ranks: Ranks, rank: int) -> CommandError:
    """The error for a rank that ended too early, with the end of its output."""
    code = ranks.processes[rank].poll() or 0
    how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
    return CommandError(with_output_tail(f"rank {rank} {how} before its work was done", ranks.output(rank)))


def with_output_tail(problem: str, output: str) -> str:
    return "\n".join([problem, *output.splitlines()[-_MAX_OUTPUT_LINES:]])
