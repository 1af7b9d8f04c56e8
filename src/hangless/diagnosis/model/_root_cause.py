"""Whose fault it is that a rank is gone or aborted: its own, an earlier failure's, or nobody's.

One failure brings down many ranks: some raise its verdict, and the launcher signals the rest. This file
traces each of those ends back to the first.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import NamedTuple

from hangless.diagnosis import _text as text
from hangless.diagnosis._gpu_errors import BY_CERTAINTY, GpuError, Trouble, gpu_error, gpu_error_in
from hangless.diagnosis.model._before_gpu_error import GroupEvents, last_worked_at
from hangless.diagnosis.model._job_index import (
    SAME_EVENT_WINDOW,
    JobIndex,
    is_culprit,
    received_at,
    recovered_since,
    shared_verdict,
)
from hangless.record._snapshot import Abort, Departure, Failure, GpuFault, RankSnapshot, State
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
GPU_ERROR_WINDOW = 0.25
"""How long the verdict on a GPU's error waits for the same error on other ranks, and for a peer's death.

Ranks poll their GPUs five times a second. A process is seen to have died only after its memory has gone.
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
    gpu_error: GpuError | None = None
    """Set if `failure` lies with the rank's GPU."""
    alike: tuple[int, ...] = ()
    """The other ranks whose GPUs had the same error at the same time."""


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


def _interrupted_at(rank: RankSnapshot, abort: Abort) -> float:
    """When the signal behind this abort came. Its handler may have saved a checkpoint before it raised."""
    at = rank.signal.at if rank.signal else abort.at
    is_behind_it = abort.at - _MAX_SHUTDOWN_TIME <= at < abort.at and not recovered_since(rank, at)
    return at if is_behind_it else abort.at


