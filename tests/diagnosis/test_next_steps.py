"""Every message of the diagnosis ends with a next step, whatever its cause."""

import math

import pytest
from next_steps import assert_ends_with_next_step
from snapshot_builder import MAIN, NOW, SAVE, Scene, says

from hangless.diagnosis._abandoned import abandoned
from hangless.diagnosis._notices import failure_notices, silence_notice
from hangless.diagnosis._post_mortem import post_mortem
from hangless.record._snapshot import Abort, Death, Departure, Failure, Frame, Kind, Thread
from hangless.record._verdict import Cause

ERROR = Failure("KeyError", "'shard'", (Frame("/home/me/data.py", 31, "load"),))
CLEANING_UP = Thread("MainThread", MAIN.frames, handling=ERROR)


def late(waited=60.0, **world):
    return Scene(3, **world).call([0, 1], waited=waited)


def left(**fields):
    return late(10.0).set(2, left=Departure(95.0, "exited", **fields))


def creating(waited=60.0, **fields):
    scene = Scene(3).group("new", range(3), on=[0, 1], issued=-1, **fields)
    return scene.call([0, 1], Kind.CREATE, "new", waited)


def never_started():
    scene = creating()
    del scene.ranks[2]
    return scene


def crossed(size):
    return Scene(size).call(range(1, size)).call(0, Kind.RECV, peer=1, site=SAVE)


def on_streams():
    twin = "world/cuda"
    scene = Scene(2).group(twin, range(2))
    return scene.done(0, group=twin, on_stream=True, tag=1).done(
        1, group=twin, on_stream=True, tag=2, count=8
    )


SCENES = {
    Cause.DIED: {
        "killed": lambda: late(10.0).set(2, death=Death(95.0, "SIGKILL")),
        "crashed": lambda: late(10.0).set(2, death=Death(95.0, "SIGSEGV")),
        "terminated": lambda: late(10.0).set(2, death=Death(95.0, "SIGTERM")),
        "status": lambda: late(10.0).set(2, death=Death(95.0, status=42)),
        "unknown": lambda: late(10.0).set(2, death=Death(95.0)),
    },
    Cause.EXITED: {"finished": left, "status": lambda: left(status=42)},
    Cause.RAISED: {"plain": lambda: left(failure=ERROR)},
    Cause.MISMATCH: {
        "kinds": lambda: late(10.0).call(2, Kind.BARRIER),
        "kinds on two ranks": lambda: Scene(2).call(0).call(1, Kind.BARRIER),
        "sizes": lambda: late(10.0).call(2, count=8),
        "sizes on two ranks": lambda: Scene(2).call(0).call(1, count=8),
        "lines": lambda: (
            Scene(2).call(0, sites_differ=True, mismatch=True).call(1, site=SAVE, sites_differ=True)
        ),
        "message": lambda: Scene(2).call(0, Kind.RECV, peer=1, offered=9999, mismatch=True),
        "members": lambda: Scene(3).group("a", [0, 1], name="1").group("b", [1, 2], on=[2], name="1"),
        "streams": on_streams,
    },
    Cause.DEADLOCK: {
        "proven": lambda: crossed(3).threads(range(3)),
        "proven on two ranks": lambda: crossed(2).threads(range(2)),
        "possible": lambda: crossed(3),
        "timed out": lambda: Scene(2).call(0, waited=60.0).call(1, Kind.RECV, peer=0, waited=60.0),
    },
    Cause.ABSENT: {
        "asleep": lambda: late().threads(2, moving=False),
        "slow": lambda: late(31.0, warn_after=30.0),
        "creating": creating,
        "slow to create": lambda: creating(31.0, warn_after=30.0),
        "never started": never_started,
    },
    Cause.FROZEN: {
        "stopped": lambda: late().set(2, stopped=True),
        "GIL": lambda: late().set(2, gil_held=True),
        "slow": lambda: late(31.0, warn_after=30.0).set(2, stopped=True),
    },
    Cause.ABORTED: {
        "abort": lambda: late(10.0).view(2, abort=Abort(95.0, "loss is NaN")),
        "Ctrl-C": lambda: late(10.0).view(2, abort=Abort(95.0, "KeyboardInterrupt", interrupted=True)),
        "whole job": lambda: late(10.0).view(range(3), abort=Abort(95.0, interrupted=True)),
    },
    Cause.UNREACHABLE: {"lost": lambda: late(20.0).silent(2)},
    Cause.TRANSPORT: {
        "nothing moves": lambda: late().call(2, waited=60.0),
        "broken": lambda: late(10.0).call(2, error="connection reset", error_at=90.0),
        "firewall": lambda: late().firewalled(2),
    },
}
CASES = [(cause, name) for cause in Cause for name in SCENES[cause]]


