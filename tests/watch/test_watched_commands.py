"""`hangless run`, `status` and `explain` on watched jobs."""

import signal
import time

import pytest
import torch.distributed as dist
from command_line import invoke, invoke_json
from jobs import LONG, all_reduce, die, line_of
from launched import FORKED, hangless_run
from two_jobs import join_home, join_side_group
from waiting import until
from watched_jobs import own_monitor

PRELUDE = """
import os, signal, sys, threading, time
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
"""
MISMATCH = """
dist.init_process_group("gloo")
dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def run(tmp_path):
    def run(script, *words, **named):
        (tmp_path / "train.py").write_text(PRELUDE + script)
        return hangless_run(tmp_path, *words, str(tmp_path / "train.py"), **{"ranks": 3, **named})

    return run


SHOWS_BACKENDS = """
dist.init_process_group("gloo")
from hangless.rank._job import running_jobs
watched = [group.membership.watched for job in running_jobs() for group in job.registry.open_groups()]
print(type(dist.group.WORLD).__name__, watched)
"""


@pytest.mark.parametrize(
    ("words", "variables", "shown"),
    [
        (["--watch"], {}, "ProcessGroup [True]"),
        (["--watch"], {"HANGLESS_TAKEOVER": "gloo"}, "ProcessGroup [True]"),
        (["--watch", "--takeover=gloo"], {}, "ProcessGroupHangless [False]"),
        (["--takeover=none"], {}, "ProcessGroup [True]"),
        (["--takeover=none"], {"HANGLESS_WATCH": "0"}, "ProcessGroup []"),
    ],
)
def test_which_groups_are_watched(run, monkeypatch, words, variables, shown):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = run(SHOWS_BACKENDS, *words, *FORKED, ranks=1)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{shown}\n", "")


def test_a_bad_value_of_the_variable_is_refused_once(run, monkeypatch):
    monkeypatch.setenv("HANGLESS_WATCH", "maybe")
    result = run("", *FORKED)
    assert (result.returncode, result.stderr.count("HANGLESS_WATCH must be on or off")) == (2, 1)


@pytest.mark.integration
def test_on_proof_the_job_is_ended_with_one_verdict(run):
    result = run(MISMATCH, "--watch", installed=True)
    assert result.returncode == 1
    assert result.stderr.count("called a different collective") == 1
    assert result.stderr.rpartition("\nhangless: ")[2].startswith("rank 2 called a different collective")


def test_ranks_that_cannot_run_their_handler_of_sigterm_are_killed(run):
    result = run(
        "signal.signal(signal.SIGTERM, lambda *_: None)" + MISMATCH,
        "--watch",
        "--shutdown-grace=600",
        *FORKED,
    )
    assert result.returncode == 1 and "rank 2 called a different collective" in result.stderr


LEAVES_EARLY = """
dist.init_process_group("gloo")
kept = dist.group.WORLD
if rank == 0:
    dist.destroy_process_group()
    time.sleep(3)
    print("saved")
else:
    dist.barrier()
"""


def test_a_rank_that_has_left_may_finish_saving(run):
    result = run(LEAVES_EARLY, "--watch", *FORKED)
    assert (result.returncode, result.stdout) == (1, "saved\n")
    assert "hangless: rank 0 destroyed the group while others needed it" in result.stderr


LISTENS_UNTIL_THE_PEER_EXITS = """
dist.init_process_group("gloo")
kept = dist.new_group()
def listen():
    try:
        dist.recv(torch.ones(1), 1, kept)
    except RuntimeError:
        pass
time.sleep(rank)
if rank == 0:
    {how}
    time.sleep(5)
    print("saved", flush=True)
    os._exit(0)
dist.destroy_process_group()
time.sleep({lingers})
"""


@pytest.mark.parametrize(
    ("how", "lingers"),
    [("listen()", 0), ("listen()", 0.7), ("threading.Thread(target=listen, daemon=True).start()", 5)],
    ids=["caught", "caught after the verdict", "on a thread"],
)
def test_a_job_that_can_do_without_a_rank_that_has_left_is_not_ended(run, how, lingers):
    script = LISTENS_UNTIL_THE_PEER_EXITS.format(how=how, lingers=lingers)
    result = run(script, "--watch", "--shutdown-grace=1", ranks=2)
    assert (result.returncode, result.stdout) == (0, "saved\n"), result.stderr


CATCHES_THE_ERROR = """
dist.init_process_group("gloo")
dist.barrier()
if rank == 1:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
try:
    dist.barrier()
except RuntimeError:
    time.sleep(4.5)
    print("saved")
"""


@pytest.mark.parametrize("word", ["--watch", "--takeover=none"])
def test_a_rank_that_catches_torchs_error_may_finish_saving(run, word):
    result = run(CATCHES_THE_ERROR, word, *FORKED, ranks=2)
    assert (result.returncode, result.stdout) == (1, "saved\n")
    assert result.stderr.rpartition("\nhangless: ")[2].startswith("rank 1 died of SIGKILL")


GETS_OVER_A_TIMEOUT = """
from datetime import timedelta
from hangless.compat._test_state import set_stock_timeout
def await_printed(text):
    while text not in open("stderr").read():
        time.sleep(0.05)
dist.init_process_group("gloo")
pair = dist.new_group([0, 1])
if rank == 0:
    set_stock_timeout(pair, timedelta(seconds=2))
    try:
        dist.barrier(pair)
    except RuntimeError:
        pass
