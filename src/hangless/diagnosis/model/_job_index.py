"""A job's snapshot, indexed by group so that no rule has to search it."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from hangless.diagnosis.model._links import with_local_culprits
from hangless.diagnosis.model._watched import with_watched_calls_explained
from hangless.record._snapshot import (
    CUDA_PART,
    POINT_TO_POINT,
    JobSnapshot,
    Membership,
    Operation,
    RankSnapshot,
    Silence,
    State,
)
from hangless.record._verdict import Cause, Verdict

SAME_EVENT_WINDOW = 0.05
"""Ends closer in time than this count as one event, since a signal to a whole job is not instant."""
LATE_RANK_TIMEOUT = 1.5
"""How long the verdict on a disagreement waits for late ranks, which may change who is the minority.

After that it is drawn from the ranks that have come, so one that never does cannot delay it.
"""
_MIN_FROZEN_SILENCE = 1.0
"""In an ended job, a rank counts as frozen if its heartbeat stopped this long before the last one."""


class JobIndex:
    """Answers the rules' questions about one snapshot: a group's members, their calls, and who is gone."""

    def __init__(self, snapshot: JobSnapshot, *, ended: bool = False) -> None:
        self.now = snapshot.now
        self.world_size = snapshot.world_size
        ranks = with_local_culprits(with_watched_calls_explained(snapshot.ranks))
        self.ranks = {rank.rank: rank for rank in sorted(ranks, key=lambda rank: rank.rank)}
        self.groups: dict[str, Membership] = {}
        """Any one view of each group, for what all views share."""
        self.views: dict[str, dict[int, Membership]] = defaultdict(dict)
        """By group, then member. Ranks that only passed through `new_group` are left out."""
        self.calls: dict[str, dict[int, dict[int, Operation]]] = defaultdict(dict)
        """Collectives by group, then `seq`, then rank."""
        self.unsettled: dict[str, set[int]] = defaultdict(set)
        """By group, the `seq` of each collective that some rank has not finished, or that its engine flagged.
        """
        self.pending: dict[int, list[Operation]] = defaultdict(list)
        """By rank, its unfinished calls, oldest first."""
        self.silences: dict[int, Silence] = {
            rank.rank: rank.silence
            for rank in self.ranks.values()
            if rank.silence and not (rank.left or rank.death)
        }
        """The silent ranks. They may be doing anything by now, so only the past in their snapshots holds."""
        self.spans_hosts = snapshot.spans_hosts
        self.last_heartbeat = max(
            (rank.heartbeat_at for rank in snapshot.ranks if not rank.silence), default=0.0
        )
        self.ended = ended
        """All processes are gone, whatever the snapshot says."""
        # Answers by group, computed when first asked for.
        self._gone: dict[str, dict[int, float]] = {}
        self._silent_members: dict[str, tuple[int, ...]] = {}
        self._oldest_heartbeat: dict[str, float] = {}
        self._leavers: set[int] = set()
        """The ranks that have died, or left the job or any group."""
        self._index()
        self.cuda_parts = [key for key in self.groups if key.endswith(CUDA_PART)]

    def _index(self) -> None:
        members: dict[str, frozenset[int]] = {}
        pending = State.PENDING  # Looked up once, since the loop below sees every call of the job.
        for number, rank in self.ranks.items():
            if rank.left or rank.death:
                self._leavers.add(number)
            for view in rank.groups:
                if view.key not in members:
                    members[view.key] = frozenset(view.members)
                    self.groups[view.key] = view
                elif view.watched and not self.groups[view.key].watched:  # Only a member knows that.
                    self.groups[view.key] = view
                if number in members[view.key]:
                    self.views[view.key][number] = view
                    if view.left:
                        self._leavers.add(number)
            for call in rank.operations:
                if call.state is pending:
                    self.pending[number].append(call)
                if call.kind not in POINT_TO_POINT:
                    self.calls[call.group].setdefault(call.seq, {})[number] = call
                    if call.state is pending or call.mismatch or call.sites_differ:
                        self.unsettled[call.group].add(call.seq)

    def rank(self, rank: int) -> RankSnapshot:
        """The rank's snapshot, or an empty one if it never reached hangless."""
        return self.ranks.get(rank) or RankSnapshot(rank, has_ledger=False)

    def issued(self, rank: int, key: str) -> int:
        """The `seq` of the last collective that the rank entered in this group; -1 if none."""
        view = self.views[key].get(rank)
        return view.issued if view else -1

    def completed(self, rank: int, key: str) -> int:
        """The `seq` of the last collective that the rank completed in this group; -1 if none."""
        view = self.views[key].get(rank)
        return view.completed if view else -1

    def has_unseen_calls(self, rank: int, key: str) -> bool:
        """Whether a CUDA graph on the rank may run this group's calls with no record to show when."""
        view = self.views[key].get(rank)
        return view is not None and view.has_unseen_calls

    def gone(self, key: str) -> dict[int, float]:
        """The members that will make no more calls in this group, and since when."""
        if key not in self._gone:
            gone = {}
            for member in filter(self._leavers.__contains__, self.groups[key].members):
                rank = self.rank(member)
                view = self.views[key].get(member)
                left_group = view.left if view else None
                if times := [end.at for end in (left_group, rank.left, rank.death) if end]:
                    gone[member] = min(times)
            self._gone[key] = gone
        return self._gone[key]

    def left_cleanly(self, rank: int, key: str) -> bool:
        """Whether the rank left the group or the job without an exception, or else exited with status 0."""
        state = self.rank(rank)
        view = self.views[key].get(rank)
        if left := (view and view.left) or state.left:
            return left.failure is None
        return state.death is not None and state.death.status == 0

    def parts(self, key: str) -> tuple[str, ...]:
        """The keys of this group's CPU and CUDA parts, or only this key if it has no CUDA part."""
        whole = key.removesuffix(CUDA_PART)
        return (whole, whole + CUDA_PART) if whole + CUDA_PART in self.groups else (key,)

    def silent_members(self, key: str) -> tuple[int, ...]:
        """The silent members that are not known to be gone."""
        if key not in self._silent_members:
            members = self.groups[key].members if self.silences else ()
            gone = self.gone(key)
            self._silent_members[key] = tuple(
                rank for rank in members if rank in self.silences and rank not in gone
            )
        return self._silent_members[key]

    def all_alive_since(self, key: str, time: float) -> bool:
        """Whether every member has had a heartbeat since that time, apart from the gone, silent and frozen.

        If so, none of them died before that time without our knowing.
        """
        if key not in self._oldest_heartbeat:
            gone = self.gone(key)
            known = (rank for rank in self.groups[key].members if rank in self.ranks)
            beating = (r for r in known if not (r in gone or r in self.silences or self.frozen(r)))
            self._oldest_heartbeat[key] = min((self.ranks[r].heartbeat_at for r in beating), default=self.now)
        return self._oldest_heartbeat[key] > time + SAME_EVENT_WINDOW

    def frozen(self, rank: int) -> bool:
        """Whether the rank's process is there, but cannot run its watchdog."""
        state = self.rank(rank)
        if state.silence:
            return False
        # The ledgers of an ended job have no process states, only a heartbeat that ended before the others.
        fell_silent = self.ended and 0 < state.heartbeat_at < self.last_heartbeat - _MIN_FROZEN_SILENCE
        return state.stopped or state.gil_held or fell_silent

    def verdict(self, key: str) -> Verdict | None:
        """The first verdict that any member holds for this group."""
        held = [view for rank, view in self.views[key].items() if view.verdict and shared_verdict(rank, view)]
        return min(held, key=received_at).verdict if held else None

    def members_without_verdict(self, key: str) -> list[int]:
        """The members within reach that have this group open and no verdict for it."""
        return [
            rank
            for rank, view in self.views[key].items()
            if not (view.verdict or view.left or self.ranks[rank].death or self.ranks[rank].silence)
        ]


