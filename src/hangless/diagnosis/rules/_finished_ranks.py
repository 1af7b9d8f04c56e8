"""The rule for calls that need a rank which has finished its part of a test.

Such a rank lives on, with its groups open, but the test harness gives it nothing to run until all ranks have
finished. No ledger shows that, so the harness applies this rule and not the monitor.
"""

from __future__ import annotations

from collections.abc import Collection

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._stream_waits import STREAM_SETTLE_DELAY
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict


def find_waits_for_finished(snapshot: JobSnapshot, finished: Collection[int], what: str) -> Finding | None:
    """The failure of the ranks that can never go on, because all their threads wait for finished ranks.

    `finished` are the ranks whose main thread had finished `what`, such as "the test", before they were read.
    """
    job = JobIndex(snapshot)
    graph = WaitGraph(job)
    at_rest = {rank for rank in finished if _count_threads(job, rank) == 1}
    waits: list[Wait] = []
    culprits: set[int] = set()
    for rank, own in graph.by_rank.items():
        hopeless = {wait: needed for wait in own if (needed := _needed(job, wait, at_rest))}
        if hopeless and sum(wait.call.waiters for wait in hopeless) == _count_threads(job, rank, hopeless):
            waits += hopeless
            culprits.update(*hopeless.values())
    if not waits:
        return None
    keys = frozenset(wait.call.group for wait in waits)
    them = "them" if len(culprits) > 1 else "it"
    message = text.compose(
        f"{text.ranks(culprits)} finished {what} while others waited for {them} "
        f"({evidence.place(job, waits[0].call)})",
        ["Waiting:", *evidence.waiting(job, waits)],
        evidence.divergence(job, keys),
        [f"Look for an early return on {text.ranks(culprits)}, or a branch that only the others took."],
    )
    verdict = Verdict(Cause.ABSENT, tuple(sorted(culprits)), message)
    return Finding(Action.RAISE, verdict, keys, tuple(sorted({wait.rank for wait in waits})))


def _count_threads(job: JobIndex, rank: int, hopeless: Collection[Wait] = ()) -> int | None:
    """How many of the rank's threads could make a call.

    None if that is not known, or if a call other than the `hopeless` ones may yet run a future's callback.
    """
    state = job.rank(rank)
    stacks = state.stacks
    if stacks is None or not stacks.complete or stacks.taken_at <= state.changed_at or state.unrecorded:
        return None
    with_futures = {call.id for call in job.pending[rank] if call.has_future and not call.on_stream}
    return None if with_futures.difference(wait.call.id for wait in hopeless) else len(stacks.threads)


def _needed(job: JobIndex, wait: Wait, at_rest: set[int]) -> set[int]:
    """The ranks at rest without which this call cannot finish."""
    need = wait.need
    if job.verdict(wait.call.group) or need.is_uncertain or wait.blocked_at <= need.since:
        return set()
    if wait.call.on_stream and wait.waited < STREAM_SETTLE_DELAY:
        return set()
    # A stream goes on to its queued calls by itself, and a rank that has left gets the monitor's verdict.
    missing = set(need.ranks).difference(need.queued, job.gone(wait.call.group))
    if need.any_one and not at_rest.issuperset(missing - {wait.rank}):
        return set()
    return missing & at_rest
