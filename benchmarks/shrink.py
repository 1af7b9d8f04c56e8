"""Time from calling `hangless.shrink()` to a finished all-reduce, beside starting a Gloo group anew."""

import os
import signal
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import hangless
from hangless.testing.processes._launch import launch

RUNS = 5


def recover(rank: int, world_size: int, init_method: str) -> tuple[float, float]:
    dist.init_process_group("hangless", init_method, rank=rank, world_size=world_size)
    time.sleep(0.5)  # The monitor is up by then, as in any real job.
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        while True:
            dist.all_reduce(torch.ones(1))
    except hangless.CollectiveError:
        began = time.monotonic()
        hangless.shrink()
    dist.all_reduce(torch.ones(1))
    ours = time.monotonic() - began

    time.sleep(0.5)
    dist.barrier()
    began = time.monotonic()
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    gloo = time.monotonic() - began
    dist.destroy_process_group()
    return ours, gloo


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for size in (4, 16):
            runs = []
            for _ in range(RUNS):
                with launch(recover, size, env={"HANGLESS_DIR": folder, "GLOO_SOCKET_IFNAME": "lo"}) as ranks:
                    times = [outcome.value for outcome in ranks.wait(60, range(1, size))]
                runs.append([max(column) for column in zip(*times, strict=True)])
            ours, gloo = (statistics.median(column) for column in zip(*runs, strict=True))
            print(
                f"{size} ranks, rank 0 killed: shrink {ours * 1e3:.0f} ms; a new Gloo group of the survivors "
                f"{gloo * 1e3:.0f} ms; Gloo / shrink {gloo / ours:.2f}x (slowest rank, median of {RUNS})"
            )


if __name__ == "__main__":
    main()
