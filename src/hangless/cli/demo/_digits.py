"""The demo's training: an ordinary DDP program, in which only the backend's name varies."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hangless.cli.bench._monitors import await_monitor

EPOCHS = 15
_BATCH_SIZE = 32


@dataclass(frozen=True)
class Digits:
    """Images of handwritten digits, each flattened to 64 pixels, and the digit that each shows."""

    images: torch.Tensor
    labels: torch.Tensor


@dataclass(frozen=True)
class Trained:
    """The accuracy on the held-out images, and the median time of a training step."""

    accuracy: float
    step_seconds: float


def load_digits() -> tuple[Digits, Digits]:
    """Return scikit-learn's digits as a set to train on and a fifth that is held out."""
    from sklearn import datasets

    pixels, classes = datasets.load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32) / 16  # Pixels range from 0 to 16.
    labels = torch.tensor(classes)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out = order[: len(order) // 5]
    rest = order[len(order) // 5 :]
    return Digits(images[rest], labels[rest]), Digits(images[held_out], labels[held_out])


def train(
    rank: int, world_size: int, init_method: str, backend: str, data: Digits, held_out: Digits
) -> Trained:
    """The main function of each rank."""
    dist.init_process_group(backend, init_method, timedelta(minutes=2), world_size, rank)
    if backend == "hangless" and rank == 0:
        await_monitor()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    steps = len(data.labels) // (_BATCH_SIZE * world_size)
    times = []
    for _ in range(EPOCHS):
        shuffled = torch.randperm(len(data.labels))  # Alike on all ranks, which then take their share.
        for batch in shuffled[rank::world_size].split(_BATCH_SIZE)[:steps]:
            began = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
            optimizer.step()
            times.append(time.perf_counter() - began)

    with torch.no_grad():
        accuracy = (network(held_out.images).argmax(1) == held_out.labels).float().mean().item()
    dist.barrier()
    # DDP must not be the last owner of a Gloo group. It would join the group's threads while it holds the
    # GIL, and one of them may need the GIL to free the last call.
    del model
    dist.destroy_process_group()
    return Trained(accuracy, statistics.median(times))
