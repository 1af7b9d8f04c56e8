"""`hangless run` as the first process of a container: its signals, its orphans, and what outlasts it."""

import contextlib
import os
import signal
import sys

import psutil
import pytest
from pods import open_cluster
from published import Hook, events_in
from waiting import until

from hangless.record._report import FILE_NAME, read_report
from hangless.record._verdict import headline

STOPPED = 128 + signal.SIGTERM
MODES = pytest.mark.parametrize("mode", [(), ("--watch",)], ids=["served", "watched"])


@pytest.fixture
def cluster(tmp_path):
    with open_cluster(tmp_path) as cluster:
        yield cluster


def zombies(pod):
    found = []
    for process in pod.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


# The first process, with a small program in the launcher's place


def start_small(cluster, program, *before):
    start = "from hangless.cli.run._container import leave_pid_1\nleave_pid_1()\n"
    return cluster.start(*before, sys.executable, "-u", "-c", start + program)


def test_the_exit_status_is_kept_although_sigchld_was_ignored(cluster):
    assert start_small(cluster, "raise SystemExit(7)", "env", "--ignore-signal=CHLD").wait() == 7


PRINTS_SIGNALS = """
import signal
wanted = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready")
for _ in wanted:
    got = signal.sigwaitinfo(wanted)
    print(signal.Signals(got.si_signo).name, "from", got.si_pid)
"""


def test_any_signal_is_passed_on_and_one_to_the_whole_group_comes_only_that_way(cluster):
    pod = start_small(cluster, PRINTS_SIGNALS, "setsid")
    until(lambda: pod.output)
    os.killpg(pod.pid_1.pid, signal.SIGINT)
    pod.pid_1.send_signal(signal.SIGUSR1)
    assert pod.wait() == 0
    assert pod.output.splitlines() == ["ready", "SIGINT from 1", "SIGUSR1 from 1"]


OUTLIVED = """
import os, subprocess
subprocess.Popen(["sleep", "600"])
subprocess.Popen(["sh", "-c", f"while test -e /proc/{os.getpid()}; do :; done; sleep 0.1; echo late"])
"""


def test_a_process_that_outlives_the_launcher_gets_a_moment_but_does_not_keep_the_container(cluster):
    pod = start_small(cluster, OUTLIVED)
    assert pod.wait() == 0
    assert pod.output == "late\n"


# SIGTERM while no rank runs

SWALLOWS_EXCEPTIONS = """
import time
while True:
    try:
        print("importing", flush=True)
        time.sleep(600)
    except BaseException:
        pass
"""


def test_sigterm_ends_the_import_of_a_torch_that_swallows_exceptions(cluster, tmp_path):
    (tmp_path / "torch.py").write_text(SWALLOWS_EXCEPTIONS)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    pod = cluster.start("hangless", "run", "train.py", PYTHONPATH=path)
    until(lambda: pod.output)
    pod.pid_1.terminate()
    assert pod.wait() == STOPPED
    assert (pod.output, pod.termination_log) == ("importing\n", "")


def start_node(cluster, hosts, index, *words, **variables):
    place = [f"--nnodes={len(hosts)}", f"--node-rank={index}", "--master-addr=first"]
    return cluster.start("hangless", "run", *place, *words, host=hosts[index], **variables)


def test_sigterm_ends_the_wait_for_a_pod_that_never_comes(cluster):
    hosts = cluster.add_hosts("first", "second", "third")
    pods = [start_node(cluster, hosts, index, "train.py") for index in (0, 1)]
    until(lambda: hosts[1].run("ss", "--tcp", "--no-header", "state", "established"))
    for pod in reversed(pods):
        pod.pid_1.terminate()
        assert pod.wait() == STOPPED
        assert pod.termination_log == ""
    assert not list(cluster.folder.glob("*/tmp/hangless-run-*"))


def test_sigterm_ends_the_wait_for_a_c10d_store_that_never_comes(cluster):
    first, second = cluster.add_hosts("first", "second")
    first.block("29400")
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=first:29400", "--rdzv-conf=read_timeout=600"]
    pod = cluster.start("hangless", "run", "--nnodes=2", *options, "train.py", host=second)
    until(lambda: second.run("ss", "--tcp", "--no-header", "state", "syn-sent"))
    pod.pid_1.terminate()
    assert pod.wait() == STOPPED


