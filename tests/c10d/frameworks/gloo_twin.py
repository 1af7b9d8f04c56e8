"""Runs the same code on a hangless group and on a Gloo group of the same ranks."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

WIDTH = 16


@functools.cache
def _gloo():
    return dist.new_group(backend="gloo")


def same_as_on_gloo(run, **tolerances):
    """`run(group)` returns tensors, in any nesting."""
    results = []
    for group in (dist.group.WORLD, _gloo()):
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