@pytest.mark.parametrize(("cause", "name"), CASES)
def test_a_verdict_or_warning_and_its_notices(cause, name):
    scene = SCENES[cause][name]()
    [finding] = scene.findings()
    assert finding.verdict.cause is cause
    assert_ends_with_next_step(finding.verdict.message)
    for notice in failure_notices(scene.job(), finding, {0: 480.0, 1: math.inf}):
        assert_ends_with_next_step(notice)
        assert "signal" not in notice
    if verdict := post_mortem(scene.job()):
        assert_ends_with_next_step(verdict.message)


@pytest.mark.parametrize(
    ("cause", "name"), [case for case in CASES if case[1] not in ("whole job", "members")]
)
def test_an_exception_in_flight_is_shown_whatever_the_cause(cause, name):
    [finding] = SCENES[cause][name]().threads(0, main=CLEANING_UP).findings()
    if 0 in finding.waiting:
        says(finding, "On rank 0, except, finally", "data.py:31 in load", "KeyError: 'shard'")
        assert_ends_with_next_step(finding.verdict.message)
    else:
        assert name == "streams"  # Its calls have finished.


def test_an_exception_is_added_only_while_it_is_in_flight_and_the_verdict_is_new():
    stale = late().threads(0, main=CLEANING_UP, taken_at=10.0)
    assert "KeyError" not in stale.failure(Cause.ABSENT, [2]).verdict.message
    verdict = late().failure(Cause.ABSENT, [2]).verdict
    passed_on = late().view(1, verdict=verdict, failed_at=NOW).threads(0, main=CLEANING_UP)
    assert passed_on.failure(Cause.ABSENT, [2]).verdict == verdict


def test_a_rank_that_is_missing_from_a_new_group():
    assert creating().findings()[0].verdict.message.startswith('rank 2 did not join group "new"\n')
    says(creating(31.0, warn_after=30.0).findings()[0], 'rank 2 has not yet joined group "new"')


def test_a_verdict_waits_a_little_for_an_exit_status():
    scene = late(10.0).set(2, left=Departure(NOW - 1, "exited", status_follows=True))
    assert scene.findings() == []
    assert "status" not in scene.failure(Cause.EXITED, [2], now=NOW + 4).verdict.message
    says(scene.set(2, death=Death(NOW, status=42)).failure(Cause.EXITED, [2]), "rank 2 exited with status 42")


def test_the_other_notices():
    rank = late().ranks[0]
    verdict = abandoned(0, rank.groups[0], Departure(NOW, "exited"))
    assert_ends_with_next_step(verdict.message)
    assert_ends_with_next_step(silence_notice(rank, 481.0, 480.0, None))
    assert_ends_with_next_step(silence_notice(rank, 481.0, 480.0, verdict))


@pytest.mark.parametrize(
    "text", ["No rank is at fault.", "Check it.\n  All agreed.", "Check it.\n\n  ranks 0-1  in barrier"]
)
def test_the_check_refuses_what_is_no_next_step(text):
    with pytest.raises(AssertionError):
        assert_ends_with_next_step(text)
