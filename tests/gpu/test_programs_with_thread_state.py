"""Programs that make calls under the profiler, a dispatch mode or a memory pool.

Torch keeps these for each thread. A group's first call has to connect the ranks, and must not lose them.
So the first call here is the very first of the job, and the group has no `device_id` to connect it sooner.
"""

import pytest
import torch
import torch.distributed as dist
from program_jobs import ALL_MODES, TEST_LIMIT, WATCH
from program_parts import RANKS, joined, numbers, summed, synchronize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT)]

CALLS = ("first call", "second call")


def modes_for(programs):
    """On CPU tensors, a group of ours calls no operator of torch, so nothing sees its calls."""
    return ALL_MODES if programs.device.type == "cuda" else [WATCH]


def names_within(event):
    for child in event.cpu_children:
        yield child.name
        yield from names_within(child)


def is_profiled(rank, device):
    tensors = [numbers(rank, device) for _ in CALLS]
    with torch.profiler.profile() as profile:
        for call, tensor in zip(CALLS, tensors, strict=True):
            with torch.profiler.record_function(call):
                dist.all_reduce(tensor)
        synchronize(device)
    assert_close(tensors, [summed(device)] * len(CALLS))
    # A range also has an event on the GPU, of the same name and with no children.
    seen = {call: set() for call in CALLS}
    for event in profile.events():
        if event.name in seen:
            seen[event.name].update(name for name in names_within(event) if name.startswith("c10d::"))
    assert seen == {call: {"c10d::allreduce_"} for call in CALLS}, seen
    names = {event.name for event in profile.events()}
    return {"sums": tensors, "seen": seen, "the backend's own range": "nccl:all_reduce" in names}


def test_calls_under_the_profiler(programs):
    programs.compare(is_profiled, modes=modes_for(programs))


class CollectivesSeen(TorchDispatchMode):
    """Notes the operators of `torch.distributed` that are called, as `CommDebugMode` does."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.names.append(str(operator))
        return operator(*args, **(kwargs or {}))


def is_dispatched(rank, device):
    seen = {}
    for call in CALLS:
        tensor = numbers(rank, device)
        with CollectivesSeen() as mode:
            dist.all_reduce(tensor)
        assert_close(tensor, summed(device))
        seen[call] = mode.names
    assert seen == {call: ["c10d.allreduce_.default"] for call in CALLS}, seen
    return seen


def test_calls_under_a_dispatch_mode(programs):
    programs.compare(is_dispatched, modes=modes_for(programs))


def allocates_from_a_pool(rank, device):
    """To gather into a list, NCCL's backend allocates one tensor for all the parts."""
    own = numbers(rank, device)
    pools = {call: torch.cuda.MemPool() for call in CALLS}
    for pool in pools.values():
        parts = [torch.zeros(4, device=device) for _ in RANKS]
        with torch.cuda.use_mem_pool(pool):
            dist.all_gather(parts, own)
        assert_close(torch.cat(parts), joined(device))
    return {f"the {call} used its pool": bool(pool.snapshot()) for call, pool in pools.items()}


@pytest.mark.gpu
def test_calls_under_a_memory_pool(programs):
    programs.compare(allocates_from_a_pool)
