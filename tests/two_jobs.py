"""A side group joins a trainer job and an inference job, each of two ranks with its own default group.

Of the four processes, 0 and 1 are the trainer and 2 and 3 the inference job. The side group has 0, 2 and 3.
"""

import os
from datetime import timedelta

import torch.distributed as dist
from jobs import LONG, all_reduce, meet, store_on_rank_0
from torch.distributed import distributed_c10d as c10d

SIDE_RANKS = {0: 0, 2: 1, 3: 2}


def join_side_group(process, init_method, backend="hangless", name="weights"):
    """As RL frameworks do it. Process 1 is no member, and makes no call."""
    if process not in SIDE_RANKS:
        return None
    rank = SIDE_RANKS[process]
    store = dist.PrefixStore(name, store_on_rank_0(rank, 3, f"{init_method}-{name}"))
    group, _ = c10d._new_process_group_helper(
        3, rank, [], backend, store, group_name=name, timeout=timedelta(seconds=LONG)
    )
    c10d._world.pg_group_ranks[group] = {each: each for each in range(3)}
    return group


def join_home(process, init_method, backend="hangless"):
    dist.init_process_group(
        backend, init_method=f"{init_method}-{process // 2}", rank=process % 2, world_size=2
    )
    meet("connected")  # Process 1 may leave at once, and Gloo would then fail to connect process 0.


def both_jobs(process, _, init_method, scenario, *args):
    join_home(process, init_method)
    side = join_side_group(process, init_method)
    for group in filter(None, [side, dist.group.WORLD, side, dist.group.WORLD]):  # Until all four are here.
        all_reduce(group)
    with open(f"{os.environ['HANGLESS_DIR']}/title-{process}", "w") as file:
        file.write(dist.group.WORLD._factory.job.context.info.title)
    return scenario(process, side, *args)
