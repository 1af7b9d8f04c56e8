"""Runs the same code on a hangless group and on a Gloo group of the same ranks."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

WIDTH = 16

_unused_group_numbers = itertools.count(1000)


@contextlib.contextmanager
def _gloo_group():
    """A Gloo group of all ranks that leaves no trace in torch, so that the next test gets the same ranks.

    The harness replaces its ranks when torch's count of groups has changed, and that takes longer than these
    tests do. Torch names a group by that count, and a name that came twice would find old keys in the store.
    """
    world = dist.distributed_c10d._world
    count = world.group_count
    world.group_count = next(_unused_group_numbers)
    group = dist.new_group(backend="gloo")
    world.group_count = count
    yield group
    # A callback may hold the group's last reference. If Gloo's worker thread drops that, the destructor joins
    # its own thread and aborts. This barrier waits until the workers have dropped their callbacks.
    dist.barrier(group)
    dist.barrier()  # No rank closes its connections while another still reads from them.
    dist.destroy_process_group(group)


def same_as_on_gloo(run, **tolerances):
    """`run(group)` returns tensors, in any nesting."""
    results = []
    with _gloo_group() as gloo:
        for group in (dist.group.WORLD, gloo):
            torch.manual_seed(dist.get_rank())
            results.append(run(group))
        torch.testing.assert_close(*results, **tolerances)
    return results[0]


def mesh_of(group):
    return DeviceMesh.from_group(group, "cpu")


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, WIDTH))


def batch(step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(seed))


def train(model, steps=4, optimizer=None, data=batch):
    """Returns the losses."""
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = (model(data(step)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses
