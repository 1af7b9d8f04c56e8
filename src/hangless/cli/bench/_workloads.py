"""The operations that `hangless bench` times, each as torch.distributed and as MPI spell it.

Sizes and bus bandwidth follow nccl-tests: the size is that of the larger of a rank's two tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Call: TypeAlias = Callable[[], object]

# A prime, so that a block in the wrong place shows.
_PATTERN_LENGTH = 1021
# Up to here, bfloat16 has every whole number.
_MAX_EXACT_SUM = 256
# Torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _tiled(pattern: Tensor, start: int, count: int) -> Tensor:
    return pattern.roll(-start).repeat(math.ceil(count / _PATTERN_LENGTH))[:count]


def _random_pattern(seed: int, highest: int) -> Tensor:
    return torch.randint(1, highest + 1, (_PATTERN_LENGTH,), generator=torch.Generator().manual_seed(seed))


def memory_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


class Workload:
    """One rank's tensors for one operation at one size."""

    TENSORS = 3  # With the one that a check makes.
    IS_SPLIT = False

    def __init__(self, size: int, dtype: torch.dtype, rank: int, ranks: int) -> None:
        self.rank = rank
        self.ranks = ranks
        parts = ranks if self.IS_SPLIT else 1
        self.part_length = math.ceil(size / (dtype.itemsize * parts))
        self.input = torch.zeros(self.part_length * parts, dtype=dtype)
        self.output = torch.zeros(self.part_length * parts, dtype=dtype)
        # Each rank knows every rank's input, so it can check a result without communicating.
        self._patterns = [_random_pattern(seed, _MAX_EXACT_SUM // ranks).to(dtype) for seed in range(ranks)]

    @staticmethod
    def bus_factor(ranks: int) -> float:
        return 1

    def on_torch(self, group: dist.ProcessGroup) -> Call:
        raise NotImplementedError

    def on_mpi(self, mpi: Any) -> Call | None:
        """None if MPI cannot do it."""
        raise NotImplementedError

    def reset(self) -> None:
        self.input.copy_(self._input_of(self.rank, 0, len(self.input)))
        self.output.zero_()

    def is_right(self) -> bool:
        """After `reset` and one call."""
        raise NotImplementedError

    def _input_of(self, rank: int, start: int, count: int) -> Tensor:
        return _tiled(self._patterns[rank], start, count)

    def _sum(self, start: int) -> Tensor:
        return _tiled(torch.stack(self._patterns).sum(0), start, self.part_length)

    def _has_part_of_each_rank(self, start: int) -> bool:
        parts = enumerate(self.output.split(self.part_length))
        return all(part.equal(self._input_of(rank, start, self.part_length)) for rank, part in parts)


class AllReduce(Workload):
    @staticmethod
    def bus_factor(ranks: int) -> float:
        return 2 * (ranks - 1) / ranks

    def on_torch(self, group: dist.ProcessGroup) -> Call:
        tensor = self.input
        return lambda: dist.all_reduce(tensor, group=group)

    def on_mpi(self, mpi: Any) -> Call | None:
        if self.input.dtype != torch.float32:
            return None
        world = mpi.COMM_WORLD
        in_place = mpi.IN_PLACE
        array = self.input.numpy()
        return lambda: world.Allreduce(in_place, array)

    def is_right(self) -> bool:
        return self.input.equal(self._sum(0))


class _SplitWorkload(Workload):
    IS_SPLIT = True

    @staticmethod
    def bus_factor(ranks: int) -> float:
        return (ranks - 1) / ranks


class AllGather(_SplitWorkload):
    def on_torch(self, group: dist.ProcessGroup) -> Call:
        output = self.output
        input = self.input[: self.part_length]
        return lambda: _all_gather(output, input, group=group)

    def on_mpi(self, mpi: Any) -> Call:
        world = mpi.COMM_WORLD
        output = memory_of(self.output)
        input = memory_of(self.input[: self.part_length])
        return lambda: world.Allgather(input, output)

    def is_right(self) -> bool:
        return self._has_part_of_each_rank(0)


class ReduceScatter(_SplitWorkload):
    def on_torch(self, group: dist.ProcessGroup) -> Call:
        output = self.output[: self.part_length]
        input = self.input
        return lambda: _reduce_scatter(output, input, group=group)

    def on_mpi(self, mpi: Any) -> Call | None:
        if self.input.dtype != torch.float32:
            return None
        world = mpi.COMM_WORLD
        output = self.output[: self.part_length].numpy()
        input = self.input.numpy()
        return lambda: world.Reduce_scatter_block(input, output)

    def is_right(self) -> bool:
        return self.output[: self.part_length].equal(self._sum(self.rank * self.part_length))


class AllToAll(_SplitWorkload):
    def on_torch(self, group: dist.ProcessGroup) -> Call:
        output = self.output
        input = self.input
        return lambda: dist.all_to_all_single(output, input, group=group)

    def on_mpi(self, mpi: Any) -> Call:
        world = mpi.COMM_WORLD
        output = memory_of(self.output)
        input = memory_of(self.input)
        return lambda: world.Alltoall(input, output)

    def is_right(self) -> bool:
        return self._has_part_of_each_rank(self.rank * self.part_length)


class Broadcast(Workload):
    def on_torch(self, group: dist.ProcessGroup) -> Call:
        tensor = self.input
        return lambda: dist.broadcast(tensor, 0, group=group)

    def on_mpi(self, mpi: Any) -> Call:
        world = mpi.COMM_WORLD
        memory = memory_of(self.input)
        return lambda: world.Bcast(memory, 0)

    def is_right(self) -> bool:
        return self.input.equal(self._input_of(0, 0, self.part_length))


class SendRecv(Workload):
    """Each rank sends to the next while it receives from the one before."""

    def _neighbours(self) -> tuple[int, int]:
        return (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks

    def on_torch(self, group: dist.ProcessGroup) -> Call:
        output = self.output
        input = self.input
        next_rank, previous_rank = self._neighbours()

        def exchange() -> None:
            sending: Any = dist.isend(input, next_rank, group=group)
            dist.recv(output, previous_rank, group=group)
            sending.wait()

        return exchange

    def on_mpi(self, mpi: Any) -> Call:
        world = mpi.COMM_WORLD
        output = memory_of(self.output)
        input = memory_of(self.input)
        next_rank, previous_rank = self._neighbours()
        return lambda: world.Sendrecv(input, next_rank, 0, output, previous_rank, 0)

    def is_right(self) -> bool:
        _, previous_rank = self._neighbours()
        return self.output.equal(self._input_of(previous_rank, 0, self.part_length))


class Barrier(Workload):
    def on_torch(self, group: dist.ProcessGroup) -> Call:
        return lambda: dist.barrier(group)

    def on_mpi(self, mpi: Any) -> Call:
        return mpi.COMM_WORLD.Barrier  # type: ignore[no-any-return]

    def reset(self) -> None:
        """It moves no data."""

    def is_right(self) -> bool:
        return True


WORKLOADS: dict[str, type[Workload]] = {
    "all_reduce": AllReduce,
    "all_gather": AllGather,
    "reduce_scatter": ReduceScatter,
    "broadcast": Broadcast,
    "all_to_all": AllToAll,
    "send_recv": SendRecv,
    "barrier": Barrier,
}
