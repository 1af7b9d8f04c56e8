"""A training script that knows nothing of faults, apart from the orders that a test leaves in its folder.

Each rank adds the number of each step to `steps-RANK`. Before a step, it obeys the file `order-RANK`. The job
trains slowly until the file `hurry` exists, so that it is still running when the test acts.
"""

import ctypes
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

import hangless

STEPS = 400


def hang():
    """Waits in native code, where no handler of Python's can run."""
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(lock)


def obey(order):
    if order == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif order == "kill the launcher":
        os.kill(os.getppid(), signal.SIGKILL)
        hang()
    elif order == "outlive SIGTERM":
        signal.signal(signal.SIGTERM, lambda *_: None)
    elif order == "hang":
        hang()
    elif order:
        raise RuntimeError(order)


if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:
    task, tasks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", rank=task, world_size=tasks)
rank = dist.get_rank()
torch.set_num_threads(1)
torch.manual_seed(rank)
model = torch.nn.Linear(8, 1)

with open(f"steps-{rank}", "a", buffering=1) as progress:
    for step in hangless.steps(STEPS, model=model):
        print(step, file=progress)
        order = Path(f"order-{rank}")
        obey(order.read_text() if order.exists() else "")
        inputs = torch.randn(16, 8)
        model.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        dist.all_reduce(model.weight.grad)
        model.weight.data -= 0.001 * model.weight.grad
        if not Path("hurry").exists():
            time.sleep(0.5)

Path(f"weights-{rank}").write_text(str(model.weight.tolist()))
dist.destroy_process_group()
