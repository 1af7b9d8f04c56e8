"""Which ranks a shrink need not wait for."""

from __future__ import annotations

from collections.abc import Sequence

from hangless.diagnosis.model._job_index import recovered_since
from hangless.diagnosis.model._silent_hosts import is_past_limit, may_be_late_heartbeat
from hangless.record._snapshot import SHRINKING, JobSnapshot, RankSnapshot
from hangless.record._verdict import Cause, Verdict


def left_out(job: JobSnapshot, key: str, members: Sequence[int]) -> dict[int, str]:
    """The members that cannot be in the new group, each with the reason."""
    frozen_at = _named_at(job, Cause.FROZEN)
    lost = _named_at(job, Cause.UNREACHABLE)
    reasons = {}
    for rank in job.ranks:
        if reason := _reason(rank, key, frozen_at.get(rank.rank), rank.rank in lost):
            reasons[rank.rank] = reason
    return {member: reasons[member] for member in members if member in reasons}


def _named_at(job: JobSnapshot, cause: Cause) -> dict[int, float]:
    """The culprits of all verdicts with this cause, and when each was last named."""
    latest: dict[Verdict, float] = {}
    for rank in job.ranks:
        for view in rank.groups:
            if view.verdict and view.verdict.cause is cause:
                latest[view.verdict] = max(latest.get(view.verdict, 0.0), view.failed_at)
    return {
        rank: latest[verdict]
        for verdict in sorted(latest, key=latest.__getitem__)
        for rank in verdict.culprits
    }


def _reason(rank: RankSnapshot, key: str, frozen_at: float | None, was_lost: bool) -> str | None:
    """Why the shrink goes on without this rank; None if it waits for it."""
    if rank.death or rank.left:
        return "it has ended"
    view = next((view for view in rank.groups if view.key == key), None)
    if view and view.left and view.left.how != SHRINKING:
        return f"it {view.left.how}"
    silence = rank.silence
    if silence and silence.ever_heard:
        # A host that answers again is waited for. After a partition, the verdicts name both sides.
        is_still_lost = was_lost and not may_be_late_heartbeat(silence)
        if is_still_lost or is_past_limit(silence):
            return "its host could not be reached"
    # A rank that has completed a call since has recovered, and is waited for like any other.
    if frozen_at is not None and not recovered_since(rank, frozen_at):
        return "it was frozen"
    return None


def earlier_decision(job: JobSnapshot, key: str) -> tuple[int, ...] | None:
    """The members of the shrunk group, if an arbiter that has since been lost told them to any rank."""
    views = (view for rank in job.ranks for view in rank.groups if view.key == key)
    return next((view.shrunk_to for view in views if view.shrunk_to), None)