await_printed("rank 1 did not come")
dist.barrier()
"""


def test_a_later_verdict_is_printed_too(run):
    script = (
        "work = dist.barrier(async_op=True) if rank == 2 else dist.all_reduce(torch.ones(1), async_op=True)\n"
    )
    script += "await_printed('rank 2 called a different collective')\nos._exit(0)"
    result = run(GETS_OVER_A_TIMEOUT + script, "--takeover=none")
    assert result.returncode == 0 and "after this verdict: rank 2 called" in result.stderr


@pytest.mark.parametrize(
    ("fault", "last_word"),
    [
        ("time.sleep(3.5); os.kill(os.getppid(), signal.SIGINT); time.sleep(600)", "rank 2 did not come"),
        ("time.sleep(600)", "rank 2 did not come"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 2 died"),
    ],
    ids=["Ctrl-C", "timeout", "killed"],
)
def test_the_last_word_is_not_on_a_fault_that_the_job_got_over(run, fault, last_word):
    timeout = 2 if fault == "time.sleep(600)" else 600
    script = f"set_stock_timeout(dist.group.WORLD, timedelta(seconds={timeout}))\n"
    result = run(f"{GETS_OVER_A_TIMEOUT}{script}if rank == 2:\n    {fault}\ndist.barrier()", "--watch")
    assert result.stderr.rpartition("\nhangless: ")[2].startswith(last_word)


GOES_ON_ONCE_TOLD = """
dist.init_process_group("gloo")
work = dist.barrier(async_op=True) if rank == 2 else dist.all_reduce(torch.ones(1), async_op=True)
while "left running" not in open("stderr").read():
    time.sleep(0.05)
print("alive", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("words", [["--takeover=none"], ["--watch", "--keep-survivors"]])
def test_otherwise_the_verdict_is_only_printed(run, words):
    result = run(GOES_ON_ONCE_TOLD, *words)
    assert (result.returncode, result.stdout.count("alive")) == (0, 3)
    assert result.stderr.count("hangless: rank 2 called a different collective") == 1


ABSENT = """
dist.init_process_group("gloo")
dist.barrier()
time.sleep(600 * (rank == 2))
dist.barrier()
"""


def test_at_torchs_timeout_the_last_word_blames_no_victim(run):
    result = run(ABSENT, "--watch", "--timeout=4", *FORKED)
    assert result.returncode == 1 and "(timeout 4 s)" in result.stderr
    assert result.stderr.rpartition("\nhangless: ")[2].startswith("rank 2 did not come to barrier")


def test_plain_run_leaves_the_timeout_of_a_stock_group_alone(run):
    script = "dist.init_process_group('gloo')\n"
    script += "print(dist.group.WORLD._get_backend(torch.device('cpu')).options._timeout)"
    assert run(script, "--takeover=none", "--timeout=4", *FORKED, ranks=1).stdout == "0:30:00\n"


def test_a_rank_that_dies_before_its_first_group_is_named(run):
    result = run("rank == 2 and os.kill(os.getpid(), signal.SIGKILL)" + MISMATCH, "--watch", *FORKED)
    assert result.returncode == 1
    assert result.stderr.rpartition("\nhangless: ")[2].startswith("rank 2 died of SIGKILL")


def test_ctrl_c_on_a_hung_job_ends_it_with_the_verdict(run):
    script = ABSENT.replace("time.sleep(600 * (rank == 2))", "if rank == 2:\n    time.sleep(3.5)\n    "
        f"os.kill(os.getppid(), {signal.SIGINT.value})\n    time.sleep(600)")  # fmt: skip
    result = run(script, "--watch", *FORKED)
    assert result.returncode == 128 + signal.SIGINT
    assert result.stderr.rpartition("\nhangless: ")[2].startswith("rank 2 did not come to barrier")


def has_a_straggler(rank, flag):
    own_monitor()
    for step in range(10**6):
        time.sleep(0.03 * (rank == 1))
        all_reduce()
        if step == 40:
            flag.touch()


@pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
def test_status_shows_a_moving_job_and_its_straggler(watched, tmp_path, hosts):
    ranks = watched.start(has_a_straggler, 3, tmp_path / "flag")
    until((tmp_path / "flag").exists)
    found = invoke_json("status", ranks.pids[0], status=0)
    assert found["straggler"]["rank"] == 1
    assert "Main thread" not in invoke("status", ranks.pids[0]).stdout  # Nobody asked for stacks.


def skips_a_call(rank):
    time.sleep(LONG * (rank == 2))
    all_reduce()


def test_status_shows_who_waits_for_whom(watched):
    ranks = watched.start(skips_a_call, 3, warn_after=1)
    watched.await_output("slow wait")
    shown = invoke("status", ranks.pids[0]).stdout
    assert line_of(all_reduce, "return") in shown and "rank 2" in shown


def is_killed(rank):
    die() if rank == 2 else all_reduce()


def test_explain_reads_the_report(watched):
    watched.fail("died", (2,), is_killed, 3)
    found = invoke_json("explain", watched.folder, status=1)
    assert (found["cause"], found["culprits"]) == ("died", [2])


def server_dies(process, _, init_method):
    join_home(process, init_method, "gloo")
    side = join_side_group(process, init_method, "gloo")
    for group in filter(None, [side, dist.group.WORLD]):
        all_reduce(group)
    if process == 3:
        die()
    for group in filter(None, [side, dist.group.WORLD]):
        all_reduce(group)


def test_a_death_in_the_other_job_blames_no_rank_of_this_one(watched):
    watched.start(server_dies, 4, init=False).wait(30)
    output = watched.jobs.output()
    verdicts = [report.verdict for report in watched.reports()]
    assert {verdict.cause for verdict in verdicts} == {"died"}, output
    # As a rank of the side group, as one of its own job, and for the trainer as none of its ranks.
    assert sorted(verdict.culprits for verdict in verdicts) == [(), (1,), (2,)], output
