"""The job on stock Gloo, with a checkpoint after every step, for `torchrun --max-restarts`."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workload import Trainer, make_model, make_optimizer


def join_group(attempt: object) -> None:
    """Start Gloo. The store outlives an attempt, so each attempt keeps its addresses under its own prefix."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    own_keys = dist.PrefixStore(f"attempt {attempt}", store)
    dist.init_process_group("gloo", store=own_keys, rank=rank, world_size=world_size)


def train(
    folder: Path, while_saving: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
) -> None:
    """Go on from the checkpoint. It is never synced, so it costs no more than the page cache does."""
    trainer = Trainer(folder, dist.get_rank())
    checkpoint, unfinished = folder / "checkpoint.pt", folder / "unfinished.pt"
    module = make_model()
    optimizer = make_optimizer(module)
    first_step = 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_step = state["steps"]
    model = DistributedDataParallel(module)
    for step in range(first_step, trainer.plan.total_steps):
        trainer.step(model, optimizer, step)
        if trainer.rank == 0:
            state = {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}
            with while_saving():
                torch.save(state, unfinished)
                unfinished.replace(checkpoint)
    trainer.finish(model, trainer.plan.total_steps)


if __name__ == "__main__":
    join_group(os.environ["TORCHELASTIC_RESTART_COUNT"])
    train(Path(sys.argv[1]))
    dist.destroy_process_group()
