"""Each warning, verdict and recovery of a real job is one event, on the backend and in watch mode."""

import os
import signal
import socket
import sys
import time
from datetime import datetime, timezone

import pytest
import torch
import torch.distributed as dist
import watched_jobs
from jobs import LIMIT, LONG, all_reduce, caught, die, meet, own_monitor
from published import ECC_ERROR, Hook, besides_events, events_in, facts
from waiting import until

import hangless
from hangless.rank import _monitor_client
from hangless.record._folders import job_folders, remove
from hangless.record._report import FILE_NAME, read_report


def raise_(error):
    raise error


FAULTS = {
    "killed": (die, "died", None),
    "crashed": (lambda: die(signal.SIGSEGV), "died", "code"),
    "bug": (lambda: raise_(ValueError("bad batch")), "raised", "code"),
    "bad memory": (lambda: raise_(RuntimeError(ECC_ERROR)), "raised", "hardware"),
    "no memory": (lambda: raise_(MemoryError()), "raised", "setup"),
    "early exit": (lambda: sys.exit(0), "exited", "code"),
}


def last_rank_fails(rank, fault):
    meet("ready")
    if rank == dist.get_world_size() - 1:
        FAULTS[fault][0]()
    all_reduce()


def last_watched_rank_fails(rank, fault):
    watched_jobs.own_monitor()  # A watched job does not wait for its hosts to find each other.
    last_rank_fails(rank, fault)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("hosts", ["aaa", "aab"])
@pytest.mark.parametrize("mode", ["backend", "watched"])
def test_a_fault_is_one_event_and_one_run_of_the_hook(jobs, watched, tmp_path, mode, hosts, fault):
    hook = Hook(tmp_path)
    starter = jobs if mode == "backend" else watched
    scenario = last_watched_rank_fails if (mode, hosts) == ("watched", "aab") else last_rank_fails
    starter.start(scenario, 3, fault, hosts=hosts, on_verdict=hook).wait(LIMIT)
    jobs.output()
    [event] = events_in(jobs.folder)
    _, cause, points_to = FAULTS[fault]
    assert facts(event) == ("verdict", cause, [2], points_to), event["message"]
    assert event["hosts"] == [f"host-{hosts[2]}"]
    assert hook.runs == [event]


def under_a_scheduler(rank, world_size, init_method):
    os.environ["SLURM_JOB_ID"] = "4711"
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    dist.barrier() if rank else all_reduce()


@pytest.mark.integration
def test_an_event_has_the_verdict_of_the_report_and_outlives_its_folder(jobs):
    began = datetime.now(timezone.utc)
    jobs.run(under_a_scheduler, 3, timeout=None, hosts="aaa")
    jobs.output()
    [folder] = job_folders(jobs.folder)
    verdict = read_report(folder / FILE_NAME).verdict
    remove(folder)
    [file] = jobs.folder.iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    [event] = events_in(jobs.folder)
    assert (
        began < datetime.fromisoformat(event.pop("time").replace("Z", "+00:00")) < datetime.now(timezone.utc)
    )
    assert len(event.pop("id")) == 16
    assert event == {
        "format": "hangless-event",
        "version": 1,
        "kind": "verdict",
        "job": folder.name,
        "written_on": "host-a",
        "summary": verdict.message.partition("\n")[0],
        "message": verdict.message,
        "cause": "mismatch",
        "culprits": [0],
        "hosts": ["host-a"],
        "devices": [],
        "points_to": "code",
        "scheduler": "slurm",
        "scheduler_job_id": "4711",
    }


def besides_idleness(folder):
    """On a busy machine, a rank's exit can take longer than a short `warn_after`. That has a warning too."""
    return [each for each in events_in(folder) if facts(each) != ("warning", "absent", [], None)]


def is_late(rank, folder):
    meet("ready")
    if rank == 1:
        until(lambda: besides_idleness(folder))
    all_reduce()
    until(lambda: len(besides_idleness(folder)) == 2)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize("mode", ["backend", "watched"])
