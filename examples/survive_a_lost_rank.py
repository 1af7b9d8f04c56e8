"""Three ranks fit a model with DDP. Rank 0 is killed half way; the others shrink and finish.

Run it with `python examples/survive_a_lost_rank.py`. It starts its own ranks, because torchrun and
`mp.spawn` kill the survivors when one rank dies.
"""

import multiprocessing
import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hangless

RANKS, STEPS, FATAL_STEP = 3, 300, 20


def train(first_rank: int, init_method: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("hangless", init_method, rank=first_rank, world_size=RANKS)
    torch.manual_seed(0)
    inputs = torch.randn(600, 8)
    targets = inputs @ torch.randn(8, 1) + 0.1 * torch.randn(600, 1)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    step = torch.tensor(0)
    while step < STEPS:
        try:
            # A failure can leave ranks one step apart. Both of these take rank 0's state.
            dist.broadcast(step, 0)
            parallel = DistributedDataParallel(model)
            mine = slice(dist.get_rank(), None, dist.get_world_size())
            while step < STEPS:
                if first_rank == 0 and step == FATAL_STEP:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(parallel(inputs[mine]), targets[mine]).backward()
                optimizer.step()
                step += 1
        except hangless.CollectiveError as error:
            parallel = None  # The old wrapper's hooks would still call the old group.
            hangless.shrink()
            if dist.get_rank() == 0:
                print(f"step {step}: {str(error).splitlines()[0]}; going on without it")

    if dist.get_rank() == 0:
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        print(f"finished on {dist.get_world_size()} ranks: loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [
            context.Process(target=train, args=(rank, f"file://{folder}/store")) for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks[1:]))
