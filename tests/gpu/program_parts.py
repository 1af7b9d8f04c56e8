"""Tensors, models and device calls that the programs share. The device calls do nothing on the CPU."""

import torch
from gpu_jobs import keep_stream_busy
from torch import nn

SIZE = 2
RANKS = range(SIZE)
WIDTH = 8


def numbers(rank, device, count=4):
    """What that rank contributes to a call."""
    return torch.arange(count, dtype=torch.float32, device=device) + 10 * rank


def summed(device, count=4):
    """The sum of all ranks' `numbers`, made without a collective."""
    return sum(numbers(rank, device, count) for rank in RANKS)


def joined(device, count=4):
    """All ranks' `numbers` in a row, made without a collective."""
    return torch.cat([numbers(rank, device, count) for rank in RANKS])


def network(device):
    """A small model, with the same weights on every rank and in every call."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).to(device)


def batch(rank, device, width=WIDTH):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(rank)).to(device)


def whole_batch(device, width=WIDTH):
    """All ranks' batches as one. Its gradients are the mean of theirs."""
    return torch.cat([batch(rank, device, width) for rank in RANKS])


def backward(model, inputs):
    """Replaces the model's gradients with those for `inputs`."""
    model.zero_grad()
    model(inputs).square().mean().backward()


def gradients(model):
    """Copies of the gradients. Those of a sharded model are gathered."""
    parts = [weight.grad for weight in model.parameters()]
    return [part.full_tensor() if hasattr(part, "full_tensor") else part.clone() for part in parts]


def gradients_alone(model, inputs):
    """The gradients that one process gets, with no collective."""
    backward(model, inputs)
    return gradients(model)


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def delay_stream(device, seconds):
    """Lets the host run ahead of the current stream."""
    if device.type == "cuda":
        keep_stream_busy(seconds)
