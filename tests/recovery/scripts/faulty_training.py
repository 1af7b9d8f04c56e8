"""Trains under `hangless.steps` with planted faults, then again on a plain `range`, and compares the two.

Its argument is the JSON of a `Training`. Each rank ends by writing `result-RANK.json`.
"""

import hashlib
import json
import os
import random
import signal
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hangless

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
# A GPU's first step loads kernels and connects NCCL.
HANG_TIMEOUTS = {"cpu": timedelta(seconds=1.5), "cuda": timedelta(seconds=6)}


@dataclass
class Training:
    parallelism: str = "ddp"
    steps: int = 24
    backend: str = "gloo"
    device: str = "cpu"
    has_loader: bool = True
    """Without one, the batches are random and torchdata is not needed."""
    workers: int = 0
    holds_iterator: bool = False
    """The program calls `iter(loader)` before the loop, and not inside it."""
    faults: list = field(default_factory=list)
    """One for each attempt: its kind, its rank, its moment, and how many steps come before it."""


class Fault:
    """This attempt's fault. It has a state, so that it can strike during a snapshot or a restore."""

    def __init__(self, kind=None, rank=None, moment=None, after=0):
        self.kind = kind
        self.rank = rank
        self.moment = moment
        self.steps_left = after

    def at(self, moment):
        if self.rank != RANK:
            return
        if moment == "step begins" and self.moment == "any time" and self.steps_left == 0:
            delay = random.SystemRandom().uniform(0, 0.02)
            number = signal.SIGKILL if self.kind == "kill" else signal.SIGSTOP
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()
        if moment == "step ends":
            self.steps_left -= 1
        is_due = self.steps_left <= 0 or moment in ("set-up", "restore")
        # A fault whose moment has not come by the end strikes then, so that every attempt has one.
        if (moment == self.moment and is_due) or moment == "after the loop":
            self.strike()

    def strike(self):
        if self.kind == "raise":
            raise RuntimeError(f"the planted fault of attempt {ATTEMPT}")
        if self.kind == "exit":
            sys.exit(3)
        if self.kind == "hang":
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL if self.kind == "kill" else signal.SIGSTOP)

    def state_dict(self):
        self.at("snapshot")
        return {}

    def load_state_dict(self, state):
        self.at("restore")


def build_model(training, mesh):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 18), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(18, 1)).to(training.device)
    if training.parallelism == "ddp":
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    if training.parallelism == "tensor":
        return parallelize_module(model, mesh, {"3": ColwiseParallel(), "5": RowwiseParallel()})
    fully_shard(model[3], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def endless(loader, batches):
    while True:
        yield from batches or loader
        batches = None


def build_batches(training):
    """Returns an endless iterator, and the objects that have its state."""
    if not training.has_loader:
        return iter(lambda: (torch.randn(4, 8), torch.randn(4, 1)), None), {}
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = torch.utils.data.TensorDataset(torch.randn(20, 8), torch.randn(20, 1))
    loader = StatefulDataLoader(data, batch_size=4, shuffle=True, num_workers=training.workers)
    return endless(loader, iter(loader) if training.holds_iterator else None), {"loader": loader}


def train(training, mesh, loop, fault):
    """Returns the steps that ran, and a hash of all that they have changed."""
    model = build_model(training, mesh)
    seed = 1 if training.parallelism == "tensor" else 1 + RANK
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    # The scaler cannot take plain tensors and DTensors together, so each kind has an optimizer of its own.
    kinds = {}
    for parameter in model.parameters():
        kinds.setdefault(type(parameter).__name__, []).append(parameter)
    optimizers = {kind: torch.optim.AdamW(parameters, lr=0.01) for kind, parameters in kinds.items()}
    optimizer = next(iter(optimizers.values()))
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, range(2, training.steps, 3), 0.97)
    scaler = torch.amp.GradScaler(training.device, init_scale=2.0**10, growth_interval=3)
    batches, loaders = build_batches(training)
    fault.at("set-up")
    ran = []
    objects = {"model": model, **optimizers, "fault": fault, "schedule": schedule}
    for step in loop(training.steps, **objects, scaler=scaler, **loaders):
        fault.at("step begins")
        inputs, targets = (each.to(training.device) for each in next(batches))
        noise = random.gauss(0, 0.01) + np.random.normal(0, 0.01)
        loss = (model(inputs + noise) - targets).square().mean()
        fault.at("after forward")
        # The scaler must skip some updates, and lower its scale.
        scaler.scale(loss * (float("inf") if step % 7 == 5 else 1)).backward()
        for each in optimizers.values():
            scaler.step(each)
        fault.at("after the optimizer")
        scaler.update()
        schedule.step()
        model.zero_grad()
        ran.append(step)
        fault.at("step ends")
    fault.at("after the loop")
    dist.barrier()
    digest = hashlib.sha256(repr((scaler.get_scale(), schedule.get_last_lr(), torch.rand(1).item())).encode())
    for tensor in model.state_dict().values():
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        assert local.isfinite().all()
        digest.update(local.cpu().numpy().tobytes())
    return ran, digest.hexdigest()


def main():
    warnings.simplefilter("ignore")  # Some versions of torch deprecate what others need.
    training = Training(**json.loads(sys.argv[1]))
    fault = Fault(*training.faults[ATTEMPT]) if len(training.faults) > ATTEMPT else Fault()
    if training.device == "cuda":
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
        torch.cuda.set_device(0)
    dist.init_process_group(training.backend)
    mesh = init_device_mesh(training.device, (dist.get_world_size(),))
    dist.barrier()
    if fault.kind in ("hang", "stop"):  # Only then, so that a busy machine cannot add a fault.
        for group in (dist.group.WORLD, mesh.get_group()):
            set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
            set_timeout(HANG_TIMEOUTS[training.device], group)
    ran, digest = train(training, mesh, hangless.steps, fault)
    _, expected = train(training, mesh, lambda total, **_: range(total), Fault())
    result = {
        "ran": ran,
        "digest": digest,
        "expected": expected,
        "attempt": ATTEMPT,
        "command": sys.orig_argv,
    }
    Path(f"result-{RANK}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
