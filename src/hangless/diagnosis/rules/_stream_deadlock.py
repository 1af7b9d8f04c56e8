"""The rule for cycles in the order of work on CUDA streams.

That order is fixed once the work is enqueued. No thread can break such a cycle, so it needs no stacks as
proof.
"""

from __future__ import annotations

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._job_index import LATE_RANK_TIMEOUT
from hangless.diagnosis.model._stream_cycles import find_call_cycles
from hangless.diagnosis.model._stream_waits import STREAM_SETTLE_DELAY
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules import _deadlock as deadlock
from hangless.record._snapshot import POINT_TO_POINT

_BATCH_THEM = (
    "NCCL runs even isend and irecv one after another. "
    "Pass them to one batch_isend_irecv, or let one side send while the other receives."
)


def find_stream_deadlocks(graph: WaitGraph, findings: Findings) -> None:
    """Fails the groups whose started calls each need a call that is queued behind another of them."""
    job = graph.job
    settled = [
        wait
        for wait in findings.waits_in(key for key in job.cuda_parts if key not in findings.closed)
        if wait.call.on_stream and wait.waited >= STREAM_SETTLE_DELAY and not job.frozen(wait.rank)
    ]
    stalled = {wait.rank for wait in settled}
    for cycle in find_call_cycles(settled, through_hosts=False):
        waits = [wait for own in cycle.values() for wait in own]
        # Ranks are read one after another, so the waits must be shown to have overlapped.
        at_once = max(wait.blocked_at - wait.waited for wait in waits) < min(w.blocked_at for w in waits)
        if not at_once or any(wait.call.group in findings.closed for wait in waits):
            continue
        needs = dict.fromkeys(wait.need for wait in waits)
        # A rank that is still running may yet join one side, and change the minority.
        has_all_votes = all(stalled.issuperset(need.ranks) for need in needs)
        if not has_all_votes and min(wait.waited for wait in waits) < LATE_RANK_TIMEOUT:
            findings.hold(wait.call.group for wait in waits)
            continue
        cells = evidence.call_cells(job)
        queued = ((rank, call) for need in needs for rank, call in need.queued.items() if rank in cycle)
        notes = [
            "The calls that they need are queued behind those on CUDA streams, which no thread can change:",
            *text.table((rank, cells(call)) for rank, call in queued),
        ]
        affected = list(dict.fromkeys(waits + graph.waits_behind(cycle, findings.closed)))
        next_step = _BATCH_THEM if all(wait.call.kind in POINT_TO_POINT for wait in waits) else ""
        findings.fail(
            deadlock.deadlock_verdict(graph, cycle, affected, "deadlock", notes, next_step),
            {w.call.group for w in affected},
            affected,
        )
