"""py-spy reads real ranks: all of the user's threads, and native frames only where they help."""

import threading
import time
from datetime import timedelta

import torch
from jobs import LONG, all_reduce
from ptrace import needs_ptrace
from waiting import until

from hangless.monitor._protocol import JobInfo
from hangless.monitor.local import _stack_dump as stack_dump
from hangless.monitor.local._observer import Observer
from hangless.monitor.local._stack_collector import StackCollector
from hangless.record._frames import library_folders

pytestmark = needs_ptrace


def waits(rank):
    for last in (False, True):  # The second call from a line takes the native repeat path.
        if rank == 0 and last:
            time.sleep(LONG)
        elif rank == 1:
            all_reduce()
        elif rank == 2:
            all_reduce(async_op=True).wait(timedelta(seconds=LONG))
        else:
            torch.futures.wait_all([all_reduce(async_op=True).get_future()])  # In C++, as DDP waits.


def test_a_rank_that_waits_for_a_call_is_not_paused(jobs, monkeypatch):
    ranks = jobs.start(waits, 4)
    [folder] = until(lambda: [path.parent for path in jobs.folder.glob("*/rank-0.ledger")])
    observer = Observer(JobInfo(folder.name, 4, str(folder), None))

    def all_wait():
        observer.discover()
        calls = [rank.operations[-1] for rank in observer.snapshot().ranks[1:] if rank.operations]
        return [(call.seq, call.waited > 0) for call in calls] == [(3, True)] * 3

    until(all_wait)
    paused = set()
    read = stack_dump.py_spy_threads

    def read_without_pausing(py_spy, pid, libraries, *, native):
        if native:
            paused.add(ranks.pids.index(pid))
        return read(py_spy, pid, libraries, native=False)

    monkeypatch.setattr(stack_dump, "py_spy_threads", read_without_pausing)
    before = set(threading.enumerate())
    collector = StackCollector(observer, lambda rank, message: False, lambda: None)
    collector.prefetch_native_frames(observer.snapshot())
    collector.collect(range(4))
    until(lambda: set(threading.enumerate()) <= before)
    observer.close()
    assert paused == {0}


def stuck_in_a_callback(rank, path):
    def upload(future):
        path.touch()
        time.sleep(LONG)

    if rank:
        until(path.with_name("added").exists)
        all_reduce()
    else:
        all_reduce(async_op=True).get_future().then(upload)
        path.with_name("added").touch()
    time.sleep(LONG)


def test_a_callback_on_our_thread_is_shown_and_our_idle_threads_are_not(jobs, tmp_path):
    ranks = jobs.start(stuck_in_a_callback, 2, tmp_path / "uploading")
    until((tmp_path / "uploading").exists)
    py_spy = stack_dump.find_py_spy()
    threads = until(lambda: stack_dump.py_spy_threads(py_spy, ranks.pids[0], library_folders(), native=False))
    uploading = [any(frame.function == "upload" for frame in thread.frames) for thread in threads]
    assert uploading == [False, True], threads
