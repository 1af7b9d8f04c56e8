"""Programs that split a model between the ranks, and must get the gradients of one process."""

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from program_jobs import TEST_LIMIT
from program_parts import SIZE, backward, batch, gradients, gradients_alone, network, whole_batch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT)]


def trains_with_fsdp1(rank, device):
    expected = gradients_alone(network(device), whole_batch(device))
    # FSDP copies rank 0's weights only between GPUs.
    model = FullyShardedDataParallel(
        network(device), device_id=device, use_orig_params=True, sync_module_states=device.type == "cuda"
    )
    backward(model, batch(rank, device))
    norm = model.clip_grad_norm_(1e6)  # Too large to change the gradients.
    assert_close(norm, torch.cat([part.flatten() for part in expected]).norm())
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        found = gradients(model)
    assert_close(found, expected)
    return {"gradients": found, "norm": norm}


def test_fsdp1(programs):
    programs.compare(trains_with_fsdp1)


def trains_with_fsdp2_and_saves(rank, device):
    model = network(device)
    mesh = init_device_mesh(device.type, (SIZE,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    backward(model, batch(rank, device))
    found = gradients(model)
    assert_close(found, gradients_alone(network(device), whole_batch(device)))

    checkpoint.save(model.state_dict(), checkpoint_id="checkpoint")
    whole = dict(network(device).state_dict())
    loaded = {name: torch.zeros_like(weight) for name, weight in whole.items()}
    checkpoint.load(loaded, checkpoint_id="checkpoint")
    assert_close(loaded, whole)
    return {"gradients": found, "loaded": loaded}


def test_fsdp2_and_a_checkpoint(programs):
    programs.compare(trains_with_fsdp2_and_saves, binds_device=True)


def trains_with_split_layers(rank, device):
    mesh = init_device_mesh(device.type, (SIZE,))
    model = parallelize_module(network(device), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    backward(model, whole_batch(device))
    found = gradients(model)
    assert_close(found, gradients_alone(network(device), whole_batch(device)))
    return {"gradients": found}


def test_tensor_parallel(programs):
    programs.compare(trains_with_split_layers, binds_device=True)


def trains_in_a_pipeline(rank, device):
    def own_stage(model):
        return model[:2] if rank == 0 else model[2:]

    alone, inputs = network(device), whole_batch(device)
    backward(alone, inputs)
    stage = own_stage(network(device))
    schedule = Schedule1F1B(PipelineStage(stage, rank, SIZE, device), 4, loss_fn=torch.nn.MSELoss())
    if rank == 0:
        schedule.step(inputs)
    else:
        schedule.step(target=torch.zeros_like(inputs))
    assert_close(gradients(stage), gradients(own_stage(alone)))
    return {"gradients": gradients(stage)}


def test_a_pipeline(programs):
    programs.compare(trains_in_a_pipeline)
