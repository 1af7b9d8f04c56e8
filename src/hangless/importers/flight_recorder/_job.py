"""Joins the ranks' dumps into one job, and says what happened to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._silent_hosts import silent_rank
from hangless.importers._calls import MAX_RANKS, UNNAMED
from hangless.importers._diagnose import diagnose_imported
from hangless.importers._result import Certainty, Conclusion, ImportedJob, Result, build_result
from hangless.importers.flight_recorder._dump import Dump, Group
from hangless.record._layout import UnreadableError
from hangless.record._snapshot import (
    POINT_TO_POINT,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Stacks,
    State,
    Thread,
)

# How many more calls a rank may issue after one that is bound to fail. Where ranks are further apart, their
# dumps are taken to be from different moments.
_MAX_LEAD = 12
_NO_WAIT_TIMES = (
    "Dumps do not say how long a call had waited. If the job was still running, it may have gone on."
)
_NO_MEMBERS = "Groups' members are not recorded; a rank counts as one once it has used a group."
_NO_OUTCOMES = "Gloo before torch 2.16 records no sends or receives, and marks a failed call as finished."
_decode_members = msgspec.json.Decoder(tuple[Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)], ...]).decode


@lru_cache(maxsize=1024)
def members_in(ranks: str) -> tuple[int, ...]:
    """The ranks in a JSON list from a dump. Raises UnreadableError."""
    try:
        return tuple(dict.fromkeys(_decode_members(ranks)))
    except msgspec.DecodeError:
        raise UnreadableError(f"a group's members are not a list of ranks below {MAX_RANKS}") from None


def possible_owners(dump: Dump) -> set[int]:
    """The ranks that could have written this dump, by the groups that it has calls in.

    This also validates the dump's lists of members and raises UnreadableError, so call it before the dump is
    used.
    """
    for ranks in dump.member_lists:
        members_in(ranks)
    lists = {key: members for key, group in dump.groups.items() if (members := members_in(group.ranks))}
    for key, group_rank in dump.own_group_ranks.items():
        if key in lists:
            lists[key] = lists[key][group_rank : group_rank + 1]
    shortest, *others = sorted(lists.values(), key=len) or [()]
    return set(shortest).intersection(*others)


def explain_dumps(dumps: Mapping[int, Dump], damaged: Collection[int] = ()) -> Result:
    """Explain a job from each rank's dump. `damaged` are the ranks whose files were unreadable."""
    imported = _JobBuilder(dumps, set(damaged) - dumps.keys()).build()
    conclusion = diagnose_imported(imported)
    if conclusion and conclusion.certainty is not Certainty.CERTAIN:
        imported.gaps.append(_NO_WAIT_TIMES)
    if conclusion and not any(_is_pending(call) for dump in dumps.values() for call in dump.operations):
        conclusion = _without_waits(conclusion)
    return build_result(imported, conclusion)


def _is_pending(call: Operation) -> bool:
    return call.state is State.PENDING


def _without_waits(conclusion: Conclusion) -> Conclusion | None:
    """Weaken a conclusion for which no dump shows an unfinished call.

    If it rests only on a missing dump, it is at most possible. If it explains nothing, there is no fault to
    report.
    """
    if conclusion.certainty is Certainty.UNKNOWN:
        return None
    if conclusion.suspects:
        return Conclusion(conclusion.verdict, Certainty.POSSIBLE, conclusion.suspects)
    return conclusion


