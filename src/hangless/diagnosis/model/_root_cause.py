"""Whose fault it is that a rank is gone or aborted: its own, an earlier failure's, or nobody's.

One failure brings down many ranks: some raise its verdict, and the launcher signals the rest. This file
traces each of those ends back to the first.
"""

from __future__ import annotations

from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import (
    SAME_EVENT_WINDOW,
    JobIndex,
    is_culprit,
    received_at,
    recovered_since,
    shared_verdict,
)
from hangless.record._snapshot import Abort, Departure, Failure, RankSnapshot, State
from hangless.record._verdict import Cause, Verdict

STOP_SIGNALS = ("SIGTERM", "SIGINT")

_MAX_SIGNAL_SPREAD = 1.0
"""How late a rank may notice a signal that was sent to all."""
_CROSS_HOST_SIGNAL_TIMEOUT = 0.25
"""How long a signal to all ranks, and the news of it, may take to cross hosts.

After that, a rank that alone was signalled is blamed.
"""
_MAX_SHUTDOWN_TIME = 60.0
"""How long a launcher's clean-up, or a handler's last checkpoint, may take.

A failure or signal that is older than this does not explain a rank's end.
"""


class RootCause(NamedTuple):
    """The event to which a rank's end or abort goes back, and the rank where it happened."""

    cause: Cause
    rank: int
    at: float
    departure: Departure | None = None
    failure: Failure | None = None
    abort: Abort | None = None
    verdict: Verdict | None = None
    """Set if the rank only passes on this verdict, and is not to be named itself."""
    signalled: bool = False
    """It was told to stop, at `at`."""


def _passed_on(rank: int, verdict: Verdict, at: float) -> RootCause:
    """The cause of a rank that is only the victim of this verdict."""
    return RootCause(verdict.cause, rank, at, verdict=verdict)


def as_victim(rank: RankSnapshot, *, gone: bool) -> RootCause | None:
    """The first verdict that this rank received and has not got over, as the cause of what it does now."""
    for view in sorted(rank.groups, key=received_at):
        verdict = shared_verdict(rank.rank, view)
        if verdict is None:
            continue
        last = rank.operations[-1] if rank.operations else None
        ran_into_it = last and last.group == view.key and last.state is State.FAILED
        if recovered_since(rank, view.failed_at) and not ran_into_it:
            continue
        if _excuses(verdict, rank, gone=gone):
            return _passed_on(rank.rank, verdict, view.failed_at)
    # It may have failed in another job, and be on its way out of this one for that reason.
    for link in rank.links:
        is_current = not recovered_since(rank, link.failed_at)
        if link.verdict and is_current and _excuses(link.verdict, rank, gone=gone):
            return _passed_on(rank.rank, link.verdict, link.failed_at)
    return None


def _excuses(verdict: Verdict, rank: RankSnapshot, *, gone: bool) -> bool:
    """A culprit answers for what it does next, unless that is to leave over the same error."""
    shared_error = gone and verdict.cause in (Cause.MISMATCH, Cause.DEADLOCK)
    return shared_error or not is_culprit(rank.rank, verdict)


def signal_times(rank: RankSnapshot) -> list[float]:
    """The times at which the rank showed that a SIGINT or SIGTERM had reached it."""
    times = [rank.signal.at] if rank.signal else []
    times += [view.abort.at for view in rank.groups if view.abort and view.abort.interrupted]
    for left in (rank.left, *(view.left for view in rank.groups)):
        if left and left.failure and left.failure.type.endswith("KeyboardInterrupt"):
            times.append(left.at)
    if rank.death and rank.death.signal in STOP_SIGNALS:
        times.append(rank.death.at)
    return times


