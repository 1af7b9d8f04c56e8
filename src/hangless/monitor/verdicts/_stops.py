"""The last diagnosis of a job that a scheduler stops, made while its ranks still live.

Slurm sends SIGTERM to the ranks, and kills the monitor the moment they have ended. There is then no time for
a post-mortem, so a job that hung until its time limit would get no verdict. The ranks therefore put off their
end until they are told that the stop has been judged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from hangless.diagnosis._post_mortem import STALL_CAUSES, post_mortem
from hangless.diagnosis.model._job_index import is_blameless
from hangless.monitor._protocol import STOP_TIMEOUT, JobInfo
from hangless.monitor.net._messages import GroupFailure
from hangless.monitor.verdicts._diagnoser import Diagnoser, VerdictSink
from hangless.monitor.verdicts._post_mortem import run_post_mortem
from hangless.record._snapshot import JobSnapshot, RankSnapshot
from hangless.record._verdict import Verdict

# The signal gets this long to reach all ranks, and a host that has fallen silent to show why.
_SPREAD_TIMEOUT = 1.0


def _is_accounted_for(rank: RankSnapshot) -> bool:
    """Whether the rank has ended, or could not show a signal."""
    return bool(rank.left or rank.death or rank.stopped or rank.gil_held)


class StopJudge:
    """Gives each stop of the job one post-mortem, and then lets the ranks go."""

    def __init__(
        self,
        job: JobInfo,
        diagnoser: Diagnoser,
        sink: VerdictSink,
        has_stacks: Callable[[Collection[int]], bool],
        release: Callable[[Sequence[int], float], None],
        *,
        spans_hosts: bool,
    ) -> None:
        """`release` is given the ranks that may end, and the seconds since the first was signalled."""
        self.needs_polling = False
        self._is_on = job.judges_stops
        self._diagnoser = diagnoser
        self._sink = sink
        self._has_stacks = has_stacks
        self._release = release
        self._spans_hosts = spans_hosts
        self._judged_at = -math.inf

    def judge(self, job: JobSnapshot, *, in_full: bool) -> bool:
        """Takes a snapshot that the diagnoser has just had. Returns False if it needs one in full."""
        signals = self._recent_signals(job) if self._is_on else {}
        first = min(signals.values(), default=job.now)
        self.needs_polling = bool(signals) and first > self._judged_at
        if self.needs_polling:
            has_spread = all(rank.rank in signals or _is_accounted_for(rank) for rank in job.ranks)
            if self._diagnoser.is_deciding or not (has_spread or job.now >= first + _SPREAD_TIMEOUT):
                return True
            if verdict := self._due_verdict(job, signals):
                is_ending = any(rank.signal and rank.signal.is_final for rank in job.ranks)
                if verdict.cause in STALL_CAUSES and not is_ending:  # A handler may let the job go on.
                    return True
                if not self._has_stacks(verdict.culprits):
                    return True
                if not in_full:
                    return False
                self._give_verdict(job)
            elif not in_full:  # A send or receive that the signal has cut short is only among the past calls.
                return False
            self._judged_at = job.now
            self.needs_polling = False
        if signals:
            self._release(sorted(signals), job.now - first)
        else:
            self._diagnoser.stop_verdict = None
        return True

    def adopt(self, job: JobSnapshot, judged_at: float, verdict: Verdict) -> None:
        """Takes an earlier coordinator's verdict, so as not to give a second, unless that stop is over."""
        if job.now < judged_at + STOP_TIMEOUT:
            self._judged_at = judged_at
            self._diagnoser.stop_verdict = verdict

    def _due_verdict(self, job: JobSnapshot, signalled: Collection[int]) -> Verdict | None:
        """A wait is a hang only if the whole job is stopped. Else a rank that is merely slow runs on."""
        verdict = post_mortem(job) if all(map(is_blameless, self._diagnoser.decided.values())) else None
        runs_on = any(
            rank.has_ledger and not (rank.rank in signalled or rank.silence or _is_accounted_for(rank))
            for rank in job.ranks
        )
        return None if verdict and runs_on and verdict.cause in STALL_CAUSES else verdict

    @staticmethod
    def _recent_signals(job: JobSnapshot) -> dict[int, float]:
        """When each rank that may still be waiting had SIGTERM. A program may well outlive the signal."""
        return {
            rank.rank: rank.signal.at
            for rank in job.ranks
            if rank.signal and rank.signal.name == "SIGTERM" and job.now < rank.signal.at + STOP_TIMEOUT
        }

    def _give_verdict(self, job: JobSnapshot) -> None:
        """It is only printed, as for a watched group. The ranks are left to do what they do on SIGTERM."""
        if verdict := run_post_mortem(job, self._diagnoser, spans_hosts=self._spans_hosts).new_verdict:
            self._diagnoser.stop_verdict = verdict
            self._sink.deliver(job, [GroupFailure(verdict, {}, waiting=(), blameless=False, watched=True)])
