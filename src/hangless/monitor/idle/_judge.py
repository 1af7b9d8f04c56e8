"""Decides for the whole job when it is idle, and for how long to watch ranks that have left it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence

from hangless.diagnosis._evidence import innermost
from hangless.diagnosis._idle import idle_verdict, idle_warning
from hangless.monitor._protocol import JobInfo
from hangless.monitor.net._idle_messages import Idleness, IdleVerdict, IdleWarning
from hangless.monitor.net._rank_ranges import from_ranges
from hangless.record._events import Event, EventKind, new_event
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict

# A shorter pause is never idleness, whatever the options say. Motion takes a moment to show.
_MIN_LIMIT = 1.0
# If all ranks have left and no process has ended this long after, the program goes on with other things,
# as a notebook does. It is ample for a process that does exit.
_FIRST_EXIT_TIMEOUT = 10.0


def _remaining(hosts: Sequence[Idleness]) -> list[int]:
    return [rank for host in hosts for rank in from_ranges(host.remaining)]


def _idle_timeout(hosts: Sequence[Idleness]) -> float:
    return min(host.idle_timeout for host in hosts)


def _lines(job: JobSnapshot) -> Hashable:
    """The lines at which the ranks' main threads are."""
    threads = (thread for rank in job.ranks if rank.stacks for thread in rank.stacks.threads[:1])
    return frozenset(map(innermost, set(threads)))


class IdleJudge:
    """Gives one warning for each place at which a job pauses, and at most one verdict.

    Its methods take `hosts`, which is what each host that can be heard has last said of itself.
    """

    def __init__(
        self,
        job: JobInfo,
        write_report: Callable[[JobSnapshot, Verdict], Verdict],
        publish: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self.verdict: IdleVerdict | None = None
        self._job = job
        self._write_report = write_report
        self._publish = publish
        self._has_warned = False
        """The warning of the present pause has been dealt with."""
        self._warned_lines: set[Hashable] = set()
        self._finished_at: float | None = None

    def is_due(self, hosts: Sequence[Idleness]) -> bool:
        """Whether `decide` should be called, with the ranks' stacks."""
        seconds = self._still_for(hosts)
        if seconds < _MIN_LIMIT:
            self._has_warned = False
            return False
        if self.verdict or (all(host.has_finished for host in hosts) and not self._expects_exits(hosts)):
            return False
        warn_after = math.inf if self._has_warned else min(host.warn_after for host in hosts)
        return seconds >= min(warn_after, _idle_timeout(hosts))

    def decide(self, hosts: Sequence[Idleness], job: JobSnapshot) -> IdleWarning | IdleVerdict | None:
        """Returns what all hosts are to be told, if anything. A verdict has been added to the report."""
        remaining = _remaining(hosts)
        seconds = self._still_for(hosts)
        idle_timeout = _idle_timeout(hosts)
        if seconds >= idle_timeout:
            verdict = idle_verdict(job, remaining, seconds, idle_timeout)
            self.verdict = IdleVerdict(self._write_report(job, verdict))
            return self.verdict
        self._has_warned = True
        lines = len(remaining), _lines(job)
        if lines in self._warned_lines:  # As with a server that waits for its next request.
            return None
        self._warned_lines.add(lines)
        text = idle_warning(job, remaining, seconds, idle_timeout)
        self._publish(new_event(EventKind.WARNING, text, cause=Cause.ABSENT))
        return IdleWarning(min(remaining), text)

    def keeps_watching(self, hosts: Sequence[Idleness]) -> bool:
        """Whether the monitors should stay, although every rank has left the job."""
        self._finished_at = self._finished_at or time.monotonic()
        if self.verdict or not any(host.remaining for host in hosts):
            return False
        if not all(host.has_finished for host in hosts):  # The post-mortem, or another job's monitor, is due.
            return False
        if not math.isinf(_idle_timeout(hosts)):
            return True
        has_said_all = self._has_warned and self._still_for(hosts) >= _MIN_LIMIT
        if has_said_all or all(math.isinf(host.warn_after) for host in hosts):
            return False
        may_yet_exit = self._job.world_size > 1 and time.monotonic() < self._finished_at + _FIRST_EXIT_TIMEOUT
        return may_yet_exit or self._expects_exits(hosts)

    def _expects_exits(self, hosts: Sequence[Idleness]) -> bool:
        """Whether a process that has left the job is known to be meant to end."""
        has_timeout = not math.isinf(_idle_timeout(hosts))
        return has_timeout or self._job.launcher_speaks or any(host.ended for host in hosts)

    def _still_for(self, hosts: Sequence[Idleness]) -> float:
        """For how long the whole job has been still. 0 unless all ranks are known, and one is left."""
        known = sum(len(range(*each)) for host in hosts for each in (*host.remaining, *host.ended))
        if known < self._job.world_size or not any(host.remaining for host in hosts):
            return 0.0
        return min(host.still_for for host in hosts)
