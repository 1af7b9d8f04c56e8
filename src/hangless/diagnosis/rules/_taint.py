"""The rule for groups whose CUDA calls are queued behind a failed call.

Aborting that call lets them run, on whatever it left in its output. So they must fail too.
"""

from __future__ import annotations

from collections.abc import Iterator

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._wait_graph import WaitGraph


def find_tainted(graph: WaitGraph, findings: Findings) -> None:
    """Passes each failed CUDA group's verdict on to the groups that are queued behind it."""
    job = graph.job
    failed = [key for key in job.cuda_parts if findings.closed.get(key)]
    for key in failed:  # It grows meanwhile.
        verdict = findings.closed[key]
        for other in (*_behind_unseen_calls(job, key), *_behind_recorded_calls(job, findings, key)):
            if verdict and not findings.closed.get(other):
                findings.fail(verdict, [other], findings.waits_in([other]))
                failed.append(other)


def _behind_recorded_calls(job: JobIndex, findings: Findings, key: str) -> Iterator[str]:
    """The groups with a call that is queued behind a pending one of this group."""
    for rank in {wait.rank for wait in findings.waits_in([key])}:
        is_behind = False  # Whether a stream of this rank was ordered after a call of the failed group.
        for call in job.pending[rank]:
            if call.group == key:
                is_behind = is_behind or bool(call.timed_waiters)
            elif is_behind and call.queued:
                yield call.group


def _behind_unseen_calls(job: JobIndex, key: str) -> Iterator[str]:
    """The groups whose calls may be behind one of this group that a graph runs with no record of its own."""
    # A rank that has the verdict has been told already, and makes any later calls in that knowledge.
    for rank in job.members_without_verdict(key):
        if job.has_unseen_calls(rank, key):
            yield from (call.group for call in job.pending[rank] if call.queued)
            yield from (
                view.key for view in job.ranks[rank].groups if view.has_unseen_calls and not view.left
            )
