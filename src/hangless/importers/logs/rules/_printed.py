"""Takes over the verdict that hangless printed while the job ran, since that saw more than any log shows."""

from __future__ import annotations

from dataclasses import replace

from hangless.importers._result import Certainty, Conclusion
from hangless.importers.logs._events import Blame, Event, Role
from hangless.importers.logs._timeline import Timeline, is_before, is_clearly_before
from hangless.importers.logs.rules import _wording as wording
from hangless.record._verdict import Area, Cause

_LOSSES = (Cause.DIED, Cause.RAISED, Cause.UNREACHABLE)


def with_printed_verdict(timeline: Timeline, other: Conclusion) -> Conclusion:
    """The last printed verdict, or else `other`, the conclusion from the rest of the log.

    That one can still know why a rank was lost, as from the kernel's or the scheduler's lines.
    """
    printed = [event for event in timeline.with_role(Role.VERDICT) if not _is_of_earlier_run(timeline, event)]
    if not printed or not isinstance(blame := printed[-1].detail, Blame):
        return other
    last = printed[-1]
    cause = last.meaning.cause
    is_firm = other.certainty in (Certainty.CERTAIN, Certainty.LIKELY)
    has_same_culprits = other.verdict.culprits == blame.culprits and other.verdict.cause is cause
    if is_firm and has_same_culprits and cause in _LOSSES:
        return other
    own = wording.verdict(
        cause,
        blame.culprits,
        Certainty.LIKELY,
        last.what,
        wording.other_reports(timeline, []),
        wording.advice(last.meaning.advice),
        evidence=[last],
        area=last.meaning.area,
    )
    is_same_loss = other.verdict.cause is cause or (is_firm and other.area is Area.HARDWARE)
    if cause in _LOSSES and is_same_loss and set(other.verdict.culprits) <= set(blame.culprits):
        return replace(own, area=other.area, hosts=other.hosts, quotes=own.quotes + other.quotes)
    return own


def _is_of_earlier_run(timeline: Timeline, verdict: Event) -> bool:
    """Whether Slurm ended the job twice, as after a requeue, and the verdict is above the second end."""
    stops = timeline.with_role(Role.STOP)
    return any(
        first.ends_the_job and is_clearly_before(first, last) and is_before(verdict, last)
        for first in stops
        for last in stops
        if last.ends_the_job
    )
