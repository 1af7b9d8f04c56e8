"""Hand-made cases of calls that a GPU runs, and what the messages say of them."""

import random

import pytest
from snapshot_builder import NOW, SAVE, Scene, says

from hangless.diagnosis._post_mortem import post_mortem
from hangless.record._agreement import CHECKPOINT_STRIDES
from hangless.record._snapshot import Abort, Arguments, Death, Departure, Grace, Kind
from hangless.record._verdict import Cause

WORLD = "world/cuda"
OTHER = "other/cuda"


class Gpus(Scene):
    def __init__(self, size, **fields):
        super().__init__(size, **fields)
        self.group(WORLD, range(size), description="world", **fields)
        self.group(OTHER, range(size), description="other", **fields)

    def started(self, ranks, kind=Kind.ALL_REDUCE, group=WORLD, waited=10.0, **fields):
        return self.call(
            ranks, kind, group, waited, on_stream=True, **{"waiters": 0, "timed_waiters": 1} | fields
        )

    def queued(self, ranks, kind=Kind.ALL_REDUCE, group=WORLD, **fields):
        return self.started(ranks, kind, group, 0.0, queued=True, blocked_at=0.0, issued_at=30.0, **fields)

    def finished(self, ranks, seq, digest, **fields):
        self.view(ranks, WORLD, issued=seq - 1)
        return self.done(ranks, group=WORLD, on_stream=True, tag=digest, **fields)


def test_a_stream_behind_a_kernel_is_told_from_a_host_that_never_came():
    scene = Gpus(4).started([0, 1], waited=61, tag=77).queued(2, site=SAVE, tag=77)
    finding = scene.failure(Cause.FROZEN, [2], [WORLD])
    says(
        finding,
        'rank 2 is stuck behind earlier work on the GPU (group "world", CUDA operation 1)',
        "its host made the call, but its CUDA stream is stuck behind earlier work on the device",
        "checkpoint.py:17 in save",
        "Rank 3 (pid 4103): alive",
    )
    assert "tag" not in finding.verdict.message


def test_a_slow_kernel_is_logged_and_a_grace_covers_it():
    scene = Gpus(2, warn_after=5.0).started(0, waited=61).queued(1)
    scene.set(1, graces=(Grace(30, "compiling", 20.0),)).warning(Cause.FROZEN, [1], [WORLD])


@pytest.mark.parametrize("how", ["queued behind it", "queued on another stream", "the host has not come"])
def test_a_chain_is_followed_through_a_stream(how):
    scene = Gpus(3).group("pair/cuda", [1, 2]).group("first/cuda", [0, 1])
    scene.started(0, group="first/cuda", waited=61).done(1, group="world").started(1, group="pair/cuda")
    if how != "the host has not come":
        scene.queued(1, group="first/cuda", offered=int(how == "queued behind it"))
    scene.failure(Cause.ABSENT, [2], ["first/cuda", "pair/cuda"])


def crossed(waited=10.0, offered=1):
    scene = Gpus(3).done(range(3)).started([0, 1], waited=waited).started(2, group=OTHER, waited=waited)
    return scene.queued([0, 1], group=OTHER, offered=offered).queued(2, offered=offered, site=SAVE)


def test_a_cycle_in_the_order_of_streams_is_proven_without_stacks():
    says(crossed().failure(Cause.DEADLOCK, [2], [WORLD, OTHER]), "no thread can change", "checkpoint.py:17")
    assert crossed(waited=0.9).findings() == []


def test_a_cycle_through_a_kernel_is_none():
    assert crossed(offered=0).findings() == []


def test_a_cycle_that_needs_a_host_is_possible_until_all_its_threads_are_blocked():
    def scene(**fields):
        return Gpus(2).started(0, **fields).started(1, group=OTHER, **fields).threads([0, 1])

    finding = scene().warning(Cause.DEADLOCK, [], [WORLD, OTHER])
    says(finding, "the host may still be free")
    assert "timeout of its own" not in finding.verdict.message
    scene(waiters=1).failure(Cause.DEADLOCK, [], [WORLD, OTHER])


