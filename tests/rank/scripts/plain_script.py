"""A user's script, which never imports hangless: plain_script.py LAUNCHER FAULT."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, fault, init_method):
    dist.init_process_group("hangless", init_method, rank=rank, world_size=2)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    sys.stdout.write(f"rank {rank} has {total.item()}\n")
    sys.stdout.flush()
    dist.barrier()
    if fault == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        fault = "none"
    if rank == 1 and fault == "raise":
        raise ValueError("a bad batch")
    if rank == 1 and fault in ("kill", "restart"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "kill":
        time.sleep(600)  # Still computing when the launcher ends it.
    dist.barrier()


if __name__ == "__main__":
    launcher, fault = sys.argv[1:3]
    if launcher == "env":
        train(int(os.environ["RANK"]), fault, "env://")
        dist.destroy_process_group()
    else:
        mp.start_processes(train, (fault, sys.argv[3]), nprocs=2, start_method=launcher)
