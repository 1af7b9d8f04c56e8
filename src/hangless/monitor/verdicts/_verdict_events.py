"""Gives each verdict one event, although several diagnoses on this host may come to it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from hangless.diagnosis._area import last_failure
from hangless.diagnosis._event import event_of
from hangless.monitor._protocol import JobInfo
from hangless.record._events import Event, EventKind
from hangless.record._folders import claim_message
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict

_LOSSES = (Cause.DIED, Cause.EXITED, Cause.RAISED, Cause.UNREACHABLE)

Publish = Callable[[JobSnapshot, Event], None]
"""Publishes an event that was drawn from this snapshot."""


def publish_nothing(job: JobSnapshot, event: Event) -> None:
    """The `Publish` of a diagnoser whose caller sees to the events."""


class VerdictEvents:
    """Publishes a diagnoser's verdicts, unless a rank, an earlier monitor or the launcher has."""

    def __init__(self, job: JobInfo, publish: Publish) -> None:
        self._job = job
        self._publish = publish
        self._seen: set[Verdict | str] = set()

    def publish_once(self, job: JobSnapshot, verdict: Verdict, groups: Collection[str]) -> None:
        """`groups` has the keys of the groups that the verdict fails."""
        subject = _subject(job, verdict, groups)
        if self._publish is publish_nothing or not self._seen.isdisjoint((verdict, subject)):
            return
        self._seen.update((verdict, subject))
        folder = self._job.ledger_folder
        is_first = not folder or claim_message(Path(folder), subject)
        if is_first and self._job.event_claims().claim_for_monitor(verdict):
            self._publish(job, event_of(EventKind.VERDICT, verdict, job))


def _subject(job: JobSnapshot, verdict: Verdict, groups: Collection[str]) -> str:
    """Equal for the verdicts on one fault. A rank's end is one fault, whenever each of its groups notices."""
    who = f"{verdict.cause} of {verdict.culprits}"
    if verdict.cause not in _LOSSES or not verdict.culprits:
        return f"{who} in {sorted(groups)}"
    first = next((rank for rank in job.ranks if rank.rank == verdict.culprits[0]), None)
    if first and verdict.cause is Cause.RAISED and (failure := last_failure(first)):
        return f"{who} with {failure.type}: {failure.text}"
    if first and verdict.cause is Cause.EXITED:  # It may have left one group long before it leaves the job.
        left = next((view.left for view in first.groups if view.left and view.key in groups), first.left)
        return f"{who}, which {left.how} at {left.site}" if left else who
    return who
