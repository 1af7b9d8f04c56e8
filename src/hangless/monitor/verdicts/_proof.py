"""Decides whether a verdict on watched groups proves that the job cannot go on."""

from __future__ import annotations

from collections.abc import Collection

from hangless.record._snapshot import JobSnapshot, Operation, State
from hangless.record._verdict import Cause, Verdict

# The other causes rest on a wait alone, which may yet end. A deadlock has a verdict only on proof, or once
# it has had the time that the user allows.
_PROVED_CAUSES = (Cause.DIED, Cause.RAISED, Cause.ABORTED, Cause.MISMATCH, Cause.DEADLOCK)


def is_proof(job: JobSnapshot, verdict: Verdict, groups: Collection[str]) -> bool:
    """A rank may exit by design, while a thread of another still listens for it. So that needs more."""
    if verdict.cause is not Cause.EXITED:
        return verdict.cause in _PROVED_CAUSES
    calls = (call for rank in job.ranks for call in rank.operations if call.group in groups)
    return any(map(_holds_up_its_rank, calls))


def _holds_up_its_rank(call: Operation) -> bool:
    """Once torch has raised for a call, it is for the program to end or to go on."""
    is_in_background = call.stack is not None and call.stack.name != "MainThread"
    is_blocked = call.awaited and not (call.error or is_in_background)
    return call.state is State.PENDING and (call.on_stream or is_blocked)
