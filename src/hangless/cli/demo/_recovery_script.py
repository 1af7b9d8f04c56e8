"""The training script of the demo's last part, which `hangless run` starts. One of its ranks is killed once.

Its argument is a folder. It reads the data from there, and leaves the weights of two trainings.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hangless

STEPS = 1500
KILLED_RANK = 1
KILLED_IN_STEP = 1400
DATA_FILE = "digits.pt"
WEIGHTS_FILE = "weights.pt"
_BATCH_SIZE = 32


def _train(
    images: torch.Tensor, labels: torch.Tensor, loop: Callable[..., Iterable[int]], *, is_killed: bool
) -> torch.Tensor:
    """Returns all weights as one vector."""
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in loop(STEPS, model=model, optimizer=optimizer, schedule=schedule):
        batch = torch.randint(len(labels), (_BATCH_SIZE,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        if is_killed and step == KILLED_IN_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        schedule.step()
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def _main(folder: Path) -> None:
    images, labels = torch.load(folder / DATA_FILE)
    dist.init_process_group("hangless")
    is_killed = dist.get_rank() == KILLED_RANK and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    recovered = _train(images, labels, hangless.steps, is_killed=is_killed)
    undisturbed = _train(images, labels, lambda total, **_: range(total), is_killed=False)
    if dist.get_rank() == 0:
        torch.save([recovered, undisturbed], folder / WEIGHTS_FILE)
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
