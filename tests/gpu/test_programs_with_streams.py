"""Programs that depend on the order of GPU work: barriers, a host that runs ahead, futures and graphs."""

import pytest
import torch
import torch.distributed as dist
from program_jobs import TEST_LIMIT
from program_parts import SIZE, delay_stream, numbers, summed, synchronize
from torch.testing import assert_close

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT)]


def meets_at_barriers(rank, device):
    barriers = {
        "plain": dist.barrier,
        "with device_ids": lambda: dist.barrier(device_ids=[device.index]),
        "asynchronous": lambda: dist.barrier(async_op=True).wait(),
    }
    current, side = torch.cuda.current_stream(), torch.cuda.Stream()
    # The first use of a kernel loads it, which may wait for every stream.
    delay_stream(device, 0.001)
    for barrier in barriers.values():
        barrier()
    with torch.cuda.stream(side):
        delay_stream(device, 5)  # It outlasts all three barriers, unless one waits for it.
    waits_for = {}
    for name, barrier in barriers.items():
        delay_stream(device, 0.3)
        barrier()
        waits_for[name] = {"the current stream": current.query(), "another stream": side.query()}
    assert waits_for["plain"]["the current stream"], waits_for
    return waits_for


@pytest.mark.gpu
@pytest.mark.parametrize("binds_device", [False, True], ids=["unbound", "bound"])
def test_which_gpu_work_a_barrier_waits_for(programs, binds_device):
    programs.compare(meets_at_barriers, binds_device=binds_device)


def runs_ahead(rank, device):
    tensor = numbers(rank, device)

    def take_maximum(times):
        for _ in range(times):
            dist.all_reduce(tensor, dist.ReduceOp.MAX)

    take_maximum(1)
    tensor.copy_(numbers(rank, device))
    delay_stream(device, 2)
    take_maximum(20)  # Few enough for CUDA's queue, which blocks the host when it is full.
    is_ahead = device.type == "cuda" and not torch.cuda.current_stream().query()
    take_maximum(280)
    assert_close(tensor, numbers(SIZE - 1, device))
    return {"maximum": tensor, "the host ran ahead": is_ahead}


def test_a_host_that_is_far_ahead_of_its_gpu(programs):
    programs.compare(runs_ahead)


def takes_futures_in_either_order(rank, device):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:  # A first call connects the ranks, so these need the same order.
        dist.all_reduce(numbers(rank, device), group=group, async_op=True).wait()
        synchronize(device)
    tensors = [numbers(rank, device, 3), numbers(rank, device, 5)]
    delay_stream(device, 2)
    order = (0, 1) if rank == 0 else (1, 0)
    futures = [dist.all_reduce(tensors[i], group=groups[i], async_op=True).get_future() for i in order]
    for future in futures:
        future.wait()
    assert_close(tensors, [summed(device, 3), summed(device, 5)])
    return {"sums": tensors}


def test_futures_of_two_groups_in_either_order(programs):
    programs.compare(takes_futures_in_either_order)


def replays_a_graph(rank, device):
    tensor = numbers(rank, device)
    dist.all_reduce(tensor)  # NCCL cannot connect during a capture.
    synchronize(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
    replayed = []
    for factor in (1, 2, 3):
        tensor.copy_(numbers(rank, device) * factor)
        graph.replay()
        replayed.append(tensor.clone())
    assert_close(replayed, [summed(device) * SIZE * factor for factor in (1, 2, 3)])
    graph.reset()  # NCCL does not destroy a communicator that a graph still uses.
    return {"replayed": replayed}


@pytest.mark.gpu
def test_a_graph_of_collectives(programs):
    programs.compare(replays_a_graph)
