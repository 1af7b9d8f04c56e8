"""Which ranks a shrink need not wait for."""

from __future__ import annotations

from collections.abc import Sequence

from hangless.diagnosis._job import went_on
from hangless.record._snapshot import SHRINKING, JobSnapshot, RankSnapshot
from hangless.record._verdict import Cause


def left_out(job: JobSnapshot, key: str, members: Sequence[int]) -> dict[int, str]:
    """The members that cannot be in the new group, each with the reason."""
    frozen_at: dict[int, float] = {}
    for rank in job.ranks:
        for view in rank.groups:
            if view.verdict and view.verdict.cause is Cause.FROZEN:
                for culprit in view.verdict.culprits:
                    frozen_at[culprit] = max(frozen_at.get(culprit, 0.0), view.failed_at)
    reasons = {rank.rank: _reason(rank, key, frozen_at.get(rank.rank)) for rank in job.ranks}
    return {member: reason for member in members if (reason := reasons.get(member))}


def _reason(rank: RankSnapshot, key: str, frozen_at: float | None) -> str | None:
    if rank.death or rank.left:
        return "it has ended"
    view = next((view for view in rank.groups if view.key == key), None)
    if view and view.left and view.left.how != SHRINKING:
        return f"it {view.left.how}"
    # A rank that has completed a call since has recovered, and is waited for like any other.
    if frozen_at is not None and not went_on(rank, frozen_at):
        return "it was frozen"
    return None


def earlier_decision(job: JobSnapshot, key: str) -> tuple[int, ...] | None:
    """What an arbiter that has since been lost told some of the ranks."""
    views = (view for rank in job.ranks for view in rank.groups if view.key == key)
    return next((view.shrunk_to for view in views if view.shrunk_to), None)
