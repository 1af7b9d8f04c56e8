"""Programs that call `torch.distributed` themselves: objects, exchanges, groups and autograd."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from program_jobs import TEST_LIMIT
from program_parts import RANKS, SIZE, joined, numbers, summed
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT)]


def passes_objects(rank, device):
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, {"rank": rank})
    assert gathered == [{"rank": 0}, {"rank": 1}], gathered
    dist.barrier()

    announced = [f"from {rank}"]
    dist.broadcast_object_list(announced, src=1, device=device)
    assert announced == ["from 1"], announced
    dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)

    share = [None]
    dist.scatter_object_list(share, ["a", "b"] if rank == 0 else None, src=0)
    assert share == ["ab"[rank]], share
    dist.barrier(async_op=True).wait()
    return {"gathered": gathered, "announced": announced, "share": share}


def test_objects_and_barriers(programs):
    programs.compare(passes_objects)


def exchanges(rank, device):
    peer = 1 - rank
    batched = torch.zeros(4, device=device)
    calls = [dist.P2POp(dist.isend, numbers(rank, device), peer), dist.P2POp(dist.irecv, batched, peer)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert_close(batched, numbers(peer, device))

    single = numbers(rank, device)
    if rank == 0:
        dist.send(single, peer)
    else:
        dist.recv(single, peer)
    assert_close(single, numbers(0, device))

    # Each rank sends one number to rank 0, and three to rank 1.
    count = (1, 3)[rank]
    uneven = torch.zeros(SIZE * count, device=device)
    dist.all_to_all_single(uneven, numbers(rank, device), [count] * SIZE, [1, 3])
    assert uneven.tolist() == ([0, 10], [1, 2, 3, 11, 12, 13])[rank], uneven
    return {"batched": batched, "single": single, "uneven": uneven}


def test_sends_receives_and_an_uneven_all_to_all(programs):
    programs.compare(exchanges)


def makes_rarer_calls(rank, device):
    on_gpu = device.type == "cuda"
    coalesced = [numbers(rank, device, 4), numbers(rank, device, 9)]
    # Gloo refuses a device here.
    with dist._coalescing_manager(device=device if on_gpu else None, async_ops=True) as manager:
        for tensor in coalesced:
            dist.all_reduce(tensor)
    manager.wait()
    assert_close(coalesced, [summed(device, 4), summed(device, 9)])

    counts = [2, 5] if on_gpu else [5, 5]  # Only NCCL gathers parts of different sizes.
    parts = [torch.zeros(count, device=device) for count in counts]
    dist.all_gather(parts, numbers(rank, device, counts[rank]))
    assert_close(parts, [numbers(source, device, counts[source]) for source in RANKS])

    with torch.inference_mode():
        mean = numbers(rank, device, 64).bfloat16()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        assert_close(mean.float(), summed(device, 64) / SIZE)
        inferred = [torch.zeros(4, device=device) for _ in RANKS]
        dist.all_gather(inferred, numbers(rank, device))
        assert_close(torch.cat(inferred), joined(device))
    return {"coalesced": coalesced, "parts": parts, "mean": mean, "inferred": inferred}


def test_coalescing_an_uneven_gather_and_inference_mode(programs):
    programs.compare(makes_rarer_calls)


def sum_over(group, rank, device):
    tensor = numbers(rank, device)
    dist.all_reduce(tensor, group=group)
    return tensor


def uses_many_groups(rank, device):
    groups = [dist.new_group() for _ in range(4)]
    sums = [sum_over(group, rank, device) for group in groups]
    assert_close(sums, [summed(device)] * 4)
    for group in groups:
        dist.destroy_process_group(group)
    afterwards = sum_over(None, rank, device)
    assert_close(afterwards, summed(device))
    return {"sums": sums, "afterwards": afterwards}


def test_groups_are_made_used_and_destroyed(programs):
    programs.compare(uses_many_groups, binds_device=True)


def uses_a_mesh(rank, device):
    """With a `device_id`, torch makes the groups of such a mesh by splitting the default group."""
    mesh = init_device_mesh(device.type, (1, SIZE), mesh_dim_names=("alone", "together"))
    sums = {name: sum_over(mesh.get_group(name), rank, device) for name in mesh.mesh_dim_names}
    assert_close(sums, {"alone": numbers(rank, device), "together": summed(device)})
    return sums


def test_a_mesh_of_two_dimensions(programs):
    programs.compare(uses_a_mesh, binds_device=True)


def gradient_through(collective, rank, device):
    """The gradient of this rank's input, where rank r's loss is r + 1 times the sum of its outputs."""
    tensor = numbers(rank, device).requires_grad_()
    (collective(tensor) * (rank + 1)).sum().backward()
    return tensor.grad.tolist()


def differentiates(rank, device):
    def empty(count):
        return torch.empty(count, device=device)

    collectives = {
        "all_reduce": differentiable.all_reduce,
        "all_gather": lambda tensor: torch.cat(differentiable.all_gather(tensor)),
        "broadcast": lambda tensor: differentiable.broadcast(tensor, 0),
        "reduce_scatter": lambda tensor: differentiable.reduce_scatter(empty(2), list(tensor.chunk(SIZE))),
        "all_to_all_single": lambda tensor: differentiable.all_to_all_single(empty(4), tensor),
    }
    found = {name: gradient_through(collective, rank, device) for name, collective in collectives.items()}
    assert found == {
        "all_reduce": [3] * 4,
        "all_gather": [3] * 4,
        "broadcast": [3 if rank == 0 else 0] * 4,
        "reduce_scatter": [1, 1, 2, 2],
        "all_to_all_single": [1, 1, 2, 2],
    }, found
    return found


def test_collectives_with_gradients(programs):
    programs.compare(differentiates)


def differentiates_a_gather_into_one_tensor(rank, device):
    def gather(tensor):
        return differentiable._all_gather_base(torch.empty(4 * SIZE, device=device), tensor)

    gradient = gradient_through(gather, rank, device)
    assert gradient == [3] * 4, gradient
    return {"gradient": gradient}


@pytest.mark.gpu  # Its backward pass refuses Gloo.
def test_the_gradient_of_a_gather_into_one_tensor(programs):
    programs.compare(differentiates_a_gather_into_one_tensor)