def test_sigterm_ends_the_wait_for_a_pod_that_is_still_at_work(cluster):
    hosts = cluster.add_hosts("first", "second")
    working = start_node(cluster, hosts, 0, "--no-python", "sh", "-c", "echo working; exec sleep 600")
    done = start_node(cluster, hosts, 1, "--no-python", "true", LOGLEVEL="INFO")
    until(lambda: "for other agents to finish" in done.output and "working" in working.output)
    for pod in (done, working):
        pod.pid_1.terminate()
        assert pod.wait() == STOPPED
        assert pod.termination_log == ""


# Orphans

LEAVES_ORPHANS = """
for _ in $(seq 50); do (sh -c 'exit 3' &); done
touch made
until test -e counted; do sleep 0.01; done
"""


def test_a_scripts_orphans_are_reaped_while_it_runs_and_a_clean_job_writes_nothing(cluster, tmp_path):
    pod = cluster.start("hangless", "run", "--no-python", "sh", "-c", LEAVES_ORPHANS)
    until((tmp_path / "made").exists)
    until(lambda: len(pod.pid_1.children()) == 1 and not zombies(pod))
    (tmp_path / "counted").touch()
    assert pod.wait() == 0
    assert pod.termination_log == ""


DIES_IN_EACH_ATTEMPT = """
import os, pathlib, signal, time
import torch
import torch.distributed as dist
import hangless

dist.init_process_group("gloo")
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for step in hangless.steps(100, model=torch.nn.Linear(1, 1)):
    dist.barrier()
    if dist.get_rank() == 1 and step == 5 * attempt + 5:
        pathlib.Path(f"attempt {attempt}").touch()
        while attempt == 4 and not os.path.exists("counted"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_restarts_leave_no_zombies_and_the_log_says_why_they_have_ended(cluster, tmp_path):
    (tmp_path / "train.py").write_text(DIES_IN_EACH_ATTEMPT)
    pod = cluster.start("hangless", "run", "--nproc-per-node=2", "--max-restarts=4", "train.py")
    for attempt in range(5):
        until((tmp_path / f"attempt {attempt}").exists)
    until(lambda: not zombies(pod))
    (tmp_path / "counted").touch()
    assert pod.wait() == 1
    assert pod.output.count("hangless: rank 1 died of SIGKILL") == 5
    assert pod.termination_log.startswith("hangless: rank 1 died of SIGKILL")
    assert pod.termination_log.endswith("\nhangless: no restarts are left (--max-restarts)\n")


# What is complete when the container ends

BREAKS = """
import os, signal, sys, time
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1 and sys.argv[1] == "dies":
    os.kill(os.getpid(), signal.SIGKILL)
if dist.get_rank() == 1:
    while not os.path.exists("calling"):
        time.sleep(0.01)
    time.sleep(3)  # A job counts as hung once a call has waited for 2 s.
    open("hung", "w").close()
    time.sleep(600)
open("calling", "w").close()
dist.barrier()
"""
# Longer than PID 1 waits for just any process.
HOOK_SECONDS = 4


def start_broken(cluster, mode, how):
    (cluster.folder / "train.py").write_text(BREAKS)
    options = [*mode, "--nproc-per-node=2", f"--on-verdict={Hook(cluster.folder, HOOK_SECONDS)}"]
    return cluster.start("hangless", "run", *options, "train.py", how)


def check_traces(cluster, pod, cause):
    """The report, the termination log, the event and the hook have the same verdict on rank 1."""
    [report] = cluster.folder.glob(f"jobs/*/{FILE_NAME}")
    verdict = read_report(report).verdict
    assert (verdict.cause, verdict.culprits) == (cause, (1,))
    assert pod.termination_log.partition("\n")[0] == f"hangless: {headline(verdict)}"
    assert pod.termination_log in pod.output
    [event] = events_in(cluster.folder / "jobs", kind="verdict")
    assert event["summary"] == headline(verdict)
    assert Hook(cluster.folder).runs == [event]


@MODES
def test_a_killed_rank_leaves_its_verdict_everywhere(cluster, mode):
    pod = start_broken(cluster, mode, "dies")
    assert pod.wait() == 1
    check_traces(cluster, pod, "died")


@MODES
def test_a_hung_job_that_gets_sigterm_leaves_its_verdict_everywhere(cluster, mode):
    pod = start_broken(cluster, mode, "sleeps")
    until((cluster.folder / "hung").exists)
    pod.pid_1.terminate()
    assert pod.wait() == STOPPED
    check_traces(cluster, pod, "absent")
