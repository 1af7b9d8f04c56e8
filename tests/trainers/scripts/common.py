"""What the scripts share. Like them, it knows nothing of hangless."""

import os
import sys

import torch
import torch.distributed as dist


def samples():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(128, 8, generator=generator)
    return [{"x": x, "labels": x.sum(0, keepdim=True)} for x in inputs]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.steps = 0

    def forward(self, x, labels):
        self.steps += 1
        if self.steps == 3 and dist.get_rank() == 1 and "fail" in sys.argv:
            raise KeyError("no such sample")
        return {"loss": torch.nn.functional.mse_loss(self.layers(x), labels)}  # forward


def report(model):
    weights = sum(float(parameter.detach().double().abs().sum()) for parameter in model.parameters())
    os.write(1, f"\nresult {dist.get_backend()} {type(dist.group.WORLD).__name__} {weights}\n".encode())


def is_faulty(fault):
    """Whether the script was asked to commit this fault, which rank 0 alone does."""
    return fault in sys.argv and dist.get_rank() == 0


def batches():
    """This rank's own batches. With the fault "uneven", rank 0 has one more."""
    return list(torch.utils.data.DataLoader(samples(), 8))[: 5 if is_faulty("uneven") else 4]
