"""Deadlocks: what proves one, what only suggests one, and what is none."""

import pytest
from snapshot_builder import NOW, SAVE, Scene, says

from hangless.diagnosis._diagnose import diagnose
from hangless.record._snapshot import (
    Departure,
    Frame,
    Grace,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Thread,
)
from hangless.record._verdict import Cause

OTHER = Thread("uploader", (Frame("/home/me/upload.py", 9, "run"),))


def crossed(waited=10.0, **fields):
    """Two ranks that each send first."""
    return (
        Scene(2).call(0, Kind.SEND, waited=waited, peer=1).call(1, Kind.SEND, waited=waited, peer=0, **fields)
    )


def test_a_cycle_asks_for_stacks_and_is_proven_by_them():
    assert crossed(waited=0.1).findings() == []
    scene = crossed(waited=0.4)
    finding = scene.warning(Cause.DEADLOCK, [])
    assert (finding.inspect, finding.stall) == ((0, 1), True)
    scene.threads([0, 1])
    says(scene.failure(Cause.DEADLOCK, []), "ranks 0-1 wait for each other", "send float32[1024] to 1")


def test_what_could_still_break_a_cycle():
    def doubt(scene):
        return scene.warning(Cause.DEADLOCK, [])

    says(doubt(crossed().threads(0).threads(1, OTHER)), "On rank 1, thread uploader (upload.py:9 in run)")
    says(doubt(crossed(waiters=0, timed_waiters=1).threads([0, 1])), "timeout of its own")
    says(doubt(crossed().threads(0).threads(1, complete=False)), "could not be listed")
    doubt(crossed().threads(0).threads(1, taken_at=80.0))


def test_a_future_keeps_a_cycle_open_only_if_it_can_complete():
    def scene(peer):
        scene = Scene(3).call(0, Kind.SEND, peer=1).call(1, Kind.SEND, peer=0).threads([0, 1])
        return scene.call(1, Kind.RECV, peer=peer, tag=3, waiters=0, has_future=True)

    says(scene(2).warning(Cause.DEADLOCK, []), "callback")
    scene(0).failure(Cause.DEADLOCK, [])


def test_an_unproven_cycle_is_raised_at_its_limit():
    crossed(waited=60.0).failure(Cause.DEADLOCK, [])
    crossed(waited=60.0).set(1, graces=(Grace(30.0, "upload", 30.0),)).warning(Cause.DEADLOCK, [])
    crossed().view([0, 1], deadlock_grace=11.0).warning(Cause.DEADLOCK, [])
    says(crossed().view([0, 1], deadlock_grace=9.0).failure(Cause.DEADLOCK, []), "deadlock_grace")


def test_a_cycle_that_is_never_seen_steady_still_ends_at_the_timeout():
    assert crossed(waited=30.0).set(1, changed_at=NOW).findings() == []
    crossed(waited=60.0).set(1, changed_at=NOW).failure(Cause.DEADLOCK, [])


@pytest.mark.parametrize(
    "scene",
    [
        crossed(blocked_at=89.0),
        crossed().set(0, unrecorded=1),
        crossed().set(0, stopped=True),
        crossed().call(0, Kind.RECV, peer=1, waiters=0),
        crossed().call(0, Kind.RECV, waiters=0),
        Scene(2).group("b", [0, 1]).call(0, waiters=0).call(1, group="b", waiters=0),
        Scene(3).call(0, Kind.RECV).call(1, Kind.RECV, peer=0),
        Scene(2).call(0, Kind.RECV, blocked_at=94.0).set(1, left=Departure(95.0, "exited")),
    ],
)
def test_no_cycle(scene):
    assert scene.threads(range(scene.size)).findings() == []


def test_a_receive_from_anyone_is_stuck_when_all_are():
    Scene(3).call(0, Kind.RECV).call([1, 2]).threads(range(3)).failure(Cause.DEADLOCK, [0])


def test_a_rank_that_waits_for_itself():
    says(Scene(2).call(1, Kind.SEND, peer=1).threads(1).failure(Cause.DEADLOCK, [1]), "waits for itself")


def test_the_minority_is_named_and_ranks_behind_are_told():
    scene = Scene(5).group("a", range(4)).group("b", [0, 2]).group("c", [3, 4]).group("idle", [0, 4])
    scene.call([0, 1, 3], group="a").call(2, group="b", site=SAVE).call(4, group="c").threads([0, 2])
    finding = scene.failure(Cause.DEADLOCK, [2], ["a", "b", "c"])
    assert finding.waiting == (0, 1, 2, 3, 4)
    says(finding, "rank 2 waits in a different call than ranks 0-1, 3", "checkpoint.py:17", "behind")


def test_a_running_rank_gets_time_to_take_a_side():
    def scene(waited):
        return Scene(3).call(0, waited=waited).call(2, Kind.RECV, waited=waited, peer=0).threads([0, 2])

    assert scene(0.5).findings() == []
    scene(0.5).call(1, waited=0.1).failure(Cause.DEADLOCK, [2])
    scene(1.6).failure(Cause.DEADLOCK, [])


@pytest.mark.parametrize("ring", [True, False])
def test_a_chain_through_thousands_of_ranks(ring):
    size = 4096
    world = (Membership("w", "0", tuple(range(size)), issued=0, completed=0),)
    ranks = []
    for rank in range(size):
        waited = 60.0 + rank / size
        call = Operation(
            0,
            "w",
            0,
            Kind.RECV,
            peer=(rank + 1) % size,
            blocked_at=NOW,
            waited=waited,
            timeout=60.0,
            waiters=1,
        )
        ranks.append(RankSnapshot(rank, groups=world, operations=(call,) * (ring or rank < size - 1)))
    (finding,) = diagnose(JobSnapshot(size, NOW, tuple(ranks)))
    expected = (Cause.DEADLOCK, ()) if ring else (Cause.ABSENT, (size - 1,))
    assert (finding.verdict.cause, finding.verdict.culprits) == expected
    assert finding.verdict.message.count("\n") < 30