def shared_verdict(rank: int, view: Membership) -> Verdict | None:
    """The view's verdict, unless it is only what a leaving rank told its own waiters (see `abandoned`)."""
    verdict = view.verdict
    if verdict and view.left and not view.abort:
        blames_itself = verdict.cause is Cause.ABORTED and verdict.culprits == (rank,)
        if blames_itself:
            return None
    return verdict


def received_at(view: Membership) -> float:
    """When the rank received the group's verdict. A view without that time sorts last."""
    return view.failed_at or float("inf")


def recovered_since(rank: RankSnapshot, since: float) -> bool:
    """Whether the rank completed a call made after that time, and so got over what happened then."""
    return any(call.state is State.DONE and call.issued_at > since for call in rank.operations)


def is_blameless(verdict: Verdict) -> bool:
    """Whether the verdict only says that the whole job was told to stop."""
    return verdict.cause is Cause.ABORTED and not verdict.culprits


def is_culprit(rank: int, verdict: Verdict) -> bool:
    """Whether the verdict names this rank. It searches by halves, since a verdict may name thousands."""
    index = bisect_left(verdict.culprits, rank)
    return verdict.culprits[index : index + 1] == (rank,)


def minority(sides: list[list[int]], silent: int | Sequence[int] = 0) -> tuple[int, ...]:
    """The ranks to blame for a disagreement: all outside the largest side.

    There are none if another side ties with the largest, or would if silent ranks were on it. `silent` is
    the number of ranks that may be on any side, or one such number for each side.
    """
    if len(sides) < 2:
        return ()
    silent_by_side = [silent] * len(sides) if isinstance(silent, int) else silent
    by_size = sorted(zip(sides, silent_by_side, strict=True), key=lambda pair: len(pair[0]), reverse=True)
    (largest, _), *others = by_size
    if any(len(side) + extra >= len(largest) for side, extra in others):
        return ()
    return tuple(sorted({rank for side, _ in others for rank in side}.difference(largest)))
