"""`is_waiting_code` knows files by their paths, so it is checked on ranks that are really blocked."""

import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from jobs import is_waiting
from waiting import until

from hangless.system._paths import is_waiting_code

# Rank 0 makes each call, and rank 1 the one that ends it.
WAITS = {
    "checked call": lambda rank: dist.all_reduce(torch.ones(4, 4).t()),
    "plain tensor, then its repeats": lambda rank: dist.all_reduce(torch.ones(4)),
    "work": lambda rank: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "future": lambda rank: dist.all_reduce(torch.ones(4), async_op=True).get_future().wait(),
    "receive": lambda rank: dist.send(torch.ones(4), 0) if rank else dist.recv(torch.ones(4), 1),
}


def innermost_files(rank, folder):
    files = []

    def look(kind, seen):
        until(lambda: is_waiting(os.getpid(), folder, kind))
        files.append(sys._current_frames()[threading.main_thread().ident].f_code.co_filename)
        seen.touch()

    for turn, (name, wait) in enumerate(each for each in WAITS.items() for _ in range(2)):
        seen = folder.parent / f"seen-{turn}"
        if rank:
            until(seen.exists)
            wait(rank)
        else:
            looker = threading.Thread(target=look, args=("recv" if name == "receive" else "all_reduce", seen))
            looker.start()
            wait(rank)
            looker.join()
    return files


@pytest.mark.parametrize("hosts", ["", "ab"], ids=["one host", "two hosts"])
def test_a_blocked_rank_counts_as_waiting(jobs, hosts):
    files, _ = jobs.succeed(innermost_files, 2, jobs.folder)
    assert len(files) == 2 * len(WAITS)
    assert [file for file in files if not is_waiting_code(file)] == []


def test_the_users_code_and_torch_do_not():
    assert not is_waiting_code(__file__)
    assert not is_waiting_code("/projects/hangless/rank/train.py")
    assert not is_waiting_code(dist.distributed_c10d.__file__)
