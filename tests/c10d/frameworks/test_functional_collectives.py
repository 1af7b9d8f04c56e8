"""Collectives that return their result, and those that autograd can differentiate."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from c10d.frameworks.gloo_twin import batch, same_as_on_gloo

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore:.*deprecated")]
operators = torch.ops._c10d_functional
unawaited = torch._C._distributed_c10d._get_work_registry_size


@pytest.mark.integration
def test_functions():
    def run(group):
        x, y, rank = batch(0), batch(1), dist.get_rank()
        results = [
            *(functional.all_reduce(x, op, group) for op in ("sum", "avg", "product", "min", "max")),
            functional.all_reduce(x.t(), "sum", group),
            functional.broadcast(x, 1, group),
            functional.all_gather_tensor(x, 1, group),
            functional.reduce_scatter_tensor(x, "avg", 0, group),
            functional.all_to_all_single(x, [rank + 1] * 3, [1, 2, 3], group),
            functional.permute_tensor(x.flatten(), [1, 2, 0], group),
            *functional.all_reduce_coalesced([x, y], "sum", group),
            *functional.all_gather_into_tensor_coalesced([x, y], group),
            *functional.reduce_scatter_tensor_coalesced([x, y], "sum", [0, 0], group),
        ]
        return [result * 1 for result in results]

    before = unawaited()
    same_as_on_gloo(run)
    assert unawaited() == before


@pytest.mark.integration
def test_operators_that_write_in_place():
    def run(group):
        name = group.group_name
        results = [
            operators.all_gather_into_tensor_out(batch(0), 3, name, out=torch.empty(18, 16)),
            operators.reduce_scatter_tensor_out(batch(1), "sum", 3, name, out=torch.empty(2, 16)),
            operators.all_reduce_(batch(2), "sum", name),
            operators.broadcast_(batch(3), 2, name),
            *operators.all_reduce_coalesced_([batch(4), batch(5)], "max", name),
        ]
        return [operators.wait_tensor(result) for result in results]

    same_as_on_gloo(run)


def test_a_pending_result_as_an_argument():
    def run(group):
        total = functional.all_reduce(batch(0), "sum", group)
        dist.all_reduce(total, group=group)
        return total * 1

    same_as_on_gloo(run)


@pytest.mark.skipif(not hasattr(operators, "batch_p2p_ops"), reason="newer than this torch")
def test_sends_and_receives():
    rank, name = dist.get_rank(), dist.group.WORLD.group_name
    left, right = (rank - 1) % 3, (rank + 1) % 3
    received = operators.irecv(torch.empty(6, 16), left, 0, name)
    operators.wait_tensor(operators.isend(batch(0), right, 0, name))
    assert torch.equal(operators.wait_tensor(received), batch(0, left))
    tensors = [batch(1), torch.empty(6, 16)]
    for result in operators.batch_p2p_ops(["isend", "irecv"], [right, left], [0, 0], tensors, name):
        operators.wait_tensor(result)
    assert torch.equal(tensors[1], batch(1, left))


def test_a_graph_may_await_a_call_made_outside_it():
    expected, before = sum(batch(0, rank) for rank in range(3)), unawaited()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        for wait in (lambda tensor, _: operators.wait_tensor(tensor), lambda _, work: work.wait()):
            tensor = batch(0)
            work = dist.all_reduce(tensor, async_op=True)
            assert unawaited() == before + 1
            wait(tensor, work)
            assert unawaited() == before
            assert torch.equal(tensor, expected)


def blanks(x):
    return [torch.empty_like(part) for part in x.chunk(3)]


DIFFERENTIABLE = {
    "broadcast": lambda x, group: differentiable.broadcast(x, 1, group),
    "gather": lambda x, group: torch.cat(differentiable.gather(x, 1, group)),
    "scatter": lambda x, group: differentiable.scatter(x.chunk(3), 1, group),
    "reduce": lambda x, group: differentiable.reduce(x, 1, group=group) * (dist.get_rank() == 1),
    "all_reduce": lambda x, group: differentiable.all_reduce(x, group=group),
    "all_gather": lambda x, group: torch.cat(differentiable.all_gather(x, group)),
    "reduce_scatter": lambda x, group: differentiable.reduce_scatter(blanks(x)[0], x.chunk(3), group=group),
    "all_to_all": lambda x, group: torch.cat(differentiable.all_to_all(blanks(x), x.chunk(3), group)),
    "all_to_all_single": lambda x, group: differentiable.all_to_all_single(
        torch.empty(6, 16), x, group=group
    ),
    "functional gather": lambda x, group: functional.all_gather_tensor_autograd(x, 0, group),
    "functional scatter": lambda x, group: functional.reduce_scatter_tensor_autograd(x, "sum", 0, group),
    "functional exchange": lambda x, group: functional.all_to_all_single_autograd(x, None, None, group),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    def run(group):
        x = batch(0).requires_grad_()
        y = DIFFERENTIABLE[name](x, group)
        (y * torch.randn(y.shape)).sum().backward()
        return y.detach() * 1, x.grad * 1

    same_as_on_gloo(run)
