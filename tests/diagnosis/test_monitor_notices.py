"""The heartbeat monitor's three reasons, and the line that ends a stall."""

import math

from snapshot_builder import MAIN, Scene

from hangless.diagnosis._notices import failure_notices, recovery_notice, silence_notice
from hangless.record._snapshot import Death, Kind, Thread
from hangless.record._verdict import Cause, Verdict


def test_the_culprit_failed_and_the_others_are_affected():
    scene = Scene(5).group("dp", range(4)).done(range(4), group="dp").call([0, 1, 3], group="dp", waited=60.0)
    finding = scene.failure(Cause.ABSENT, [2], ["dp"])
    own, others, spared = failure_notices(scene.job(), finding, {0: 480.0, 1: 480.0, 2: 480.0, 3: math.inf})
    assert own.startswith("rank 2: the failure is here (absent)")
    assert others.startswith("ranks 0-1: affected by the failure on rank 2")
    assert "signal" not in others
    assert "2 (all_reduce); last completed: 1" in others
    assert "silent for 480 s" in others
    assert "will not be ended" in spared
    assert all("HANGLESS_HEARTBEAT_TIMEOUT" in notice for notice in (own, others, spared))


def test_a_dead_rank_gets_no_notice():
    scene = Scene(2).call(0, Kind.RECV, peer=1).set(1, death=Death(95.0))
    (notice,) = failure_notices(scene.job(), scene.failure(Cause.DIED, [1]), {0: 480.0})
    assert "the failure on rank 1" in notice
    assert "recv float32[1024] from 1" in notice


def test_without_a_culprit_the_waiting_ranks_failed():
    scene = Scene(3).call(0, Kind.SEND, peer=1).call(1, Kind.SEND, peer=0).threads([0, 1])
    notices = failure_notices(scene.job(), scene.failure(Cause.DEADLOCK, []), {})
    assert ["the failure is here" in notice for notice in notices] == [True, True, False]


def test_silence_says_why_and_what_happens_next():
    holder = Thread("MainThread", MAIN.frames, holds_gil=True)
    scene = Scene(3).set(0, stopped=True).set(1, gil_held=True).threads(1, main=holder)
    stopped, held, neither = (silence_notice(rank, 481.0, 480.0, None) for rank in scene.ranks.values())
    assert "is stopped" in stopped
    assert "GIL is held by thread MainThread, at train.py:88" in held
    assert "GIL is not held" in neither
    assert "will not be ended" in neither
    assert "is being ended" in silence_notice(scene.ranks[1], 481.0, 480.0, Verdict(Cause.FROZEN, (1,), "x"))


def test_recovery_is_one_line():
    finding = Scene(2, warn_after=5.0).call(0).warning(Cause.ABSENT, [1])
    [line] = recovery_notice(finding, 12.34, 24.68).splitlines()
    assert line.startswith("recovered: the wait for rank 1 ended after 12.3 s.")
    assert "only if it lasts 24.7 s" in line
