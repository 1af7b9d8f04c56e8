"""The model and the faults for the examples on restarts. Like those, it knows nothing of hangless."""

import hashlib
import os
import signal
from pathlib import Path

import torch

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
HAS_FAULTS = "WITH_FAULTS" in os.environ


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_while_writing(path):
    """Leaves the first half of a file that has just been written."""
    os.truncate(path, Path(path).stat().st_size // 2)
    die()


def samples():
    """Enough for six steps in each epoch."""
    inputs = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": x.sum(0, keepdim=True)} for x in inputs]


class Model(torch.nn.Module):
    """In the first attempt, it kills rank 1 in the tenth step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1)
        )
        self.steps = 0

    def forward(self, x, labels):
        self.steps += 1
        if HAS_FAULTS and (ATTEMPT, RANK, self.steps) == (0, 1, 10):
            die()
        return {"loss": torch.nn.functional.mse_loss(self.layers(x), labels)}


def report(model):
    state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    Path(f"result-{RANK}").write_text(f"{ATTEMPT} {model.steps} {hashlib.sha256(state).hexdigest()}")
