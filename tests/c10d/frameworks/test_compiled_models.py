"""Models and collectives under `torch.compile` give the results that they give on Gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from c10d.frameworks.gloo_twin import batch, mesh_of, network, same_as_on_gloo, train
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.ranks(2, timeout=100), pytest.mark.filterwarnings("ignore:.*deprecated")]


def compiled(target, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(target, backend=backend, **options)


@pytest.mark.parametrize("hook", [pytest.param(False, marks=pytest.mark.integration), True])
def test_ddp(hook):
    def run(group):
        module = torch.nn.Sequential(torch.nn.BatchNorm1d(16), network())
        model = DistributedDataParallel(module, process_group=group)
        if hook:
            model.register_comm_hook(group, default_hooks.allreduce_hook)
        return train(compiled(model)), model.state_dict()

    same_as_on_gloo(run)


def test_tensor_parallel():
    def run(group):
        model = parallelize_module(
            network(), mesh_of(group), {"2": ColwiseParallel(), "4": RowwiseParallel()}
        )
        return train(compiled(model, fullgraph=True), data=lambda step: batch(step, 0))

    same_as_on_gloo(run)


@pytest.mark.integration
def test_collectives_in_one_graph():
    def step(x, group):
        total = functional.all_reduce(x.sin(), "sum", group)
        gathered = functional.all_gather_tensor(total * x, 0, group)
        part = functional.reduce_scatter_tensor(gathered.cos(), "sum", 0, group)
        dist.all_reduce(part, dist.ReduceOp.MAX, group)
        return functional.all_to_all_single(part + x, None, None, group) * 2

    result = same_as_on_gloo(lambda group: compiled(step, fullgraph=True)(batch(0), group))
    torch.testing.assert_close(result, step(batch(0), dist.group.WORLD))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how")
def test_calls_that_break_the_graph():
    def step(x, group):
        x = x.sin()
        work = dist.all_reduce(x, group=group, async_op=True)
        work.wait()
        dist.broadcast(x := x + dist.get_rank(), 1, group)
        dist.barrier(group)
        dist.all_reduce(x, group=group, async_op=True).get_future().then(lambda done: done.value()).wait()
        return x.cos()

    same_as_on_gloo(lambda group: compiled(step)(batch(0), group))


def test_inductor():
    """With no kernels to build, its wrapper still calls the operators that write in place."""

    def step(x, group):
        gathered = functional.all_gather_tensor(functional.all_reduce(x @ x.T, "sum", group), 0, group)
        return functional.reduce_scatter_tensor(gathered @ x, "sum", 0, group) @ x.T

    same_as_on_gloo(
        lambda group: compiled(step, "inductor", fullgraph=True)(batch(0), group), rtol=1e-5, atol=1e-3
    )
