"""`hangless.steps`: it checks its arguments, and finds the keeper for the loop's snapshots."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any, Protocol

import torch.distributed as dist

from hangless._options import AUTOMATIC, Options, resolve
from hangless.rank._job import running_jobs
from hangless.record._run_folder import RunFolder
from hangless.recovery._messages import KEEPER_VARIABLE, Hello
from hangless.recovery.loop._connection import KeeperConnection
from hangless.recovery.loop._snapshots import SnapshotTaker
from hangless.recovery.loop._steps import Steps, plain_range, second_loop
from hangless.recovery.state._objects import Objects, check_objects
from hangless.recovery.warm._imports import describe_imports

_has_had_loop = False


class StepNumbers(Protocol):
    """What `steps` returns."""

    def __iter__(self) -> Iterator[int]: ...
    def __len__(self) -> int: ...


def steps(total: int, /, **objects: Any) -> StepNumbers:
    """The numbers of a training loop's steps, like `range(total)`, but going on from the last snapshot.

    Each object has `state_dict` and `load_state_dict`. Between steps, their state is copied to memory that
    `hangless run` keeps, with that of the random generators. After a restart, this call puts it back.
    """
    global _has_had_loop
    if isinstance(total, bool) or not hasattr(total, "__index__"):
        raise TypeError(f"hangless.steps: the total must be a whole number of steps, not {total!r}")
    total = max(operator.index(total), 0)
    check_objects(objects)
    every, folder = _options()
    secret = os.environ.get(KEEPER_VARIABLE)
    if not secret and not folder:
        return plain_range(
            total, "steps() is a plain range and keeps no snapshots, without `hangless run` or a snapshot_dir"
        )
    if _has_had_loop:
        return second_loop(total)
    rank, world_size = _place_in_job(is_launched=bool(secret))
    state = Objects(objects)
    with contextlib.ExitStack() as unless_begun:
        own_keeper = None
        if not secret:
            from hangless.recovery.loop._own_keeper import OwnKeeper  # Only here, since it loads ZeroMQ.

            own_keeper = OwnKeeper(rank, world_size)
            unless_begun.callback(own_keeper.close, False)
            secret = own_keeper.secret
        keeper = unless_begun.enter_context(contextlib.closing(KeeperConnection(secret)))
        imports = "" if own_keeper else describe_imports()
        progress = keeper.greet(Hello(rank, folder, every, imports, _has_had_error()))
        if progress is None:  # An earlier process of this rank has had a loop.
            return second_loop(total)
        jobs = [job for job in running_jobs() if not (job.context.info.role or job.context.had_verdict)]
        taker = SnapshotTaker(keeper, state, every, lambda: any(job.context.had_verdict for job in jobs))
        loop = Steps(
            total, state, keeper, progress, taker, own_keeper.close if own_keeper else lambda _: None
        )
        _has_had_loop = True
        unless_begun.pop_all()
    return loop


def _has_had_error() -> bool:
    folder = RunFolder.inherited()
    return folder is not None and folder.state_of(os.getpid()).got_error


def _options() -> tuple[int | None, bytes | None]:
    """`snapshot_every` and `snapshot_dir`, from the rank's first group or else from the variables."""
    every: int | str = AUTOMATIC
    folder = None
    for settings in [*(job.context.settings for job in running_jobs()[:1]), resolve(Options())]:
        every = settings.snapshot_every if every == AUTOMATIC else every
        folder = folder or settings.snapshot_dir
    return None if isinstance(every, str) else every, os.fsencode(os.path.abspath(folder)) if folder else None


def _place_in_job(*, is_launched: bool) -> tuple[int, int]:
    """This rank and the world size. Snapshots of ranks that are numbered wrongly would be mixed up."""
    given = int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)
    if not dist.is_initialized():
        if given[1] > 1 and not is_launched:
            raise ValueError("hangless.steps: call init_process_group first, so that the ranks can agree")
        return given
    in_group = dist.get_rank(), dist.get_world_size()
    if is_launched and in_group != given:
        raise ValueError(
            f"hangless.steps: this is rank {in_group[0]} of {in_group[1]} in the default group, "
            f"but hangless run started it as rank {given[0]} of {given[1]}"
        )
    return in_group
