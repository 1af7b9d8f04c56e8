"""Jobs in which no rank makes a call: those that are stuck get a word, and those that work get none."""

import contextlib
import ctypes
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import (
    LIMIT,
    LONG,
    all_reduce,
    caught,
    hold_the_gil_asleep,
    line_of,
    monitors_of,
    own_monitor,
    until,
    verdict_of,
)
from published import events_in
from two_jobs import both_jobs

import hangless
from hangless.rank.process._motion import MotionSensor
from hangless.record._report import read_report
from hangless.system._threads import start_thread


def report_of(jobs):
    return read_report(until(lambda: next(jobs.folder.glob("*/report.json"), None)))


def spin_in_native_code():
    libc, lock = ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))  # Held already.


def stuck_in_four_ways(rank, folder):
    if rank < 2:
        store = dist.FileStore(f"{folder}/gloo", 2)
        gloo = dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=LONG))
    if rank == 0:
        gloo.allreduce([torch.ones(1)]).wait()
    elif rank == 1:
        os.mkfifo(f"{folder}/data")
        open(f"{folder}/data").close()
    elif rank == 2:
        spin_in_native_code()
    else:
        hold_the_gil_asleep(LONG)


def test_ranks_that_are_all_stuck_outside_our_calls_get_one_warning_and_then_a_verdict(jobs, tmp_path):
    jobs.start(stuck_in_four_ways, 4, tmp_path, warn_after=1, idle_timeout=4)
    report = report_of(jobs)
    assert (report.verdict.cause, report.verdict.culprits) == ("absent", ())
    assert all(rank.stacks.threads for rank in report.snapshot.ranks)
    until(lambda: "Report: " in jobs.output_so_far())
    output = jobs.output_so_far()
    assert output.count("may only be loading") == 1
    assert output.count(report.verdict.message) == 1
    for call in ("gloo.allreduce", "open(", "spin_in_native_code", "hold_the_gil"):
        assert output.count(line_of(stuck_in_four_ways, call)) == 2


def waits_for_a_file(rank, path):
    while not path.exists():
        time.sleep(0.1)
    return caught(all_reduce)


def test_ranks_on_two_hosts_share_one_stack_and_raise_the_verdict_if_they_come_back(jobs, tmp_path):
    ranks = jobs.start(waits_for_a_file, 3, tmp_path / "go", hosts="aab", idle_timeout=1, unreachable_after=5)
    until(lambda: jobs.output_so_far().count("Report: ") == 2)  # Once on each host.
    (tmp_path / "go").touch()
    message = verdict_of(ranks.wait(LIMIT), "absent", ())
    assert "Ranks 0-2: outside any call" in message
    assert message.count(line_of(waits_for_a_file, "sleep")) == 1


def only_rank_0_comes_back(rank, folder):
    if rank == 0:
        (folder / "monitor").write_text(str(own_monitor().pid))
    while rank == 1 or not (folder / "go").exists():
        time.sleep(0.1)


def test_the_next_coordinator_does_not_give_an_idle_job_a_second_verdict(jobs, tmp_path):
    ranks = jobs.start(only_rank_0_comes_back, 2, tmp_path, hosts="ab", idle_timeout=1, unreachable_after=5)
    until(lambda: jobs.output_so_far().count("Report: ") == 2)  # Once on each host.
    coordinator = psutil.Process(int((tmp_path / "monitor").read_text()))
    (tmp_path / "go").touch()
    ranks.wait(LIMIT, [0])
    coordinator.kill()
    time.sleep(2 * PAUSE)  # One for the next coordinator to take over, and one for its verdict.
    assert len(events_in(jobs.folder, kind="verdict")) == 1


def last_rank_uploads(rank, uploader, destroys):
    if destroys:
        dist.destroy_process_group()
    if rank == uploader:
        time.sleep(LONG)


@pytest.mark.parametrize(("hosts", "uploader", "destroys"), [("", 0, False), ("", 0, True), ("ab", 1, True)])
def test_the_last_rank_is_the_culprit(jobs, hosts, uploader, destroys):
    settings = {"idle_timeout": 1, "unreachable_after": 5}
    ranks = jobs.start(last_rank_uploads, 2, uploader, destroys, hosts=hosts, **settings)
    verdict = report_of(jobs).verdict
    assert (verdict.cause, verdict.culprits) == ("absent", (uploader,))
    assert f"rank {1 - uploader} has ended" in verdict.message
    assert line_of(last_rank_uploads, "sleep") in verdict.message
    until(lambda: verdict.message in ranks.output(uploader) + ranks.output(1 - uploader))
    ranks.processes[uploader].kill()
    jobs.output()
    assert report_of(jobs).verdict == verdict  # The monitors have not cleaned it away.


PAUSE = 3  # Long enough for a verdict at an `idle_timeout` of 1, had the rank been still.


def computes_on_one_line(seconds):
    matrix, end = torch.ones(200, 200), time.monotonic() + seconds
    while time.monotonic() < end: matrix.mm(matrix)  # fmt: skip  # noqa: E701


def works_in_every_way(rank, folder):
    """Rank 0 is still throughout, so that only rank 1 keeps the job from being idle."""
    if rank == 0:
        dist.destroy_process_group()
        os.mkfifo(folder / "done")
        (folder / "done").read_text()
        return
    computes_on_one_line(PAUSE)
    subprocess.run([sys.executable, "-Sc", f"import signal; signal.alarm({PAUSE})\nwhile True: pass"])
    with hangless.grace(LONG):
        time.sleep(PAUSE)
    dist.destroy_process_group()
    with hangless.grace(LONG):
        time.sleep(PAUSE)
    (folder / "done").write_text("done")