def test_a_batch_does_not_wait_for_a_partner_that_has_finished():
    scene = Gpus(3).started(0, Kind.SEND, peer=1).started(0, Kind.RECV, peer=2).queued(0, offered=1)
    scene.done(1).started(1).queued(1, Kind.RECV, peer=0, offered=1)
    assert scene.findings() == []
    scene = Gpus(3).started(0, Kind.SEND, peer=1).started(0, Kind.RECV, peer=2)
    assert scene.set(1, left=Departure(50.0, "exited")).findings() == []


@pytest.mark.parametrize("kind", [Kind.RECV, Kind.ALL_REDUCE])
def test_a_rank_that_left_cleanly_may_have_done_its_part(kind):
    def scene(waited, left_at, **fields):
        scene = Gpus(2).started(0, kind, waited=waited, peer=1 if kind is Kind.RECV else None, **fields)
        return scene.view(1, WORLD, issued=1).set(1, left=Departure(left_at, "exited"))

    assert scene(0.5, 50.0).findings() == scene(10.0, NOW - 0.5).findings() == []
    says(scene(1.5, 50.0).failure(Cause.EXITED, [1], [WORLD]), "after 0 CUDA operations")
    scene(0.5, 50.0, error="NCCL gave up", error_at=NOW).failure(Cause.EXITED, [1], [WORLD])
    scene(0.5, 50.0).set(1, left=None, death=Death(50.0, "SIGKILL")).failure(Cause.DIED, [1], [WORLD])


def test_calls_queued_behind_a_failed_one_fail_with_it():
    scene = Gpus(3).group("pair/cuda", [0, 1]).started(0, waited=61).started(1, waited=61)
    scene.queued(0, group="pair/cuda").failure(Cause.ABSENT, [2], [WORLD, "pair/cuda"])


def test_a_group_and_its_twin_are_one():
    scene = Gpus(2).view(1, abort=Abort(99.0)).view(1, WORLD, abort=Abort(99.0))
    says(scene.failure(Cause.ABORTED, [1], ["world", WORLD]), 'rank 1 aborted group "world"')
    scene = Gpus(3).finished([0, 1], 1, 5).finished(2, 1, 6).call(0, waited=61)
    scene.failure(Cause.MISMATCH, [2], [WORLD])


def test_finished_calls_that_differ_are_shown_side_by_side():
    scene = Gpus(3).finished(range(3), 40, 5).finished([0, 1], 41, 6).finished(2, 41, 7, count=3, site=SAVE)
    says(
        scene.failure(Cause.MISMATCH, [2], [WORLD]),
        'rank 2 called all_reduce with different arguments (group "world", CUDA operation 41)',
        "float32[3] sum      checkpoint.py:17 in save",
        "agreed up to CUDA operation 40",
        "Outputs from CUDA operation 41 on cannot be trusted",
    )
    assert post_mortem(scene.set(range(3), left=Departure(50.0, "exited")).job()).culprits == (2,)


def test_checkpoints_give_a_range_and_ranks_far_apart_still_vote():
    scene = Gpus(3).finished(range(3), 4096, 1).finished(0, 4100, 2).finished(2, 4100, 3)
    says(
        scene.finished([0, 1], 4352, 4).failure(Cause.MISMATCH, [2], [WORLD]),
        "somewhere in CUDA operations 4097-4100",
        "Outputs from CUDA operation 4097 on",
    )


