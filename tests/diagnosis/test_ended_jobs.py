"""Jobs whose processes are all gone, with and without the deaths on record."""

import pytest
from snapshot_builder import NOW, Scene, says

from hangless.diagnosis._post_mortem import post_mortem
from hangless.record._snapshot import Death, Departure, Failure, Kind, Signal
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
