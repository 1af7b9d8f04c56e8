"""The collectives, sends and receives that carry Python objects."""

import random

import pytest
import torch.distributed as dist

pytestmark = [pytest.mark.ranks(3), pytest.mark.integration]


def thing(rank):
    return {"rank": rank, "data": random.Random(rank).randbytes([0, 1_500_000, 70][rank])}


THINGS = [thing(rank) for rank in range(3)]


def test_gathers():
    rank, everywhere = dist.get_rank(), [None] * 3
    dist.all_gather_object(everywhere, THINGS[rank])
    assert everywhere == THINGS
    at_root = [None] * 3 if rank == 2 else None
    dist.gather_object(THINGS[rank], at_root, dst=2)
    assert at_root == (THINGS if rank == 2 else None)


def test_broadcast_and_scatter():
    rank = dist.get_rank()
    things, mine = list(THINGS) if rank == 1 else [None] * 3, [None]
    dist.scatter_object_list(mine, things, src=1)
    dist.broadcast_object_list(things, src=1)
    assert (things, mine) == (THINGS, [THINGS[rank]])


def test_send_and_receive():
    if dist.get_rank() == 1:
        dist.send_object_list(THINGS, 0)
        dist.send_object_list(THINGS, 2)
    else:
        things = [None] * 3
        assert dist.recv_object_list(things, 1) == 1
        assert things == THINGS
