"""Destroying, dropping and exiting."""

import gc
import logging
import os
import signal
import tempfile
import threading
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from churn import churn, resources
from jobs import LIMIT, LONG, all_reduce, caught, own_monitor, until, verdict_of

import hangless

pytestmark = pytest.mark.full_exit


def clean(rank):
    all_reduce(dist.new_group())


@pytest.mark.integration
def test_a_clean_run_prints_nothing_and_leaves_nothing(jobs):
    jobs.succeed(clean, 3)
    assert not list(jobs.folder.iterdir())
    assert jobs.output() == ""


def forgets_to_destroy(rank, world_size, init_method, folder):
    del os.environ["HANGLESS_DIR"]
    os.environ["TMPDIR"] = folder
    tempfile.tempdir = None
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    assert (Path(folder) / f"hangless-{os.getuid()}").stat().st_mode & 0o777 == 0o700
    all_reduce()


def test_so_does_one_that_never_destroys_its_group(jobs, tmp_path):
    jobs.succeed(forgets_to_destroy, 2, str(tmp_path), timeout=None)
    assert not list(tmp_path.iterdir())


def destroys_early(rank):
    tensor = torch.arange(1 << 20) * (rank + 1)
    time.sleep(0.5 * rank)
    works = [dist.all_reduce(tensor, async_op=True)]
    works.append(dist.irecv(torch.ones(3), 0) if rank else dist.isend(torch.ones(3), 1))
    dist.destroy_process_group()
    assert all(work.is_completed() and work.wait() for work in works)
    return torch.equal(tensor, torch.arange(1 << 20) * 3)


def test_pending_work_finishes_and_a_slower_peer_is_unharmed(jobs):
    assert jobs.succeed(destroys_early, 2) == [True, True]


def abandons(rank, during_exception):
    if rank == 1:
        time.sleep(LONG)
    errors = []
    work = all_reduce(async_op=True)
    waiter = threading.Thread(target=lambda: errors.append(caught(dist.recv, torch.ones(1), 1)))
    waiter.start()
    until(lambda: len(dist.group.WORLD._group.engine.comm.pending()) == 2)
    future = work.get_future()
    try:
        if during_exception:
            raise ZeroDivisionError
        dist.destroy_process_group()
    except ZeroDivisionError:
        dist.destroy_process_group()
    waiter.join()
    assert caught(work.wait).verdict == caught(future.wait).verdict == errors[0].verdict
    held = [m.path for m in psutil.Process().memory_maps()] + resources().files
    assert not [path for path in held if "hangless" in Path(path).name or path.endswith(".ledger")]
    return errors[0]


@pytest.mark.parametrize("during_exception", [False, True])
def test_work_that_cannot_finish_is_aborted_and_holds_nothing_open(jobs, during_exception):
    [outcome] = jobs.run(
        abandons, 2, during_exception, abort_timeout=LONG if during_exception else 0.3, ranks=[0]
    )
    verdict_of([outcome], "aborted", (0,))
    [line] = outcome.output.splitlines()
    for part in ('group "default_pg"', "rank 0", "engine shm", "device cpu", "no stream", "2 calls pending"):
        assert part in line
    assert "last enqueued operation 2, last completed 1" in line


def leaves_work_behind(rank, world_size, init_method, how):
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    group = dist.new_group(group_desc="stage")
    if rank == 1:
        time.sleep(LONG)
    work = all_reduce(group, async_op=True)
    if how == "drop":
        registry = dist.distributed_c10d._world
        for table in (
            registry.pg_map,
            registry.pg_names,
            registry.pg_group_ranks,
            registry.pg_backend_config,
        ):
            del table[group]
        del registry.pg_to_tag[group]
        registry.tags_to_pg.clear()
        getattr(registry, "pg_flight_recorder_hooks", {}).pop(group, None)
        dist.distributed_c10d._unregister_process_group(group.group_name)
        del group
        gc.collect()
        return caught(work.wait)
    return None


