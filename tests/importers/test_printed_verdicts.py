"""Logs of jobs that used hangless, and so hold its own verdict. They are shaped like Slurm's output files."""

import sys
from pathlib import Path

import pytest
from explaining import explain, refusal, verdict

from hangless.diagnosis._post_mortem import post_mortem
from hangless.record._snapshot import Abort, Death, Departure, Failure, Kind
from hangless.record._verdict import REPORT_LINE

sys.path.append(str(Path(__file__).parent.parent / "diagnosis"))
from snapshot_builder import Scene

KILLED = "srun: error: b7: task 1: Killed\n"
LAUNCHERS_FAILED = "".join(f"srun: error: b{task}: task {task}: Exited with exit code 1\n" for task in (0, 1))


def printed(message, by="hangless monitor"):
    return f"{by}: {message}{REPORT_LINE}/jobs/report.json   (on b6; hangless explain shows it in full)\n"


def ended_by_slurm(minute, reason):
    when = f"2026-03-04T02:{minute:02}:00"
    return f"slurmstepd-b6: error: *** JOB 5 ON b6 CANCELLED AT {when} DUE TO {reason} ***\n"


def waiting_for_3():
    return Scene(4).call([0, 1, 2], waited=70.0)


def leaves_with(failure):
    return waiting_for_3().set(3, left=Departure(50.0, "exited", failure=failure))


SCENES = {
    "died": waiting_for_3().set(3, death=Death(50.0, "SIGKILL")),
    "raised": leaves_with(Failure("KeyError", "'label'")),
    "raised on a GPU": leaves_with(Failure("RuntimeError", "CUDA error: device-side assert triggered")),
    "exited": waiting_for_3().set(
        3, left=Departure(50.0, "destroyed the group"), death=Death(51.0, status=0)
    ),
    "aborted": waiting_for_3().view(3, abort=Abort(50.0, "a bad loss")),
    "absent": Scene(6).call([0, 3], waited=70.0),
    "frozen": waiting_for_3().set(3, stopped=True),
    "mismatch": Scene(3).call([0, 1]).call(2, Kind.BARRIER),
    "mismatch without a minority": Scene(2).call(0).call(1, Kind.BARRIER),
    "deadlock": Scene(3).call([0, 1], waited=70.0).call(2, Kind.RECV, peer=0, waited=70.0),
    "unreachable": waiting_for_3().silent(3),
    "transport": Scene(2).call([0, 1], waited=70.0),
}


@pytest.mark.parametrize("name", SCENES)
@pytest.mark.parametrize("label", ["", "12: "])
def test_each_cause_is_read_back_from_its_wording(name, label):
    own = post_mortem(SCENES[name].job())
    assert own.cause == name.split()[0]
    log = "".join(label + line for line in printed(own.message).splitlines(keepends=True))
    assert verdict("-", input=log + LAUNCHERS_FAILED) == (own.cause, list(own.culprits), "likely")


def test_a_verdict_that_follows_the_time_limit_goes_before_it():
    log = ended_by_slurm(0, "TIME LIMIT") + printed("rank 2 did not come to all_reduce", by="hangless")
    found = explain("-", input=log)
    assert (found["cause"], found["culprits"], found["points_to"]) == ("absent", [2], None)
    assert "Slurm ended the job at its time limit" in found["message"]
    assert [quote["line"] for quote in found["evidence"]] == [2]


def test_slurm_can_tell_why_the_culprit_was_killed():
    log = printed("rank 1 died of SIGKILL") + "srun: error: b7: task 1: Out Of Memory\n"
    found = explain("-", input=log)
    assert (found["cause"], found["culprits"], found["points_to"]) == ("died", [1], "setup")


def test_a_lost_node_points_to_the_hardware_only_if_slurm_says_so():
    log = printed("ranks 8-9 on b7 cannot be reached")
    assert explain("-", input=log)["points_to"] is None
    found = explain("-", input=log + "srun: error: Node failure on b7\n")
    assert (found["culprits"], found["points_to"], found["hosts"]) == ([8, 9], "hardware", ["b7"])


@pytest.mark.parametrize(
    "message",
    [
        'rank 0 did not come to barrier\n\n  It is waiting in side group "a", so the fault may lie there.',
        'rank 0 did not come to barrier (side group "weights", operation 4)',
    ],
)
def test_a_rank_that_may_be_a_victim_or_another_jobs_is_not_named(message):
    assert verdict("-", input=printed(message))[:2] == ("absent", [])


def test_a_warning_is_no_verdict(tmp_path):
    warning = "hangless: rank 2 reached all_reduce from a different line\n\n  Look at both.\n"
    (tmp_path / "log").write_text(warning)
    refusal(tmp_path / "log")
    assert verdict("-", input=printed("rank 1 died") + warning + printed("rank 1 died"))[:2] == ("died", [1])


def test_a_range_of_any_size_is_refused():
    assert verdict("-", input=printed("ranks 0-999999 died") + KILLED)[1] == []


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (ended_by_slurm(5, "TIME LIMIT"), ("aborted", [])),
        (ended_by_slurm(5, "TIME LIMIT") + printed("rank 3 is stopped"), ("frozen", [3])),
        (printed("rank 1 died") + KILLED, ("died", [1])),
    ],
    ids=["healthy", "hung", "failed"],
)
def test_the_verdict_on_a_run_before_a_requeue_is_not_that_of_the_job(rest, expected):
    earlier = ended_by_slurm(0, "JOB REQUEUE") + printed("rank 2 did not come to all_reduce")
    assert verdict("-", input=earlier + rest)[:2] == expected


def test_a_verdict_before_a_restart_is_not_that_of_the_last_attempt():
    log = printed("rank 1 died", by="hangless") + "hangless: starting the ranks again\n"
    assert verdict("-", input=log + ended_by_slurm(0, "TIME LIMIT"))[:2] == ("aborted", [])
