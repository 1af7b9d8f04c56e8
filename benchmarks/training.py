"""A DDP and an FSDP2 step of a small transformer, on hangless and on Gloo in the same processes.

The same model without any communication shows how much of a step a backend can touch at all.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from hangless.cli._terminal import duration
from hangless.cli.bench._jobs import BACKENDS, run_job
from hangless.cli.bench._machine import describe_machine
from hangless.cli.bench._monitors import await_monitor

WORDS, WIDTH, LAYERS, BATCH, LENGTH = 1024, 256, 4, 4, 64
WARM_UP = 3


def transformer() -> nn.Sequential:
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True) for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))


def with_ddp(group: dist.ProcessGroup) -> nn.Module:
    return nn.parallel.DistributedDataParallel(transformer(), process_group=group)


def with_fsdp(group: dist.ProcessGroup) -> nn.Module:
    model, mesh = transformer(), DeviceMesh.from_group(group, "cpu")
    for layer in model[1:-1]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


STYLES = {"DDP": with_ddp, "FSDP2": with_fsdp}


def stepper(model: nn.Module, rank: int) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    words = torch.randint(WORDS, (BATCH, LENGTH), generator=torch.Generator().manual_seed(rank))

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.roll(1).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def take_turns(
    rank: int, world_size: int, init_method: str, style: str, rounds: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    dist.init_process_group("hangless", init_method, rank=rank, world_size=world_size)
    steps = {backend: stepper(STYLES[style](dist.new_group(backend=backend)), rank) for backend in BACKENDS}
    steps["alone"] = stepper(transformer(), rank)
    await_monitor()
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    losses = {}
    for _ in range(WARM_UP + rounds):
        for name, step in steps.items():
            dist.barrier()
            began = time.perf_counter()
            losses[name] = step()
            seconds[name].append(time.perf_counter() - began)
    dist.barrier()
    steps.clear()  # DDP can hang if it is the last owner of a Gloo group.
    dist.destroy_process_group()
    return {name: times[WARM_UP:] for name, times in seconds.items()}, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    parameters = sum(parameter.numel() for parameter in transformer().parameters())
    print(f"{describe_machine()}\n{parameters / 1e6:.1f} M parameters, {BATCH * LENGTH} tokens a rank")
    print(f"Slowest rank, median of {rounds} steps\n")
    print(f"{'':6}{'ranks':>6}{'Gloo':>10}{'hangless':>10}{'Gloo / ours':>13}{'no communication':>18}")
    for style in STYLES:
        for world_size in (2, 4):
            times, losses = zip(*run_job(take_turns, world_size, style, rounds), strict=True)
            if any(abs(loss["gloo"] - loss["hangless"]) > 1e-3 for loss in losses):
                sys.exit(f"the losses differ: {losses}")
            gloo, ours, alone = (
                statistics.median(map(max, *(rank[name] for rank in times))) for name in (*BACKENDS, "alone")
            )
            cells = f"{duration(gloo):>10}{duration(ours):>10}{gloo / ours:>12.2f}x{duration(alone):>18}"
            print(f"{style:6}{world_size:>6}{cells}")


if __name__ == "__main__":
    main()
