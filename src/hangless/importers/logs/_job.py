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
    """Explain the latest attempt in the logs. A verdict that rests on an assumption is less certain."""
    ranks = facts.latest_attempt()
    builder = _JobBuilder(facts, ranks)
    imported = builder.build()
    found = diagnose_imported(imported)
    if found and found.certainty in (Certainty.CERTAIN, Certainty.LIKELY) and builder.assumed:
        lower = Certainty.LIKELY if found.certainty is Certainty.CERTAIN else Certainty.POSSIBLE
        found = Conclusion(found.verdict, lower, found.suspects)
    found = _blame_own_failure(ranks, found) or found
    headline = "a collective failed, but the log does not show which, or why"
    next_step = ["Give hangless explain the logs of all ranks, or their Flight Recorder dumps."]
    unknown = conclude(Cause.TRANSPORT, (), Certainty.UNKNOWN, headline, next_step)
    return build_result(imported, found or unknown)


def _blame_own_failure(ranks: dict[int, RankFacts], found: Conclusion | None) -> Conclusion | None:
    """Blame a rank that raised, died or froze, and was not itself waiting in a call.

    If the calls already give a good verdict, `found`, this only explains why its absent ranks were absent.
    """
    own_failures = {
        rank: rank_facts.own_failure
        for rank, rank_facts in ranks.items()
        if rank_facts.own_failure and not rank_facts.failed_calls
    }
    if found and (found.certainty is Certainty.LIKELY or found.verdict.cause is Cause.MISMATCH):
        absent = found.verdict.culprits if found.verdict.cause is Cause.ABSENT else ()
        own_failures = {rank: own_failures[rank] for rank in absent if rank in own_failures}
    for cause in (Cause.RAISED, Cause.DIED, Cause.FROZEN):
        culprits = {rank: what for rank, (own_cause, what) in own_failures.items() if own_cause is cause}
        if culprits:
            (what, who), *others = text.fold(culprits.items()).items()
            victims = [rank for rank, facts in ranks.items() if facts.failed_calls]
            return conclude(
                cause,
                culprits,
                Certainty.POSSIBLE if cause is Cause.FROZEN else Certainty.LIKELY,
                f"{text.ranks(who)} {what}",
                [text.sentence(f"{text.ranks(who)} {what}") for what, who in others[:4]],
                [f"Calls failed on {text.ranks(victims)}."] if victims else [],
                [f"Read the end of the log of {text.ranks(who)}."],
            )
    return None