class RootCauses:
    """Finds the root causes of the ends and aborts in one snapshot.

    Its methods return None while it is too early to tell whether a signal went to the whole job, or
    what is behind a GPU's error.
    """

    def __init__(self, job: JobIndex) -> None:
        self._job = job
        self._whole_job: dict[float, bool] = {}
        """The results of `_all_signalled`, by time."""
        self._group_events = GroupEvents(job)
        self._behind_gpu_errors: dict[RootCause, RootCause | None] = {}
        """The results of `_behind_gpu_error`. Thousands of ranks may each lead to the first."""

    def of_gone(self, rank: int, key: str) -> RootCause | None:
        """Why this rank is gone from this group."""
        view = self._job.views[key].get(rank)
        return self._resolve(_own_cause(self._job.ranks[rank], view.left if view else None))

    def of_abort(self, rank: int, abort: Abort) -> RootCause | None:
        """Why this rank aborted a group."""
        at = _interrupted_at(self._job.ranks[rank], abort) if abort.interrupted else abort.at
        return self._resolve(RootCause(Cause.ABORTED, rank, at, abort=abort, signalled=abort.interrupted))

    def of_gpu_fault(self, rank: int, fault: GpuFault) -> RootCause | None:
        """Why this rank's GPU has this fault."""
        return self._resolve(_gpu_cause(self._job.ranks[rank], fault))

    def first_failure(self) -> RootCause | None:
        """The first of `failures`, or what is behind it if it is a GPU's error."""
        first = next(iter(self.failures), None)
        return self._resolve(first) if first and first.gpu_error else first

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
        if root_cause.gpu_error:
            if root_cause not in self._behind_gpu_errors:
                self._behind_gpu_errors[root_cause] = root_cause  # So that no search can go in a circle.
                self._behind_gpu_errors[root_cause] = self._behind_gpu_error(root_cause, root_cause.gpu_error)
            return self._behind_gpu_errors[root_cause]
        if not root_cause.signalled:
            return root_cause
        index = bisect_left(self.failures, root_cause.at - _MAX_SHUTDOWN_TIME, key=_effective_time)
        first = min([root_cause, *self.failures[index : index + 1]], key=_effective_time)
        if not first.signalled:
            return self._resolve(first)
        if self._all_signalled(first.at):
            who = "every rank that can be seen" if self._job.silences else "the whole job"
            message = text.compose(
                f"{who} was told to stop; no rank is at fault",
                ["If nobody meant to stop it, find out what sent the signal."],
            )
            return _passed_on(first.rank, Verdict(Cause.ABORTED, (), message), first.at)
        timeout = _CROSS_HOST_SIGNAL_TIMEOUT if self._job.spans_hosts else SAME_EVENT_WINDOW
        return first if self._job.now >= first.at + timeout else None

    def _behind_gpu_error(self, own: RootCause, error: GpuError) -> RootCause | None:
        """The earlier failure that may have caused a GPU's error, or else the errors of that moment."""
        job = self._job
        since = own.at - GPU_ERROR_WINDOW
        may_be_victim = error.trouble not in (Trouble.OUT_OF_MEMORY, Trouble.MEMORY)  # No peer causes those.
        if may_be_victim:
            worked_at = last_worked_at(job.ranks[own.rank], own.at)
            told = self._group_events.first_verdict(own.rank, worked_at, own.at)
            if told and told.verdict:
                return _passed_on(own.rank, told.verdict, told.failed_at)
            since = min(since, max(worked_at, own.at - _MAX_SHUTDOWN_TIME))
        errors = self._gpu_errors
        start = bisect_left(errors, since, key=_effective_time)
        # Before the slower steps, which then run for the first error alone.
        if start < len(errors) and (errors[start].at, errors[start].rank) < (own.at, own.rank):
            return self._resolve(errors[start])
        if may_be_victim and (earlier := self._ends_before(own, since)):
            return self._resolve(min(earlier, key=_effective_time))
        # A rank that leaves aborts NCCL. If its GPU still runs, that can let a peer finish with garbage.
        is_urgent = own.departure is not None and not error.is_sticky
        if job.now < own.at + GPU_ERROR_WINDOW and not (job.ended or is_urgent):
            return None
        end = bisect_right(errors, own.at + GPU_ERROR_WINDOW, key=_effective_time)
        return _most_certain(errors[start:end] or [own])

    def _ends_before(self, own: RootCause, since: float) -> list[RootCause]:
        """The ends of other ranks that came before this error of a GPU, or may have."""
        job = self._job
        found = [
            _own_cause(job.ranks[peer], view.left if (view := job.views[key].get(peer)) else None)
            for peer, key in self._group_events.missed_peers(own.rank, own.at)
        ]
        own_death = job.ranks[own.rank].death
        # Once this rank is dead, a launcher may kill the others.
        seen_by = min(own.at + GPU_ERROR_WINDOW, own_death.at if own_death else float("inf"))
        for other in self._other_failures[bisect_left(self._other_failures, since, key=_effective_time) :]:
            if _effective_time(other) > seen_by:
                break
            death = job.ranks[other.rank].death
            # A process aborts when its own CUDA error is thrown in C++, which this one may have caused.
            # But a link's error follows from the end of the process at its other side.
            is_link = own.gpu_error is not None and own.gpu_error.trouble is Trouble.LINK
            was_killed = death and (is_link or death.signal != "SIGABRT") and other.cause is Cause.DIED
            if other.at <= (seen_by if was_killed and not other.signalled else own.at):
                found.append(other)
                break
        return [other for other in found if other.rank != own.rank and not other.gpu_error]

    @cached_property
    def _other_failures(self) -> list[RootCause]:
        return [each for each in self.failures if not each.gpu_error]

    @cached_property
    def _gpu_errors(self) -> list[RootCause]:
        """Those that calls have met, and those that ranks have left with. The earliest comes first."""
        found = []
        for rank in self._job.ranks.values():
            found += [_gpu_cause(rank, fault) for fault in rank.gpu_faults]
            ends = (rank.left, *(view.left for view in rank.groups))
            if failed := [end for end in ends if end and end.failure and gpu_error_in(end.failure)]:
                found.append(_own_cause(rank, min(failed, key=lambda end: end.at)))
        return sorted({each for each in found if each.gpu_error}, key=lambda each: (each.at, each.rank))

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


def _most_certain(errors: list[RootCause]) -> RootCause:
    """Of errors of GPUs at one moment, the first of those that the others are least likely to have caused."""

    def doubt(each: RootCause) -> int:
        return BY_CERTAINTY.index(each.gpu_error.trouble) if each.gpu_error else len(BY_CERTAINTY)

    first = min(errors, key=doubt)
    alike = {each.rank for each in errors if each.gpu_error == first.gpu_error} - {first.rank}
    return first._replace(alike=tuple(sorted(alike)))


def _gpu_cause(rank: RankSnapshot, fault: GpuFault) -> RootCause:
    """The cause for a fault that a call has met. If the rank has left with it, that adds the user's lines."""
    error = gpu_error(fault.failure.text) or GpuError(Trouble.UNSPECIFIC, fault.failure.type)
    for left in (*(view.left for view in rank.groups), rank.left):
        if left and left.failure and left.at >= fault.at and gpu_error_in(left.failure) == error:
            return RootCause(Cause.RAISED, rank.rank, fault.at, left, left.failure, gpu_error=error)
    return RootCause(Cause.RAISED, rank.rank, fault.at, failure=fault.failure, gpu_error=error)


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

    fault = rank.gpu_faults[-1] if rank.gpu_faults else None
    if fault and fault.is_sticky and fault.at <= at and not recovered_since(rank, fault.at):
        return _gpu_cause(rank, fault)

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
    error = gpu_error_in(failure) if failure and not signalled else None
    return RootCause(cause, rank.rank, at, departure, failure, signalled=signalled, gpu_error=error)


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
