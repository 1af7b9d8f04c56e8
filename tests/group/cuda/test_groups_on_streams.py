"""Splits and DDP on CUDA tensors. These scenarios also run on a real GPU."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, is_double, on_gpu, warm_up
from jobs import die, verdict_of
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import hangless
from hangless.record._layout import KINDS


def splits(rank):
    pair = hangless.split_group([[2, 0]])
    assert (pair is None) == (rank == 1)
    if pair:
        dist.broadcast(tensor := on_gpu([rank]), group=pair, group_src=0)
        assert tensor.item() == 2
        warm_up(dist.split_group(pair, [[0], [1]]))
        dist.destroy_process_group(pair)
    fresh = dist.new_group([0, 1])
    if rank < 2:
        warm_up(fresh)
    warm_up()


@pytest.mark.parametrize("init", [{}, {"device_id": GPU}], ids=["unbound", "bound"])
def test_children_work_beside_their_parent(gpus, init):
    gpus.succeed(splits, 3, init=init)


def _device_for_models():
    if not is_double():
        return GPU
    import cuda_double

    cuda_double.device.runs_host_code = True
    return torch.device("cpu")


def trains(rank):
    device, size = _device_for_models(), dist.get_world_size()
    total = functional.all_reduce(torch.ones(2).to(device), "sum", dist.group.WORLD)
    assert functional.wait_tensor(total).tolist() == [size] * 2
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to(device)
    together = DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1e-4)
    for step in itertools.count():
        batch = torch.randn(size, 4, 8).to(device)
        for model, data in ((alone, batch), (together, batch[rank])):
            model.zero_grad()
            loss = model(data).square().mean()
            if (rank, step, model) == (1, 4, together):
                die()
            loss.backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
        for ours, theirs in zip(together.parameters(), alone.parameters(), strict=True):
            assert (ours - theirs).abs().max().item() < 1e-5
        print(f"step {step} is right", flush=True)


@pytest.mark.integration
@pytest.mark.uses_dynamo
def test_ddp_trains_as_one_process_would_and_never_goes_on_with_garbage(gpus):
    [outcome] = gpus.run(trains, 2, ranks=[0])
    verdict_of([outcome], "died", (1,))
    assert "step 3 is right" in outcome.output and "step 4" not in outcome.output


def taken_over(rank, size, init_method):
    dist.init_process_group("nccl", init_method=init_method, rank=rank, world_size=size, device_id=GPU)
    assert dist.get_backend() == "nccl" and [device.type for device in dist.group.WORLD._device_types] == [
        "cuda"
    ]
    warm_up()
    warm_up(dist.new_group())
    dist.barrier()
    if rank == 1:
        die()
    dist.barrier()


def test_a_script_that_asks_for_nccl_can_be_taken_over(gpus):
    verdict_of(gpus.run(taken_over, 2, ranks=[0], init=None, env={"HANGLESS_TAKEOVER": "nccl"}), "died", (1,))


def ends_a_backward_pass(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2).to(device := _device_for_models()))
    loss = model(torch.ones(2).to(device)).sum()
    comm = dist.group.WORLD._group.cuda.comm
    ordered = []
    comm.order_after = lambda calls, work: ordered.append(KINDS[calls[0].kind])
    loss.backward()
    del model
    return ordered


@pytest.mark.uses_dynamo
def test_the_stream_is_known_to_wait_for_ddps_futures(gpus):
    """Or a deadlock between DDP's group and another would be raised only at the timeout."""
    assert gpus.succeed(ends_a_backward_pass, 2) == [["all_reduce"]] * 2
