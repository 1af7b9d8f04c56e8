"""Follows a wait into other jobs, where it leads to a rank whose process is in several.

The other jobs are read through their monitors on this host. That happens only while a call here is held up
by such a rank, and ever more rarely as the wait goes on.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis._merged_jobs import diagnose_across, own_ranks
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.monitor.net._status_query import ask_monitor, snapshot_of
from hangless.record._snapshot import JobSnapshot, Link, RankSnapshot
from hangless.record._verdict import Cause
from hangless.system._threads import start_thread

# A call that has waited this long for a rank that waits elsewhere may be part of a deadlock.
_MIN_WAIT = 0.5
# Between two readings there is this share of the time waited so far, within these limits.
_INTERVAL_SHARE = 0.25
_MIN_INTERVAL = 0.5
_MAX_INTERVAL = 30.0
# An older reading is not used, since the waits in it may be over.
_MAX_AGE = 1.0
# A verdict takes several diagnoses, which in a large job are slow. Its reading serves this many, however old.
_DIAGNOSES_PER_VERDICT = 5
# A job whose monitor takes longer than this is left out.
_ACK_TIMEOUT = 1.0
_REPLY_TIMEOUT = 5.0
# The most jobs that are read at once.
_MAX_JOBS = 16


class _Reading(NamedTuple):
    """The other jobs at about one moment."""

    jobs: dict[str, JobSnapshot]
    """By title."""
    has_stacks: bool
    ended_at: float


class LinkedJobs:
    """Corrects the findings of one job with what the jobs that are linked to it show."""

    def __init__(self, title: str) -> None:
        """`title` is that of the job that is being diagnosed."""
        self.is_following = False
        """A wait leads to another job, where things can change without any news here."""
        self.holds_verdict = False
        """A verdict that is due is put off, since another job may explain or excuse the wait."""
        self._title = title
        self._reading = _Reading({}, False, -_MAX_INTERVAL)
        """Replaced as a whole by the reader's thread."""
        self._reader: threading.Thread | None = None
        self._seen: set[tuple[Action, frozenset[str]]] = set()
        """The findings for which a reading has been used."""
        self._needs_stacks = False
        self._has_found_failure = False
        self._uses_left = 0
        """How many more diagnoses the reading that was begun last may serve, however old it is."""

    def follow(self, job: JobSnapshot, findings: list[Finding]) -> list[Finding]:
        """The job's findings, with those that end at a linked rank replaced, or left out for now."""
        linked = {rank.rank: rank for rank in job.ranks if any(link.name for link in rank.links)}
        doubtful = [each for each in findings if linked and not linked.keys().isdisjoint(each.inspect)]
        waited = _longest_wait_for_waiting_ranks(job, linked.values())
        self.is_following = bool(doubtful) or waited >= _MIN_WAIT
        due = {key for each in doubtful if each.action is Action.RAISE for key in each.groups}
        self.holds_verdict = bool(due)
        if not self.is_following:
            self._seen.clear()
            self._needs_stacks = False
            self._has_found_failure = False
            self._uses_left = 0
            return findings

        certain = [each for each in findings if each not in doubtful]
        subjects = {(each.action, each.groups) for each in doubtful}
        across = self._diagnose_with_fresh_reading(job, due)
        if across is not None:
            self._seen |= subjects
            return certain + [each for each in across if _adds_to(each, certain)]

        inspected = {rank for each in doubtful for rank in each.inspect}
        if doubtful:
            waited = max((call.waited for rank in job.ranks for call in rank.operations), default=0.0)
        lacks_stacks = self._needs_stacks and not self._reading.has_stacks
        is_urgent = lacks_stacks or self._has_found_failure or not subjects <= self._seen
        interval = min(max(_MIN_INTERVAL, _INTERVAL_SHARE * waited), _MAX_INTERVAL)
        if (is_urgent or time.monotonic() > self._reading.ended_at + interval) and not self._is_reading:
            ranks = (rank for rank in linked.values() if rank.waits_elsewhere or rank.rank in inspected)
            links = [link for rank in ranks for link in rank.links]
            self._uses_left = _DIAGNOSES_PER_VERDICT if due or self._has_found_failure else 0
            # On a thread, since the other monitor may be asking this one at the same time.
            self._reader = start_thread("background", self._read, links, self._needs_stacks or bool(due))
        return certain

    def _diagnose_with_fresh_reading(self, job: JobSnapshot, due: set[str]) -> list[Finding] | None:
        """The findings across all jobs, or None if they need another reading.

        `due` has the groups whose calls have timed out.
        """
        has_uses_left = self._uses_left > 0 and not self._is_reading
        reading = self._reading  # After that check, or it could still be the one before.
        if has_uses_left:
            self._uses_left -= 1
        elif time.monotonic() > reading.ended_at + _MAX_AGE:
            return None
        # Another job's loss or timeout does not fail a group here: the shared rank may catch that error
        # and go on.
        findings = [
            each
            for each in diagnose_across(job, reading.jobs)
            if each.stall or each.verdict.cause is Cause.DEADLOCK or each.groups & due
        ]
        self._needs_stacks = any(each.inspect != own_ranks(each.inspect) for each in findings)
        self._has_found_failure = any(each.action is Action.RAISE for each in findings)
        if self._needs_stacks and not reading.has_stacks:
            return None
        return [replace(each, inspect=own_ranks(each.inspect)) for each in findings]

    @property
    def _is_reading(self) -> bool:
        return self._reader is not None and self._reader.is_alive()

    def _read(self, links: list[Link], with_stacks: bool) -> None:
        """Reads the linked jobs that have a monitor on this host, and the jobs that they lead to."""
        jobs: dict[str, JobSnapshot] = {}
        asked = {""}  # A job that is not watched has no name.
        try:
            for link in links:  # It grows meanwhile.
                if link.name in asked or link.title in (self._title, *jobs) or len(jobs) == _MAX_JOBS:
                    continue
                asked.add(link.name)
                if reply := ask_monitor(
                    link.name, stacks=with_stacks, ack_timeout=_ACK_TIMEOUT, reply_timeout=_REPLY_TIMEOUT
                ):
                    job = with_silent_ranks(snapshot_of(reply, link.world_size, for_proofs=True))
                    jobs[link.title] = job
                    onward = (rank for rank in job.ranks if with_stacks or rank.waits_elsewhere)
                    links += (link for rank in onward for link in rank.links)
        finally:  # Even after an error, or a verdict would wait for ever.
            self._reading = _Reading(jobs, with_stacks, time.monotonic())


def _longest_wait_for_waiting_ranks(job: JobSnapshot, linked: Iterable[RankSnapshot]) -> float:
    """How long a call here has waited for a rank that is itself waiting in another job."""
    waiting = [rank.rank for rank in linked if rank.waits_elsewhere]
    if not waiting:
        return 0.0
    graph = WaitGraph(JobIndex(job))
    needs = {need for rank in waiting for need in graph.needing[rank]}
    return max((wait.waited for need in needs for wait in need.waits), default=0.0)


def _adds_to(finding: Finding, certain: list[Finding]) -> bool:
    """Whether a finding across jobs says more than those that this job alone has given on its groups."""
    alike = (each for each in certain if each.groups & finding.groups)
    return not any(each.action is Action.RAISE or (each.stall and finding.stall) for each in alike)
