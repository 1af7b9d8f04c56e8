"""Whatever goes wrong in watch mode itself costs one warning, and the job goes on."""

import os
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import LIMIT, LONG, all_reduce, die
from published import check_only_logged_events_are_left
from waiting import until
from watched_jobs import own_monitor, set_timeout

from hangless.compat import _recorder
from hangless.rank._job import running_jobs
from hangless.watch._warnings import warn_once

WARNING = "hangless: watch mode cannot see all calls: "


def recorder_is_off():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"


def recorder_is_huge():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "1000000"


def torch_has_no_recorder():
    del torch._C._distributed_c10d._dump_fr_trace_json


def torch_has_another_format():
    _recorder.Recorder.counters = lambda self: b'{"groups": []}'


def dump_blocks():
    mock.patch("hangless.watch._sampler._BLOCKED_TIMEOUT", 1.5).start()
    _recorder.Recorder.entries = lambda self: time.sleep(LONG)


def debug_wrapper():
    dist.set_debug_level(dist.DebugLevel.DETAIL)


def works(rank, world_size, init_method, harm):
    harm()
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    total = torch.ones(1)
    for group in (None, dist.new_group()):
        time.sleep(1.5 * (rank == 1))
        dist.all_reduce(total, group=group)
    dist.destroy_process_group()
    return total.item()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (recorder_is_off, "the Flight Recorder is turned off"),
        (recorder_is_huge, "too large to read"),
        (torch_has_no_recorder, "has no Flight Recorder"),
        (torch_has_another_format, "it met ValidationError"),
        (dump_blocks, "does not return"),
        (debug_wrapper, "TORCH_DISTRIBUTED_DEBUG"),
    ],
)
def test_a_recorder_that_cannot_be_read(watched, harm, words):
    assert watched.succeed(works, 3, harm, init=False, may_log=True) == [9.0] * 3
    output = watched.jobs.output()
    lines = [line for line in output.splitlines() if "hangless" in line]
    assert len(lines) == 1 and lines[0].startswith(WARNING) and words in lines[0], output
    check_only_logged_events_are_left(watched.folder, output)


def warns_in_turn(rank):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        until(lambda: not psutil.pid_exists(pids[0]) or psutil.Process(pids[0]).status() == "zombie")
    warn_once("a fault", running_jobs()[0].context)


def test_a_warning_is_not_repeated_after_the_rank_that_gave_it_has_ended(watched):
    watched.succeed(warns_in_turn, 2, may_log=True)
    assert watched.jobs.output().count(WARNING) == 1


def nothing():
    pass


@pytest.mark.parametrize("setting", [{"watch": "maybe"}, {"warn_after": "soon"}])
def test_a_bad_setting_is_named_and_the_job_runs_unwatched(watched, setting):
    assert watched.succeed(works, 1, nothing, init=False, may_log=True, **setting) == [1.0]
    [line] = watched.jobs.output().splitlines()
    assert line.startswith(f"{WARNING}HANGLESS_{next(iter(setting)).upper()} must be")


def disk_is_full():
    os.environ["HANGLESS_DIR"] = "/dev/full/jobs"
    os.environ["TMPDIR"] = "/dev/full"
    mock.patch("tempfile.gettempdir", lambda: "/dev/full").start()


def test_a_disk_that_takes_nothing(watched):
    outcomes = watched.start(works, 3, disk_is_full, init=False).wait(LIMIT)
    assert [outcome.value for outcome in outcomes] == [9.0] * 3
    assert "".join(outcome.output for outcome in outcomes).count("hangless: cannot write to") == 1


def lacks_the_native_dump():
    _recorder.Recorder._native_dump = lambda self, load: None


def mismatches(rank, world_size, init_method, harm):
    harm()
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    dist.barrier() if rank == 2 else all_reduce()


@pytest.mark.integration
def test_a_torch_without_the_native_function_is_read_through_python(watched):
    watched.fail("mismatch", (2,), mismatches, 3, lacks_the_native_dump, init=False)


@pytest.mark.integration
def test_this_torch_has_the_native_function():
    recorder = _recorder.Recorder("gloo")
    assert recorder._with_gil(False) == recorder._without_gil(False) == recorder._dump_json(False, False)


def loses_its_monitor(rank, then_dies):
    first = own_monitor()
    dist.barrier()
    if rank == 0:
        first.kill()
    until(lambda: own_monitor().pid != first.pid)
    dist.barrier()
    if then_dies and rank == 2:
        die()
    all_reduce()


def test_a_killed_monitor_is_started_again(watched):
    watched.succeed(loses_its_monitor, 3, False, may_log=True)
    assert watched.jobs.output().count("hangless: ") == 1
    watched.fail("died", (2,), loses_its_monitor, 3, True)


def one_is_blind(rank, world_size, init_method, harm, sleeper):
    if rank == 1:
        harm()
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    set_timeout(4)
    time.sleep(LONG * (rank == sleeper))
    all_reduce()


@pytest.mark.parametrize("harm", [recorder_is_off, dump_blocks])
@pytest.mark.parametrize(("sleeper", "culprits"), [(2, (2,)), (1, ())], ids=["it waits", "it is absent"])
def test_a_rank_whose_calls_cannot_be_read_is_never_blamed(watched, harm, sleeper, culprits):
    watched.fail("absent", culprits, one_is_blind, 3, harm, sleeper, init=False)
