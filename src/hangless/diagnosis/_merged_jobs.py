"""Diagnoses a job together with others that share processes with it.

The snapshots are merged into one, in which each process is one rank. The usual rules then follow chains and
cycles of waits from job to job.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Finding
from hangless.diagnosis._foreign_rank import ForeignRank
from hangless.diagnosis._linked_text import from_other_job
from hangless.diagnosis.model._links import change_verdicts, with_local_culprits
from hangless.record._snapshot import GpuFault, JobSnapshot, Membership, Operation, RankSnapshot, Thread
from hangless.record._verdict import Verdict

_Place = tuple[str, int]
"""A job's title, and a rank of that job."""


def diagnose_across(own: JobSnapshot, others: Mapping[str, JobSnapshot]) -> list[Finding]:
    """The findings that concern groups of `own`. `others` has jobs by title, on the same clock.

    Ranks of other jobs are named in the messages, but are never among the culprits. They may be among the
    ranks to inspect, as `ForeignRank`.
    """
    keys = {view.key for rank in own.ranks for view in rank.groups}
    return [
        replace(
            finding,
            verdict=replace(finding.verdict, culprits=own_ranks(finding.verdict.culprits)),
            groups=finding.groups & keys,
            waiting=own_ranks(finding.waiting),
        )
        for finding in diagnose(_merge(own, others))
        if finding.groups & keys
    ]


