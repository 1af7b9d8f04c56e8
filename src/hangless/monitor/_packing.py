"""A host's snapshots as they travel: whatever is large and repeats is sent, and then held, once."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from hangless.monitor._clocks import LATEST
from hangless.monitor._runs import Runs, fit, from_runs, to_runs
from hangless.record._snapshot import Departure, Membership, RankSnapshot, Thread
from hangless.record._verdict import Verdict

_Item = TypeVar("_Item")


class _View(Struct, frozen=True, array_like=True):
    """The numbers are places in the lists of `Packed`."""

    rest: Membership
    members: Runs
    shrunk_to: Runs
    verdict: int | None
    left_with: int | None
    """The verdict in the exception with which the rank left."""


class _Rank(Struct, frozen=True, array_like=True):
    rest: RankSnapshot
    views: tuple[int, ...]
    threads: int | None
    left_with: int | None


class Packed(Struct, frozen=True, array_like=True):
    ranks: tuple[_Rank, ...]
    views: tuple[_View, ...]
    verdicts: tuple[Verdict, ...]
    threads: tuple[tuple[Thread, ...], ...]


def _place(table: dict[_Item, int], item: _Item) -> int:
    return table.setdefault(item, len(table))


def _with_verdict(left: Departure | None, verdict: Verdict | None) -> Departure | None:
    return replace(left, failure=replace(left.failure, verdict=verdict)) if left and left.failure else left


class Packer:
    def __init__(self) -> None:
        self._members: dict[str, tuple[Runs, frozenset[int]]] = {}

    def pack(self, ranks: Iterable[RankSnapshot], names: Collection[str] = ()) -> Packed:
        """A rank passes through every group of the job, so that is told only of groups with these names."""
        views: dict[_View, int] = {}
        verdicts: dict[Verdict, int] = {}
        threads: dict[tuple[Thread, ...], int] = {}

        def left_with(left: Departure | None) -> int | None:
            verdict = left.failure.verdict if left and left.failure else None
            return _place(verdicts, verdict) if verdict else None

        def place_of(view: Membership) -> int:
            rest = replace(view, members=(), shrunk_to=(), verdict=None, left=_with_verdict(view.left, None))
            verdict = _place(verdicts, view.verdict) if view.verdict else None
            runs = self._members_of(view)[0]
            return _place(views, _View(rest, runs, to_runs(view.shrunk_to), verdict, left_with(view.left)))

        packed = []
        for rank in ranks:
            told = (v for v in rank.groups if v.name in names or rank.rank in self._members_of(v)[1])
            stacks = rank.stacks and replace(rank.stacks, threads=())
            rest = replace(rank, groups=(), stacks=stacks, left=_with_verdict(rank.left, None))
            listed = _place(threads, rank.stacks.threads) if rank.stacks else None
            packed.append(_Rank(rest, tuple(map(place_of, told)), listed, left_with(rank.left)))
        return Packed(tuple(packed), tuple(views), tuple(verdicts), tuple(threads))

    def _members_of(self, view: Membership) -> tuple[Runs, frozenset[int]]:
        if view.key not in self._members:
            self._members[view.key] = to_runs(view.members), frozenset(view.members)
        return self._members[view.key]

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._members.pop(key, None)


def unpack(packed: Packed, world_size: int) -> tuple[RankSnapshot, ...] | None:
    """None if no monitor of this job could have packed it."""
    try:
        verdicts = [_shared(verdict, world_size) for verdict in packed.verdicts]
        views = [_unpack_view(view, verdicts, world_size) for view in packed.views]
        return tuple(_unpack_rank(rank, views, verdicts, packed, world_size) for rank in packed.ranks)
    except (IndexError, ValueError):
        return None


@lru_cache(maxsize=256)
def _shared(verdict: Verdict, world_size: int) -> Verdict:
    _require(all(0 <= rank < world_size for rank in verdict.culprits))
    return verdict


@lru_cache(maxsize=8192)
def _ranks(runs: Runs, world_size: int) -> tuple[int, ...]:
    _require(fit(runs, world_size))
    return from_runs(runs)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _unpack_view(view: _View, verdicts: list[Verdict], world_size: int) -> Membership:
    rest = view.rest
    _require(view.members and 0 <= rest.failed_at < LATEST)
    _require(all(0 <= event.at < LATEST for event in (rest.abort, rest.left) if event))
    return replace(
        rest,
        members=_ranks(view.members, world_size),
        shrunk_to=view.shrunk_to and _ranks(view.shrunk_to, world_size),
        verdict=None if view.verdict is None else verdicts[view.verdict],
        left=rest.left if view.left_with is None else _with_verdict(rest.left, verdicts[view.left_with]),
    )


def _unpack_rank(
    rank: _Rank, views: list[Membership], verdicts: list[Verdict], packed: Packed, world_size: int
) -> RankSnapshot:
    rest = rank.rest
    _require(0 <= rest.rank < world_size and rest.silence is None and _has_sound_values(rest, world_size))
    stacks = rest.stacks
    if stacks and rank.threads is not None:
        stacks = replace(stacks, threads=packed.threads[rank.threads])
    left = rest.left if rank.left_with is None else _with_verdict(rest.left, verdicts[rank.left_with])
    return replace(rest, groups=tuple([views[place] for place in rank.views]), stacks=stacks, left=left)


def _has_sound_values(rank: RankSnapshot, world_size: int) -> bool:
    """Times are added up, since this runs for every call of every rank. NaN fails each comparison."""
    for call in rank.operations:
        times = call.issued_at + call.finished_at + call.blocked_at + call.error_at + call.waited
        if not (0 <= times < LATEST and call.timeout >= 0):
            return False
        if not (0 <= (call.peer or 0) < world_size and 0 <= (call.matched or 0) < world_size):
            return False
    times = rank.changed_at + rank.heartbeat_at
    for event in (rank.signal, rank.left, rank.death):
        times += event.at if event else 0.0
    for grace in rank.graces:
        times += grace.began_at + (grace.ended_at or 0.0)
    return 0 <= times < LATEST