class _JobBuilder:
    """Builds an `ImportedJob` from the ranks' dumps.

    Much of it makes up for Gloo before torch 2.16, whose dumps list no members and do not show which calls
    failed.
    """

    def __init__(self, dumps: Mapping[int, Dump], damaged: set[int]) -> None:
        self._dumps = dumps
        self._damaged = damaged
        lists = {ranks for dump in dumps.values() for ranks in dump.member_lists}
        self._world_size = 1 + max([*dumps, *damaged, *(max(members_in(r), default=0) for r in lists)])
        # For each group, what each rank's dump says of it.
        self._views: dict[str, dict[int, Group]] = defaultdict(dict)
        for rank, dump in sorted(dumps.items()):
            for key, group in dump.groups.items():
                self._views[key][rank] = group
        self._incomplete_groups: set[str] = set()
        self._gaps: dict[str, None] = {}  # An ordered set.
        self._members = {key: self._members_of(key) for key in self._views}
        self._group_ranks = {
            key: {rank: i for i, rank in enumerate(own)} for key, own in self._members.items()
        }
        # For each group with unknown outcomes, the number of the first call that is taken to have failed.
        self._failed_from = {key: seq for key in self._views if (seq := self._first_failed(key))}
        self._failed_from |= dict.fromkeys(self._failed_at_first_use(), 1)
        self._finished_calls = self._find_finished_calls()
        self._now = max((call.issued_at for dump in dumps.values() for call in dump.operations), default=0.0)

    def build(self) -> ImportedJob:
        ranks = (self._rank(r) if r in self._dumps else silent_rank(r) for r in range(self._world_size))
        job = JobSnapshot(self._world_size, self._now, tuple(ranks))
        return ImportedJob(job, "dump", self._incomplete_groups, self._damaged, list(self._gaps))

    def _members_of(self, key: str) -> tuple[int, ...]:
        """The group's global ranks: as recorded, or else as far as they can be inferred."""
        views = self._views[key]
        group = next(iter(views.values()))
        if members := members_in(group.ranks):
            if non_members := views.keys() - set(members):
                raise UnreadableError(
                    f"the dump of {text.ranks(non_members)} has calls in a group of {text.ranks(members)}. "
                    "Name each file after its global rank, as in trace_7"
                )
            return members
        everyone = tuple(range(self._world_size))
        if group.description == "default_pg" or group.name == "0":
            recorded_sizes = (len(members_in(ranks)) for ranks in self._member_lists(views))
            if len(everyone) not in recorded_sizes:
                self._gaps[f"The number of ranks is not recorded; it is at least {len(everyone)}."] = None
            return everyone
        if len(views) < self._world_size:
            self._incomplete_groups.add(key)
            self._gaps[_NO_MEMBERS] = None
        return tuple(views)

    def _member_lists(self, ranks: Collection[int]) -> set[str]:
        return {members for rank in ranks for members in self._dumps[rank].member_lists}

    def _first_failed(self, key: str) -> int | None:
        """The number of the group's first call that must have failed, if its dumps record no outcomes.

        A call cannot have succeeded if a member never made it.
        """
        views = self._views[key]
        if all(group.outcomes_known for group in views.values()):
            return None
        self._gaps[_NO_OUTCOMES] = None
        counts = [group.issued for group in views.values()]
        others = [rank for rank in self._members[key] if rank not in views]
        # A complete dump without the group shows that its rank made no call there.
        counts += [0 for rank in others if rank in self._dumps and not self._dumps[rank].wrapped]
        if max(counts) > min(counts) + _MAX_LEAD:
            self._gaps["The ranks' counts lie far apart, so the dumps were taken at different times."] = None
        elif max(counts) > min(counts):
            return min(counts) + 1
        elif any(rank not in self._dumps and rank not in self._damaged for rank in others):
            # A member left no dump, so the group's last call may have failed without it.
            return max(counts) if self._is_last_used(key) else None
        return None

    def _is_last_used(self, key: str) -> bool:
        """Whether every rank that used the group made its last call there."""
        return all(
            call.group == key for rank in self._views[key] for call in self._dumps[rank].operations[-1:]
        )

    def _failed_at_first_use(self) -> list[str]:
        """The groups with unknown members and outcomes whose first call probably failed.

        A rank's last call, in a group that nobody else has used, probably found no partner.
        """
        used_once = [
            key
            for key in self._incomplete_groups
            if all(not g.outcomes_known and g.issued == 1 for g in self._views[key].values())
            and self._is_last_used(key)
        ]
        return used_once if any(len(self._views[key]) == 1 for key in used_once) else []

    def _find_finished_calls(self) -> set[tuple[str, int]]:
        """The Gloo calls, as group and number, that all members made and one of them finished.

        They count as finished everywhere. Gloo marks a call a moment after it has woken the caller, so a dump
        taken in that moment shows it as unfinished.
        """
        made_by_all = {
            key: min(group.issued for group in views.values())
            for key, views in self._views.items()
            if len(views) == len(self._members[key]) and not any(g.outcomes_known for g in views.values())
        }
        calls = (call for dump in self._dumps.values() for call in dump.operations if not _is_pending(call))
        return {(call.group, call.seq) for call in calls if call.seq <= made_by_all.get(call.group, 0)}

    def _rank(self, rank: int) -> RankSnapshot:
        """The snapshot of a rank that has a dump."""
        dump = self._dumps[rank]
        unnamed = set(dump.unnamed)
        calls = [replace(call, kind=UNNAMED) if call.id in unnamed else call for call in dump.operations]
        calls = [self._corrected(rank, call) for call in calls]
        unfinished = {c.group: c.seq for c in calls[::-1] if _is_pending(c) and c.kind not in POINT_TO_POINT}
        views = tuple(
            Membership(
                key,
                group.name,
                self._members[key],
                group.description or ("default_pg" if group.name == "0" else ""),
                issued=group.issued,
                completed=unfinished.get(key, group.issued + 1) - 1,
            )
            for key, group in dump.groups.items()
        )
        has_unfinished = any(map(_is_pending, dump.operations))
        title = "at its oldest unfinished call" if has_unfinished else "at its last call"
        stacks = Stacks(self._now, (Thread(title, dump.frames),)) if dump.frames else None
        return RankSnapshot(rank, groups=views, operations=tuple(calls), stacks=stacks)

    def _corrected(self, rank: int, call: Operation) -> Operation:
        """The call, with the state that all dumps together imply."""
        if call.kind in POINT_TO_POINT:
            return self._resolve_peer(rank, call)
        if call.group in self._failed_from and call.seq >= self._failed_from[call.group]:
            return replace(call, state=State.PENDING, waiters=1)
        if (call.group, call.seq) in self._finished_calls:
            return replace(call, state=State.DONE, waiters=0)
        return call

    def _resolve_peer(self, rank: int, call: Operation) -> Operation:
        """A send or receive with its peer as a global rank, marked if the peer has made its side."""
        key = call.group
        members = self._members[key]
        if call.peer is None or call.peer >= len(members) or key in self._incomplete_groups:
            return replace(call, peer=None)
        peer = members[call.peer]
        views = self._views[key]
        if not _is_pending(call) or peer not in views:
            return replace(call, peer=peer)
        if self._dumps[rank].wrapped or self._dumps[peer].wrapped:  # Then the counts are incomplete.
            return replace(call, peer=peer)
        sends, receives = views[rank].transfers[call.peer]
        peer_sends, peer_receives = views[peer].transfers.get(self._group_ranks[key][rank], (0, 0))
        is_matched = peer_sends >= receives if call.kind is Kind.RECV else peer_receives >= sends
        return replace(call, peer=peer, matched=peer) if is_matched else replace(call, peer=peer)
