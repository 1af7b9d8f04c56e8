"""16,384 ranks on 2,048 hosts, in world, data, tensor and pipeline groups."""

import functools
import gc
import time

import pytest
from msgspec.structs import replace
from snapshot_builder import MAIN, NOW, STEP

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._notices import failure_notices
from hangless.diagnosis._survivors import left_out
from hangless.record._report import FILE_NAME, add_to_report, read_report
from hangless.record._snapshot import (
    Abort,
    Death,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Silence,
    Stacks,
    State,
)
from hangless.record._verdict import Cause, Verdict

SIZE = 16384
PER_HOST = 8
STAGES = 8
ODD_ONE = 43
AXES = WORLD, DATA, TENSOR, PIPELINE = range(4)


@functools.cache
def idle_ranks(size):
    stage = size // STAGES

    @functools.cache
    def view(axis, members):
        return Membership(f"{axis}/{members[0]}", f"g{axis}", tuple(members), issued=7, completed=7)

    def rank(number):
        host = number - number % PER_HOST
        first = number - number % stage
        lists = (
            range(size),
            range(first + number % PER_HOST, first + stage, PER_HOST),
            range(host, host + PER_HOST),
            range(number % stage, size, stage),
        )
        views = tuple(map(view, AXES, lists))
        done = tuple(Operation(a, views[a].key, 7, Kind.ALL_REDUCE, State.DONE, STEP) for a in AXES)
        stacks = Stacks(NOW, (MAIN,), complete=True)
        return RankSnapshot(number, f"node{host // PER_HOST}", 1, True, 1.0, NOW, views, done, stacks=stacks)

    return [rank(number) for number in range(size)]


def waits(rank, axis, kind=Kind.ALL_REDUCE, waited=20.0):
    view = rank.groups[axis]
    times = {"issued_at": NOW - waited, "blocked_at": NOW, "waited": waited, "timeout": 60.0}
    call = Operation(9, view.key, 8, kind, site=STEP, waiters=1, **times)
    views = tuple(replace(other, issued=8) if other is view else other for other in rank.groups)
    return replace(rank, groups=views, operations=(*rank.operations, call))


def behind_the_odd_one(rank, waited=20.0):
    """Its host waits for it, their pipelines for them, and all others for those."""
    host = ODD_ONE // PER_HOST
    in_pipeline = rank.groups[PIPELINE].members[0] // PER_HOST == host
    axis = TENSOR if rank.rank // PER_HOST == host else PIPELINE if in_pipeline else DATA
    return waits(rank, axis, waited=waited)


def died(rank, size):
    return replace(rank, death=Death(90.0)) if rank.rank == ODD_ONE else behind_the_odd_one(rank)


def half_died(rank, size):
    return replace(rank, death=Death(90.0)) if rank.rank % 2 else waits(rank, rank.rank // 2 % 4)


def absent(rank, size):
    return rank if rank.rank == ODD_ONE else behind_the_odd_one(rank, 61.0)


def mismatch(rank, size):
    return waits(rank, WORLD, Kind.BARRIER if rank.rank == ODD_ONE else Kind.ALL_REDUCE)


def mismatch_on_every_host(rank, size):
    return waits(rank, TENSOR, Kind.BARRIER if rank.rank % PER_HOST == 3 else Kind.ALL_REDUCE)


def deadlock(rank, size):
    return waits(rank, TENSOR if rank.rank == ODD_ONE else WORLD)


def possible_deadlock_on_every_host(rank, size):
    place = rank.rank % PER_HOST
    rank = replace(rank, stacks=None)
    if place > 1:
        return waits(rank, WORLD)
    receive = replace(waits(rank, TENSOR, Kind.RECV).operations[-1], peer=rank.rank ^ 1)
    return replace(rank, operations=(*rank.operations, receive))


def unreachable(rank, size):
    if rank.rank >= size // 2:
        return replace(rank, silence=Silence(16.0, 15.0))
    return waits(rank, PIPELINE if rank.rank % 2 else WORLD)


def unreachable_and_half_told(rank, size):
    rank = unreachable(rank, size)
    if rank.silence or rank.rank % 2:
        return rank
    return replace(rank, groups=tuple(replace(view, verdict=lost_half(size)) for view in rank.groups))


@functools.cache
def lost_half(size):
    return Verdict(Cause.UNREACHABLE, tuple(range(size // 2, size)), "lost")


def interrupted(rank, size):
    abort = Abort(99.0 + rank.rank / size / 10, interrupted=True)
    return replace(rank, groups=tuple(replace(view, abort=abort) for view in rank.groups))


CASES = {
    died: (Cause.DIED, 1),
    half_died: (Cause.DIED, SIZE // 2),
    absent: (Cause.ABSENT, 1),
    mismatch: (Cause.MISMATCH, 1),
    mismatch_on_every_host: (Cause.MISMATCH, 1),
    deadlock: (Cause.DEADLOCK, 1),
    possible_deadlock_on_every_host: (Cause.DEADLOCK, 0),
    unreachable: (Cause.UNREACHABLE, SIZE // 2),
    unreachable_and_half_told: (Cause.UNREACHABLE, SIZE // 2),
    interrupted: (Cause.ABORTED, 0),
}


def examine(fault, size):
    """The findings, and the processor time that they and what follows from them took."""
    job = JobSnapshot(size, NOW, tuple(fault(rank, size) for rank in idle_ranks(size)))
    gc.disable()  # Its cost depends on what else this process has run.
    try:
        began = time.thread_time()
        findings = diagnose(job)
        failure_notices(job, findings[0], {})
        left_out(job, "0/0", range(size))
        return findings, time.thread_time() - began
    finally:
        gc.enable()


@pytest.mark.parametrize("fault", CASES, ids=lambda fault: fault.__name__)
def test_the_verdict_fits_one_screen_and_its_cost_is_about_linear(fault):
    _, small = examine(fault, SIZE // 8)
    findings, large = examine(fault, SIZE)
    print(f"{small:.3f} s for {SIZE // 8} ranks, {large:.3f} s for {SIZE}")
    verdict = findings[0].verdict
    assert (verdict.cause, len(verdict.culprits)) == CASES[fault]
    assert len(verdict.message.splitlines()) <= 40
    assert large < 3 * 8 * small


def test_a_report_grows_with_the_job_and_not_with_its_square(tmp_path):
    job = JobSnapshot(2048, NOW, tuple(idle_ranks(2048)))
    add_to_report(tmp_path, lost_half(2048), job)
    assert (tmp_path / FILE_NAME).stat().st_size < 2048 * 2000
    assert read_report(tmp_path / FILE_NAME).snapshot == job