@pytest.mark.parametrize(("how", "reason"), [("drop", "dropped the group"), ("exit", "exited")])
def test_a_group_left_with_work_pending_warns_once(jobs, how, reason):
    [outcome] = jobs.run(leaves_work_behind, 2, how, timeout=None, abort_timeout=LONG, ranks=[0])
    [line] = outcome.output.splitlines()
    assert outcome.exit_code == 0
    assert 'group "stage"' in line
    assert f"{reason} with 1 call pending" in line


def unneeded_receive(rank):
    if rank == 0:
        dist.irecv(torch.ones(1), 1)
    dist.barrier()


def test_a_receive_that_nobody_needed_does_not_wait_for_a_rank_that_left(jobs):
    outcomes = jobs.run(unneeded_receive, 2, abort_timeout=LONG)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0]
    assert jobs.output().count("\n") == 1
    assert not list(jobs.folder.iterdir())


def aborts_through_torch(rank):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("hangless").addHandler(handler)
    group = dist.new_group()
    if rank == 0:
        dist.distributed_c10d._abort_process_group(group)
    error = caught(group.barrier) if rank == 0 else caught(all_reduce, group)
    all_reduce()
    dist.destroy_process_group()
    assert [record.levelname for record in records] == ["WARNING"]
    return error


def test_torchs_own_abort_logs_one_line_on_the_logger(jobs):
    verdict_of(jobs.run(aborts_through_torch, 2), "aborted", (0,))


def fails_with_a_future(rank):
    group, tensor = dist.new_group(), torch.ones(4)
    if rank == 0:
        futures = [dist.all_reduce(tensor, group=group, async_op=True).get_future()]
        futures.append(group.allreduce([tensor]).get_future())
        hangless.abort(group)
        caught(futures[0].wait)
        with pytest.raises(RuntimeError, match="aborted"):
            futures.pop().wait()
        del futures
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    dist.barrier()
    dist.destroy_process_group()
    gc.collect()
    return storage() is None


def test_a_failed_future_does_not_keep_its_tensors_for_ever(jobs):
    assert [outcome.value for outcome in jobs.run(fails_with_a_future, 2)] == [True, True]


def uses_a_destroyed_group(rank):
    group = dist.new_group()
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        group.barrier()
    group.shutdown()
    all_reduce()


def test_a_destroyed_group_says_so(jobs):
    jobs.succeed(uses_a_destroyed_group, 2)


def busy(rank):
    monitor = own_monitor()
    assert monitor.ppid() != os.getpid()
    assert os.getsid(monitor.pid) != os.getsid(0)
    assert "torch" not in "".join(Path(m.path).name for m in monitor.memory_maps())
    print("running", flush=True)
    while True:
        all_reduce()


def test_killing_every_rank_leaves_no_process_and_no_shared_memory(jobs):
    before = set(os.listdir("/dev/shm"))
    ranks = jobs.start(busy, 3)
    until(lambda: jobs.output_so_far().count("running") == 3)
    assert len(jobs.monitors()) == 1
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in ranks.processes:
            process.send_signal(number)
    ranks.wait(LIMIT)
    until(lambda: not jobs.monitors())
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "hangless" in name]
    assert len(list(jobs.folder.glob("*/rank-*.ledger"))) == 3


def keeps_its_hooks(rank, world_size, init_method):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    signal.signal(signal.SIGURG, handler := lambda *_: None)
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    os.kill(os.getpid(), signal.SIGURG)
    assert os.read(reading, 1) == bytes([signal.SIGURG])
    dist.destroy_process_group()
    assert signal.set_wakeup_fd(-1) == writing
    assert signal.getsignal(signal.SIGURG) is handler


def test_the_programs_wakeup_descriptor_and_handlers_keep_working(jobs):
    jobs.succeed(keeps_its_hooks, 1, timeout=None)


@pytest.mark.integration
def test_create_work_and_destroy_in_random_order(jobs):
    outcomes = jobs.run(churn, 3, 60, 1, timeout=None)
    tracebacks = "".join(outcome.traceback for outcome in outcomes)
    assert [outcome.exit_code for outcome in outcomes] == [0] * 3, tracebacks
