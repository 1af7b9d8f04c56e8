"""Losing the monitor or the disk costs a warning, and never the job."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from jobs import LONG, all_reduce, die, monitors_of, own_monitor, store_on_rank_0, until, verdict_of
from published import check_only_logged_events_are_left

from hangless.monitor import _start
from hangless.monitor._protocol import Peer
from hangless.monitor.local._observer import RankProcess
from hangless.monitor.verdicts import _diagnoser
from hangless.system._procfs import status_of


def loses_its_monitor(rank, number, fault):
    monitor = own_monitor()
    name = dist.group.WORLD._group.context.info.name
    dist.barrier()
    if rank == 0:
        monitor.send_signal(number)
    if number == signal.SIGKILL and fault != "death at once":
        until(lambda: [other for other in monitors_of(name) if other.pid != monitor.pid])
    for _ in range(100):
        all_reduce()
    if rank == 1 and fault:
        time.sleep(LONG) if fault == "sleep" else die()
    all_reduce()


def test_a_killed_monitor_is_started_again_with_one_warning(jobs):
    assert [outcome.exit_code for outcome in jobs.run(loses_its_monitor, 3, signal.SIGKILL, None)] == [0] * 3
    [warning] = jobs.output().splitlines()
    assert "monitor was lost" in warning
    check_only_logged_events_are_left(jobs.folder, warning)


@pytest.mark.parametrize("fault", ["death", "death at once"])
def test_a_later_fault_is_still_named(jobs, fault):
    verdict_of(jobs.run(loses_its_monitor, 3, signal.SIGKILL, fault, ranks=[0, 2]), "died", (1,))


@pytest.mark.parametrize(("fault", "cause", "timeout"), [("death", "died", LONG), ("sleep", "absent", 2)])
def test_ranks_decide_by_themselves_while_the_monitor_is_frozen(jobs, fault, cause, timeout):
    try:
        outcomes = jobs.run(loses_its_monitor, 3, signal.SIGSTOP, fault, timeout=timeout, ranks=[0, 2])
    finally:
        for monitor in jobs.monitors():
            monitor.resume()
    verdict_of(outcomes, cause, (1,))
    assert str(outcomes[0].error) == str(outcomes[1].error)


def hampered(rank, world_size, init_method, hamper):
    store = dist.FileStore(init_method.removeprefix("file://"))
    if hamper == "no monitor":
        sys.executable = "/nonexistent/python"
    dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
    all_reduce()
    if hamper == "disk fills up":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        group = dist.new_group(timeout=timedelta(seconds=1))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # Notes lie beyond this.
        if rank == 1:
            time.sleep(LONG)
        all_reduce(group)
    if rank == 1:
        die()
    all_reduce()


def test_a_monitor_that_cannot_start(jobs):
    outcomes = jobs.run(hampered, 2, "no monitor", timeout=None, ranks=[0])
    verdict_of(outcomes, "died", (1,))


def test_a_timeout_fires_although_the_ledger_can_no_longer_grow(jobs):
    verdict_of(jobs.run(hampered, 2, "disk fills up", timeout=None, ranks=[0]), "absent", (1,))


def test_a_folder_that_cannot_be_made_costs_one_warning(jobs, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    jobs.folder = tmp_path
    outcomes = jobs.run(hampered, 3, "", timeout=None, dir=tmp_path / "file" / "jobs", ranks=[0, 2])
    assert "report.json" in verdict_of(outcomes, "died", (1,))
    assert jobs.output().count("cannot write to") == 1


def _mount(folder, options):
    folder.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True)
    if mount.returncode:
        pytest.skip("mounting a small file system is not permitted here")


def on_a_bad_disk(rank, world_size, init_method, folder):
    tempfile.tempdir = folder
    hampered(rank, world_size, init_method, "")


@pytest.mark.parametrize("options", ["size=64k", "ro"])
def test_with_no_usable_disk_at_all_the_verdict_is_the_same(jobs, tmp_path, options):
    disk = tmp_path / "disk"
    _mount(disk, options)
    try:
        outcomes = jobs.run(on_a_bad_disk, 3, str(disk), timeout=None, dir=disk, ranks=[0, 2])
        assert "Report" not in verdict_of(outcomes, "died", (1,))
        assert jobs.output_so_far().count("cannot write to") == 1
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert not os.listdir(disk)


def with_a_broken_diagnosis(rank, world_size, init_method):
    _diagnoser.diagnose = None
    _start._PROGRAM = _start._PROGRAM.replace(
        "main()", "import hangless.monitor.verdicts._diagnoser as j; j.diagnose = None; main()"
    )
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    time.sleep(LONG * rank)
    all_reduce()


def test_a_fault_in_the_diagnosis_does_not_become_a_hang(jobs):
    outcomes = jobs.run(with_a_broken_diagnosis, 2, timeout=None, ranks=[0])
    assert "the diagnosis failed" in verdict_of(outcomes, "transport", ())


def freezes_with_the_store(rank, world_size, init_method):
    dist.init_process_group(
        "gloo", store=store_on_rank_0(rank, world_size, init_method), rank=rank, world_size=world_size
    )
    dist.new_group([1], backend="hangless")
    dist.new_group([0], backend="hangless")
    dist.barrier()
    if rank == 0:
        die(signal.SIGSTOP)
    try:
        dist.new_group(backend="hangless", timeout=timedelta(seconds=1.5))
    except dist.DistBackendError as error:
        print(error.verdict.cause, error.verdict.culprits, flush=True)
    time.sleep(LONG)


def test_a_frozen_store_does_not_hold_up_the_verdict_on_its_rank(jobs):
    ranks = jobs.start(freezes_with_the_store, 2, timeout=None)
    until(lambda: "frozen (0,)" in ranks.output(1))


def test_a_process_that_cannot_be_read_is_not_taken_for_dead():
    watched = RankProcess(Peer(0, os.getpid(), status_of(os.getpid()).started))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        watched.probe()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        watched.close()
    assert watched.death is None
