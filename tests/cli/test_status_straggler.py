"""The straggler of simulated jobs, whose ranks compute for a while and then meet."""

import random

import pytest

from hangless.cli.status._straggler import find_straggler
from hangless.diagnosis.model._job_index import JobIndex
from hangless.record._snapshot import JobSnapshot, Kind, Membership, Operation, RankSnapshot, State


def simulate(size, work, steps=40, phases=None, buckets=1):
    """`work(rank, step)` comes before each phase, which is a list of groups that reduce side by side."""
    phases = phases or [[range(size)]]
    clocks = [1.0] * size
    calls = [[] for _ in range(size)]
    for step in range(steps):
        for members in (tuple(members) for phase in phases for members in phase):
            arrivals = {rank: clocks[rank] + work(rank, step) for rank in members}
            end = max(arrivals.values()) + 1e-4
            for rank, at in arrivals.items():
                clocks[rank] = end
                for seq in range(step * buckets, (step + 1) * buckets):
                    times = {"issued_at": at, "finished_at": end}
                    calls[rank].append(Operation(0, repr(members), seq, Kind.ALL_REDUCE, State.DONE, **times))
    views = [Membership(repr(tuple(group)), "", tuple(group)) for phase in phases for group in phase]
    ranks = (
        RankSnapshot(rank, groups=tuple(v for v in views if rank in v.members), operations=tuple(calls[rank]))
        for rank in range(size)
    )
    return JobIndex(JobSnapshot(size, max(clocks), tuple(ranks)))


def named(job, clock_error=0.0):
    straggler, _ = find_straggler(job, clock_error)
    return straggler and straggler.rank


@pytest.mark.parametrize("buckets", [1, 5])
def test_the_cost_is_what_each_other_rank_waited(buckets):
    straggler, compared = find_straggler(
        simulate(4, lambda rank, _: 0.15 if rank == 2 else 0.1, buckets=buckets)
    )
    assert (straggler.rank, straggler.late_calls, straggler.calls, compared) == (
        2,
        40,
        40 * buckets,
        40 * buckets,
    )
    assert (straggler.cost_seconds, straggler.ranks_held_up) == (pytest.approx(40 * 0.05), 3)
    assert straggler.window_seconds == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("size", [2, 3, 16])
def test_noise_names_nobody_and_does_not_hide_a_slow_rank(size):
    noise = random.Random(size).expovariate
    innocent = [named(simulate(size, lambda *_: noise(20), steps)) for steps in (10, 20, 40) * 20]
    assert innocent.count(None) >= 59
    assert named(simulate(size, lambda rank, _: noise(20) + (0.3 if rank == 1 else 0))) == 1


@pytest.mark.parametrize(
    "work",
    [
        lambda rank, step: 30.1 if rank == 0 and step in (0, 20) else 0.1,
        lambda rank, step: 0.102 if rank == 0 else 0.1,
        lambda rank, step: 0.0005 if rank == 0 else 0,
        lambda rank, step: 0.2 if rank == step % 4 else 0.1,
    ],
    ids=["two checkpoints", "little of the step", "under a millisecond", "in turn"],
)
def test_what_is_no_straggler(work):
    assert named(simulate(4, work)) is None


def test_one_long_pause_elsewhere_does_not_hide_it():
    def work(rank, step):
        if rank == 0 and step == 5:
            return 9
        return 0.1 if rank == 2 else 0

    assert named(simulate(4, work)) == 2


def test_a_delay_within_the_error_of_the_clocks_is_none():
    job = simulate(2, lambda rank, _: 0.01 * rank)
    assert (named(job), named(job, clock_error=0.02)) == (1, None)


def test_ranks_that_it_held_up_in_another_group_are_not_blamed():
    rows = [range(n, n + 4) for n in range(0, 16, 4)]
    columns = [range(n, 16, 4) for n in range(4)]
    noise = random.Random(1).random
    job = simulate(
        16, lambda rank, _: 0.1 + 0.005 * noise() + (0.05 if rank == 6 else 0), phases=[rows, columns]
    )
    straggler, _ = find_straggler(job)
    assert (straggler.rank, straggler.ranks_held_up) == (6, 15)
