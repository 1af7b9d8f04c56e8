"""DTensor and what is built on it."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from c10d.frameworks.gloo_twin import batch, mesh_of, network, same_as_on_gloo, train
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = pytest.mark.ranks(3)


def whole(model):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}


def sharded(model, mesh, **options):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def split_across(mesh, model):
    return parallelize_module(model, mesh, {"2": ColwiseParallel(), "4": RowwiseParallel()})


@pytest.mark.integration
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)], ids=str)
def test_fsdp(dtype, rounding):
    def run(group):
        model = sharded(network(), mesh_of(group), mp_policy=MixedPrecisionPolicy(dtype))
        losses = train(model)
        return losses, whole(model), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor()

    same_as_on_gloo(run, rtol=rounding, atol=rounding)


@pytest.mark.integration
def test_tensor_parallel():
    def run(group):
        model = split_across(mesh_of(group), network())
        return train(model, data=lambda step: batch(step, 0)), whole(model)

    same_as_on_gloo(run)


def test_redistribution():
    def run(group):
        mesh, results = mesh_of(group), []
        tensors = [
            distribute_tensor(batch(0)[:5], mesh, [place]) for place in (Shard(0), Shard(1), Replicate())
        ]
        tensors += [DTensor.from_local(batch(1), mesh, [Partial(op)]) for op in ("sum", "avg", "max")]
        for tensor, place in itertools.product(tensors, (Shard(0), Shard(1), Replicate())):
            results.append(tensor.redistribute(mesh, [place]).to_local().clone())
        return results

    same_as_on_gloo(run)


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:.*returned a view tensor")
def test_two_dimensional_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert {dist.get_backend(group) for group in mesh.get_all_groups()} == {"hangless"}
    row = mesh["dp"].get_local_rank()
    for model in (sharded(split_across(mesh["tp"], network()), mesh["dp"]), sharded(network(), mesh)):
        alone = network()
        train(model, data=lambda step: batch(step, row))
        train(alone, data=lambda step: torch.cat([batch(step, 0), batch(step, 1)]))
        torch.testing.assert_close(whole(model), alone.state_dict())
    flat = DTensor.from_local(batch(0), mesh._flatten(), [Shard(0)])
    assert torch.equal(flat.full_tensor(), torch.cat([batch(0, rank) for rank in range(4)]))


@pytest.mark.integration
@pytest.mark.parametrize("asynchronous", [False, True])
def test_checkpoint(tmp_path, asynchronous):
    def run(group):
        saved, loaded = sharded(network(1), mesh_of(group)), split_across(mesh_of(group), network(2))
        where = {"checkpoint_id": tmp_path / group.name(), "process_group": group}
        train(saved)
        if asynchronous:
            checkpoint.async_save(saved.state_dict(), **where).result()
        else:
            checkpoint.save(saved.state_dict(), **where)
        checkpoint.load(loaded.state_dict(), **where)
        torch.testing.assert_close(whole(loaded), whole(saved), rtol=0, atol=0)
        return whole(loaded)

    same_as_on_gloo(run)


def test_a_full_state_dict_from_rank_0():
    model, state = sharded(network(1), mesh_of(dist.group.WORLD)), network(2).state_dict()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, dict(state) if dist.get_rank() == 0 else {}, options=options)
    torch.testing.assert_close(
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), state
    )


@pytest.mark.filterwarnings("ignore:.*DTensor")
def test_sharded_tensor():
    def run(group):
        spec = sharding_spec.ChunkShardingSpec(1, [f"rank:{rank}/cpu" for rank in range(3)])
        scattered = spec.shard(batch(0), src_rank=1, process_group=group)
        joined = sharded_tensor.init_from_local_shards(scattered.local_shards(), 6, 16, process_group=group)
        out = torch.empty(6, 16) if dist.get_rank() == 0 else None
        joined.gather(0, out)
        assert out is None or torch.equal(out, batch(0, 1))
        return scattered.local_tensor()

    same_as_on_gloo(run)
