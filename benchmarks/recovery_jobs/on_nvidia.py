"""The job of `on_torchrun.py`, restarted inside its processes by nvidia-resiliency-ext.

That library starts no process. A killed rank is replaced by a spare one, which has waited since the start.
"""

import gc
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from journal import RANKS, Plan
from nvidia_resiliency_ext import inprocess
from on_torchrun import join_group, train
from workload import make_model, make_optimizer

# Each of these is one second by default.
WAITS = "monitor_thread_interval", "monitor_process_interval", "heartbeat_interval"
TUNED = dict.fromkeys((*WAITS, "progress_watchdog_interval", "last_call_wait"), timedelta(milliseconds=20))


class GroupCloser(inprocess.finalize.Finalize):
    """Closes an attempt's Gloo group. The library aborts only NCCL, and a peer on Gloo would wait on."""

    def __init__(self) -> None:
        self.group: dist.ProcessGroup | None = None

    def __call__(self, state: inprocess.state.FrozenState) -> inprocess.state.FrozenState:
        error = sys.exc_info()[1]
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        gc.collect()
        self.group = None  # Only now, since DDP can hang if it is the last owner of a Gloo group.
        return state


def attempt(folder: Path, closer: GroupCloser, call: inprocess.CallWrapper = None) -> None:
    join_group(call.iteration)
    closer.group = dist.group.WORLD
    train(folder, while_saving=call.atomic)
    dist.destroy_process_group()


def main(folder: Path) -> None:
    is_tuned = Plan.load(folder).is_tuned
    # This imports torch's compiler, which a spare then has ready.
    # If it came after the first group, default arguments in its modules would keep that group open for good.
    make_optimizer(make_model())
    if is_tuned:
        gc.freeze()  # Every restart collects garbage, which then skips all that was imported.
    assignment = inprocess.Compose(
        inprocess.rank_assignment.MaxActiveWorldSize(RANKS), inprocess.rank_assignment.ShiftRanks()
    )
    closer = GroupCloser()
    wrapper = inprocess.Wrapper(rank_assignment=assignment, finalize=closer, **(TUNED if is_tuned else {}))
    wrapper(attempt)(folder, closer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