def own_ranks(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """Those that are ranks of the job that is being diagnosed."""
    return tuple(rank for rank in ranks if not isinstance(rank, ForeignRank))


def _merge(own: JobSnapshot, others: Mapping[str, JobSnapshot]) -> JobSnapshot:
    numbers = _Numbers(own, others)
    parts: dict[int, list[RankSnapshot]] = defaultdict(list)
    for rank in with_local_culprits(own.ranks):
        parts[rank.rank].append(rank)
    for title, job in others.items():
        translation = _Translation(title, functools.partial(numbers.of, title))
        for rank in map(translation.of_rank, with_local_culprits(job.ranks)):
            parts[rank.rank].append(rank)
    return JobSnapshot(own.world_size, own.now, tuple(map(_as_one_rank, parts.values())))


class _Numbers:
    """Gives each process one number, however many jobs it is in."""

    def __init__(self, own: JobSnapshot, others: Mapping[str, JobSnapshot]) -> None:
        self._job_numbers: dict[str, int] = {}
        self._known: dict[_Place, int] = {
            (link.title, link.rank): rank.rank for rank in own.ranks for link in rank.links if link.name
        }
        for title, job in others.items():
            for rank in job.ranks:
                if rank.links and (title, rank.rank) not in self._known:
                    # People know a process by its rank in the job that they launched.
                    homes = ((link.title, link.rank) for link in rank.links if link.is_home and link.name)
                    number = self.of(*next(homes, (title, rank.rank)))
                    self._known[title, rank.rank] = number
                    self._known |= {(link.title, link.rank): number for link in rank.links if link.name}

    def of(self, title: str, rank: int) -> int:
        """The number of that job's rank: its rank in the diagnosed job if it has one."""
        if (title, rank) not in self._known:
            job_number = self._job_numbers.setdefault(title, len(self._job_numbers) + 1)
            self._known[title, rank] = ForeignRank(job_number, title, rank)
        return self._known[title, rank]


class _Translation:
    """Rewrites one job's snapshots, so that its ranks and groups cannot be taken for another job's."""

    def __init__(self, title: str, number: Callable[[int], int]) -> None:
        self._title = title
        self._number = number
        self._members: dict[str, tuple[int, ...]] = {}
        """By group. All of a group's members share one tuple, which may be as long as the job is wide."""
        self._verdict = functools.cache(self._of_verdict)

    def of_rank(self, rank: RankSnapshot) -> RankSnapshot:
        groups = tuple(map(self._of_group, rank.groups))
        # Its number names its home job already.
        links = tuple(replace(link, is_home=False) for link in rank.links)
        return replace(
            change_verdicts(replace(rank, groups=groups, links=links), self._verdict),
            rank=self._number(rank.rank),
            operations=tuple(map(self._of_call, rank.operations)),
            gpu_faults=tuple(map(self._of_fault, rank.gpu_faults)),
        )

    def _of_verdict(self, verdict: Verdict) -> Verdict:
        culprits = tuple(sorted(map(self._number, verdict.culprits)))
        return replace(from_other_job(verdict, self._title), culprits=culprits)

    def _of_group(self, view: Membership) -> Membership:
        if view.key not in self._members:
            self._members[view.key] = tuple(map(self._number, view.members))
        return replace(
            view,
            key=f"{self._title}/{view.key}",
            name=f"{self._title}/{view.name}",
            description=view.title,
            members=self._members[view.key],
            shrunk_to=tuple(map(self._number, view.shrunk_to)),
            job=self._title,
        )

    def _of_fault(self, fault: GpuFault) -> GpuFault:
        return replace(fault, groups=tuple(f"{self._title}/{key}" for key in fault.groups))

    def _of_call(self, call: Operation) -> Operation:
        return replace(
            call,
            group=f"{self._title}/{call.group}",
            peer=None if call.peer is None else self._number(call.peer),
            matched=None if call.matched is None else self._number(call.matched),
        )


def _as_one_rank(parts: list[RankSnapshot]) -> RankSnapshot:
    """One snapshot of a process, from its snapshots in several jobs."""
    # A host that is silent to one job may still be heard by another.
    heard = [part for part in parts if not part.silence] or parts[:1]
    if len(heard) == 1:
        return heard[0]
    # Leaving one job is not leaving the others. The groups of that job say that it has left them.
    first = next((part for part in heard if not part.left), heard[0])
    stacks = (part.stacks for part in heard if part.stacks)
    merged = replace(
        first,
        has_ledger=all(part.has_ledger for part in heard),
        changed_at=max(part.changed_at for part in heard),
        sampled_at=min((part.sampled_at for part in heard if part.sampled_at), default=0.0),
        groups=tuple(view for part in heard for view in part.groups),
        operations=_in_one_order(heard),
        unrecorded=sum(part.unrecorded for part in heard),
        stacks=max(stacks, key=lambda stacks: stacks.taken_at, default=None),
        spans_hosts=any(part.spans_hosts for part in heard),
    )
    return _without_background_waits(merged)


def _without_background_waits(rank: RankSnapshot) -> RankSnapshot:
    """The rank as not blocked by other jobs, if only other threads wait there and the main one is free.

    A server may keep a thread waiting for new weights. That is no reason for its main thread to be late.
    """
    if not (rank.stacks and rank.stacks.threads):
        return rank
    main, *others = rank.stacks.threads
    blocking = [call for call in rank.operations if call.waiters or call.timed_waiters]
    if any(_is_in(main, call) for call in blocking):
        return rank
    foreign = {view.key for view in rank.groups if view.job}
    background = {
        call.id
        for call in blocking
        if call.group in foreign and any(_is_in(thread, call) for thread in others)
    }
    calls = (
        replace(call, waiters=0, timed_waiters=0) if call.id in background else call
        for call in rank.operations
    )
    return replace(rank, operations=tuple(calls))


def _is_in(thread: Thread, call: Operation) -> bool:
    """Whether the line that made the call is on the thread's stack."""
    site = call.site
    return site is not None and any((at.file, at.line) == (site.file, site.line) for at in thread.frames)


def _in_one_order(parts: list[RankSnapshot]) -> tuple[Operation, ...]:
    """The calls of all parts, numbered anew in the order in which the process made them."""
    calls = [(index, call) for index, part in enumerate(parts) for call in part.operations]
    calls.sort(key=lambda pair: pair[1].issued_at)
    ids = {(index, call.id): number for number, (index, call) in enumerate(calls, 1)}
    return tuple(
        replace(
            call,
            id=ids[index, call.id],
            offered=ids.get((index, call.offered), 0) if call.queued else call.offered,
        )
        for index, call in calls
    )
