"""Turns what logs say into a job, and says what happened to it and how sure that is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._silent_hosts import silent_rank
from hangless.importers import _calls as calls
from hangless.importers._diagnose import diagnose_imported
from hangless.importers._result import Certainty, Conclusion, ImportedJob, Result, build_result, conclude
from hangless.importers.logs._facts import FailedCall, LogFacts, RankFacts
from hangless.importers.logs._scan import GroupTag
from hangless.record._snapshot import (
    POINT_TO_POINT,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Stacks,
    Thread,
)
from hangless.record._verdict import Cause

_DEFAULT_GROUP = "0"
_NO_DUMPS = (
    "Logs show only the calls that timed out. For all calls, set TORCH_FR_BUFFER_SIZE=2000 and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1, and explain the dumps."
)


def explain_logs(facts: LogFacts) -> Result:
    ranks = facts.latest_attempt()
    builder = _JobBuilder(facts, ranks)
    imported = builder.build()
    found = diagnose_imported(imported)
    if found and found.certainty in (Certainty.CERTAIN, Certainty.LIKELY) and builder.assumed:
        lower = Certainty.LIKELY if found.certainty is Certainty.CERTAIN else Certainty.POSSIBLE
        found = Conclusion(found.verdict, lower, found.suspects)
    found = _blame_own_failure(ranks, found) or found
    headline = "a collective failed, but the log does not show which, or why"
    return build_result(imported, found or conclude(Cause.TRANSPORT, (), Certainty.UNKNOWN, headline))


def _blame_own_failure(ranks: dict[int, RankFacts], found: Conclusion | None) -> Conclusion | None:
    """Something befell a rank that was not itself waiting."""
    own_failures = {
        rank: rank_facts.own_failure
        for rank, rank_facts in ranks.items()
        if rank_facts.own_failure and not rank_facts.failed_calls
    }
    if found and (found.certainty is Certainty.LIKELY or found.verdict.cause is Cause.MISMATCH):
        absent = found.verdict.culprits if found.verdict.cause is Cause.ABSENT else ()
        own_failures = {rank: own_failures[rank] for rank in absent if rank in own_failures}
    for cause in (Cause.RAISED, Cause.DIED, Cause.FROZEN):
        if rank_facts := {rank: what for rank, (kind, what) in own_failures.items() if kind is cause}:
            (what, who), *others = text.fold(rank_facts.items()).items()
            victims = [rank for rank, facts in ranks.items() if facts.failed_calls]
            return conclude(
                cause,
                rank_facts,
                Certainty.POSSIBLE if cause is Cause.FROZEN else Certainty.LIKELY,
                f"{text.ranks(who)} {what}",
                [text.sentence(f"{text.ranks(who)} {what}") for what, who in others[:4]],
                [f"Calls failed on {text.ranks(victims)}."] if victims else [],
            )
    return None


class _JobBuilder:
    def __init__(self, facts: LogFacts, ranks: dict[int, RankFacts]) -> None:
        self._facts, self._ranks = facts, ranks
        seen_ranks = [rank for rank in (*facts.seen_ranks, *facts.ranks) if rank < calls.MAX_RANKS]
        self._world_size = max(facts.stated_size, 1 + max(seen_ranks, default=0))
        self._members: dict[str, list[int]] = defaultdict(list)
        self._gaps: dict[str, None] = {}
        self.assumed = False
        """Whether a group or a rank had to be assumed."""
        tags = [(rank, tag) for rank, rank_facts in ranks.items() for tag in _tags(rank_facts)]
        holders: dict[tuple[str | None, int], int] = {}
        # Older releases number groups per rank, so one number can stand for several groups.
        self._ambiguous_groups = {
            tag.group for r, tag in tags if holders.setdefault((tag.group, tag.group_rank), r) != r
        }
        self._bare_is_default = all(tag.group_rank == rank for rank, tag in tags if tag.group is None)

    def build(self) -> ImportedJob:
        known = {rank: self._rank(rank, rank_facts) for rank, rank_facts in self._ranks.items()}
        members = {key: tuple(ranks) for key, ranks in self._members.items()}
        members[_DEFAULT_GROUP] = tuple(range(self._world_size))
        ranks = tuple(
            replace(rank, groups=tuple(replace(view, members=members[view.key]) for view in rank.groups))
            if (rank := known.get(number)) and rank.groups
            else silent_rank(number)
            for number in range(self._world_size)
        )
        now = max((rank_facts.time or 0.0 for rank_facts in self._ranks.values()), default=0.0)
        gaps = [*self._gaps, *self._general_gaps()]
        return ImportedJob(
            JobSnapshot(self._world_size, now, ranks),
            "watchdog line",
            members.keys() - {_DEFAULT_GROUP},
            gaps=gaps,
        )

    def _general_gaps(self) -> Iterator[str]:
        facts = self._facts
        if facts.stated_size != self._world_size:
            yield f"The number of ranks is not logged; it is at least {self._world_size}."
        if facts.ownerless:
            yield f"No rank is named in {text.plural(facts.ownerless, 'failure line')}."
        if facts.restarted_at:
            yield "The log holds several attempts; only the last is explained."
        yield _NO_DUMPS

    def _group_key(self, rank: int, tag: GroupTag | None) -> str | None:
        """None where the log does not tell this group from others."""
        if tag is None or (tag.group in self._ambiguous_groups and tag.group != _DEFAULT_GROUP):
            return None
        if tag.group is not None:
            if rank in self._facts.guessed_ranks and tag.group != _DEFAULT_GROUP:
                self._assume(
                    "Lines give a rank within a group, not the global one; they are taken to be equal."
                )
            return tag.group
        if not self._bare_is_default:
            return None
        self._assume("Lines do not name the group; it is taken to be the default one.")
        return _DEFAULT_GROUP

    def _assume(self, gap: str) -> None:
        self.assumed = True
        self._gaps[gap] = None

    def _rank(self, rank: int, rank_facts: RankFacts) -> RankSnapshot:
        views: dict[str, Membership] = {}
        pending: dict[str, Operation] = {}
        for timeout in rank_facts.failed_calls:
            # The timeout's own line has no group, but the status line that follows it has.
            matching = [
                s for s in rank_facts.statuses.values() if s.failed is not None and s.failed == timeout.seq
            ]
            matching += [
                s for s in rank_facts.statuses.values() if s.completed < (timeout.seq or 0) <= s.issued
            ]
            if not matching and (pending or (rank_facts.statuses and not timeout.op)):
                continue
            tag = matching[0].tag if matching else timeout.tag
            kind = calls.kind_of(timeout.op)
            # A transfer has a count of its own and no peer, and a batch may be of transfers.
            comparable = kind is not calls.UNNAMED and kind not in POINT_TO_POINT and timeout.seq is not None
            elsewhere = not matching and _DEFAULT_GROUP in rank_facts.statuses and tag and tag.group is None
            key = self._group_key(rank, tag) if comparable and not elsewhere else None
            view = _view(key, tag, max(0, timeout.seq or 0)) if key else _view_of_unknown(timeout)
            views.setdefault(view.key, view)
            pending.setdefault(view.key, _call(view, timeout, rank_facts))
            if matching and not key:
                rank_facts.statuses.pop(matching[0].tag.group or "")
        for status in rank_facts.statuses.values():
            if not (key := self._group_key(rank, status.tag)):
                continue
            view = views.get(key) or replace(_view(key, status.tag, 0), completed=status.completed)
            views[key] = replace(view, issued=max(view.issued, status.issued, view.completed))
            if status.issued > status.completed and key not in pending:
                pending[key] = _call(views[key], FailedCall(), rank_facts)
        for key in views:
            self._members[key].append(rank)
        operations = [replace(call, id=number) for number, call in enumerate(pending.values(), 1)]
        if operations:
            operations[0] = replace(operations[0], site=calls.site_of(rank_facts.frames))
        stacks = (
            Stacks(rank_facts.time or 0.0, (Thread("at its failed call", rank_facts.frames),))
            if rank_facts.frames
            else None
        )
        return RankSnapshot(rank, groups=tuple(views.values()), operations=tuple(operations), stacks=stacks)


def _tags(rank_facts: RankFacts) -> list[GroupTag]:
    return [
        *(t.tag for t in rank_facts.failed_calls if t.tag),
        *(status.tag for status in rank_facts.statuses.values()),
    ]


def _view(key: str, tag: GroupTag | None, seq: int) -> Membership:
    description = "default_pg" if key == _DEFAULT_GROUP else tag.description if tag else ""
    return Membership(key, key, (), description, issued=seq, completed=seq - 1)


def _view_of_unknown(timeout: FailedCall) -> Membership:
    """Ranks share it only if their calls are equal, so that no mismatch is made up."""
    key, seq = f"? {timeout.seq} {timeout.op} {timeout.inputs} {timeout.outputs}", max(0, timeout.seq or 0)
    return Membership(key, "unknown", (), issued=seq, completed=seq - 1)


def _call(view: Membership, timeout: FailedCall, rank_facts: RankFacts) -> Operation:
    kind = calls.kind_of(timeout.op)
    count = timeout.outputs if kind in (Kind.SCATTER, Kind.REDUCE_SCATTER) else timeout.inputs
    total = {Kind.ALL_GATHER: timeout.outputs, Kind.REDUCE_SCATTER: timeout.inputs}.get(kind)
    return Operation(
        id=0,
        group=view.key,
        seq=view.completed + 1,
        kind=calls.UNNAMED if kind in POINT_TO_POINT else kind,
        dtype="" if count is None else "numel",
        count=count or 0,
        signature=total or 0,
        offered=timeout.outputs or 0 if kind is Kind.ALL_TO_ALL else 0,
        issued_at=max(0.0, (rank_facts.time or 0.0) - timeout.waited),
        waited=timeout.waited,
        timeout=timeout.timeout,
        waiters=1,
    )