def test_a_stall_and_its_end_outlive_a_clean_end_and_run_no_hook(jobs, watched, tmp_path, mode, hosts):
    hook = Hook(tmp_path)
    starter = jobs if mode == "backend" else watched
    ranks = starter.start(is_late, 2, jobs.folder, hosts=hosts, warn_after=1, on_verdict=hook)
    assert [outcome.exit_code for outcome in ranks.wait(LIMIT)] == [0, 0]
    output = jobs.output()
    events = besides_idleness(jobs.folder)
    assert list(map(facts, events)) == [("warning", "absent", [1], None), ("recovery", "absent", [1], None)]
    assert all(each["message"] in output and each["hosts"] == [f"host-{hosts[1]}"] for each in events)
    assert (besides_events(jobs.folder), hook.runs) == ([], [])


def is_healthy(rank):
    all_reduce()


@pytest.mark.parametrize("mode", ["backend", "watched"])
def test_a_job_with_no_event_leaves_nothing(jobs, watched, tmp_path, mode):
    hook = Hook(tmp_path)
    (jobs if mode == "backend" else watched).succeed(is_healthy, 2, on_verdict=hook)
    jobs.output()
    assert (list(jobs.folder.iterdir()), hook.runs) == ([], [])


def is_told_to_stop(rank):
    meet("ready")
    die(signal.SIGTERM)


def test_a_job_that_is_told_to_stop_has_no_event(jobs):
    jobs.run(is_told_to_stop, 2)
    jobs.output()
    assert events_in(jobs.folder) == []


def sleeps(rank):
    time.sleep(LONG)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize(("kind", "option"), [("warning", "warn_after"), ("verdict", "idle_timeout")])
def test_an_idle_job_has_one_event(jobs, tmp_path, hosts, kind, option):
    hook = Hook(tmp_path)
    jobs.start(sleeps, 2, hosts=hosts, on_verdict=hook, **{option: 1})
    until(lambda: events_in(jobs.folder))
    jobs.close()
    assert list(map(facts, events_in(jobs.folder))) == [(kind, "absent", [], None)]
    assert hook.runs == events_in(jobs.folder, kind="verdict")


def meets_a_death_in_two_groups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 2])]
    meet("ready")
    if rank == 2:
        die()
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["0 knows"])
    error = caught(all_reduce, groups[rank])
    store.set(f"{rank} knows", "")
    store.wait(["1 knows"])
    return error


def test_a_death_is_one_verdict_however_many_groups_it_fails(jobs):
    outcomes = jobs.run(meets_a_death_in_two_groups, 3, ranks=[0, 1])
    assert [outcome.value.verdict.culprits for outcome in outcomes] == [(2,), (2,)]
    jobs.output()
    assert list(map(facts, events_in(jobs.folder))) == [("verdict", "died", [2], None)]


def leaves_a_group_and_later_the_job(rank):
    group = dist.new_group()
    meet("ready")
    dist.destroy_process_group(group) if rank else caught(all_reduce, group)
    meet("got over it")
    sys.exit(3) if rank else caught(all_reduce)


def test_a_rank_that_leaves_twice_has_two_verdicts(jobs):
    jobs.run(leaves_a_group_and_later_the_job, 2)
    jobs.output()
    assert [(each["cause"], each["culprits"]) for each in events_in(jobs.folder)] == [("exited", [1])] * 2


def disagrees_in_three_groups(rank):
    for odd in (0, 0, 1):
        group = dist.new_group()
        caught(dist.all_reduce, torch.ones(2 if rank == odd else 1), group=group)
        meet(f"left {group.group_name}")
        dist.destroy_process_group(group)


