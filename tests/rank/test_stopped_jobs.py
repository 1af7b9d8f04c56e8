"""Jobs without `hangless run` that are told to stop, or whose start is held up by the store."""

import contextlib
import os
import signal
import socket
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from jobs import LONG, all_reduce, caught, die, line_of, store_on_rank_0, verdict_of
from waiting import LIMIT, until

from hangless.diagnosis.rules._stalls import MIN_WAIT_AT_END
from hangless.monitor.local._observer import _MIN_STACK_LIFETIME
from hangless.rank.process import _hooks
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._report import read_report


def rank_1_sleeps(rank):
    if rank == 1:
        time.sleep(LONG)
    all_reduce()


def longest_wait(folder):
    for path in folder.glob("*/rank-0.ledger"):
        with contextlib.suppress(UnreadableError), contextlib.closing(open_ledger(path)) as ledger:
            calls = ledger.snapshot().operations
            return max((call.waited for call in calls if call.kind == "all_reduce"), default=0)
    return 0


@pytest.mark.parametrize(
    ("number", "hosts"),
    [(signal.SIGINT, "aaa"), (signal.SIGTERM, "aaa"), (signal.SIGINT, "aab"), (signal.SIGTERM, "aba")],
)
def test_a_signal_to_every_rank_of_a_hung_job_gets_a_verdict_with_the_stack(jobs, number, hosts):
    ranks = jobs.start(rank_1_sleeps, 3, hosts=hosts)
    until(lambda: longest_wait(jobs.folder) > MIN_WAIT_AT_END + 0.5)
    for process in ranks.processes:
        process.send_signal(number)
    ranks.wait(LIMIT)
    assert "hangless monitor: rank 1 did not come" in jobs.output()
    [path] = jobs.folder.glob("*/report.json")
    verdict = read_report(path).verdict
    assert (verdict.cause, verdict.culprits) == ("absent", (1,))
    assert line_of(rank_1_sleeps, "time.sleep") in verdict.message


def snapshot_of(folder, rank):
    [path] = folder.glob(f"*/rank-{rank}.ledger")
    with contextlib.closing(open_ledger(path)) as ledger:
        return ledger.snapshot()


def leaves_before_its_listener_has_run(rank, way, folder):
    def stop(*_):
        if way == "twice":  # As when the scheduler signals all processes, and the launcher passes that on.
            signal.signal(signal.SIGTERM, lambda *_: None)
            dist.destroy_process_group(group)
            signal.raise_signal(signal.SIGTERM)
        elif way.startswith("destroys"):
            dist.destroy_process_group()
        raise SystemExit(1) if way == "exits" else RuntimeError("told to stop")

    signal.signal(signal.SIGTERM, stop if rank else lambda *_: None)
    group = dist.new_group()
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 0:
        if way == "twice":
            until(lambda: snapshot_of(folder, 1).left)
        return caught(all_reduce, group)
    os.kill(pids[0], signal.SIGTERM)
    until(lambda: snapshot_of(folder, 0).signal)
    # As on a busy host, the listener's thread comes late.
    _hooks.time = SimpleNamespace(monotonic=lambda: time.sleep(0.1) or time.monotonic())
    job_lock = dist.group.WORLD._group.context.ledger.lock
    with job_lock if way == "destroys inside a call" else contextlib.nullcontext():
        signal.raise_signal(signal.SIGTERM)
    return time.sleep(LONG)


@pytest.mark.parametrize("way", ["raises", "exits", "destroys", "destroys inside a call", "twice"])
def test_a_rank_whose_handler_leaves_at_once_is_not_blamed_for_a_signal_to_all(jobs, way):
    waiter, leaver = jobs.run(leaves_before_its_listener_has_run, 2, way, jobs.folder)
    assert "the whole job was told to stop" in verdict_of([waiter], "aborted", ())
    assert leaver.exit_code == 1


def dies_long_after_a_slow_start(rank):
    time.sleep((MIN_WAIT_AT_END + 1) * rank)
    all_reduce()
    time.sleep(_MIN_STACK_LIFETIME)
    if rank == 1:
        die()
    all_reduce()


def test_the_stacks_of_a_wait_that_is_long_over_are_not_in_a_later_report(jobs):
    verdict_of(jobs.run(dies_long_after_a_slow_start, 2, ranks=[0]), "died", (1,))
    [report] = map(read_report, jobs.folder.glob("*/report.json"))
    assert report.snapshot.ranks[1].stacks is None


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def init(rank, **named):
    timeout = timedelta(seconds=2.5 if rank else LONG)
    return caught(dist.init_process_group, "hangless", rank=rank, world_size=3, timeout=timeout, **named)


def rank_2_comes_late(rank, world_size, init_method, address, folder):
    if rank == 1:
        until(lambda: is_listening(address))
    if rank == 2:
        until((folder / "go").exists)
    return init(rank, init_method=address)


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


def test_a_missing_rank_is_blamed_and_not_rank_0_whom_torch_keeps_waiting_for_it(jobs, tmp_path):
    outcomes = jobs.run(rank_2_comes_late, 3, free_address(), tmp_path, timeout=None, ranks=[1])
    verdict_of(outcomes, "absent", (2,))


def test_a_stopped_rank_0_is_blamed_and_not_the_rank_that_cannot_connect_to_it(jobs, tmp_path):
    ranks = jobs.start(rank_2_comes_late, 3, free_address(), tmp_path, timeout=None)
    until(lambda: list(jobs.folder.glob("*/rank-1.ledger")))
    ranks.processes[0].send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    verdict_of(ranks.wait(LIMIT, [1, 2]), "frozen", (0,))


def comes_after_rank_0_is_stopped(rank, world_size, init_method, folder):
    store = store_on_rank_0(rank, world_size, init_method)
    if rank:
        (folder / f"connected-{rank}").touch()
        until((folder / "go").exists)
    return init(rank, store=store)


def test_ranks_that_have_connected_do_not_wait_for_ever_on_a_stopped_store(jobs, tmp_path):
    ranks = jobs.start(comes_after_rank_0_is_stopped, 3, tmp_path, timeout=None)
    until(lambda: list(jobs.folder.glob("*/rank-0.ledger")) and len(list(tmp_path.glob("connected-*"))) == 2)
    ranks.processes[0].send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    assert "rank 0 is stopped" in verdict_of(ranks.wait(LIMIT, [1, 2]), "frozen", (0,))


class StoreOfOneThread(dist.Store):
    """Like one that is built on sqlite, it works only on the thread that made it."""

    def __init__(self):
        super().__init__()
        self._local = threading.local()
        self._local.values = {}

    def add(self, key, amount):
        total = self._local.values[key] = self._local.values.get(key, 0) + amount
        return total

    def compare_set(self, key, expected, value):
        return self._local.values.setdefault(key, value)


def starts_on_its_own_store(rank, world_size, init_method):
    store = StoreOfOneThread()
    dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
    all_reduce()
    dist.destroy_process_group()


def test_a_store_of_the_programs_own_is_asked_on_the_programs_thread(jobs):
    jobs.succeed(starts_on_its_own_store, 1, timeout=None)
