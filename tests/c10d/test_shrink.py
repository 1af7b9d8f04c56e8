"""`hangless.shrink`: who is in the new group after a failure, and who is refused."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import LIMIT, LONG, all_reduce, caught, die, monitors_of, own_monitor, store_on_rank_0, until

import hangless


def first_ranks(first_rank, group=None):
    """What the group's members were called at the start."""
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, first_rank, group)
    assert gathered[dist.get_rank(group)] == first_rank
    return gathered


def values(outcomes):
    assert [outcome.traceback for outcome in outcomes] == [""] * len(outcomes)
    return [outcome.value for outcome in outcomes]


def loses_one(rank, how):
    if rank == 1:
        if how == "raised":
            raise MemoryError
        sys.exit() if how == "exited" else die()
    assert caught(all_reduce).verdict.cause == how
    assert hangless.shrink() is dist.group.WORLD
    pair = dist.new_group([0, 2])
    return first_ranks(rank), None if dist.get_rank() == 1 else first_ranks(rank, pair)


@pytest.mark.integration
@pytest.mark.parametrize("how", ["died", "exited", "raised"])
def test_survivors_are_numbered_anew_in_order(jobs, how):
    assert values(jobs.run(loses_one, 4, how, ranks=[0, 2, 3])) == [
        ([0, 2, 3], [0, 3]),
        ([0, 2, 3], None),
        ([0, 2, 3], [0, 3]),
    ]


def loses_rank_0_again_and_again(rank, world_size, init_method):
    files = dist.FileStore(init_method.removeprefix("file://"))
    store = store_on_rank_0(rank, world_size, init_method)
    dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
    seen = []
    while dist.get_world_size() > 1:
        dist.barrier()
        if dist.get_rank() == 0:
            until(lambda: files.add(f"through {rank}", 0) == dist.get_world_size() - 1)
            die()
        files.add(f"through {len(seen)}", 1)
        assert caught(all_reduce).verdict.culprits == (0,)
        hangless.shrink()
        seen.append(first_ranks(rank, dist.new_group(backend="gloo")))
    dist.destroy_process_group()
    return seen


def test_it_works_repeatedly_without_rank_0_and_its_store(jobs):
    assert values(jobs.run(loses_rank_0_again_and_again, 4, timeout=None, ranks=[3])) == [
        [[1, 2, 3], [2, 3], [3]]
    ]


def loses_the_folder(rank):
    hangless.shrink()
    if rank == 0:
        shutil.rmtree(os.environ["HANGLESS_DIR"])
    dist.barrier()
    return first_ranks(rank, dist.new_group(backend="gloo"))


def test_the_new_store_outlives_the_jobs_folder(jobs):
    assert values(jobs.run(loses_the_folder, 2)) == [[0, 1]] * 2


def loses_another(rank, when):
    if rank == 3:
        die()
    caught(all_reduce)
    if rank == 0 and when == "before it joins":
        time.sleep(0.3)
        die()
    if rank == 0 and when == "after it joined":
        threading.Timer(0.2, die).start()
    if rank == 0 and when == "after it was admitted":
        dist.group.WORLD._group.supervised.note_successors = lambda members: die()
    time.sleep(0.6 * (rank == 2))
    hangless.shrink()
    return first_ranks(rank)


@pytest.mark.parametrize("when", ["before it joins", "after it joined", "after it was admitted"])
def test_another_rank_dies_during_the_shrink(jobs, when):
    assert values(jobs.run(loses_another, 4, when, ranks=[1, 2])) == [[1, 2]] * 2


def wakes_up_later(rank, how, flag):
    monitor = own_monitor()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP) if how == "frozen" else until(flag.exists)
    error = caught(all_reduce)
    assert (error.verdict.cause, error.verdict.culprits) == (how.split()[0], (1,))
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 was left out.* went on with ranks 0, 2"):
            hangless.shrink()
        return None
    if how == "frozen":  # It is not waited for.
        dist.group.WORLD.set_timeout(timedelta(seconds=LONG))
    hangless.shrink()
    dist.group.WORLD.set_timeout(timedelta(seconds=LONG))
    if rank == 0 and how == "absent and the monitor lost":
        monitor.kill()
    print("shrunk", flush=True)
    until(flag.with_name("done").exists)
    return first_ranks(rank)


