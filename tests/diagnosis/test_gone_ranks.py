"""Ranks that died, exited, raised or aborted, and the victims who must not be blamed."""

import pytest
from snapshot_builder import NOW, SAVE, STEP, Scene, says

from hangless.diagnosis._abandoned import abandoned
from hangless.record._snapshot import Abort, Death, Departure, Failure, Frame, Kind, Signal, State
from hangless.record._verdict import Cause, Verdict, headline

KILLED = Death(95.0, "SIGKILL")
ERROR = Failure("ValueError", "bad batch", (Frame("/home/me/train.py", 40, "load"),))
EARLIER = Verdict(Cause.DIED, (2,), "rank 2 died")


def test_death_names_the_process_and_its_last_call():
    scene = Scene(3).done(range(3)).set(2, death=KILLED).call([0, 1])
    finding = scene.failure(Cause.DIED, [2])
    says(finding, "rank 2 died of SIGKILL", "pid 4102 on node7", "operation 1) at train.py:88", "ranks 0-1")
    assert (finding.waiting, finding.inspect) == ((0, 1), ())


@pytest.mark.parametrize(
    ("end", "cause", "phrase"),
    [
        ({"death": Death(95.0, status=0)}, Cause.EXITED, "after 1 operation"),
        ({"death": Death(95.0, status=3)}, Cause.DIED, "status 3"),
        ({"death": Death(95.0)}, Cause.DIED, "rank 1 died"),
        ({"left": Departure(94.0, "exited"), "death": KILLED}, Cause.EXITED, "rank 1 exited"),
        ({"left": Departure(94.0, "exited", failure=ERROR)}, Cause.RAISED, "train.py:40 in load"),
    ],
)
def test_the_cause_follows_the_way_it_went(end, cause, phrase):
    says(Scene(2).done(range(2)).set(1, **end).call(0).failure(cause, [1]), phrase)


def test_an_exception_behind_a_destroyed_group_is_raised():
    scene = Scene(2).call(0).view(1, left=Departure(94.0, "destroyed the group", SAVE))
    says(scene.failure(Cause.EXITED, [1]), "destroyed the group at checkpoint.py:17")
    scene.set(1, left=Departure(94.1, "exited", failure=ERROR))
    says(scene.failure(Cause.RAISED, [1]), "ValueError: bad batch")


def test_a_rank_that_finished_first_or_is_not_needed_is_no_fault():
    assert Scene(2).done(1).set(1, death=Death(95.0, status=0)).call(0, waited=0.01).findings() == []
    assert Scene(3).group("pair", [0, 1]).set(2, death=KILLED).call(0, group="pair").findings() == []


def test_a_rank_that_died_before_creating_the_group():
    scene = Scene(2).group("new", [0, 1], on=[0], issued=-1, completed=-1).call(0, Kind.CREATE, "new")
    scene.set(1, death=KILLED, has_ledger=False, groups=()).failure(Cause.DIED, [1], ["new"])


def test_a_receive_is_doomed_only_by_a_look_after_the_death():
    assert Scene(2).set(1, death=KILLED).call(0, Kind.RECV, peer=1, blocked_at=94.0).findings() == []
    assert Scene(2).set(1, death=KILLED).call(0, Kind.RECV, peer=1, waiters=0).findings() == []
    Scene(2).set(1, death=KILLED).call(0, Kind.RECV, peer=1, waiters=0, polled=True).failure(Cause.DIED, [1])


def test_a_receive_from_anyone_is_doomed_by_the_last_sender():
    scene = Scene(3).call(0, Kind.RECV).set(1, left=Departure(91.0, "exited"))
    assert scene.findings() == []
    scene.set(2, death=KILLED).failure(Cause.DIED, [2])
    scene.set(2, death=Death(95.0, status=0)).failure(Cause.EXITED, [1, 2])


def test_a_stuck_receive_from_anyone_is_put_down_to_a_failed_sender():
    Scene(3).call(0, Kind.RECV, waited=60.0).set(2, death=KILLED).failure(Cause.DIED, [2])
    scene = Scene(3).call(0, Kind.RECV).call(1, Kind.RECV, peer=0).threads([0, 1])
    scene.set(2, death=KILLED).failure(Cause.DIED, [2])
    says(scene.set(2, death=Death(95.0, status=0)).failure(Cause.DEADLOCK, []), "Rank 2 had already left")


def test_a_chain_is_told_only_through_a_blocked_rank():
    def chain(**fields):
        scene = Scene(3).group("a", [0, 1]).group("b", [1, 2]).set(2, death=KILLED)
        return scene.call(0, group="a").call(1, group="b", **fields)

    chain().failure(Cause.DIED, [2], ["a", "b"])
    chain(waiters=0).failure(Cause.DIED, [2], ["b"])


def test_the_first_cause_wins_and_simultaneous_deaths_are_one():
    scene = Scene(4).call(0).set(3, death=KILLED).set(1, death=Death(96.0, "SIGSEGV"))
    scene.failure(Cause.DIED, [3])
    scene.set(2, death=Death(95.01, "SIGKILL")).failure(Cause.DIED, [2, 3])


