"""Rounds of creating groups, working on them and destroying them, in an order that differs by rank."""

import contextlib
import ctypes
import gc
import logging
import os
import random
import time
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from waiting import until

import hangless

ROUNDS_PER_WORLD = 10
ALLOWED_GROWTH = 4 << 20


class Resources(NamedTuple):
    threads: int
    files: list
    memory: int


def resources():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    files = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.append(os.readlink(f"/proc/self/fd/{fd}"))
    return Resources(psutil.Process().num_threads(), files, psutil.Process().memory_info().rss)


def _round(shared, own, rank, world_size):
    """`shared` gives the same numbers on all ranks, `own` does not. Returns the Work handles."""
    groups, checks = [], []
    for _ in range(shared.randint(1, 3)):
        members = sorted(shared.sample(range(world_size), shared.randint(1, world_size)))
        group, size = dist.new_group(members), shared.choice([1, 1000, 100_000])
        ending, odd = shared.choice(["finish", "finish", "abort", "exception"]), shared.choice(members)
        if rank not in members:
            continue
        groups.append((group, ending == "exception" and rank == odd))
        tensor = torch.arange(size) + rank
        with contextlib.suppress(*[hangless.CollectiveError] * (ending != "finish")):
            work = dist.all_reduce(tensor, group=group, async_op=True)
            checks.append((work, ending, tensor, torch.arange(size) * len(members) + sum(members)))
            if own.random() < 0.5:
                work.get_future()
        if ending == "abort" and rank == odd:
            hangless.abort(group, "churn")
    own.shuffle(groups)
    for group, during_exception in groups:
        time.sleep(own.choice([0, 0, 0.001]))
        with contextlib.suppress(ZeroDivisionError):
            try:
                1 / (not during_exception)
            finally:
                dist.destroy_process_group(group)
    for work, ending, tensor, expected in checks:
        assert work.is_completed()
        if ending == "finish" or work.is_success():
            assert work.wait()
            assert torch.equal(tensor, expected)
    return [work for work, *_ in checks]


def churn(rank, world_size, init_method, rounds, seed):
    """Returns what the process held after a warm-up and at the end."""
    logging.getLogger("hangless").setLevel(logging.ERROR)
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    store, marks = dist.FileStore(init_method.removeprefix("file://")), []
    for _ in range(rounds // ROUNDS_PER_WORLD):
        dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
        handles = [_round(shared, own, rank, world_size) for _ in range(ROUNDS_PER_WORLD)]
        dist.barrier()
        dist.destroy_process_group()
        # No thread may stay. Python's `join` returns before the kernel has removed one.
        until(lambda: psutil.Process().num_threads() == 1)
        with_handles = resources()
        del handles
        marks.append(with_handles._replace(memory=resources().memory))
    warm, last = marks[len(marks) // 4], marks[-1]
    assert (last.threads, len(last.files)) == (warm.threads, len(warm.files)), (warm, last)
    assert last.memory - warm.memory < ALLOWED_GROWTH, (warm.memory, last.memory)
    return warm, last
