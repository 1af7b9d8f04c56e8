"""Trains under `hangless.steps`, then again on a plain `range`, and checks that the bits are the same.

The test steers it with files in the working folder. `plant-STEP-RANK` lists what that rank does when it gets
to that step, with one word for each time. A word without a meaning, such as `pass`, does nothing. There are
three more steps: `init` before the group is made, `start` just before the loop, and `end` after all else.
"""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import hangless

STEPS = 12
RANK = int(os.environ["RANK"])


def say(line):
    os.write(1, f"{line}\n".encode())


def do_as_planted(step):
    path = Path(f"plant-{step}-{RANK}")
    action, *later = (path.read_text().split() if path.exists() else None) or [None]
    if action is None:
        return
    path.write_text(" ".join(later))
    if action.startswith("hold"):
        say(f"rank {RANK} holds at {step}")
        while not Path(f"go-{step}").exists():
            time.sleep(0.02)
    if action.endswith("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "raise":
        raise RuntimeError("the planted bug")
    elif action == "hang":
        Path(f"go-{step}").touch()
        time.sleep(600)
    elif action.endswith("hurry"):  # Only beside a hang, so that a busy machine cannot add a fault.
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        set_timeout(timedelta(seconds=2), dist.group.WORLD)


def with_plants(total, **objects):
    do_as_planted("start")
    steps = hangless.steps(total, **objects)
    say(f"rank {RANK} begins at {total - len(steps)}")
    for step in steps:
        do_as_planted(step)
        yield step


def train(loop):
    """Each rank has a state of its own, in its generator and its BatchNorm, so that a mix-up shows."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    objects = {"model": model}
    if "ddp" in sys.argv:  # Its imports take seconds, as do an optimizer's.
        model = torch.nn.parallel.DistributedDataParallel(model)
        objects = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}
    torch.manual_seed(1 + RANK)
    for _ in loop(STEPS, **objects):
        model(torch.randn(6, 4)).square().mean().backward()
        if "optimizer" in objects:
            objects["optimizer"].step()
        else:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
                parameter.data -= 0.01 * parameter.grad
        model.zero_grad()
    return [tensor.tolist() for tensor in model.state_dict().values()]


do_as_planted("init")
dist.init_process_group("gloo")
dist.barrier()
same = train(with_plants) == train(lambda total, **_: range(total))
dist.barrier()
dist.destroy_process_group()
do_as_planted("end")
say(f"rank {RANK} has {'the same' if same else 'other'} bits")