class _JobBuilder:
    """Builds an `ImportedJob` from what the logs say. Only the default group's members are known."""

    def __init__(self, facts: LogFacts, ranks: dict[int, RankFacts]) -> None:
        self._facts = facts
        self._ranks = ranks
        seen_ranks = [rank for rank in (*facts.seen_ranks, *facts.ranks) if rank < calls.MAX_RANKS]
        self._world_size = max(facts.stated_size, 1 + max(seen_ranks, default=0))
        self._members: dict[str, list[int]] = defaultdict(list)
        self._gaps: dict[str, None] = {}  # An ordered set.
        self.assumed = False
        """Whether a group or a rank had to be assumed."""
        tags = [(rank, tag) for rank, rank_facts in ranks.items() for tag in _tags(rank_facts)]
        holders: dict[tuple[str | None, int], int] = {}
        # Older releases number groups per rank, so one number can stand for several groups. That
        # shows when two ranks claim the same rank within it.
        self._ambiguous_groups = {
            tag.group for r, tag in tags if holders.setdefault((tag.group, tag.group_rank), r) != r
        }
        # A bare `[Rank 3]` can be the default group only if it always gives the global rank.
        self._bare_is_default = all(tag.group_rank == rank for rank, tag in tags if tag.group is None)

    def build(self) -> ImportedJob:
        known = {rank: self._rank(rank, rank_facts) for rank, rank_facts in self._ranks.items()}
        members = {key: tuple(ranks) for key, ranks in self._members.items()}
        members[_DEFAULT_GROUP] = tuple(range(self._world_size))
        ranks = []
        for number in range(self._world_size):
            rank = known.get(number)
            if rank and rank.groups:
                views = tuple(replace(view, members=members[view.key]) for view in rank.groups)
                ranks.append(replace(rank, groups=views))
            else:
                ranks.append(silent_rank(number))
        now = max((rank_facts.time or 0.0 for rank_facts in self._ranks.values()), default=0.0)
        gaps = [*self._gaps, *self._general_gaps()]
        return ImportedJob(
            JobSnapshot(self._world_size, now, tuple(ranks)),
            "watchdog line",
            members.keys() - {_DEFAULT_GROUP},
            gaps=gaps,
        )

    def _general_gaps(self) -> Iterator[str]:
        """The missing evidence that concerns the whole log."""
        facts = self._facts
        if facts.stated_size != self._world_size:
            yield f"The number of ranks is not logged; it is at least {self._world_size}."
        if facts.ownerless:
            yield f"No rank is named in {text.plural(facts.ownerless, 'failure line')}."
        if facts.restarted_at:
            yield "The log holds several attempts; only the last is explained."
        yield _NO_DUMPS

    def _group_key(self, rank: int, tag: GroupTag | None) -> str | None:
        """The key of the group that a tag names, or None if the log does not tell it from others."""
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
        """The snapshot of one rank, with one unfinished call in each group that has any.

        `build` fills in the groups' members, once every rank has added itself here.
        """
        views: dict[str, Membership] = {}
        pending: dict[str, Operation] = {}
        for failed in rank_facts.failed_calls:
            # The timeout's own line has no group, but the status line that follows it has.
            statuses = rank_facts.statuses.values()
            matching = [s for s in statuses if s.failed is not None and s.failed == failed.seq]
            matching += [s for s in statuses if s.completed < (failed.seq or 0) <= s.issued]
            adds_nothing = pending or (rank_facts.statuses and not failed.op)
            if not matching and adds_nothing:
                continue
            tag = matching[0].tag if matching else failed.tag
            kind = calls.kind_of(failed.op)
            # Sends and receives are numbered apart and name no peer, and a batch may consist of them.
            comparable = kind is not calls.UNNAMED and kind not in POINT_TO_POINT and failed.seq is not None
            # The default group's counters do not cover this call, so it was made in another group.
            elsewhere = not matching and _DEFAULT_GROUP in rank_facts.statuses and tag and tag.group is None
            key = self._group_key(rank, tag) if comparable and not elsewhere else None
            view = _view(key, tag, max(0, failed.seq or 0)) if key else _view_of_unknown(failed)
            views.setdefault(view.key, view)
            pending.setdefault(view.key, _call(view, failed, rank_facts))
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
        stacks = None
        if rank_facts.frames:
            stacks = Stacks(rank_facts.time or 0.0, (Thread("at its failed call", rank_facts.frames),))
        return RankSnapshot(rank, groups=tuple(views.values()), operations=tuple(operations), stacks=stacks)


def _tags(rank_facts: RankFacts) -> list[GroupTag]:
    return [
        *(t.tag for t in rank_facts.failed_calls if t.tag),
        *(status.tag for status in rank_facts.statuses.values()),
    ]


def _view(key: str, tag: GroupTag | None, seq: int) -> Membership:
    """The rank's view of a group in which its call number `seq` is unfinished."""
    description = tag.description if tag else ""
    if key == _DEFAULT_GROUP:
        description = "default_pg"
    return Membership(key, key, (), description, issued=seq, completed=seq - 1)


def _view_of_unknown(failed: FailedCall) -> Membership:
    """A made-up group for a call whose group is unknown.

    Ranks share it only if their calls are equal, so that it cannot produce a false mismatch.
    """
    key = f"? {failed.seq} {failed.op} {failed.inputs} {failed.outputs}"
    seq = max(0, failed.seq or 0)
    return Membership(key, "unknown", (), issued=seq, completed=seq - 1)


def _call(view: Membership, failed: FailedCall, rank_facts: RankFacts) -> Operation:
    """The first unfinished call in a group. It is numbered later."""
    kind = calls.kind_of(failed.op)
    count = failed.outputs if kind in (Kind.SCATTER, Kind.REDUCE_SCATTER) else failed.inputs
    total = {Kind.ALL_GATHER: failed.outputs, Kind.REDUCE_SCATTER: failed.inputs}.get(kind)
    return Operation(
        id=0,
        group=view.key,
        seq=view.completed + 1,
        kind=calls.UNNAMED if kind in POINT_TO_POINT else kind,
        dtype="" if count is None else "numel",
        count=count or 0,
        signature=total or 0,
        offered=(failed.outputs or 0) if kind is Kind.ALL_TO_ALL else 0,
        issued_at=max(0.0, (rank_facts.time or 0.0) - failed.waited),
        waited=failed.waited,
        timeout=failed.timeout,
        waiters=1,
    )