def read_at(positions, odd_rank, odd_at, age=0.01):
    """A job at full speed, whose ledgers were read when the ranks had made these numbers of calls."""
    scene = Gpus(len(positions))
    for rank, last in enumerate(positions):
        kept = {(last // stride - back) * stride for stride in CHECKPOINT_STRIDES for back in (0, 1)}
        for seq in sorted(seq for seq in {*kept, last} if seq > 0):
            is_odd = rank == odd_rank and seq >= odd_at
            scene.finished(rank, seq, 2 * seq + is_odd, at=NOW - age)
    return scene


@pytest.mark.parametrize("seed", range(20))
def test_the_culprit_is_named_although_ranks_are_read_at_different_times(seed):
    rng = random.Random(seed)
    longest = CHECKPOINT_STRIDES[-1]
    leads = [rng.randrange(rng.choice([10, 300, longest])) for _ in range(3)]
    odd_rank, odd_at = rng.randrange(3), rng.randrange(1, 3 * longest)
    for last in range(odd_at, odd_at + longest + 100, 100):
        scene = read_at([last + lead for lead in leads], odd_rank, odd_at)
        if scene.findings():
            break
    scene.failure(Cause.MISMATCH, [odd_rank], [WORLD])


def test_the_vote_of_a_rank_that_is_ahead_is_awaited_only_while_it_can_come():
    positions = [4230, 4400, 4290]
    assert read_at(positions, 2, 4100).findings() == []
    read_at(positions, 2, 4100, age=1.6).failure(Cause.MISMATCH, [], [WORLD])
    read_at([4230, 20_000, 4290], 2, 4100).failure(Cause.MISMATCH, [], [WORLD])
    far_ahead = (
        read_at(positions, 2, 4100).finished(1, 4304, 2 * 4304, at=NOW - 1.6).view(1, WORLD, issued=4400)
    )
    far_ahead.failure(Cause.MISMATCH, [], [WORLD])
    ended = read_at(positions, 2, 4100).set(range(3), left=Departure(NOW, "exited"))
    assert post_mortem(ended.job()).cause is Cause.MISMATCH


@pytest.mark.parametrize(("positions", "dead"), [([4230, 4400, 4290], 1), ([4230, 4400, 4290, 4000], 3)])
def test_a_death_does_not_hide_a_mismatch_that_awaits_a_vote(positions, dead):
    scene = read_at(positions, 2, 4100, age=0.5).set(dead, death=Death(NOW - 0.3, "SIGSEGV"))
    scene.started([0, 2], group=OTHER, waited=0.3).queued([0, 2], tag=5)
    causes = {key: finding.verdict.cause for finding in scene.findings() for key in finding.groups}
    assert causes[WORLD] is Cause.MISMATCH


def test_a_departure_ends_the_wait_for_a_vote_only_if_a_call_needs_that_rank():
    scene = read_at([4230, 4400, 4290], 2, 4100, age=0.5).view(1, OTHER, left=Departure(NOW - 0.3, "exited"))
    assert scene.findings() == []
    scene.started([0, 2], group=OTHER, waited=0.3).queued([0, 2], tag=5)
    causes = {key: finding.verdict.cause for finding in scene.findings() for key in finding.groups}
    assert causes[WORLD] is Cause.MISMATCH


def test_a_mismatch_waits_for_votes_and_for_a_refusal():
    assert Gpus(3).started(0, tag=1).started(1, tag=2, waited=1.0).findings() == []
    assert Gpus(2).started(0, tag=1).started(1, tag=2, waited=0.05).findings() == []
    Gpus(3).started(0, tag=1).started(1, tag=2, waited=1.6).failure(Cause.MISMATCH, [], [WORLD])


def test_a_call_that_was_refused_before_its_launch_spoils_nothing():
    scene = Gpus(3).started([0, 1], Kind.GATHER, peer=0, tag=1, mismatch=True)
    scene.started(2, Kind.GATHER, peer=0, tag=2, count=3, mismatch=True)
    assert "trusted" not in scene.failure(Cause.MISMATCH, [2], [WORLD]).verdict.message


def test_the_sizes_of_a_stalled_all_to_all_are_compared():
    scene = Gpus(3).started([0, 1], Kind.ALL_TO_ALL, arguments=Arguments((8, 8, 8), (8, 8, 8)))
    scene.started(2, Kind.ALL_TO_ALL, arguments=Arguments((8, 4, 8), (8, 8, 8)))
    says(scene.failure(Cause.MISMATCH, [2], [WORLD]), "sends 4 bytes to rank 1", "cannot be trusted")


def test_a_call_that_all_streams_have_reached_blames_nobody():
    scene = Gpus(2).started([0, 1], waited=61).queued([0, 1])
    says(scene.failure(Cause.TRANSPORT, [], [WORLD]), "every stream has reached the call")


def test_a_chain_is_followed_through_a_future():
    scene = Gpus(3).group("pair/cuda", [1, 2]).group("first/cuda", [0, 1])
    scene.started(0, group="first/cuda", waited=61).done(1, group="world")
    scene.started(1, group="pair/cuda", timed_waiters=0, has_future=True)
    scene.failure(Cause.ABSENT, [2], ["first/cuda", "pair/cuda"])