class RootCauses:
    """Finds the root causes of the ends and aborts in one snapshot.

    Its methods return None while it is too early to tell whether a signal went to the whole job.
    """

    def __init__(self, job: JobIndex) -> None:
        self._job = job
        self._whole_job: dict[float, bool] = {}
        """The results of `_all_signalled`, by time."""

    def of_gone(self, rank: int, key: str) -> RootCause | None:
        """Why this rank is gone from this group."""
        view = self._job.views[key].get(rank)
        return self._resolve(_own_cause(self._job.ranks[rank], view.left if view else None))

    def of_abort(self, rank: int, abort: Abort) -> RootCause | None:
        """Why this rank aborted a group."""
        return self._resolve(
            RootCause(Cause.ABORTED, rank, abort.at, abort=abort, signalled=abort.interrupted)
        )

    @cached_property
    def failures(self) -> list[RootCause]:
        """The ends that a launcher reacts to, which are all but clean exits. The earliest comes first."""
        found = []
        for rank in self._job.ranks.values():
            if rank.left or rank.death:
                root_cause = _own_cause(rank, None)
                status = rank.death.status if rank.death else None
                if status != 0 and (status or root_cause.cause is not Cause.EXITED):
                    found.append(root_cause)
        return sorted(found, key=_effective_time)

    def _resolve(self, root_cause: RootCause) -> RootCause | None:
        """Traces a signal back to the failure that the launcher reacted to, or to a stop of the job."""
        if not root_cause.signalled:
            return root_cause
        index = bisect_left(self.failures, root_cause.at - _MAX_SHUTDOWN_TIME, key=_effective_time)
        first = min([root_cause, *self.failures[index : index + 1]], key=_effective_time)
        if not first.signalled:
            return first
        if self._all_signalled(first.at):
            who = "every rank that can be seen" if self._job.silences else "the whole job"
            message = text.compose(
                f"{who} was told to stop; no rank is at fault",
                ["If nobody meant to stop it, find out what sent the signal."],
            )
            return _passed_on(first.rank, Verdict(Cause.ABORTED, (), message), first.at)
        timeout = _CROSS_HOST_SIGNAL_TIMEOUT if self._job.spans_hosts else SAME_EVENT_WINDOW
        return first if self._job.now >= first.at + timeout else None

    def _all_signalled(self, at: float) -> bool:
        """Whether every rank was signalled at about this time, had already ended, or could not show it."""
        moment = round(at, 1)  # Or each of thousands of interrupted groups would ask all ranks anew.
        if moment not in self._whole_job:
            self._whole_job[moment] = all(
                any(abs(time - at) <= _MAX_SIGNAL_SPREAD for time in signal_times(rank))
                or any(end and end.at < at for end in (rank.left, rank.death))
                or rank.stopped
                or rank.gil_held
                or not rank.has_ledger
                or rank.silence
                for rank in self._job.ranks.values()
            )
        return self._whole_job[moment]


def _effective_time(root_cause: RootCause) -> float:
    """The time by which causes are put in order."""
    # Deaths are stamped when they are noticed, which can be after the kills that they led to.
    if root_cause.cause is Cause.DIED and not root_cause.signalled:
        return root_cause.at - SAME_EVENT_WINDOW
    return root_cause.at


def _own_cause(rank: RankSnapshot, left_group: Departure | None) -> RootCause:
    """Why a rank is gone, judged by its own snapshot alone."""
    ends = [end for end in (left_group, rank.left) if end]
    departure = min(ends, key=lambda end: end.at, default=None)
    at = min(end.at for end in (departure, rank.death) if end)
    failure = next((end.failure for end in ends if end.failure), None) or _failure_in_teardown(rank)

    received = as_victim(rank, gone=True)
    if failure and failure.verdict:
        return _passed_on(rank.rank, failure.verdict, min(at, received.at) if received else at)
    if received and received.at <= at:
        return received

    signals = [time for time in signal_times(rank) if at - _MAX_SHUTDOWN_TIME <= time <= at]
    crashed = not departure and rank.death and rank.death.signal not in (None, "SIGKILL", *STOP_SIGNALS)
    # A rank that handled the signal and ran on answers for an exception or a kill that came later.
    outlived_signal = False
    if signals and at > max(signals) + _MAX_SIGNAL_SPREAD:
        outlived_signal = bool(failure) or (not departure and recovered_since(rank, max(signals)))
    signalled = bool(signals) and not crashed and not outlived_signal
    if signalled:
        at = min(signals)
        for view in rank.groups:
            if view.abort and view.abort.interrupted and view.abort.at in signals:
                return RootCause(Cause.ABORTED, rank.rank, at, abort=view.abort, signalled=True)
    if failure:
        cause = Cause.RAISED
    elif departure or (rank.death and rank.death.status == 0):
        cause = Cause.EXITED
    else:
        cause = Cause.DIED
    return RootCause(cause, rank.rank, at, departure, failure, signalled=signalled)


def _failure_in_teardown(rank: RankSnapshot) -> Failure | None:
    """The exception with which the rank destroyed a group on its way out, if it did.

    `mp.spawn` turns an exception into an exit status, so the rank's own departure does not show it.
    """
    may_have_raised = bool(rank.death.status) if rank.death else rank.left is not None
    if not may_have_raised:
        return None
    for view in rank.groups:
        if view.left and view.left.failure and not recovered_since(rank, view.left.at):
            return view.left.failure
    return None
