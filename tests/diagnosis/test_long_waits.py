"""Timeouts, warnings and graces."""

from snapshot_builder import MAIN, NOW, Scene, says

from hangless.record._snapshot import Frame, Grace, Kind, Thread
from hangless.record._verdict import Cause


def late(waited):
    return Scene(3).call([0, 1], waited=waited)


def chain(first=61.0, second=30.0, **fields):
    scene = Scene(3).group("a", [0, 1]).group("b", [1, 2])
    return scene.call(0, group="a", waited=first).call(1, group="b", waited=second, **fields)


def test_an_absent_rank_is_shown_with_its_stacks():
    assert late(59.0).findings() == []
    assert late(60.0).failure(Cause.ABSENT, [2]).inspect == (2,)
    inner = tuple(Frame("/lib/queue.py", line, "get", library=True) for line in range(10))
    workers = tuple(Thread(f"pid {pid}", (Frame("data.py", 31, "__getitem__"),)) for pid in range(4))
    main = Thread("MainThread", MAIN.frames + inner)
    finding = late(60.0).threads(2, main=main, moving=False, workers=workers).failure(Cause.ABSENT, [2])
    says(finding, "not moving", "train.py:120 in main", "queue.py:9", "pid 0 and 3 more", "data.py:31")
    assert "queue.py:1 " not in finding.verdict.message


def test_ranks_that_never_arrived():
    scene = Scene(3).group("new", range(3), on=[0], issued=-1).call(0, Kind.CREATE, "new", 60.0)
    del scene.ranks[2]
    says(scene.failure(Cause.ABSENT, [1, 2], ["new"]), 'never created group "new"', "never reached hangless")


def test_frozen_ranks():
    says(late(60.0).set(2, stopped=True).failure(Cause.FROZEN, [2]), "rank 2 is stopped")
    says(late(60.0).set(2, gil_held=True).failure(Cause.FROZEN, [2]), "rank 2 is holding the GIL")
    late(60.0).call(2, waited=0.0).set(2, stopped=True).failure(Cause.FROZEN, [2])
    chain().set(1, stopped=True).failure(Cause.FROZEN, [1], ["a"])
    scene = Scene(2).call(0, Kind.SEND, waited=60.0, peer=1).call(1, Kind.RECV, peer=0, waiters=0)
    scene.set(1, stopped=True).failure(Cause.FROZEN, [1])


def test_a_chain_fails_its_own_groups_only():
    chain().group("c", [0, 2]).call(0, group="c", waiters=0).failure(Cause.ABSENT, [2], ["a", "b"])
    chain(first=10.0, second=61.0).failure(Cause.ABSENT, [2], ["b"])
    chain(first=61.0, second=62.0).failure(Cause.ABSENT, [2], ["a", "b"])


def test_a_rank_that_is_not_really_waiting_is_the_root():
    chain(second=0.002).failure(Cause.ABSENT, [1], ["a"])
    chain(waiters=0).failure(Cause.ABSENT, [1], ["a"])


def test_a_send_that_nobody_awaits_never_times_out():
    assert Scene(2).call(0, Kind.SEND, waited=99.0, peer=1, waiters=0).findings() == []


def test_transport_needs_everyone_to_have_waited():
    assert late(60.0).call(2, waited=0.1).findings() == []
    says(late(60.0).call(2, waited=0.6).failure(Cause.TRANSPORT, []), "No rank is at fault")
    late(65.0).call(2, waited=0.0, issued_at=90.0, blocked_at=0.0).failure(Cause.TRANSPORT, [])


def test_an_open_grace_extends_the_wait_along_a_chain():
    graces = (Grace(20.0, "checkpoint", 30.0), Grace(5.0, "inner", 31.0))
    assert late(79.0).set(2, graces=graces).findings() == []
    says(late(80.0).set(2, graces=graces).failure(Cause.ABSENT, [2]), "grace of 20 s (checkpoint)")
    assert chain(79.0, 79.0).set(2, graces=graces).findings() == []
    Scene(3).call(0, waited=61.0).set(2, graces=graces).failure(Cause.ABSENT, [1])


def test_ended_graces_count_as_far_as_they_overlap_the_wait():
    graces = (Grace(50.0, "old", 1.0, 20.0), Grace(4.0, "a", 40.0, 50.0), Grace(50.0, "b", 60.0, 63.0))
    assert late(66.5).set(2, graces=graces).findings() == []
    late(67.5).set(2, graces=graces).failure(Cause.ABSENT, [2])


def test_a_chain_has_time_to_drain_after_a_grace():
    scene = Scene(3).group("a", [0, 1]).call(0, group="a", waited=90.0)
    assert scene.set(2, graces=(Grace(100.0, "checkpoint", 5.0, NOW - 0.01),)).findings() == []


def test_a_slow_wait_is_one_warning():
    assert late(29.0).view(range(3), warn_after=30.0).findings() == []
    scene = chain(31.0, 32.0).view([0, 1], "a", warn_after=30.0).view([1, 2], "b", warn_after=30.0)
    finding = scene.warning(Cause.ABSENT, [2], ["a", "b"])
    assert (finding.stall, finding.inspect, finding.waiting) == (True, (2,), (0, 1))
    says(finding, "slow wait", "will time out in 28 s")
    assert scene.set(2, graces=(Grace(20.0, "checkpoint", 30.0),)).findings() == []
    late(61.0).view(range(3), warn_after=30.0).failure(Cause.ABSENT, [2])


def test_old_calls_of_a_watched_subgroup_blame_nobody_whichever_rank_noted_the_group_first():
    scene = Scene(3, watched=True).group("pair", (1, 2), on=[0], issued=-1, completed=-1)
    scene.group("pair", (1, 2), watched=True).call(1, group="pair", waited=61.0).set(range(3), sampled_at=NOW)
    assert [finding.verdict.culprits for finding in scene.findings()] == [(2,)]
    assert [finding.verdict.culprits for finding in scene.set(2, sampled_at=2.0).findings()] == [()]