@pytest.mark.parametrize("how", ["frozen", "absent", "absent and the monitor lost"])
def test_a_rank_that_wakes_up_later_is_refused(jobs, tmp_path, how):
    ranks = jobs.start(wakes_up_later, 3, how, tmp_path / "wake", timeout=1.5)
    until(lambda: jobs.output_so_far().count("shrunk\n") == 2)
    (tmp_path / "wake").touch()
    ranks.processes[1].send_signal(signal.SIGCONT)
    assert values(ranks.wait(LIMIT, [1])) == [None]
    (tmp_path / "done").touch()
    assert values(ranks.wait(LIMIT, [0, 2])) == [[0, 2]] * 2


def excludes(rank, through_torch):
    old, pending = dist.group.WORLD, torch.tensor([rank])
    time.sleep(0.2 * rank)
    dist.all_reduce(pending, async_op=True)
    for bad in ([7], [0, 1, 2], 1):
        with pytest.raises(ValueError, match="exclude"):
            hangless.shrink(exclude=bad)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="it was excluded"):
            hangless.shrink(exclude=[0])
        return None
    dist.shrink_group([0]) if through_torch else hangless.shrink(exclude=[0])
    with pytest.raises(dist.DistBackendError, match="replaced by a shrink"):
        old.barrier()
    return pending.item(), first_ranks(rank), hangless.get_options().timeout.seconds


@pytest.mark.integration
@pytest.mark.parametrize("through_torch", [False, True])
def test_a_healthy_group_shrinks_without_losing_work_or_a_word(jobs, through_torch):
    assert jobs.succeed(excludes, 3, through_torch, timeout=77) == [None, *[(3, [1, 2], 77)] * 2]
    assert jobs.output() == ""
    assert not list(jobs.folder.iterdir())


def fails_in_a_subgroup(rank, whole):
    trio = hangless.split_group([[3, 1, 2]])
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        die()
    if whole:  # Rank 0 waits for a rank that has gone to shrink, and so learns of the death.
        error = caught(dist.recv, torch.ones(1), 2) if rank == 0 else caught(all_reduce, trio)
        assert error.verdict.culprits == (1,)
        hangless.shrink()
        return first_ranks(rank)
    if rank == 0:
        return None
    caught(all_reduce, trio)
    pair = hangless.shrink(trio)
    assert (dist.get_rank(), dist.get_process_group_ranks(pair)) == (rank, [3, 2])
    dist.destroy_process_group(trio)
    return first_ranks(rank, pair)


def test_a_subgroup_shrinks_and_keeps_its_global_ranks(jobs):
    assert values(jobs.run(fails_in_a_subgroup, 4, False, ranks=[0, 2, 3])) == [None, [3, 2], [3, 2]]


def test_the_default_group_shrinks_after_a_failure_in_a_subgroup(jobs):
    assert values(jobs.run(fails_in_a_subgroup, 4, True, ranks=[0, 2, 3])) == [[0, 2, 3]] * 3


def mismatch_then_monitor_loss(rank):
    monitor, name = own_monitor(), dist.group.WORLD._group.context.info.name
    caught(dist.barrier) if rank == 2 else caught(all_reduce)
    if rank == 2:
        time.sleep(0.3)
        monitor.kill()
        until(lambda: monitor not in monitors_of(name))
    hangless.shrink()
    return first_ranks(rank)


def test_nobody_is_lost_to_a_mismatch_or_to_a_monitor_that_dies_meanwhile(jobs):
    assert values(jobs.run(mismatch_then_monitor_loss, 3)) == [[0, 1, 2]] * 3


def test_the_example_converges_after_losing_a_rank(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "survive_a_lost_rank.py"
    env = {**os.environ, "HANGLESS_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, example], env=env, capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stderr
    assert "rank 0 died" in run.stdout
    words = run.stdout.splitlines()[-1].split()
    assert words[:4] == ["finished", "on", "2", "ranks:"]
    assert float(words[-1]) < 0.02
