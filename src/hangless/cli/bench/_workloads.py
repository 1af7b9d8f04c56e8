"""The operations that `hangless bench` times, each as torch.distributed and as MPI spell it.

Sizes and bus bandwidth follow nccl-tests: the size is that of the larger of a rank's two tensors. The calls
that are timed use local names only, so that no attribute lookup on the workload counts toward a timing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Call: TypeAlias = Callable[[], object]

# Each rank's input repeats a random pattern of this length. It is a prime, so a block in the wrong place
# shows.
_PATTERN_LENGTH = 1021
# bfloat16 holds every whole number up to this one. Sums stay within it, so results can be compared exactly.
_MAX_EXACT_SUM = 256
# Torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _tiled(pattern: Tensor, start: int, count: int) -> Tensor:
    """Return `count` elements of the endlessly repeated pattern, from index `start` on."""
    return pattern.roll(-start).repeat(math.ceil(count / _PATTERN_LENGTH))[:count]


def _random_pattern(seed: int, highest: int) -> Tensor:
    return torch.randint(1, highest + 1, (_PATTERN_LENGTH,), generator=torch.Generator().manual_seed(seed))


def memory_of(tensor: Tensor) -> memoryview:
    """The tensor's bytes, without a copy. Unlike a numpy array, this works for bfloat16 too."""
    return tensor.view(torch.uint8).numpy().data


class Workload:
    """One rank's tensors for one operation at one size, the calls that run it, and a check of the result."""

    TENSORS = 3
    """How many tensors of the full size a rank holds at once: input, output, and one that a check makes."""
    IS_SPLIT = False
    """Whether the tensors consist of one part for each rank."""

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
        """What the size is multiplied by in the bus bandwidth, as in nccl-tests."""
        return 1

    def on_torch(self, group: dist.ProcessGroup) -> Call:
        """Return a function that makes the call once on this group."""
        raise NotImplementedError

    def on_mpi(self, mpi: Any) -> Call | None:
        """Return a function that makes the call once through mpi4py, or None if MPI lacks the dtype."""
        raise NotImplementedError

    def reset(self) -> None:
        """Fill the input with this rank's pattern, and clear the output."""
        self.input.copy_(self._input_of(self.rank, 0, len(self.input)))
        self.output.zero_()

    def is_right(self) -> bool:
        """Whether the result is exact, after `reset` and one call."""
        raise NotImplementedError

    def _input_of(self, rank: int, start: int, count: int) -> Tensor:
        return _tiled(self._patterns[rank], start, count)

    def _sum(self, start: int) -> Tensor:
        """The part of the sum of all ranks' inputs that begins at index `start`."""
        return _tiled(torch.stack(self._patterns).sum(0), start, self.part_length)

    def _has_part_of_each_rank(self, start: int) -> bool:
        """Whether the output holds, rank after rank, the part of each input that begins at index `start`."""
        parts = enumerate(self.output.split(self.part_length))
        return all(part.equal(self._input_of(rank, start, self.part_length)) for rank, part in parts)


class AllReduce(Workload):
    """Sums the ranks' inputs in place."""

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
    """An operation whose tensors consist of one part for each rank."""

    IS_SPLIT = True

    @staticmethod
    def bus_factor(ranks: int) -> float:
        return (ranks - 1) / ranks


class AllGather(_SplitWorkload):
    """Collects the first part of every rank's input."""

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
    """Gives each rank its own part of the sum of the inputs."""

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
    """Gives each rank its own part of every rank's input."""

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
    """Copies rank 0's input over that of the others."""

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


class RoundTrip(Workload):
    """Each even rank sends to the next, which sends its own input back. Both use the blocking calls."""

    @staticmethod
    def bus_factor(ranks: int) -> float:
        return 2

    def _partner(self) -> int | None:
        """None for the last of an odd number of ranks, which sits out."""
        partner = self.rank ^ 1
        return partner if partner < self.ranks else None

    def _in_turn(self, send: Call, receive: Call) -> Call:
        first, second = (receive, send) if self.rank % 2 else (send, receive)

        def round_trip() -> None:
            first()
            second()

        return (lambda: None) if self._partner() is None else round_trip

    def on_torch(self, group: dist.ProcessGroup) -> Call:
        partner = self._partner()
        return self._in_turn(
            partial(dist.send, self.input, partner, group), partial(dist.recv, self.output, partner, group)
        )

    def on_mpi(self, mpi: Any) -> Call:
        world = mpi.COMM_WORLD
        partner = self._partner()
        return self._in_turn(
            partial(world.Send, memory_of(self.input), partner),
            partial(world.Recv, memory_of(self.output), partner),
        )

    def is_right(self) -> bool:
        partner = self._partner()
        if partner is None:
            return not self.output.any()
        return self.output.equal(self._input_of(partner, 0, self.part_length))


class Barrier(Workload):
    """Waits for all ranks, and moves no data."""

    def on_torch(self, group: dist.ProcessGroup) -> Call:
        return lambda: dist.barrier(group)

    def on_mpi(self, mpi: Any) -> Call:
        return mpi.COMM_WORLD.Barrier  # type: ignore[no-any-return]

    def reset(self) -> None:
        """There is nothing to fill."""

    def is_right(self) -> bool:
        return True


WORKLOADS: dict[str, type[Workload]] = {
    "all_reduce": AllReduce,
    "all_gather": AllGather,
    "reduce_scatter": ReduceScatter,
    "broadcast": Broadcast,
    "all_to_all": AllToAll,
    "send_recv": SendRecv,
    "round_trip": RoundTrip,
    "barrier": Barrier,
}
