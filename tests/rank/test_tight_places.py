"""Jobs under low limits, on disks that fail, and in folders whose names are not UTF-8."""

import contextlib
import mmap
import os
import re
import resource
import signal
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist
from jobs import LONG, all_reduce, own_monitor, verdict_of
from waiting import LIMIT, until

import hangless
from hangless.rank import _watchdog
from hangless.system._threads import start_thread


def own_ledger():
    return dist.group.WORLD._group.context.ledger


def graces_in_a_file_that_cannot_grow(rank):
    size = os.fstat(own_ledger().fd).st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    if rank == 1:
        for _ in range(5000):
            with hangless.grace(60, "a step"):
                pass
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if rank == 1:
        with hangless.grace(60, "evaluating"):
            time.sleep(1.5)
        for _ in range(1000):  # No few of these are as long as the timeout.
            with hangless.grace(60, "a shard"):
                time.sleep(0.002)
    all_reduce()
    return os.fstat(own_ledger().fd).st_size - size


def test_graces_are_honoured_however_many_there_were(jobs):
    assert jobs.succeed(graces_in_a_file_that_cannot_grow, 2) == [0, 0]


def leaves_a_group_and_many_more(rank):
    own_monitor()
    early = dist.new_group()
    if rank == 1:
        dist.destroy_process_group(early)
    for _ in range(600):
        dist.destroy_process_group(dist.new_group())
    if rank == 1:
        time.sleep(LONG)
    assert os.fstat(own_ledger().fd).st_size < 2 * 2**20
    all_reduce(early)


def test_a_rank_that_left_a_group_long_ago_is_still_named(jobs):
    verdict_of(jobs.run(leaves_a_group_and_many_more, 2, ranks=[0]), "exited", (1,))


def loses_its_ledger(rank, then_hangs):
    own_monitor()
    dist.barrier()
    os.ftruncate(own_ledger().fd, 0)  # The mapping now faults, as it does on a disk that has failed.
    for _ in range(3):
        all_reduce(dist.new_group(), async_op=True).wait()
        with hangless.grace(60, "a step"):
            time.sleep(0.3 * rank)
        all_reduce()
    if then_hangs:
        _watchdog._DIAGNOSIS_TIMEOUT = 1.0
        dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
        time.sleep(LONG * rank)
        all_reduce()


def test_a_ledger_that_is_lost_costs_one_warning(jobs):
    assert [outcome.exit_code for outcome in jobs.run(loses_its_ledger, 2, False)] == [0, 0]
    lines = jobs.output().splitlines()
    assert ["ledger is lost" in line for line in lines] == [True, True], lines


def test_a_timeout_fires_although_the_ledger_is_lost(jobs):
    verdict_of(jobs.run(loses_its_ledger, 2, True, ranks=[0]), "transport", ())


def faults_elsewhere(rank, path):
    with open(path, "w+b") as file:
        file.truncate(4096)
        mapping = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return mapping[0]


def test_a_fault_in_another_mapping_still_ends_the_process(jobs, tmp_path):
    [outcome] = jobs.run(faults_elsewhere, 1, tmp_path / "data")
    assert outcome.exit_code == -signal.SIGBUS


@contextlib.contextmanager
def limited(which, value):
    limits = resource.getrlimit(which)
    resource.setrlimit(which, (value, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, limits)


def starts_under_limits(rank, world_size, init_method):
    """Returns the errors under each limit. The file sizes that they ask for must then be enough."""
    errors = {}

    def attempt(name, which, value, step):
        with limited(which, value), pytest.raises((OSError, RuntimeError)) as error:
            step()
        errors[name] = str(error.value)
        return int(re.search(r"needs (?:a file of )?(\d+) KiB", errors[name])[1]) * 1024

    def start():
        dist.init_process_group("hangless", store=dist.HashStore(), rank=0, world_size=1)

    def in_use():
        return psutil.Process().memory_info().vms

    attempt("ledger's memory", resource.RLIMIT_AS, in_use() + 4 * 2**20, start)
    size = attempt("ledger's file", resource.RLIMIT_FSIZE, 100 * 1024, start)
    with limited(resource.RLIMIT_FSIZE, size):
        start()
    size = attempt("group's file", resource.RLIMIT_FSIZE, 100 * 1024, dist.new_group)
    with limited(resource.RLIMIT_FSIZE, size):
        all_reduce(dist.new_group())
    kept = []
    attempt(
        "group's memory",
        resource.RLIMIT_AS,
        in_use() + 4 * 2**20,
        lambda: kept.extend(dist.new_group() for _ in range(20)),
    )
    attempt(
        "thread",
        resource.RLIMIT_AS,
        in_use() + 2**20,
        lambda: [start_thread("sleeper", time.sleep, LONG) for _ in range(20)],
    )
    all_reduce()
    return errors


def test_a_low_limit_is_named_with_the_size_needed(jobs):
    [outcome] = jobs.run(starts_under_limits, 1, timeout=None)
    assert outcome.exit_code == 0, outcome.traceback + outcome.output
    for name, error in outcome.value.items():
        assert ("ulimit -f" if "file" in name else "ulimit -v") in error, error
    assert "the ledger needs a file" in outcome.value["ledger's file"]
    assert "size is 100 KiB" in outcome.value["group's file"]


SCRIPT = """
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    while not os.path.exists("go"):
        time.sleep(0.05)
    os._exit(3)
dist.barrier()
"""


def test_a_whole_job_in_a_folder_that_is_not_utf_8_with_torchs_variables(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    environment = os.environ | {
        "TMPDIR": str(folder),
        "TORCH_NCCL_TRACE_BUFFER_SIZE": "1048576",
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "0",
    }
    environment.pop("HANGLESS_DIR", None)
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    def hangless_says(*words):
        done = subprocess.run([sys.executable, "-m", "hangless", *words], timeout=LIMIT, **options)
        return done.returncode, done.stdout.decode()

    words = ["-m", "hangless", "run", "--standalone", "--nproc-per-node", "2", str(folder / "train.py")]
    with subprocess.Popen([sys.executable, *words], **options) as job:
        try:
            until(lambda: len(list(folder.glob("hangless-*/*/rank-*.ledger"))) == 2 or job.poll() is not None)
            status = hangless_says("status", str(job.pid), "--stacks")
        finally:
            (folder / "go").touch()
            output = job.communicate(timeout=LIMIT)[0].decode()
    assert (job.returncode, "rank 1 died with exit status 3" in output) == (1, True), output
    assert re.search(r"Report: \S+/caf\\udce9/", output), output
    assert status[0] == 0, status
    code, explained = hangless_says("explain", "--html", "page.html")
    assert (code, "rank 1 died with exit status 3" in explained) == (1, True), explained
