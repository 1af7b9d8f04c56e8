"""The job as a user of hangless writes it. Under plain torchrun it gives the weights to compare with."""

import sys
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workload import Trainer, make_model, make_optimizer

import hangless


def train(folder: Path) -> None:
    trainer = Trainer(folder, dist.get_rank())
    model = DistributedDataParallel(make_model())
    optimizer = make_optimizer(model)
    for step in hangless.steps(trainer.plan.total_steps, model=model, optimizer=optimizer):
        trainer.step(model, optimizer, step)
    trainer.finish(model, trainer.plan.total_steps)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]))
    dist.destroy_process_group()
