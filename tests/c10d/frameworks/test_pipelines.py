"""Pipeline schedules give the gradients that Gloo and a single process give."""

import pytest
import torch
import torch.distributed as dist
from c10d.frameworks.gloo_twin import batch, network, same_as_on_gloo
from torch import nn
from torch.distributed import pipelining

pytestmark = pytest.mark.ranks(3)


@pytest.mark.parametrize(
    ("name", "stages_each"),
    [("GPipe", 1), pytest.param("1F1B", 1, marks=pytest.mark.integration), ("Interleaved1F1B", 2)],
)
def test_schedule(name, stages_each):
    rank, count, loss = dist.get_rank(), 3 * stages_each, nn.MSELoss()

    def run(group):
        modules = {index: network(index) for index in range(rank, count, 3)}
        stages = [
            pipelining.PipelineStage(module, index, count, torch.device("cpu"), group=group)
            for index, module in modules.items()
        ]
        schedule = getattr(pipelining, f"Schedule{name}")(stages if stages_each > 1 else stages[0], 6, loss)
        inputs = [batch(0, 0)] if rank == 0 else []
        schedule.step(*inputs, **({"target": batch(1, 0)} if rank == 2 else {}))
        return [[parameter.grad for parameter in module.parameters()] for module in modules.values()]

    gradients = same_as_on_gloo(run)
    alone = nn.Sequential(*map(network, range(count)))
    loss(alone(batch(0, 0)), batch(1, 0)).backward()
    torch.testing.assert_close(
        gradients, [[p.grad for p in module.parameters()] for module in alone[rank::3]]
    )
