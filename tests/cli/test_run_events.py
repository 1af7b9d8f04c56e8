"""The events of `hangless run` on one host, and its hook."""

import signal
import socket

import pytest
from launched import FORKED, hangless_run
from published import ECC_ERROR, Hook, events_in, facts
from recovered_jobs import check_same_bits

from hangless.record._event_claims import EventClaims
from hangless.record._run_folder import RunFolder
from hangless.record._verdict import Cause, Verdict

PRELUDE = """
import os, signal, sys, threading, time
import torch, torch.distributed as dist
import hangless
rank = int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

def start():
    dist.init_process_group("gloo")
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    store.set(str(rank), "")
    store.wait([str(each) for each in range(dist.get_world_size())])
"""


@pytest.fixture
def run(tmp_path):
    """Returns the result, and the events. The hook must have finished once for each verdict."""

    def run(script, *words, **named):
        (tmp_path / "train.py").write_text(PRELUDE + script)
        hook = Hook(tmp_path, seconds=1)
        result = hangless_run(tmp_path, f"--on-verdict={hook}", *words, str(tmp_path / "train.py"), **named)
        assert hook.runs == events_in(tmp_path / "jobs", kind="verdict"), result.stderr
        return result, events_in(tmp_path / "jobs")

    return run


KILLED_ONCE = """
start()
if (rank, attempt) == (1, 0):
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
"""


@pytest.mark.parametrize("words", [(), ("--watch",)])
def test_a_restart_follows_its_verdict_and_both_outlive_a_good_end(run, words):
    result, events = run(KILLED_ONCE, *words, "--max-restarts=1", *FORKED)
    assert result.returncode == 0, result.stderr
    assert list(map(facts, events)) == [("verdict", "died", [1], None), ("restart", "died", [1], None)]
    assert [each["hosts"] for each in events] == [[socket.gethostname()]] * 2
    assert events[0]["job"] == events[1]["job"] != ""


def test_the_hook_has_finished_when_a_failed_job_ends(run):
    result, [event] = run(KILLED_ONCE, *FORKED)
    assert (result.returncode, facts(event)) == (1, ("verdict", "died", [1], None))
    assert result.stderr.rstrip().endswith(event["message"])


def test_a_healthy_job_leaves_nothing(run, tmp_path):
    result, _ = run("start()", *FORKED)
    assert (result.returncode, result.stderr, list((tmp_path / "jobs").iterdir())) == (0, "", [])


def test_a_failure_before_any_group_is_one_verdict(run):
    _, [event] = run("import no_such_module")
    assert (event["cause"], event["points_to"], event["job"]) == ("raised", "setup", "")
    assert "No module named 'no_such_module'" in event["message"]


FAILS_LAST = f"""
if rank == 1:
    raise RuntimeError("{ECC_ERROR}")
"""


@pytest.mark.parametrize("rest", ["", "time.sleep(600)"])
def test_a_failure_that_nobody_waits_for_is_one_verdict(run, rest):
    _, [event] = run("start()" + FAILS_LAST + rest, _VERDICT_TIMEOUT=0.5)
    assert facts(event) == ("verdict", "raised", [1], "hardware")


HANGS = """
if rank == 0:
    threading.Timer(3, os.kill, (os.getppid(), signal.SIGTERM)).start()
    dist.barrier()
time.sleep(600)
"""


def test_a_signal_that_finds_the_job_hung_is_one_verdict(run):
    result, [event] = run("start()" + HANGS, *FORKED)
    assert (result.returncode, facts(event)) == (128 + signal.SIGTERM, ("verdict", "absent", [1], None))


GETS_OVER_A_MISMATCH = """
start()
group = dist.new_group()
try:
    dist.all_reduce(torch.ones(rank + 1), group=group)
except hangless.CollectiveError:
    dist.barrier()
"""
SHRINKS = """
start()
if rank == 2:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    dist.barrier()
except hangless.CollectiveError:
    hangless.shrink()
"""


def test_a_failure_after_a_verdict_that_the_job_got_over_is_a_verdict_too(run):
    result, events = run(GETS_OVER_A_MISMATCH + FAILS_LAST)
    assert [each["cause"] for each in events] == ["mismatch", "raised"]
    assert facts(events[1]) == ("verdict", "raised", [1], "hardware")
    assert "rank 1 exited with status 1; it had got over an earlier verdict" in result.stderr


def test_a_job_that_cleans_up_after_a_verdict_and_gives_up_has_only_that(run):
    result, [event] = run(GETS_OVER_A_MISMATCH + "sys.exit(1)")
    assert result.stderr.rstrip().endswith(event["message"])


@pytest.mark.parametrize(
    ("before", "words", "ranks", "first"),
    [(GETS_OVER_A_MISMATCH, (), 2, "mismatch"), (SHRINKS, ("--keep-survivors",), 3, "died")],
    ids=["caught", "shrunk"],
)
def test_a_hang_after_a_verdict_that_the_job_got_over_is_a_verdict_too(run, before, words, ranks, first):
    _, events = run(before + HANGS, *words, *FORKED, ranks=ranks)
    assert [each["cause"] for each in events if each["kind"] == "verdict"] == [first, "absent"]


def test_a_monitor_that_outlasts_the_launcher_does_not_publish_its_verdict_again(tmp_path):
    (tmp_path / "jobs" / "job").mkdir(parents=True)
    (tmp_path / "run").mkdir()
    ledgers = str(tmp_path / "jobs" / "job")
    assert EventClaims(RunFolder(tmp_path / "run"), "job", ledgers).claim_for_launcher(())
    verdict = Verdict(Cause.DIED, (1,), "rank 1 died")
    assert not EventClaims(RunFolder(tmp_path / "run"), "job", None).claim_for_monitor(verdict)
    assert not EventClaims(None, "job", ledgers).claim_for_monitor(verdict)


def test_a_signal_to_all_ranks_of_a_healthy_job_is_no_event(run):
    result, events = run("start()\nos.kill(os.getpid(), signal.SIGTERM)")
    assert (result.returncode, events) == (1, [])


def test_a_signal_to_a_healthy_job_is_no_event(run):
    script = "start()\nrank or os.kill(os.getppid(), signal.SIGTERM)\nwhile True: dist.barrier()"
    result, events = run(script, *FORKED)
    assert (result.returncode, events) == (128 + signal.SIGTERM, [])


def test_a_bad_command_is_refused_before_any_rank_starts(tmp_path):
    result = hangless_run(tmp_path, "--on-verdict=notify 'open", "train.py")
    assert result.returncode == 2
    assert "on_verdict must be a program and its arguments, with every quote closed" in result.stderr


def test_each_fault_of_a_job_that_recovers_has_a_verdict_a_restart_and_a_recovery(tmp_path):
    faults = [["kill", 1, "after forward", 2], ["raise", 0, "after forward", 5]]
    hook = Hook(tmp_path)
    check_same_bits(tmp_path, f"--on-verdict={hook}", faults=faults, has_loader=False)
    events = events_in(tmp_path / "jobs")
    kinds = ("verdict", "restart", "recovery")
    assert list(map(facts, events)) == [
        *((kind, "died", [1], None) for kind in kinds),
        *((kind, "raised", [0], "code") for kind in kinds),
    ]
    assert hook.runs == events[::3]
    assert "going on from step" in events[1]["summary"]
    assert events[2]["summary"].startswith("recovered from the fault in step 2: rank 1 on ")
