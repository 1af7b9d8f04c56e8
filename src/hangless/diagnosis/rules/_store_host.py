"""Whom to blame for a default group that does not form, where rank 0 serves the store.

Torch then holds rank 0 back until all other ranks have connected, and holds those back while rank 0 does not
answer. So a rank can be missing through no fault of its own. A waiting rank marks its creation of the group
with what it sees of the store.
"""

from __future__ import annotations

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.record._snapshot import Arguments
from hangless.record._verdict import Cause, Verdict

# Ledgers store these texts.
STORE_ANSWERS = Arguments(text="rank 0's store answers")
STORE_IS_SILENT = Arguments(text="rank 0's store is silent")


def ranks_at_fault(job: JobIndex, wait: Wait, missing: list[int]) -> list[int]:
    """Those of the ranks missing from this call that no other missing rank keeps away."""
    if wait.call.arguments is None or 0 not in missing:
        return missing
    if wait.call.arguments == STORE_IS_SILENT:
        return [0]
    if wait.call.arguments == STORE_ANSWERS and not job.frozen(0):
        return [rank for rank in missing if rank != 0] or missing
    return missing


def silent_store_verdict(job: JobIndex, wait: Wait) -> Verdict | None:
    """The verdict on a rank 0 that is known only by the silence of its store. None for any other wait."""
    if wait.call.arguments != STORE_IS_SILENT or 0 in job.ranks:
        return None
    message = text.compose(
        f"{text.ranks([0])} is stopped or stuck, so the job's store does not answer",
        ["Waiting:", *evidence.waiting(job, wait.need.waits)],
        ["Check that its process runs, and that its host can be reached."],
    )
    return Verdict(Cause.FROZEN, (0,), message)
