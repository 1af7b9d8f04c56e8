"""The `jobs` fixture itself: how its ranks exit, and which processes it takes for their monitors."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch.distributed as dist
from jobs import Jobs, monitors_of, own_monitor, until


class SaysWhenReleased:
    def __del__(self, write=os.write):
        write(1, b"teardown\n")


def ends(rank, world_size, init_method, how):
    # If the fork server has dynamo, its handler imports, which makes Python forget that Ctrl-C ended it.
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        atexit.unregister(dynamo.dump_compile_times)
    sys.released_in_the_teardown = SaysWhenReleased()
    atexit.register(print, "handler")
    threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
    if isinstance(how, BaseException):
        raise how
    return (lambda: None) if how == "unpicklable" else how


@pytest.mark.parametrize(
    ("how", "status"),
    [
        ("value", 0),
        ("unpicklable", 1),
        (SystemExit(), 0),
        (SystemExit(3), 3),
        (SystemExit("why"), 1),
        (KeyError("key"), 1),
        (KeyboardInterrupt(), -signal.SIGINT),
    ],
    ids=repr,
)
def test_a_quick_exit_differs_from_a_full_one_only_in_the_teardown(jobs, how, status):
    [quick] = jobs.run(ends, 1, how, timeout=None)
    [full] = jobs.run(ends, 1, how, timeout=None, full_exit=True)
    assert quick.exit_code == full.exit_code == status
    assert (quick.value, repr(quick.error)) == (full.value, repr(full.error))
    assert full.output.endswith("thread\nhandler\nteardown\n")
    assert quick.output.endswith("thread\nhandler\n" + ("teardown\n" if status < 0 else ""))


@pytest.mark.full_exit
def test_the_marker_asks_for_the_full_exit(jobs):
    [outcome] = jobs.run(ends, 1, None, timeout=None)
    assert outcome.output.endswith("teardown\n")


def leaves_output_and_a_group(rank, world_size, init_method):
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    print("buffered by Python")
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    libc.fputs(b"buffered by C\n", ctypes.c_void_p(libc.fdopen(1, b"w")))


def test_a_quick_exit_flushes_output_and_lets_hangless_clean_up(jobs):
    jobs.run(leaves_output_and_a_group, 1, timeout=None)
    assert jobs.output() == "buffered by Python\nbuffered by C\n"
    assert not list(jobs.folder.iterdir())


def has_a_monitor(rank, stop):
    own_monitor()
    print("running")
    until(stop.exists)


def test_only_the_jobs_own_monitor_is_found(jobs, tmp_path):
    jobs.start(has_a_monitor, 1, tmp_path / "stop")
    until(jobs.output_so_far)
    [monitor] = jobs.monitors()
    [name] = os.listdir(jobs.folder)
    mentions_both = [sys.executable, "-S", "-c", "input()", "hangless.monitor._start", name, jobs.folder]
    with subprocess.Popen(mentions_both, stdin=subprocess.PIPE) as bystander:
        assert jobs.monitors() == monitors_of(name) == [monitor]
        bystander.communicate(b"\n")
    assert Jobs(tmp_path / "job").monitors() == []  # Its path is the start of the other's.
    assert monitors_of(name[:-1]) == []
    (tmp_path / "stop").touch()
