"""Works out what a job was doing when a SIGINT or SIGTERM reached it.

The signal ends the very waits that a user wants explained: calls are interrupted, and ranks leave. The
ledgers keep enough to undo that.
"""

from __future__ import annotations

from msgspec.structs import replace

from hangless.diagnosis.model._job_index import SAME_EVENT_WINDOW, is_blameless, recovered_since
from hangless.diagnosis.model._root_cause import signal_times
from hangless.record._snapshot import (
    POINT_TO_POINT,
    JobSnapshot,
    Membership,
    Operation,
    RankSnapshot,
    Stacks,
    State,
    Thread,
)

# Stacks that were sampled this shortly before the signal are better than a traceback: they have all threads.
_MAX_FRESH_STACK_AGE = 1.0


def stopped_at(job: JobSnapshot) -> float | None:
    """When the first signal came that a rank did not get over. None if there was none."""
    times = (time for rank in job.ranks for time in signal_times(rank) if not recovered_since(rank, time))
    return min(times, default=None)


def before_signal(job: JobSnapshot) -> JobSnapshot:
    """The job as it was when it was told to stop; unchanged if it never was.

    A call that went on to finish stays finished, since that shows that the job was not hung.
    """
    at = stopped_at(job)
    return job if at is None else replace(job, ranks=tuple(_rank_before(rank, at) for rank in job.ranks))


def last_call_at(job: JobSnapshot) -> float:
    """When a call last began or finished on any rank."""
    return max((_last_change(rank.operations) for rank in job.ranks), default=0.0)


def _last_change(calls: tuple[Operation, ...]) -> float:
    return max((max(call.issued_at, call.finished_at) for call in calls), default=0.0)


def _rank_before(rank: RankSnapshot, at: float) -> RankSnapshot:
    since = at - SAME_EVENT_WINDOW  # A rank may be interrupted just before the signal is noted.
    interrupted = {view.key for view in rank.groups if _was_interrupted(view, since)}
    late = [call for call in rank.operations if call.issued_at > at and call.state is not State.DONE]
    calls = tuple(
        _call_before(call, at, call.group in interrupted) for call in rank.operations if call not in late
    )
    return replace(
        rank,
        changed_at=rank.changed_at if rank.changed_at < since else _last_change(calls),
        # Or the ranks that ended first would seem to have fallen silent before the others.
        heartbeat_at=min(rank.heartbeat_at, at),
        groups=tuple(_view_before(view, since, late) for view in rank.groups),
        operations=calls,
        signal=None,
        left=rank.left if rank.left and rank.left.at < since else None,
        death=rank.death if rank.death and rank.death.at < since else None,
        stacks=_stacks_before(rank, at),
    )


def _was_interrupted(view: Membership, since: float) -> bool:
    """Whether the signal stopped the group's calls while the rank was there to wait for them."""
    was_aborted = view.abort is not None and view.abort.interrupted and view.abort.at >= since
    # An exception in a wait fails the calls first, and the rank records the abort a moment later.
    has_no_reason_yet = not (view.watched or view.abort or view.verdict or view.left)
    return was_aborted or has_no_reason_yet or (view.verdict is not None and is_blameless(view.verdict))


def _view_before(view: Membership, since: float, late: list[Operation]) -> Membership:
    """`late` are the calls that the rank made only after the signal."""
    if view.left and view.left.at < since:
        return view
    seqs = [call.seq - 1 for call in late if call.group == view.key and call.kind not in POINT_TO_POINT]
    is_older = view.verdict is not None and 0 < view.failed_at < since
    return replace(
        view,
        issued=min([view.issued, *seqs]),
        abort=view.abort if view.abort and view.abort.at < since else None,
        verdict=view.verdict if is_older else None,
        left=None,
    )


def _call_before(call: Operation, at: float, was_interrupted: bool) -> Operation:
    if call.state is State.FAILED and call.finished_at >= at - SAME_EVENT_WINDOW:
        waiters = call.waiters or int(was_interrupted)
        call = replace(call, state=State.PENDING, finished_at=0.0, waiters=waiters)
    if call.state is not State.PENDING or call.blocked_at <= at:
        return call
    return replace(call, blocked_at=at, waited=max(0.0, call.waited - (call.blocked_at - at)))


def _stacks_before(rank: RankSnapshot, at: float) -> Stacks | None:
    """Stacks that were sampled since the rank's last call, or else where KeyboardInterrupt was raised."""
    last_done = max((call.finished_at for call in rank.operations if call.state is State.DONE), default=0.0)
    sampled = rank.stacks if rank.stacks and rank.stacks.taken_at > last_done else None
    if sampled and abs(at - sampled.taken_at) < _MAX_FRESH_STACK_AGE:
        return sampled
    for left in (rank.left, *(view.left for view in rank.groups)):
        if left and left.failure and left.failure.type.endswith("KeyboardInterrupt"):
            return Stacks(at, (Thread("MainThread", left.failure.frames),))
    return sampled
