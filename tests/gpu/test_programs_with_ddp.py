"""Programs that train with DDP, and must get the gradients or weights of one process."""

import pytest
import torch
from program_jobs import TEST_LIMIT
from program_parts import (
    SIZE,
    WIDTH,
    backward,
    batch,
    gradients,
    gradients_alone,
    network,
    whole_batch,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT)]


def replicated(module, device, **options):
    return DistributedDataParallel(module, device_ids=[device] if device.type == "cuda" else None, **options)


def gradients_after(steps, model, inputs):
    for _ in range(steps):
        backward(model, inputs)
    return gradients(model)


def trains_with_each_option(rank, device):
    expected = gradients_alone(network(device), whole_batch(device))
    found = {}
    for option in ("", "static_graph", "find_unused_parameters", "gradient_as_bucket_view"):
        model = replicated(network(device), device, **({option: True} if option else {}))
        # DDP makes its buckets anew after the first step, or after the second with a static graph.
        found[option] = gradients_after(3, model, batch(rank, device))
        assert_close(found[option], expected)
        assert model._get_ddp_logging_data()["world_size"] == SIZE
    return found


def test_ddp_with_each_of_its_options(programs):
    programs.compare(trains_with_each_option, binds_device=True)


def compresses_gradients(rank, device):
    expected = gradients_alone(network(device), whole_batch(device))

    rounding = replicated(network(device), device)
    # DDP refuses the hook for bfloat16 without NCCL.
    hook = default_hooks.bf16_compress_hook if device.type == "cuda" else default_hooks.fp16_compress_hook
    rounding.register_comm_hook(None, hook)
    rounded = gradients_after(3, rounding, batch(rank, device))
    assert_close(rounded, expected, rtol=0.02, atol=0.005)

    # This hook starts collectives from the callbacks of others. At full rank it loses nothing.
    factoring = replicated(network(device), device)
    state = powerSGD_hook.PowerSGDState(None, WIDTH, start_powerSGD_iter=2, min_compression_rate=0.1)
    factoring.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    factored = gradients_after(4, factoring, batch(rank, device))
    assert state.total_numel_after_compression
    assert_close(factored, expected, rtol=0.02, atol=0.005)
    return {"rounded": rounded, "factored": factored}


def test_ddp_with_hooks_that_compress(programs):
    programs.compare(compresses_gradients, binds_device=True)


def has_uneven_inputs(rank, device):
    model = replicated(network(device), device)
    with model.join():
        found = gradients_after(2 + rank, model, batch(rank, device))
    if rank == 0:
        expected = gradients_alone(network(device), whole_batch(device))
    else:  # In its last step, the other rank contributes zeros.
        expected = [part / SIZE for part in gradients_alone(network(device), batch(rank, device))]
    assert_close(found, expected)
    return {"gradients": found}


def test_ddp_with_uneven_inputs(programs):
    programs.compare(has_uneven_inputs)


def normalizes_over_all_ranks(rank, device):
    def normalizing_network():
        first, activation, last = network(device)
        return nn.Sequential(first, nn.BatchNorm1d(WIDTH).to(device), activation, last)

    alone = normalizing_network()
    expected = gradients_after(2, alone, whole_batch(device))
    model = replicated(nn.SyncBatchNorm.convert_sync_batchnorm(normalizing_network()), device)
    with model.join():
        found = gradients_after(2, model, batch(rank, device))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert_close(model.module[1].running_mean, alone[1].running_mean, rtol=1e-3, atol=1e-4)
    return {"gradients": found}


@pytest.mark.gpu
def test_ddp_with_sync_batch_norm(programs):
    programs.compare(normalizes_over_all_ranks, binds_device=True)


def shards_its_optimizer(rank, device):
    def train(model, optimizer, inputs):
        for _ in range(2):
            backward(model, inputs)
            optimizer.step()
        return [weight.detach() for weight in model.parameters()]

    alone = network(device)
    expected = train(alone, torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9), whole_batch(device))
    model = replicated(network(device), device)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    weights = train(model, optimizer, batch(rank, device))
    assert_close(weights, expected)
    optimizer.consolidate_state_dict(to=0)
    state = optimizer.state_dict()["state"] if rank == 0 else {}
    assert len(state) == (len(weights) if rank == 0 else 0)
    return {"weights": weights, "state": state}


def test_ddp_with_a_sharded_optimizer(programs):
    programs.compare(shards_its_optimizer)
