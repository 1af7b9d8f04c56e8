"""Cycles in the order of work on streams. It is fixed once enqueued, so no thread can break them."""

from __future__ import annotations

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._job_index import COUNT_FOR
from hangless.diagnosis.model._stream_cycles import call_knots
from hangless.diagnosis.model._stream_waits import SETTLED
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules import _deadlock as deadlock


def find_stream_deadlocks(graph: WaitGraph, docket: Findings) -> None:
    job = graph.job
    settled = [
        wait
        for wait in docket.waits_in(key for key in job.cuda_parts if key not in docket.closed)
        if wait.call.on_stream and wait.waited >= SETTLED and not job.frozen(wait.rank)
    ]
    stalled = {wait.rank for wait in settled}
    for knot in call_knots(settled, through_hosts=False):
        waits = [wait for own in knot.values() for wait in own]
        at_once = max(wait.blocked_at - wait.waited for wait in waits) < min(w.blocked_at for w in waits)
        if not at_once or any(wait.call.group in docket.closed for wait in waits):
            continue
        needs = dict.fromkeys(wait.need for wait in waits)
        # A rank that is still running may yet join one side, and change the minority.
        is_counted = all(stalled.issuperset(need.ranks) for need in needs)
        if not is_counted and min(wait.waited for wait in waits) < COUNT_FOR:
            docket.hold(wait.call.group for wait in waits)
            continue
        cells = evidence.call_cells(job)
        queued = ((rank, call) for need in needs for rank, call in need.queued.items() if rank in knot)
        notes = [
            "The calls that they need are queued behind those on CUDA streams, which no thread can change:",
            *text.table((rank, cells(call)) for rank, call in queued),
        ]
        told = list(dict.fromkeys(waits + graph.behind(knot, docket.closed)))
        docket.fail(deadlock.word(graph, knot, told, "deadlock", notes), {w.call.group for w in told}, told)
