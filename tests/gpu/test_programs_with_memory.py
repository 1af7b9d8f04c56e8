"""Programs that measure or share GPU memory.

Torch counts memory for each process, so other jobs on the same GPU do not change these figures.
On the CPU every figure is 0, and only the programs' values are checked.
"""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from program_jobs import TEST_LIMIT
from program_parts import (
    SIZE,
    backward,
    batch,
    delay_stream,
    gradients,
    gradients_alone,
    joined,
    numbers,
    synchronize,
    whole_batch,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT)]

# Tensors are multiples of this. With other sizes, the count would depend on the blocks in torch's cache.
FLOATS_IN_2_MIB = 2**19


def allocated(device):
    return torch.cuda.memory_allocated() if device.type == "cuda" else 0


def peak_of(work, device):
    """The most bytes that `work()` adds while the GPU lags, which is when tensors are kept the longest."""
    if device.type != "cuda":
        work()
        return 0
    synchronize(device)
    before = allocated(device)
    torch.cuda.reset_peak_memory_stats()
    delay_stream(device, 1)
    work()
    return torch.cuda.max_memory_allocated() - before


def drops_its_tensors(rank, device):
    dist.all_reduce(numbers(rank, device))
    synchronize(device)
    before = allocated(device)
    kept = []
    for multiple in (1, 2, 3):
        tensor = torch.ones(multiple * FLOATS_IN_2_MIB, device=device)
        delay_stream(device, 0.3)
        dist.all_reduce(tensor, async_op=True).wait()
        ends = tensor[:: len(tensor) - 1].clone()
        del tensor
        # This is measured before anything waits for the GPU. `ends` takes one small block.
        kept.append(allocated(device) - before)
        assert ends.tolist() == [SIZE, SIZE], ends
    assert max(kept) < 2**20, kept
    return {"bytes kept": kept}


def test_a_tensor_is_freed_after_the_wait(programs):
    programs.compare(drops_its_tensors)


def gathers_again_and_again(rank, device):
    part = numbers(rank, device, FLOATS_IN_2_MIB)

    def gather():
        return functional.all_gather_tensor(part, 0, dist.group.WORLD).wait()

    def gather_often():
        for _ in range(20):
            gather()

    assert_close(gather(), joined(device, FLOATS_IN_2_MIB))
    peak = peak_of(gather_often, device)
    assert peak <= 4 * SIZE * part.nbytes, peak  # Far fewer than the 20 outputs.
    return {"peak bytes": peak}


def test_outputs_of_functional_collectives_do_not_pile_up(programs):
    programs.compare(gathers_again_and_again)


def trains_a_wide_model(rank, device):
    width = 1024  # A layer has 4 MiB, and a rank's part of it 2 MiB.

    def wide_network():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(6))).to(device)

    model, inputs = wide_network(), batch(rank, device, width)
    mesh = init_device_mesh(device.type, (SIZE,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)

    def two_steps():
        backward(model, inputs)
        backward(model, inputs)

    backward(model, inputs)  # The first step allocates the workspaces of cuBLAS.
    model.zero_grad()
    peak = peak_of(two_steps, device)
    assert_close(gradients(model), gradients_alone(wide_network(), whole_batch(device, width)))
    return {"peak bytes": peak}


@pytest.mark.slow_program
def test_the_peak_memory_of_fsdp2(programs):
    programs.compare(trains_a_wide_model, binds_device=True)


def reads_a_peers_memory(rank, device):
    import torch.distributed._symmetric_memory as symmetric

    # Both ranks have the same GPU, and multicast needs different ones.
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1")
    own = symmetric.empty(4, dtype=torch.float32, device=device)
    own.copy_(numbers(rank, device))
    handle = symmetric.rendezvous(own, dist.group.WORLD)
    synchronize(device)
    dist.barrier()
    peers = handle.get_buffer(1 - rank, (4,), torch.float32).clone()
    assert_close(peers, numbers(1 - rank, device))
    dist.barrier()  # Neither rank frees its memory while the other reads it.
    return {"the peer's": peers, "rank": handle.rank, "size": handle.world_size}


@pytest.mark.gpu
def test_symmetric_memory(programs):
    programs.compare(reads_a_peers_memory, binds_device=True)
