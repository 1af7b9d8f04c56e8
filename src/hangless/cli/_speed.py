"""Times one operation on several backends, which take turns in the same processes.

A *batch* is a run of calls timed together, between a refill of the tensor and a check of the result. A
*round* is one batch on each backend. The figure is the median over rounds of the slowest rank's mean.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from msgspec import Struct

from hangless.cli._jobs import BACKENDS, run_job
from hangless.cli._monitors import await_monitor, pretend_host

_TIMEOUT = timedelta(minutes=5)


@dataclass(frozen=True)
class Effort:
    rounds: int
    batch_seconds: float


class Timing(Struct, frozen=True):
    """Part of `bench --json`."""

    operation: str
    ranks: int
    bytes: int
    seconds: dict[str, float]
    """Per call, by backend."""
    speedup: dict[str, float]
    """Each other backend's time over ours."""
    wrong: list[str]
    """The backends that gave a wrong result."""


class Workload(Protocol):
    """One rank's tensors for one operation at one size."""

    most_calls: int

    def reset(self) -> None: ...

    def run(self, group: dist.ProcessGroup, calls: int) -> None: ...

    def is_right(self, calls: int) -> bool: ...


class AllReduce:
    TENSORS = 2

    def __init__(self, size: int, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._pattern = torch.linspace(1, 2, size // 4, dtype=torch.float32)
        self._tensor = torch.empty_like(self._pattern)
        # Each call multiplies the values by the number of ranks, and float32 ends at 2**128.
        self.most_calls = int(100 / math.log2(world_size))

    def reset(self) -> None:
        torch.mul(self._pattern, self._rank + 1, out=self._tensor)

    def run(self, group: dist.ProcessGroup, calls: int) -> None:
        tensor = self._tensor
        for _ in range(calls):
            dist.all_reduce(tensor, group=group)

    def is_right(self, calls: int) -> bool:
        factor = sum(range(1, self._world_size + 1)) * float(self._world_size) ** (calls - 1)
        extremes = self._tensor.div_(self._pattern).aminmax()
        return all(math.isclose(extreme.item(), factor, rel_tol=1e-4) for extreme in extremes)


WORKLOADS = {"all_reduce": AllReduce}


@dataclass
class _Batches:
    means: list[float]
    right: bool = True


def time_operation(
    operation: str, world_size: int, sizes: Sequence[int], effort: Effort, hosts: int = 1
) -> list[Timing]:
    """With several `hosts`, the ranks only behave as if they were apart, and talk over loopback."""
    by_rank = run_job(_time_sizes, world_size, operation, sizes, effort, hosts)
    timings = []
    for size, ranks in zip(sizes, zip(*by_rank, strict=True), strict=True):
        seconds = {
            backend: statistics.median(map(max, *(rank[backend].means for rank in ranks)))
            for backend in BACKENDS
        }
        speedup = {peer: seconds[peer] / seconds["hangless"] for peer in BACKENDS if peer != "hangless"}
        wrong = [backend for backend in BACKENDS if not all(rank[backend].right for rank in ranks)]
        timings.append(Timing(operation, world_size, size, seconds, speedup, wrong))
    return timings


def _time_sizes(
    rank: int,
    world_size: int,
    init_method: str,
    operation: str,
    sizes: Sequence[int],
    effort: Effort,
    hosts: int,
) -> list[dict[str, _Batches]]:
    if hosts > 1:
        pretend_host(rank * hosts // world_size)
    dist.init_process_group("hangless", init_method, _TIMEOUT, world_size, rank)
    groups = {backend: dist.new_group(timeout=_TIMEOUT, backend=backend) for backend in BACKENDS}
    if rank % (world_size // hosts) == 0:
        await_monitor()
    results = [_take_turns(WORKLOADS[operation](size, rank, world_size), groups, effort) for size in sizes]
    dist.barrier()
    dist.destroy_process_group()
    return results


def _take_turns(
    workload: Workload, groups: dict[str, dist.ProcessGroup], effort: Effort
) -> dict[str, _Batches]:
    calls = {backend: _warm_up(workload, group, effort) for backend, group in groups.items()}
    results = {backend: _Batches([]) for backend in groups}
    order = list(groups)
    for _ in range(effort.rounds):
        for backend in order:
            results[backend].means.append(_time_batch(workload, groups[backend], calls[backend]))
            dist.barrier()  # Or a rank that checks would take the core from one that is still timed.
            results[backend].right &= workload.is_right(calls[backend])
        order.reverse()
    return results


def _warm_up(workload: Workload, group: dist.ProcessGroup, effort: Effort) -> int:
    """Returns the calls per batch, the same on all ranks."""
    calls = 1
    for _ in range(3):
        slowest = torch.tensor(_time_batch(workload, group, calls))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        calls = min(math.ceil(effort.batch_seconds / slowest.item()), workload.most_calls)
    return calls


def _time_batch(workload: Workload, group: dist.ProcessGroup, calls: int) -> float:
    workload.reset()
    dist.barrier(group)
    began = time.perf_counter()
    workload.run(group, calls)
    return (time.perf_counter() - began) / calls
