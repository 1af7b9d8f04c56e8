"""Runs the manual's example for Lightning. In the second attempt, rank 0 dies while it writes a file."""

import runpy
import shutil

import lightning
import torch
from restarted import ATTEMPT, Model, die_while_writing, report, samples


class MyModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch, index):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def move_half(source, target, move=shutil.move):
    """What a fault can make of a move between two file systems."""
    move(source, target)
    if "last.ckpt" in target:
        die_while_writing(target)


if ATTEMPT == 1:
    shutil.move = move_half
report(runpy.run_path("example.py", {"MyModule": MyModule, "dataset": samples()})["model"].model)
