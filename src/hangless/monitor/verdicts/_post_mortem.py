"""The last diagnosis of a job, made once all its ranks have ended.

It finds the failure that no rank waited for, because the launcher killed the other ranks first.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from hangless.diagnosis._post_mortem import post_mortem
from hangless.diagnosis.model._job_index import is_blameless, shared_verdict
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.record._report import FILE_NAME
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict, is_undiagnosed


class Outcome(NamedTuple):
    """How a job has ended."""

    failed: bool
    new_verdict: Verdict | None = None
    """The verdict if no diagnosis has given a rank one, in which case it is still to be printed."""


def run_post_mortem(
    job: JobSnapshot, diagnoser: Diagnoser, *, spans_hosts: bool, reports_undiagnosed: bool = False
) -> Outcome:
    """Diagnoses a job that ended before `diagnoser` had a verdict on it, and writes the report.

    With `reports_undiagnosed`, a verdict that ranks have given themselves counts as new.
    """
    diagnoser.warn_of_finished_calls(job)
    if diagnoser.report_folder and os.path.exists(Path(diagnoser.report_folder, FILE_NAME)):
        return Outcome(
            failed=True
        )  # `hangless run` found the job hung, and saw more than is left to see now.
    verdict = post_mortem(job)
    if verdict is None:
        return Outcome(failed=False)
    held = (shared_verdict(rank.rank, view) for rank in job.ranks for view in rank.groups)
    failures = (each for each in held if each and not is_blameless(each))
    ranks_have_verdict = any(not (reports_undiagnosed and is_undiagnosed(each)) for each in failures)
    if spans_hosts:
        readable = {rank.rank for rank in job.ranks if rank.has_ledger and not rank.silence}
        if not readable.issuperset(verdict.culprits):  # A host that went silent may have ended well.
            return Outcome(failed=False)
        if ranks_have_verdict:  # The report is left to the host on which that verdict was made.
            return Outcome(failed=True)
    verdict = diagnoser.write_report(job, verdict)
    return Outcome(failed=True, new_verdict=None if ranks_have_verdict else verdict)