def test_each_verdict_of_a_job_that_goes_on_has_its_event_and_its_hook(jobs, tmp_path):
    hook = Hook(tmp_path)
    jobs.run(disagrees_in_three_groups, 3, on_verdict=hook)
    jobs.output()
    events = events_in(jobs.folder)
    assert [(each["cause"], each["culprits"]) for each in events] == [("mismatch", [n]) for n in (0, 0, 1)]
    assert sorted(hook.runs, key=lambda each: each["time"]) == events


def refuse_to_start(*_):
    raise OSError("no more processes")


def has_no_monitor(rank, world_size, init_method):
    _monitor_client.start_monitor = refuse_to_start
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    last_rank_fails(rank, "bug")


def test_without_a_monitor_one_of_the_ranks_publishes_the_verdict(jobs, tmp_path):
    hook = Hook(tmp_path, seconds=0.5)
    jobs.run(has_no_monitor, 4, timeout=None, hosts="aaaa", on_verdict=hook)
    [event] = events_in(jobs.folder)
    assert (facts(event), hook.runs) == (("verdict", "raised", [3], "code"), [event])


def dies_before_its_monitor_is_up(rank, world_size, init_method):
    if rank == 2:
        _monitor_client.start_monitor = refuse_to_start
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size)
    if rank != 2:
        watched_jobs.own_monitor()
    last_rank_fails(rank, "killed")


def test_a_failure_that_no_diagnosis_explains_is_one_event_too(jobs, watched, tmp_path):
    hook = Hook(tmp_path)
    watched.start(dies_before_its_monitor_is_up, 3, init=False, hosts="aab", on_verdict=hook).wait(LIMIT)
    jobs.output()
    [event] = events_in(jobs.folder, kind="verdict")
    assert (facts(event), hook.runs) == (("verdict", "transport", [], None), [event])
    assert [report.verdict.message for report in watched.reports()] == [event["message"]]


def loses_its_monitor_after_a_verdict(rank, folder):
    if rank == 2:
        die()
    caught(all_reduce)
    if rank == 0:
        first = own_monitor()
        first.kill()
        until(lambda: own_monitor() != first)
    until(lambda: events_in(folder, kind="warning"))


def test_a_new_monitor_does_not_publish_the_verdict_again(jobs):
    jobs.run(loses_its_monitor_after_a_verdict, 3, jobs.folder, hosts="aaa")
    jobs.output()
    verdict, warning = events_in(jobs.folder)
    assert facts(verdict) == ("verdict", "died", [2], None)
    assert warning["summary"].startswith("the monitor was lost")


def first_rank_dies(rank):
    own_monitor()
    dist.barrier()
    meet("ready")
    if rank == 0:
        die()
    all_reduce()


def test_the_hook_runs_on_a_host_that_still_has_a_rank(jobs, tmp_path):
    hook = Hook(tmp_path, seconds=1)
    jobs.run(first_rank_dies, 2, hosts="ab", on_verdict=hook)
    [event] = hook.runs  # Rank 1 has waited for it.
    assert (event["hosts"], event["written_on"]) == (["host-a"], "host-b")


def shrinks(rank):
    if rank == 0:
        die()
    caught(all_reduce)
    hangless.shrink()
    all_reduce()


@pytest.mark.parametrize("hosts", ["", "abb"])
def test_a_shrink_after_a_verdict_is_one_recovery(jobs, hosts):
    jobs._hosts = ""
    assert [outcome.exit_code for outcome in jobs.run(shrinks, 3, ranks=[1, 2], hosts=hosts)] == [0, 0]
    jobs.output()
    verdict, recovery = events_in(jobs.folder)
    assert (facts(verdict), facts(recovery)) == (
        ("verdict", "died", [0], None),
        ("recovery", "died", [0], None),
    )
    assert verdict["hosts"] == recovery["hosts"] == ["host-a" if hosts else socket.gethostname()]
    assert verdict["job"] == recovery["job"]
    assert "goes on with 2 of its 3 ranks" in recovery["summary"]
