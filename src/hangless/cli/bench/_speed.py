"""Times one operation on several contenders, which take turns in the same processes.

A *contender* is a backend, or one of two baselines: a plain memory copy, and a call that does nothing.
A *batch* is a run of calls timed together, and a *round* is one batch on each contender. The figure is
the median over rounds of the slowest rank's mean. One call before the rounds and one after are checked.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct

from hangless.cli.bench import _jobs, _mpi
from hangless.cli.bench._monitors import await_monitor, simulate_host
from hangless.cli.bench._workloads import WORKLOADS, AllReduce, Call, Workload, memory_of

# Fails a job that is stuck. It leaves room for the largest tensors on a machine with few cores.
_GROUP_TIMEOUT = timedelta(minutes=5)
# `Effort.seconds` never cuts the rounds below this, so that the median still means something.
_MIN_ROUNDS = 5
_MAX_BATCH_CALLS = 2000


@dataclass(frozen=True)
class Effort:
    """How long to measure each size: the most rounds, and the time that one batch should take."""

    rounds: int
    batch_seconds: float
    seconds: float = math.inf
    """The budget for all rounds at one size. Slow calls get fewer rounds."""


@dataclass(frozen=True)
class Trial:
    """What one job measures: an operation, at each of these dtypes and sizes."""

    operation: str
    dtypes: Sequence[str]
    sizes: Sequence[int]
    effort: Effort
    with_mpi: bool = False
    hosts: int = 1
    """The number of simulated hosts. All ranks run on this machine, and hosts talk over loopback."""


class Timing(Struct, frozen=True):
    """The figures for one operation, dtype and size. It is part of `bench --json`."""

    operation: str
    dtype: str | None
    ranks: int
    bytes: int
    rounds: int
    seconds: dict[str, float]
    """The time of one call, by contender."""
    bus_bandwidth: dict[str, float]
    """In bytes a second, by contender."""
    speedup: dict[str, float]
    """Each other contender's time over ours."""
    wrong: list[str]
    """The backends that gave a wrong result."""


@dataclass
class _Contender:
    """A call to time, whether it leaves a result to check, and a context to enter around each batch."""

    call: Call
    has_result: bool = True
    context: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext


@dataclass
class _RankTimes:
    """What one rank measured at one dtype and size."""

    dtype: str
    bytes: int
    means: dict[str, list[float]] = field(default_factory=dict)
    """By contender, the mean time of a call in each round."""
    wrong: set[str] = field(default_factory=set)


class _EmptyGroup(dist.ProcessGroup):
    """What any backend written in Python costs before it does anything."""

    def allreduce(self, tensors: Any, opts: Any) -> None:  # type: ignore[override]
        return None


def time_operation(trial: Trial, world_size: int) -> list[Timing]:
    """Run the trial in a new job, and return a timing for each dtype and size."""
    run_job = _mpi.run_job if trial.with_mpi else _jobs.run_job
    by_rank = run_job(_time_sizes, world_size, trial)
    return [_summarise(trial.operation, ranks) for ranks in zip(*by_rank, strict=True)]


def _summarise(operation: str, ranks: Sequence[_RankTimes]) -> Timing:
    """Combine the ranks' times: for each contender, the median over rounds of the slowest rank."""
    first = ranks[0]
    factor = WORKLOADS[operation].bus_factor(len(ranks))
    seconds = {
        name: statistics.median(map(max, *(rank.means[name] for rank in ranks))) for name in first.means
    }
    bus_bandwidth = {
        name: first.bytes * (1 if name == "memcpy" else factor) / seconds[name]
        for name in seconds
        if first.bytes and name != "empty"
    }
    return Timing(
        operation=operation,
        dtype=first.dtype if first.bytes else None,
        ranks=len(ranks),
        bytes=first.bytes,
        rounds=len(first.means["hangless"]),
        seconds=seconds,
        bus_bandwidth=bus_bandwidth,
        speedup={name: seconds[name] / seconds["hangless"] for name in seconds if name != "hangless"},
        wrong=sorted(set().union(*(rank.wrong for rank in ranks))),
    )


