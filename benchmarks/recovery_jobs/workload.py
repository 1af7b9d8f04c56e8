"""The model, the data and the faults that all contenders share. It needs only torch."""

import hashlib
import os
import signal
from pathlib import Path

import torch
from journal import RANKS, STEPS_APART, VICTIM, Journal, Plan
from torch import nn

INPUTS, WIDTH, CLASSES, BATCH = 256, 512, 10, 128


def make_model() -> nn.Module:
    torch.manual_seed(0)
    hidden = nn.Linear(INPUTS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 1e-4)


def forward(model: nn.Module, rank: int, step: int) -> torch.Tensor:
    """The loss on a batch that depends only on the rank and the step."""
    generator = torch.Generator().manual_seed(step * RANKS + rank)
    inputs = torch.randn(BATCH, INPUTS, generator=generator)
    return nn.functional.cross_entropy(model(inputs), inputs[:, :CLASSES].argmax(1))


class Trainer:
    """Runs one rank's steps, records them, and causes the planned faults. Make a new one after a restart."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.plan = Plan.load(folder)
        self.journal = Journal(folder)
        self.rank = rank
        self._faults_left = self.plan.faults[len(self.journal.faults()) :]

    def step(self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
        optimizer.zero_grad()
        loss = forward(model, self.rank, step)
        if step == self.plan.total_steps - STEPS_APART * len(self._faults_left):
            self.fail_if_victim(step)
        loss.backward()
        optimizer.step()
        self.journal.add("step", self.rank, step)

    def fail_if_victim(self, step: int) -> None:
        """Cause the next fault. It comes before the backward pass, so that no rank can finish the step."""
        if self.rank != VICTIM or not self._faults_left:
            return
        kind = self._faults_left[0]
        self.journal.add(kind, self.rank, step)
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError(f"the planned fault of step {step}")

    def finish(self, model: nn.Module, steps: int) -> None:
        weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
        self.journal.add("end", self.rank, steps, weights=hashlib.sha256(weights).hexdigest())
