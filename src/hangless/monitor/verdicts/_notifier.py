"""Tells this host's ranks what the diagnosis has found, each thing once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hangless.diagnosis.model._job_index import is_blameless
from hangless.monitor._protocol import Fail, Gone, Log, Message, StopJudged, Trace
from hangless.monitor.net._messages import GroupFailure
from hangless.record._event_claims import EventClaims
from hangless.record._events import Event
from hangless.record._run_folder import report_watched_failure
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import REPORT_LINE, Verdict


class Notifier:
    """The `VerdictSink` that sends messages to the ranks of this host."""

    def __init__(
        self,
        send: Callable[[int, Message], bool],
        print_verdict: Callable[[JobSnapshot, GroupFailure], None] = lambda job, failure: None,
        publish: Callable[[Event], None] = lambda event: None,
        claims: EventClaims | None = None,
    ) -> None:
        """`send` returns whether the message is on its way to that rank. If not, it is tried again later."""
        self.decided: dict[str, Verdict] = {}
        """The first verdict that arrived for each group, by the group's key."""
        self.has_verdict = False
        """A verdict on a fault has arrived, even if it concerns no group on this host."""
        self.publish = publish
        """Publishes an event on this host."""
        self._claims = claims
        self._send = send
        self._print_verdict = print_verdict
        self._sent: set[tuple[int, int | str]] = set()  # A rank, and a dead rank or a group's key.
        self._printed: set[Verdict] = set()

    def notify_deaths(self, job: JobSnapshot, dead: Sequence[int]) -> None:
        for rank in job.ranks:
            if not (rank.death or rank.left or rank.silence):
                for dead_rank in dead:
                    self._send_once(rank.rank, dead_rank, Gone(dead_rank))

    def deliver(self, job: JobSnapshot, failures: Sequence[GroupFailure]) -> None:
        for failure in failures:
            # A job that was told to stop may have been hung, which only its post-mortem will say.
            self.has_verdict |= not is_blameless(failure.verdict)
            # For a moment there may be two coordinators, each with its own words for the same failure.
            is_repeated = bool(failure.completed) and failure.completed.keys() <= self.decided.keys()
            for key in failure.completed:
                self.decided.setdefault(key, failure.verdict)
            for rank in job.ranks:
                for group in rank.groups:
                    if group.key in failure.completed and not group.left and not group.verdict:
                        message = Fail(self.decided[group.key], (group.key,), failure.completed[group.key])
                        self._send_once(rank.rank, group.key, message)
            if not (failure.blameless or is_repeated or failure.verdict in self._printed):
                self._printed.add(failure.verdict)
                self.note_published(failure.verdict)
                self._print_verdict(job, failure)
                if failure.watched:  # No rank may ever end over it, so the launcher would not look.
                    report_watched_failure(failure.verdict, ends_job=failure.ends_job)

    def note_published(self, verdict: Verdict) -> None:
        """Tells `hangless run` that this verdict has its event, which another host may have published."""
        if self._claims and REPORT_LINE in verdict.message:
            self._claims.claim_for_monitor(verdict)

    def request_traces(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            self._send(rank, Trace())

    def release_stopped(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            self._send(rank, StopJudged())

    def log(self, rank: int, text: str) -> None:
        self._send(rank, Log(text))

    def _send_once(self, rank: int, subject: int | str, message: Message) -> None:
        if (rank, subject) not in self._sent and self._send(rank, message):
            self._sent.add((rank, subject))
