"""Calls and group creations that disagree."""

import pytest
from snapshot_builder import NOW, SAVE, Scene, says

from hangless.record._snapshot import Arguments, Death, Kind, Site
from hangless.record._verdict import Cause


def test_the_message_shows_each_side():
    scene = Scene(4, description="dp").view(range(4), issued=39).done(range(4)).call([0, 1, 3])
    scene.call(2, Kind.BROADCAST, dtype="int64", count=1, peer=0, site=SAVE)
    assert scene.failure(Cause.MISMATCH, [2]).verdict.message.splitlines() == [
        'rank 2 called a different collective (group "dp", operation 41)',
        "",
        "  ranks 0-1, 3   all_reduce   float32[1024] sum   train.py:88 in step",
        "  rank 2         broadcast    int64[1] from 0     checkpoint.py:17 in save",
        "",
        "  All ranks agreed up to operation 40 (train.py:88 in step).",
        "  Look for a branch that only rank 2 took.",
    ]


@pytest.mark.parametrize(
    ("kind", "odd"),
    [
        (Kind.ALL_REDUCE, {"count": 3}),
        (Kind.ALL_REDUCE, {"dtype": "int32"}),
        (Kind.ALL_REDUCE, {"reduce_op": "max"}),
        (Kind.REDUCE, {"peer": 1}),
        (Kind.BROADCAST, {"itemsize": 8}),
        (Kind.ALL_GATHER, {"signature": 5, "arguments": Arguments(receives=(4, 8, 4))}),
        (Kind.REDUCE_SCATTER, {"signature": 5}),
        (Kind.SPARSE_ALL_REDUCE, {"signature": 5, "arguments": Arguments(text="dense shape (3, 4)")}),
    ],
)
def test_what_must_agree(kind, odd):
    Scene(3).call([0, 2], kind).call(1, kind, **odd).failure(Cause.MISMATCH, [1])
    Scene(2).call(0, kind).call(1, kind, **odd).failure(Cause.MISMATCH, [])


@pytest.mark.parametrize(
    ("kind", "odd"),
    [
        (Kind.BROADCAST, {"dtype": "uint8", "itemsize": 1, "count": 4096, "site": SAVE}),
        (Kind.ALL_GATHER, {"count": 3}),
        (Kind.REDUCE_SCATTER, {"count": 3}),
        (Kind.SPARSE_ALL_REDUCE, {"count": 3}),
        (Kind.ALL_TO_ALL, {"count": 3, "signature": 5}),
    ],
)
def test_what_may_differ(kind, odd):
    assert Scene(3).call(0, kind).call(1, kind, **odd).findings() == []


def test_late_ranks_get_time_to_be_counted():
    scene = Scene(3).call(0).call(1, count=3, waited=0.1)
    assert scene.findings() == []
    says(scene.failure(Cause.MISMATCH, [], now=NOW + 1.5), "Rank 2 had not made this call")
    scene.call(2, count=3, waited=0.0).failure(Cause.MISMATCH, [0])
    Scene(3).call(0).call(1, count=3, waited=0.1).set(2, death=Death(NOW)).failure(Cause.MISMATCH, [])


def test_a_flag_waits_for_the_record_that_caused_it():
    scene = Scene(3).call([0, 1], mismatch=True)
    assert scene.findings() == []
    assert scene.view(2, issued=1).set(2, changed_at=NOW).findings() == []


def exchange(sends, receives, kind=Kind.ALL_TO_ALL, **fields):
    scene = Scene(len(sends))
    for rank, sizes in enumerate(zip(sends, receives, strict=True)):
        scene.call(rank, kind, mismatch=True, arguments=Arguments(*sizes), **fields)
    return scene


def test_pairwise_sizes():
    even = [(4, 4, 4)] * 3
    exchange([(4, 4, 4), (8, 8, 8), (4, 4, 4)], even).failure(Cause.MISMATCH, [1])
    finding = exchange([(4, 4, 4), (4, 4, 8), (4, 4, 4)], even).failure(Cause.MISMATCH, [1])
    says(finding, "Rank 1 sends 8 bytes to rank 2, which expects 4")
    exchange(even, [(4, 4, 4), (4, 4, 4), (4, 8, 4)]).failure(Cause.MISMATCH, [2])
    exchange([(1, 2, 3), (4, 5, 6), (7, 8, 9)], [(1, 4, 7), (2, 5, 8), (3, 1, 9)]).failure(Cause.MISMATCH, [])
    exchange([(4, 8), (4, 4)], [(4, 4), (4, 4)]).failure(Cause.MISMATCH, [])


