"""Plays one fault on real ranks, and records what each waiting rank saw and when.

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
from hangless.cli.bench._jobs import failure, scratch_folder, start_job
from hangless.cli.bench._monitors import await_contact, await_monitor, pretend_host
from hangless.cli.demo._faults import CULPRIT, WORLD_SIZE, Fault, NotPlayedError, Stage, sleep_for_ever, step
from hangless.record._verdict import Cause
from hangless.testing.processes._launch import Ranks

_SETUP_TIMEOUT = timedelta(seconds=120)
_HEALTHY_STEPS = 3
_EXTRA_PATIENCE = 10.0
_LEAST_UNREACHABLE_AFTER = 3.0


class Seen(msgspec.Struct, frozen=True):
    """How one rank's call ended."""

    at: float
    error: str | None = None
    """The exception's type and text; None if the call returned."""
    verdict: Verdict | None = None
    interrupted: bool = False


@dataclass
class Played:
    struck_at: float = 0.0
    seen: dict[int, Seen] = field(default_factory=dict)
    crashed: list[int] = field(default_factory=list)
    blocked: list[int] = field(default_factory=list)
    not_played: str | None = None
    """The reason."""


def play(fault: Fault, backend: str, timeout: float, *, keep_report: bool = False) -> Played:
    with (
        scratch_folder() as board,
        start_job(_act, WORLD_SIZE, fault, backend, timeout, board, keep_report=keep_report) as ranks,
    ):
        while True:
            played = _look(fault, ranks, board)
            out_of_patience = played.struck_at and (
                time.monotonic() > played.struck_at + 2 * timeout + _EXTRA_PATIENCE
            )
            if played.not_played or (played.struck_at and not played.blocked) or out_of_patience:
                return played
            time.sleep(0.05)


def _look(fault: Fault, ranks: Ranks, board: Path) -> Played:
    # First: what a rank that has ended had to say is then already there.
    ended = [rank for rank, process in enumerate(ranks.processes) if process.poll() is not None]
    if (board / "not-played").exists():
        return Played(not_played=msgspec.json.decode((board / "not-played").read_bytes(), type=str))
    if not (board / "struck").exists():
        if ended:
            raise failure(ranks, ended[0])
        return Played()
    played = Played(msgspec.json.decode((board / "struck").read_bytes(), type=float))
    for rank in fault.waiting:
        if (board / str(rank)).exists():
            played.seen[rank] = msgspec.json.decode((board / str(rank)).read_bytes(), type=Seen)
        else:
            (played.crashed if rank in ended else played.blocked).append(rank)
    return played


def _post(path: Path, value: object) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(value))
    draft.replace(path)


def _act(
    rank: int, world_size: int, init_method: str, fault: Fault, backend: str, timeout: float, board: Path
) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Some faults make Gloo abort the process.
    if fault.on_another_host:
        pretend_host(int(rank == CULPRIT))
    if fault.cause is Cause.UNREACHABLE:  # Or the other monitor would outstay the job, hoping for this host.
        os.environ["HANGLESS_UNREACHABLE_AFTER"] = str(max(timeout, _LEAST_UNREACHABLE_AFTER))
    dist.init_process_group(backend, init_method, _SETUP_TIMEOUT, world_size, rank)
    if backend == "hangless" and rank == 0:
        await_monitor()
    if backend == "hangless" and fault.on_another_host and rank == CULPRIT:
        await_contact(await_monitor())
    dist.barrier()
    # A group of its own, so that the short timeout does not apply to a slow start.
    short = timedelta(seconds=timeout)
    group = dist.new_group(timeout=short, group_desc="workers")
    stage = Stage(rank, backend, group, short, lambda: _post(board / "struck", time.monotonic()))
    for _ in range(_HEALTHY_STEPS):
        step(stage)

    action = fault.culprit_does if rank == CULPRIT else fault.others_do
    try:
        if rank in fault.waiting:
            _post(board / str(rank), _watch(action, stage))
        else:
            action(stage)
    except NotPlayedError as reason:
        _post(board / "not-played", str(reason))
    sleep_for_ever()  # By ending, this rank would free the others, which is the backend's job.


def _watch(action: Callable[[Stage], None], stage: Stage) -> Seen:
    try:
        try:
            action(stage)
        except Exception as error:
            at, verdict = time.monotonic(), error.verdict if isinstance(error, CollectiveError) else None
            return Seen(at, f"{type(error).__name__}: {error}", verdict)
        return Seen(time.monotonic())
    except KeyboardInterrupt:  # Where a wait ignores Ctrl-C, this comes on top of its own exception.
        return Seen(time.monotonic(), "KeyboardInterrupt", interrupted=True)
