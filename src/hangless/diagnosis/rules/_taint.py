"""The rule for groups whose CUDA calls are queued behind a failed call.

Aborting that call lets them run, on whatever it left in its output. So they must fail too.
"""

from __future__ import annotations

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._wait_graph import WaitGraph


def find_tainted(graph: WaitGraph, findings: Findings) -> None:
    """Passes each failed CUDA group's verdict on to the groups that are queued behind it."""
    job = graph.job
    failed = [key for key in job.cuda_parts if findings.closed.get(key)]
    for key in failed:  # It grows meanwhile.
        verdict = findings.closed[key]
        for rank in {wait.rank for wait in findings.waits_in([key])}:
            is_behind = False  # Whether a stream of this rank was ordered after a call of the failed group.
            for call in job.pending[rank]:
                if call.group == key:
                    is_behind = is_behind or bool(call.timed_waiters)
                elif verdict and is_behind and call.queued and not findings.closed.get(call.group):
                    findings.fail(verdict, [call.group], findings.waits_in([call.group]))
                    failed.append(call.group)