def test_gather_and_scatter_compare_only_with_the_root():
    root = [(4, 4, 4), (0, 0, 0), (0, 0, 0)]
    leaves = [(4, 0, 0), (4, 0, 0), (8, 0, 0)]
    exchange(leaves, root, Kind.GATHER, peer=0).failure(Cause.MISMATCH, [2])
    exchange(root, leaves, Kind.SCATTER, peer=0).failure(Cause.MISMATCH, [2])


def test_pairwise_sizes_wait_for_the_arguments():
    scene = Scene(3).call(range(3), Kind.ALL_TO_ALL, waited=0.01, mismatch=True)
    assert scene.findings() == []
    scene.failure(Cause.MISMATCH, [], now=NOW + 1.5)


def test_call_sites_as_an_error_and_as_a_warning():
    flags = {"mismatch": True, "sites_differ": True}
    scene = Scene(4).call([0, 1], **flags).call(2, site=SAVE, **flags)
    scene.call(3, site=Site("other.py", 1, "backward", by_torch=True), **flags)
    says(scene.failure(Cause.MISMATCH, [2]), "from a different line", "checkpoint.py:17")

    scene = Scene(3).done([0, 1], sites_differ=True)
    assert scene.findings() == []
    assert not scene.done(2, sites_differ=True, site=SAVE).warning(Cause.MISMATCH, [2]).stall


def test_a_later_verdict_points_at_a_skipped_call():
    scene = Scene(3).done(range(3)).done([0, 1]).done(2, site=SAVE).done([0, 1]).done(2, site=SAVE)
    scene.call([0, 1]).set(2, death=Death(95.0, status=0))
    says(scene.failure(Cause.EXITED, [2]), "first diverged at operation 2")


def test_a_message_that_does_not_fit():
    scene = Scene(2).call(0, Kind.SEND, peer=1, matched=1, count=2048, site=SAVE)
    scene.call(1, Kind.RECV, matched=0, offered=8192, mismatch=True)
    says(scene.failure(Cause.MISMATCH, []), "8192 bytes", "room for 4096", "checkpoint.py:17", "train.py:88")


def declare(*lists):
    scene = Scene(len(lists))
    for rank, members in enumerate(lists):
        if members is not None:
            scene.group(str(members), members, on=[rank], name="1", issued=-1, completed=-1)
            if rank in members:
                scene.call(rank, Kind.CREATE, str(members), waited=0.1)
    return scene


def test_watched_groups_with_different_members_are_no_deadlock_before_they_count_as_stuck():
    def scene(waited):
        scene = Scene(3, watched=True)
        for rank, members in enumerate([(0, 1, 2), (0, 1, 2), (0, 2)]):
            scene.group(str(members), members, on=[rank], name="1", issued=-1, completed=-1, watched=True)
            scene.call(rank, Kind.CREATE, str(members), waited=waited)
        return scene.set(range(3), sampled_at=NOW).threads(range(3), taken_at=NOW)

    assert scene(0.8).findings() == []
    [finding] = scene(1.2).findings()
    assert (finding.verdict.cause, finding.verdict.culprits) == ("mismatch", (2,))


def test_groups_of_one_name_with_different_members():
    finding = declare([0, 1], [0, 1], [0, 2]).failure(Cause.MISMATCH, [2], ["[0, 1]", "[0, 2]"])
    says(finding, "new_group of ranks 0-1", "new_group of ranks 0, 2")
    declare([0, 1], [0, 1], [2, 3], [2, 3]).failure(Cause.MISMATCH, [], ["[0, 1]", "[2, 3]"])
    declare([0, 1], [0, 2], [0, 1]).failure(Cause.MISMATCH, [1], ["[0, 1]"])


def test_legal_ways_to_create_groups():
    assert declare([0], [1], [2]).findings() == []
    assert declare([0, 1], [0, 1], [0, 1]).findings() == []
    assert declare([0, 1], [0, 1], [0]).findings() == []


def test_a_conflict_waits_for_votes_and_is_raised_once():
    scene = declare([0, 1], [1, 2], None)
    keys = ["[0, 1]", "[1, 2]"]
    assert scene.findings() == []
    verdict = scene.failure(Cause.MISMATCH, [], keys, now=NOW + 1.5).verdict
    assert scene.view(0, keys[0], verdict=verdict).view(1, keys[1], verdict=verdict).findings(NOW + 2) == []