def _time_sizes(rank: int, world_size: int, init_method: str, trial: Trial) -> list[_RankTimes]:
    """The main function of each rank."""
    if trial.hosts > 1:
        simulate_host(rank * trial.hosts // world_size)
    mpi = importlib.import_module("mpi4py.MPI") if trial.with_mpi else None
    dist.init_process_group("hangless", init_method, _GROUP_TIMEOUT, world_size, rank)
    groups = {backend: dist.new_group(timeout=_GROUP_TIMEOUT, backend=backend) for backend in _jobs.BACKENDS}
    is_first_on_its_host = rank % (world_size // trial.hosts) == 0
    if is_first_on_its_host:
        await_monitor()
    if trial.operation == "barrier":
        cases = [("float32", 0)]
    else:
        cases = [(dtype, size) for dtype in trial.dtypes for size in trial.sizes]
    results = []
    for dtype, size in cases:
        workload = WORKLOADS[trial.operation](size, getattr(torch, dtype), rank, world_size)
        results.append(_RankTimes(dtype, workload.input.nbytes))
        _take_turns(workload, _contenders(workload, groups, mpi), trial.effort, results[-1])
        del workload  # Free its tensors before the next ones are made.
    dist.barrier()
    dist.destroy_process_group()
    return results


def _contenders(workload: Workload, groups: dict[str, Any], mpi: Any) -> dict[str, _Contender]:
    """The backends and baselines that can run this workload, by name."""
    found = {backend: _Contender(workload.on_torch(group)) for backend, group in groups.items()}
    call = workload.on_mpi(mpi) if mpi else None
    if call:
        found["mpi"] = _Contender(
            call, context=functools.partial(_mpi.pinned_to_core, workload.rank, workload.ranks)
        )
    if workload.input.nbytes:
        copy = functools.partial(
            memory_of(workload.output).__setitem__, slice(None), memory_of(workload.input)
        )
        found["memcpy"] = _Contender(copy, has_result=False)
    if isinstance(workload, AllReduce):
        empty = _EmptyGroup(workload.rank, workload.ranks)  # type: ignore[call-arg]
        found["empty"] = _Contender(workload.on_torch(empty), has_result=False)
    return found


def _take_turns(
    workload: Workload, contenders: dict[str, _Contender], effort: Effort, measured: _RankTimes
) -> None:
    """Time the rounds into `measured`, and check the results before and after them."""
    measured.wrong |= _check_results(workload, contenders)
    batches = {name: _calibrate_batch(contender, effort) for name, contender in contenders.items()}
    affordable_rounds = effort.seconds / sum(seconds for _, seconds in batches.values())
    rounds = int(min(effort.rounds, max(_MIN_ROUNDS, affordable_rounds)))
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            calls, _ = batches[name]
            measured.means.setdefault(name, []).append(_time_batch(contenders[name], calls))
        order.reverse()  # So that no contender always runs first.
    measured.wrong |= _check_results(workload, contenders)


def _check_results(workload: Workload, contenders: dict[str, _Contender]) -> set[str]:
    """Make one call on each contender, and return the names of those whose result was wrong."""
    wrong = set()
    for name, contender in contenders.items():
        if contender.has_result:
            workload.reset()
            dist.barrier()
            contender.call()
            if not workload.is_right():
                wrong.add(name)
    return wrong


def _calibrate_batch(contender: _Contender, effort: Effort) -> tuple[int, float]:
    """Return how many calls fill a batch, and how long they take. All ranks get the same answer."""
    calls = 1
    for _ in range(3):
        slowest = torch.tensor(_time_batch(contender, calls))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        calls = min(math.ceil(effort.batch_seconds / slowest.item()), _MAX_BATCH_CALLS)
        if calls == 1:
            break
    return calls, calls * slowest.item()


def _time_batch(contender: _Contender, calls: int) -> float:
    """Return this rank's mean time per call. The ranks start together."""
    call = contender.call
    with contender.context():
        dist.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - began) / calls
