"""Turns what logs say into a job, and says what happened to it and how sure that is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._silent_hosts import silent_rank
from hangless.importers import _calls as calls
from hangless.importers._diagnose import inquest
from hangless.importers._result import Case, Certainty, Conclusion, Result, account_of, conclude
from hangless.importers.logs._facts import LogFacts, RankFacts, Timeout
from hangless.importers.logs._scan import Tag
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

_DEFAULT = "0"
_NO_DUMPS = (
    "Logs show only the calls that timed out. For all calls, set TORCH_FR_BUFFER_SIZE=2000 and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1, and explain the dumps."
)


def explain_logs(facts: LogFacts) -> Result:
    ranks = facts.latest_attempt()
    builder = _Builder(facts, ranks)
    case = builder.case()
    found = inquest(case)
    if found and found.certainty in (Certainty.CERTAIN, Certainty.LIKELY) and builder.assumed:
        lower = Certainty.LIKELY if found.certainty is Certainty.CERTAIN else Certainty.POSSIBLE
        found = Conclusion(found.verdict, lower, found.suspects)
    found = _mishap(ranks, found) or found
    headline = "a collective failed, but the log does not show which, or why"
    return account_of(case, found or conclude(Cause.TRANSPORT, (), Certainty.UNKNOWN, headline))


def _mishap(ranks: dict[int, RankFacts], found: Conclusion | None) -> Conclusion | None:
    """Something befell a rank that was not itself waiting."""
    mishaps = {rank: own.mishap for rank, own in ranks.items() if own.mishap and not own.timeouts}
    if found and (found.certainty is Certainty.LIKELY or found.verdict.cause is Cause.MISMATCH):
        absent = found.verdict.culprits if found.verdict.cause is Cause.ABSENT else ()
        mishaps = {rank: mishaps[rank] for rank in absent if rank in mishaps}
    for cause in (Cause.RAISED, Cause.DIED, Cause.FROZEN):
        if own := {rank: what for rank, (sort, what) in mishaps.items() if sort is cause}:
            (what, who), *others = text.fold(own.items()).items()
            victims = [rank for rank, facts in ranks.items() if facts.timeouts]
            return conclude(
                cause,
                own,
                Certainty.POSSIBLE if cause is Cause.FROZEN else Certainty.LIKELY,
                f"{text.ranks(who)} {what}",
                [text.sentence(f"{text.ranks(who)} {what}") for what, who in others[:4]],
                [f"Calls failed on {text.ranks(victims)}."] if victims else [],
            )
    return None


class _Builder:
    def __init__(self, facts: LogFacts, ranks: dict[int, RankFacts]) -> None:
        self._facts, self._ranks = facts, ranks
        named = [rank for rank in (*facts.named, *facts.ranks) if rank < calls.MOST_RANKS]
        self._world_size = max(facts.stated_size, 1 + max(named, default=0))
        self._members: dict[str, list[int]] = defaultdict(list)
        self._gaps: dict[str, None] = {}
        self.assumed = False
        """Whether a group or a rank had to be assumed."""
        tags = [(rank, tag) for rank, own in ranks.items() for tag in _tags(own)]
        holders: dict[tuple[str | None, int], int] = {}
        # Older releases number groups per rank, so one number can stand for several groups.
        self._shared = {tag.group for r, tag in tags if holders.setdefault((tag.group, tag.place), r) != r}
        self._bare_is_default = all(tag.place == rank for rank, tag in tags if tag.group is None)

    def case(self) -> Case:
        known = {rank: self._rank(rank, own) for rank, own in self._ranks.items()}
        members = {key: tuple(ranks) for key, ranks in self._members.items()}
        members[_DEFAULT] = tuple(range(self._world_size))
        ranks = tuple(
            replace(rank, groups=tuple(replace(view, members=members[view.key]) for view in rank.groups))
            if (rank := known.get(number)) and rank.groups
            else silent_rank(number)
            for number in range(self._world_size)
        )
        now = max((own.time or 0.0 for own in self._ranks.values()), default=0.0)
        gaps = [*self._gaps, *self._general_gaps()]
        return Case(
            JobSnapshot(self._world_size, now, ranks), "watchdog line", members.keys() - {_DEFAULT}, gaps=gaps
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

    def _key(self, rank: int, tag: Tag | None) -> str | None:
        """None where the log does not tell this group from others."""
        if tag is None or (tag.group in self._shared and tag.group != _DEFAULT):
            return None
        if tag.group is not None:
            if rank in self._facts.unsure and tag.group != _DEFAULT:
                self._assume(
                    "Lines give a rank within a group, not the global one; they are taken to be equal."
                )
            return tag.group
        if not self._bare_is_default:
            return None
        self._assume("Lines do not name the group; it is taken to be the default one.")
        return _DEFAULT

    def _assume(self, gap: str) -> None:
        self.assumed = True
        self._gaps[gap] = None

    def _rank(self, rank: int, own: RankFacts) -> RankSnapshot:
        views: dict[str, Membership] = {}
        pending: dict[str, Operation] = {}
        for timeout in own.timeouts:
            # The timeout's own line has no group, but the status line that follows it has.
            fitting = [s for s in own.statuses.values() if s.failed is not None and s.failed == timeout.seq]
            fitting += [s for s in own.statuses.values() if s.completed < (timeout.seq or 0) <= s.issued]
            if not fitting and (pending or (own.statuses and not timeout.op)):
                continue
            tag = fitting[0].tag if fitting else timeout.tag
            kind = calls.kind_of(timeout.op)
            # A transfer has a count of its own and no peer, and a batch may be of transfers.
            comparable = kind is not calls.UNNAMED and kind not in POINT_TO_POINT and timeout.seq is not None
            elsewhere = not fitting and _DEFAULT in own.statuses and tag and tag.group is None
            key = self._key(rank, tag) if comparable and not elsewhere else None
            view = _view(key, tag, max(0, timeout.seq or 0)) if key else _view_of_unknown(timeout)
            views.setdefault(view.key, view)
            pending.setdefault(view.key, _call(view, timeout, own))
            if fitting and not key:
                own.statuses.pop(fitting[0].tag.group or "")
        for status in own.statuses.values():
            if not (key := self._key(rank, status.tag)):
                continue
            view = views.get(key) or replace(_view(key, status.tag, 0), completed=status.completed)
            views[key] = replace(view, issued=max(view.issued, status.issued, view.completed))
            if status.issued > status.completed and key not in pending:
                pending[key] = _call(views[key], Timeout(), own)
        for key in views:
            self._members[key].append(rank)
        operations = [replace(call, id=number) for number, call in enumerate(pending.values(), 1)]
        if operations:
            operations[0] = replace(operations[0], site=calls.site_of(own.frames))
        stacks = Stacks(own.time or 0.0, (Thread("at its failed call", own.frames),)) if own.frames else None
        return RankSnapshot(rank, groups=tuple(views.values()), operations=tuple(operations), stacks=stacks)


def _tags(own: RankFacts) -> list[Tag]:
    return [*(t.tag for t in own.timeouts if t.tag), *(status.tag for status in own.statuses.values())]


def _view(key: str, tag: Tag | None, seq: int) -> Membership:
    description = "default_pg" if key == _DEFAULT else tag.description if tag else ""
    return Membership(key, key, (), description, issued=seq, completed=seq - 1)


def _view_of_unknown(timeout: Timeout) -> Membership:
    """Ranks share it only if their calls are equal, so that no mismatch is made up."""
    key, seq = f"? {timeout.seq} {timeout.op} {timeout.inputs} {timeout.outputs}", max(0, timeout.seq or 0)
    return Membership(key, "unknown", (), issued=seq, completed=seq - 1)


def _call(view: Membership, timeout: Timeout, own: RankFacts) -> Operation:
    kind = calls.kind_of(timeout.op)
    count = timeout.outputs if kind in (Kind.SCATTER, Kind.REDUCE_SCATTER) else timeout.inputs
    whole = {Kind.ALL_GATHER: timeout.outputs, Kind.REDUCE_SCATTER: timeout.inputs}.get(kind)
    return Operation(
        id=0,
        group=view.key,
        seq=view.completed + 1,
        kind=calls.UNNAMED if kind in POINT_TO_POINT else kind,
        dtype="" if count is None else "numel",
        count=count or 0,
        signature=whole or 0,
        offered=timeout.outputs or 0 if kind is Kind.ALL_TO_ALL else 0,
        issued_at=max(0.0, (own.time or 0.0) - timeout.waited),
        waited=timeout.waited,
        timeout=timeout.timeout,
        waiters=1,
    )
