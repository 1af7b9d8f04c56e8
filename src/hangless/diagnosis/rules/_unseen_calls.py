"""The rule for groups whose calls a CUDA graph may run without a record.

No wait of theirs can be seen, so a member's failure is enough to fail them. A member that ends well is not.
"""

from __future__ import annotations

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._root_cause import RootCauses
from hangless.diagnosis.rules._lost_rank_text import lost_rank_verdict


def find_lost_to_graphs(job: JobIndex, root_causes: RootCauses, findings: Findings) -> None:
    """Fails each such group that has a failed member, and another that could replay."""
    for key in job.cuda_parts:
        failed = [rank for rank in job.gone(key) if _has_failed(job, rank, key)]
        if not failed or key in findings.closed:
            continue
        if not any(job.has_unseen_calls(rank, key) for rank in job.members_without_verdict(key)):
            continue
        found = [root_causes.of_gone(rank, key) for rank in failed]
        known = [root_cause for root_cause in found if root_cause]
        if len(known) < len(found):
            findings.hold([key])
            continue
        first = min(known, key=lambda root_cause: root_cause.at)
        # When the whole job is told to stop, the others may be saving their work, and must not be disturbed.
        if first.verdict is None or first.verdict.culprits:
            findings.fail(lost_rank_verdict(job, [first], keys=[key]), [key], findings.waits_in([key]))


def _has_failed(job: JobIndex, rank: int, key: str) -> bool:
    """Whether this gone member has failed, and not just finished.

    A healthy program may destroy its group inside an `except`, so then the process's end has to show it.
    """
    state = job.rank(rank)
    left, death = state.left, state.death
    if left and left.how == "exited":
        return bool(left.failure or left.status)
    if death is None or job.left_cleanly(rank, key):
        return False
    return left is None or bool(death.signal or death.status)