def test_a_victim_passes_on_its_verdict_until_it_gets_over_it():
    scene = Scene(3).group("a", [0, 1]).group("b", [1, 2], verdict=EARLIER, failed_at=80.0)
    scene.call(0, group="a", waited=61.0)
    assert scene.failure(Cause.DIED, [2], ["a"]).verdict == EARLIER
    assert scene.set(1, death=KILLED).failure(Cause.DIED, [2], ["a"]).verdict == EARLIER
    scene.done(1, at=85.0).failure(Cause.DIED, [1], ["a"])
    scene.call(1, group="b", state=State.FAILED).failure(Cause.DIED, [2], ["a"])


def test_a_rank_that_leaves_with_a_collective_error_is_a_victim():
    failure = Failure("CollectiveError", "", verdict=EARLIER)
    scene = (
        Scene(3).group("a", [0, 1]).call(0, group="a").set(1, left=Departure(95.0, "exited", None, failure))
    )
    assert scene.failure(Cause.DIED, [2], ["a"]).verdict == EARLIER


@pytest.mark.parametrize("first", [{"death": KILLED}, {"death": Death(95.11, "SIGSEGV")}])
def test_a_rank_that_the_launcher_killed_is_a_victim(first):
    scene = Scene(3).group("a", [0, 1]).call(0, group="a").set(2, **first)
    scene.set(1, death=Death(95.1, "SIGTERM")).failure(Cause.DIED, [2], ["a"])


def test_a_verdict_spreads_once():
    scene = Scene(3).view(0, verdict=EARLIER, failed_at=95.0).set(2, death=KILLED)
    assert scene.failure(Cause.DIED, [2]).verdict == EARLIER
    assert scene.view(1, verdict=EARLIER, failed_at=96.0).findings() == []


def test_what_a_leaving_rank_told_itself_does_not_spread():
    scene = Scene(2).call(0).call(1, state=State.FAILED)
    left = Departure(95.0, "destroyed the group", SAVE)
    own = abandoned(1, scene.ranks[1].groups[0], left)
    assert (own.cause, own.culprits) == (Cause.ABORTED, (1,))
    says(own, "rank 1 destroyed the group", "checkpoint.py:17")
    scene.view(1, left=left, verdict=own, failed_at=95.0).failure(Cause.EXITED, [1])


def test_a_signal_to_one_rank_is_blamed_after_a_moment():
    scene = Scene(3).call([0, 1]).set(2, death=Death(NOW - 0.01, "SIGTERM"))
    assert scene.findings() == []
    assert not scene.failure(Cause.DIED, [2], now=NOW + 0.05).blameless


def test_a_signal_to_the_whole_job_blames_nobody():
    scene = Scene(3).call([0, 1]).set(2, death=Death(99.0, "SIGTERM")).set(1, signal=Signal("SIGTERM", 99.3))
    assert scene.view(0, abort=Abort(99.02, interrupted=True)).failure(Cause.ABORTED, []).blameless


def test_a_handler_that_raises_in_a_wait_long_after_the_whole_jobs_signal_blames_nobody():
    abort = Abort(99.0, "SystemExit", interrupted=True)
    scene = Scene(2).set([0, 1], signal=Signal("SIGTERM", 90.0)).view(0, abort=abort)
    assert scene.failure(Cause.ABORTED, []).blameless
    assert not scene.done([0, 1], at=95.0).failure(Cause.ABORTED, [0]).blameless  # It got over that signal.


def test_ctrl_c_in_one_wait_aborts_its_group_and_later_the_others():
    scene = Scene(3).group("a", [0, 1]).view(1, "a", abort=Abort(NOW - 0.01, "", STEP, interrupted=True))
    assert scene.findings() == []
    says(scene.failure(Cause.ABORTED, [1], ["a"], now=NOW + 0.05), "interrupted", "train.py:88")
    scene.call(2).set(1, left=Departure(NOW, "exited", failure=Failure("KeyboardInterrupt", "")))
    assert {(f.verdict.cause, f.verdict.culprits) for f in scene.findings(NOW + 0.05)} == {
        (Cause.ABORTED, (1,))
    }


def test_abort_needs_no_waiter_and_names_the_first_caller():
    scene = Scene(3).view(2, abort=Abort(95.0, "loss is NaN", SAVE)).view(0, abort=Abort(96.0))
    says(scene.failure(Cause.ABORTED, [2]), "loss is NaN", "checkpoint.py:17")


def test_text_from_the_job_is_bounded_and_harmless():
    frames = tuple(Frame("\N{SNOWMAN}" * 5000, line, "f\x1b[2J") for line in range(5000))
    failure = Failure("E\r", "\x1b[31mred\udc80\n" + ("\U0001f600" * 9999 + "\n") * 999, frames)
    scene = Scene(2).call(0).set(1, left=Departure(95.0, "exited", failure=failure))
    verdict = scene.failure(Cause.RAISED, [1]).verdict
    assert len(verdict.message.encode()) < 32_000
    assert verdict.message.count("\n") < 30
    assert verdict.message.replace("\n", "").isprintable()
    assert headline(verdict).endswith('(group "world", operation 1)')