def test_one_rank_that_works_or_is_in_a_grace_keeps_a_job_from_being_idle(jobs, tmp_path):
    jobs.succeed(works_in_every_way, 2, tmp_path, warn_after=1, idle_timeout=1)
    assert jobs.output() == ""
    assert not list(jobs.folder.glob("*/report.json"))


def loops_over_calls_that_hold_the_gil(rank):
    for _ in range(5):
        end = time.monotonic() + 2
        any(map(end.__lt__, iter(time.monotonic, None)))  # All of it runs in C.
    all_reduce()


def test_a_loop_of_long_calls_that_hold_the_gil_is_moving(jobs):
    jobs.succeed(loops_over_calls_that_hold_the_gil, 1, idle_timeout=4)


SERVER = """
import sys, torch.distributed as dist
dist.init_process_group("hangless", store=dist.HashStore(), rank=0, world_size=1)
print(flush=True)
sys.stdin.read()
dist.barrier()
dist.destroy_process_group()
"""


def starts_a_server(rank):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with hangless.grace(LONG), subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        server.stdout.readline()
        time.sleep(PAUSE)
    return server.returncode


def test_a_job_that_a_rank_has_started_may_wait_for_work(jobs):
    assert jobs.succeed(starts_a_server, 1, idle_timeout=1) == [0]


def calls_only_in_the_side_group(process, side):
    if side is None:  # Its job's other rank is a member.
        time.sleep(PAUSE)
        return
    for _ in range(4 * PAUSE):
        time.sleep(0.25)
        all_reduce(side)


def test_calls_in_a_side_group_keep_both_jobs_from_being_idle(jobs):
    jobs.succeed(both_jobs, 4, calls_only_in_the_side_group, timeout=None, warn_after=1, idle_timeout=1)


def stops_itself(rank):
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(LONG)


def test_a_suspended_job_is_idle_only_once_it_is_resumed(jobs):
    ranks = jobs.start(stops_itself, 2, warn_after=1, idle_timeout=1)
    until(lambda: all(psutil.Process(pid).status() == "stopped" for pid in ranks.pids))
    time.sleep(PAUSE)
    assert jobs.output_so_far() == ""
    for process in ranks.processes:
        process.send_signal(signal.SIGCONT)
    assert line_of(stops_itself, "sleep") in report_of(jobs).verdict.message


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__()
        self.texts = queue.SimpleQueue()
        logging.getLogger("hangless").addHandler(self)

    def emit(self, record):
        self.texts.put(record.getMessage())


def serves(rank):
    warnings = Warnings()

    def next_request(seconds):
        with contextlib.suppress(queue.Empty):
            return warnings.texts.get(timeout=seconds)

    first = next_request(LIMIT)
    all_reduce()
    second = next_request(PAUSE)
    with hangless.grace(1):
        third = warnings.texts.get(timeout=LIMIT)
    return first, second, third


def test_each_place_is_warned_of_once_through_logging_and_a_grace_can_run_out(jobs):
    [(first, second, third)] = jobs.succeed(serves, 1, warn_after=1)
    assert line_of(serves, "first =") in first
    assert "set idle_timeout" in first
    assert second is None
    assert line_of(serves, "third =") in third


def leaves_for_another_job(rank, folder):
    monitor = own_monitor()
    dist.destroy_process_group()
    dist.init_process_group("hangless", init_method=f"file://{folder}/second", rank=rank, world_size=2)
    until(lambda: monitor not in monitors_of(folder))


def test_a_monitor_does_not_stay_for_ranks_that_have_joined_another_job(jobs, tmp_path):
    jobs.succeed(leaves_for_another_job, 2, tmp_path, idle_timeout=LONG)


def polls(done):
    while not done.is_set():
        time.sleep(0.05)


def spins(done):
    while not done._flag:
        pass


def counts(done):
    count = 0
    while not done._flag: count += 1  # fmt: skip  # noqa: E701


def sleeps_at_two_lines(done):
    while not done.wait(0.1):
        time.sleep(0.1)


def has_a_busy_thread(done):
    threading.Thread(target=counts, args=[done], daemon=True).start()
    done.wait()


def has_a_sleepy_daemon(done):
    threading.Thread(target=sleeps_at_two_lines, args=[done], daemon=True).start()
    done.wait()


def senses(rank, world_size, init_method):
    """Runs each program on the main thread, and returns whether a sensor saw it move."""
    results = {}

    def sense(program, done):
        sensor = MotionSensor()
        until(lambda: program.__code__ in main_threads_code())
        time.sleep(0.05)
        sensor.probe(is_first=True, sample_for=LONG)
        for _ in range(20):
            time.sleep(0.02)
            sensor.sample()
        results[program.__name__] = sensor.probe(is_first=False, sample_for=LONG)
        done.set()

    def main_threads_code():
        top = sys._current_frames()[threading.main_thread().ident]
        return [frame.f_code for frame, _ in traceback.walk_stack(top)]

    for program in (polls, spins, has_a_sleepy_daemon, counts, sleeps_at_two_lines, has_a_busy_thread):
        done = threading.Event()
        thread = start_thread("watchdog", sense, program, done)
        program(done)
        thread.join()
    return results


def test_what_counts_as_moving(jobs):
    [results] = jobs.succeed(senses, 1, timeout=None)
    moving = {name for name, has_moved in results.items() if has_moved}
    assert moving == {"counts", "sleeps_at_two_lines", "has_a_busy_thread"}
