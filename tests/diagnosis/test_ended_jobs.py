"""Jobs whose processes are all gone, with and without the deaths on record."""

import pytest
from snapshot_builder import NOW, Scene, says

from hangless.cli.explain._ours import _diagnose_ledgers
from hangless.diagnosis._post_mortem import post_mortem
from hangless.record._snapshot import Abort, Death, Departure, Failure, Frame, Kind, Signal, State
from hangless.record._verdict import Cause, Verdict

ERROR = Failure("ValueError", "bad batch")
TERM = Death(NOW, "SIGTERM")
KILL = Death(NOW, "SIGKILL")


def outcome(scene):
    verdict = post_mortem(scene.job())
    return verdict and (verdict.cause, verdict.culprits)


def test_the_earliest_verdict_stands():
    scene = Scene(2).group("b", [0, 1], verdict=Verdict(Cause.ABSENT, (1,), "first"), failed_at=80.0)
    scene.view(0, verdict=Verdict(Cause.DIED, (0,), "second"), failed_at=90.0)
    assert outcome(scene) == (Cause.ABSENT, (1,))


@pytest.mark.parametrize("death", [None, TERM, KILL])
def test_a_job_that_was_killed_as_a_whole(death):
    def ended(scene):
        return scene.set(range(3), death=death)

    assert outcome(ended(Scene(3))) is None
    assert outcome(ended(Scene(3).call([0, 1], waited=0.2))) is None
    assert outcome(ended(Scene(3).call([0, 1], waited=0.01).call(2, waited=0.0, count=3))) == (
        Cause.MISMATCH,
        (2,),
    )
    assert outcome(ended(Scene(3).call([0, 1]).call(2, Kind.RECV, peer=0))) == (Cause.DEADLOCK, (2,))
    assert outcome(ended(Scene(3).call([0, 1]).set(2, heartbeat_at=91.0))) == (Cause.FROZEN, (2,))
    scene = ended(Scene(3).call([0, 1]))
    assert outcome(scene) == (Cause.ABSENT, (2,))
    says(post_mortem(scene.job()), "had waited 10 s", "no timeout had passed")


@pytest.mark.parametrize(
    ("first", "others", "cause"),
    [
        ({"death": Death(99.0, "SIGKILL")}, TERM, Cause.DIED),
        ({"death": Death(99.999, "SIGKILL")}, TERM, Cause.DIED),
        ({"death": Death(99.0, "SIGSEGV")}, KILL, Cause.DIED),
        (
            {"death": Death(99.0, status=1), "left": Departure(98.0, "exited", failure=ERROR)},
            TERM,
            Cause.RAISED,
        ),
        ({"left": Departure(98.0, "exited", failure=ERROR)}, None, Cause.RAISED),
    ],
)
def test_a_first_failure_and_then_the_launcher(first, others, cause):
    assert outcome(Scene(3).set(1, **first).set([0, 2], death=others)) == (cause, (1,))


def test_a_kill_that_others_waited_on():
    scene = Scene(2).set(1, death=Death(95.0, "SIGKILL")).set(0, death=KILL)
    assert outcome(scene) is None
    assert outcome(scene.call(0)) == (Cause.DIED, (1,))


def test_ranks_that_merely_exit():
    scene = Scene(3).set(range(3), left=Departure(99.0, "exited"), death=Death(NOW, status=0))
    assert outcome(scene.set(1, death=Death(99.5, status=2))) is None
    assert outcome(scene.view(1, left=Departure(90.0, "destroyed the group", failure=ERROR))) is None
    assert outcome(scene.set(0, left=None, death=TERM)) == (Cause.RAISED, (1,))


def test_a_signal_that_one_rank_handled():
    scene = Scene(2).call(0, waited=0.1).set(0, death=TERM).set(1, signal=Signal("SIGTERM", 99.99))
    assert outcome(scene.set(1, left=Departure(NOW, "exited"), death=Death(NOW, status=143))) is None


def interrupted(scene, waiting, waited):
    """Ctrl-C reaches all ranks at 100, while these wait. The others are in `load_batch`."""
    blameless = Verdict(Cause.ABORTED, (), "the whole job was told to stop")
    scene.call(waiting, waited=waited, state=State.FAILED, finished_at=NOW, waiters=0)
    scene.view(waiting, abort=Abort(NOW, interrupted=True), verdict=blameless, failed_at=NOW + 0.01)
    ctrl_c = Failure("KeyboardInterrupt", "", (Frame("/home/me/data.py", 9, "load_batch"),))
    left = Departure(NOW + 0.02, "exited", failure=ctrl_c)
    everyone = range(scene.size)
    return scene.view(everyone, left=left).set(everyone, left=left, signal=Signal("SIGINT", NOW))


def test_ctrl_c_is_undone_to_find_the_wait_that_it_ended():
    scene = interrupted(Scene(3), [0, 1], waited=2.0)
    assert outcome(scene) == (Cause.ABSENT, (2,))
    says(post_mortem(scene.job()), "data.py:9 in load_batch", "had waited 2 s")
    assert outcome(
        scene.set(2, heartbeat_at=91.0, signal=None, left=None, stopped=True).view(2, left=None)
    ) == (
        Cause.FROZEN,
        (2,),
    )
    assert outcome(interrupted(Scene(3), [0, 1], waited=1.9)) is None


def test_ctrl_c_shows_a_cycle_that_was_not_proved():
    scene = interrupted(Scene(2).group("b", [0, 1]), [0], waited=5.0)
    scene.call(1, group="b", waited=5.0, state=State.FAILED, finished_at=NOW, waiters=0)
    assert outcome(scene.view(1, "b", abort=Abort(NOW, interrupted=True))) == (Cause.DEADLOCK, ())


def test_a_wait_that_began_with_the_signal_or_that_nobody_felt_blames_nobody():
    saving = Scene(2).call(0, waited=10.0).set([0, 1], signal=Signal("SIGTERM", 90.5), death=KILL)
    assert outcome(saving) is None
    assert outcome(Scene(2).call(0, waiters=0).set([0, 1], death=TERM)) is None


@pytest.mark.parametrize(
    ("last_call_at", "end", "is_healthy"),
    [(99.0, {}, True), (50.0, {"left": Departure(NOW, "exited")}, True), (50.0, {}, False)],
)
def test_only_a_job_that_moved_or_finished_is_called_healthy(last_call_at, end, is_healthy):
    job = Scene(2).done([0, 1], at=last_call_at).set([0, 1], **end).job()
    verdict, message = _diagnose_ledgers(job, running=False)
    assert (verdict, "healthy" in message) == (None, is_healthy)
