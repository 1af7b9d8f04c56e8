"""The diagnosis of a job that has ended."""

from __future__ import annotations

from msgspec.structs import replace

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._diagnose import apply_rules
from hangless.diagnosis._finding import Action
from hangless.diagnosis.model._before_signal import before_signal, last_call_at, stopped_at
from hangless.diagnosis.model._job_index import (
    LATE_RANK_TIMEOUT,
    SAME_EVENT_WINDOW,
    JobIndex,
    is_blameless,
    received_at,
    shared_verdict,
)
from hangless.diagnosis.model._root_cause import STOP_SIGNALS, RootCauses, as_victim, signal_times
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.diagnosis.rules._lost_rank_text import lost_rank_verdict
from hangless.diagnosis.rules._stall_text import Limit
from hangless.diagnosis.rules._stalls import MIN_WAIT_AT_END
from hangless.record._snapshot import JobSnapshot, RankSnapshot, Signal
from hangless.record._verdict import Cause, Verdict

STALL_CAUSES = (Cause.DEADLOCK, Cause.ABSENT, Cause.FROZEN, Cause.UNREACHABLE, Cause.TRANSPORT)
"""In an ended job these may only describe the waits that its end cut short, so any other cause goes first."""


def post_mortem(job: JobSnapshot) -> Verdict | None:
    """What went wrong first; None if no rank failed, and none had waited long when the job ended."""
    # A verdict that the job received while it ran stands.
    views = [view for rank in job.ranks for view in rank.groups if shared_verdict(rank.rank, view)]
    for view in sorted(views, key=received_at):
        if view.verdict and not is_blameless(view.verdict):
            return view.verdict

    job = with_silent_ranks(job)
    last_moment = replace(job, ranks=_before_the_kills(job.ranks))
    verdicts = _last_verdicts(last_moment)
    proven = next((verdict for verdict in verdicts if verdict.cause not in STALL_CAUSES), None)
    index = JobIndex(job)
    if found := proven or _first_failure(index) or _failure_in_other_job(index):
        return found
    if stopped_at(last_moment) is not None:
        verdicts = _last_verdicts(before_signal(last_moment))
    # With a silent host, a call that does not move may only have seen the end of the job there.
    can_see_all = not any(rank.silence for rank in job.ranks)
    return next(
        (verdict for verdict in verdicts if can_see_all or verdict.cause is not Cause.TRANSPORT), None
    )


def hang_verdict(job: JobSnapshot) -> Verdict | None:
    """The verdict on a running job that is about to be ended. None unless it is hung."""
    job = before_signal(with_silent_ranks(job))  # The signal may have reached the ranks too.
    return next(iter(_last_verdicts(job)), None) or _standstill_verdict(job)


def quiet_for(job: JobSnapshot) -> float:
    """For how long no call had begun or finished when the job ended or was told to stop."""
    return (stopped_at(job) or job.now) - last_call_at(before_signal(job))


def _last_verdicts(job: JobSnapshot) -> list[Verdict]:
    """The verdicts on a job in which nothing more will happen, so that none is held back for late ranks."""
    findings = apply_rules(JobIndex(replace(job, now=job.now + LATE_RANK_TIMEOUT), ended=True), Limit.ENDED)
    return [f.verdict for f in findings if f.action is Action.RAISE and not f.blameless]


def _standstill_verdict(job: JobSnapshot) -> Verdict | None:
    """The verdict on a job in which nobody waits for another rank, and yet nothing moves."""
    present = [rank for rank in job.ranks if not (rank.left or rank.death)]
    quiet = quiet_for(job)
    is_still = all(rank.stacks and rank.stacks.moving is False for rank in present)
    if not present or not is_still or quiet < MIN_WAIT_AT_END:
        return None
    places = list(text.fold((rank.rank, tuple(evidence.stacks(rank))) for rank in present).items())
    message = text.compose(
        f"no rank had made a call for {text.seconds(quiet)} when the job was stopped, and no stack moved",
        *(
            [f"{text.ranks(ranks).capitalize()}:", *(f"  {line}" for line in stack)]
            for stack, ranks in places
        ),
        ["No rank was waiting for another. If the job was not loading or compiling, check these lines."],
    )
    return Verdict(Cause.ABSENT, (), message)


def _killed(rank: RankSnapshot) -> bool:
    """Whether the rank was ended from outside. A ledger alone shows that only by having no departure."""
    if rank.left:
        return False
    death = rank.death
    return death is None or (death.status is None and death.signal in (None, "SIGKILL", *STOP_SIGNALS))


def _before_the_kills(ranks: tuple[RankSnapshot, ...]) -> tuple[RankSnapshot, ...]:
    """The ranks as they were before the kills that ended the job.

    The calls that those kills cut short then count as waiting.
    """
    times = [rank.death.at for rank in ranks if rank.death and _killed(rank)]
    if not times:
        return ranks
    # Kills that came clearly before the rest are a cause, and stay.
    end_of_first_kills = min(times) + SAME_EVENT_WINDOW
    undo_after = end_of_first_kills if max(times) > end_of_first_kills else float("-inf")
    revived = []
    for rank in ranks:
        if rank.death and _killed(rank) and rank.death.at > undo_after:
            name = rank.death.signal
            signal = Signal(name, rank.death.at) if name and name in STOP_SIGNALS else None
            rank = replace(rank, death=None, signal=rank.signal or signal)
        revived.append(rank)
    return tuple(revived)


def _first_failure(job: JobIndex) -> Verdict | None:
    """The verdict on a failure that nobody waited for, but after which a launcher ended the other ranks."""
    first = RootCauses(job).first_failure()
    if first is None or first.signalled or (first.verdict and is_blameless(first.verdict)):
        return None
    failed = job.ranks[first.rank]
    how = failed.death.signal if failed.death else None
    for rank in job.ranks.values():
        if rank is failed or (rank.death and rank.death.at < first.at - SAME_EVENT_WINDOW):
            continue
        if rank.rank in job.silences:  # How it ended is unknown, so only a plain failure counts.
            if first.cause is not Cause.EXITED and not _killed(failed):
                return lost_rank_verdict(job, [first])
            continue
        told_to_stop = any(time >= first.at - SAME_EVENT_WINDOW for time in signal_times(rank))
        # Ranks that all died of the same signal were probably killed together, and none is to blame.
        same_kill = _killed(failed) and (rank.death.signal if rank.death else None) == how
        if told_to_stop or (_killed(rank) and not same_kill):
            return lost_rank_verdict(job, [first])
    return None


def _failure_in_other_job(job: JobIndex) -> Verdict | None:
    """The verdict that ended a rank of this job, and that it received as a member of another."""
    for rank in job.ranks.values():
        left, death = rank.left, rank.death
        ended_badly = (left and (left.failure or left.status)) or (death and death.status)
        cause = as_victim(rank, gone=True) if rank.links and ended_badly else None
        if cause and cause.verdict and not is_blameless(cause.verdict):
            return cause.verdict
    return None
