"""Runs the manual's example for transformers. In the second attempt, rank 1 dies while it writes a file."""

import runpy

import torch
from restarted import ATTEMPT, RANK, Model, die_while_writing, report, samples


def save_half(state, path, save=torch.save):
    save(state, path)
    die_while_writing(path)


if (ATTEMPT, RANK) == (1, 1):
    torch.save = save_half
model = Model()
runpy.run_path("example.py", {"model": model, "dataset": samples()})
report(model)
