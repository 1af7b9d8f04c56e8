"""Decides whether the monitor prints a post-mortem, or leaves that to `hangless run`."""

from __future__ import annotations

from hangless.monitor._protocol import JobInfo
from hangless.record._run_folder import claim_printing
from hangless.record._verdict import Cause, Verdict


def claims_post_mortem(job: JobInfo, verdict: Verdict) -> bool:
    """Whether this monitor is to print a verdict that no rank has received. If so, the launcher will not."""
    # `hangless run` prints only a verdict that has ended a rank. After a mismatch that was found this late,
    # all ranks have ended well.
    launcher_prints = job.launcher_speaks and verdict.cause is not Cause.MISMATCH
    return not job.quiet and not launcher_prints and claim_printing(verdict.message)
