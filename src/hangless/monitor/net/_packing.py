"""A host's snapshots as they travel: whatever repeats is sent once, and held once for all hosts.

Views and calls are mostly alike across a job. Each travels as bytes of its own, which the hub decodes only
the first time that it sees them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Annotated, TypeVar

from msgspec import DecodeError, Meta, Struct, msgpack
from msgspec.structs import replace

from hangless.monitor.net._clocks import LATEST
from hangless.monitor.net._rank_ranges import Runs, fit, from_runs, to_runs
from hangless.record._snapshot import Departure, Membership, Operation, RankSnapshot, Thread
from hangless.record._verdict import Verdict

_Item = TypeVar("_Item")
_Time = Annotated[float, Meta(ge=0, le=LATEST)]
_Call = tuple[int, int, int, _Time, _Time, _Time, _Time]
"""The place of the rest, then `id`, `seq`, `issued_at`, `finished_at`, `blocked_at` and `waited`."""


class _View(Struct, frozen=True, array_like=True):
    """Here and in `_Rank`, numbers are places in the lists of `Packed`."""

    rest: Membership
    members: Runs
    shrunk_to: Runs
    verdict: int | None
    left_with: int | None
    """The verdict in the exception with which the rank left."""


class _Rank(Struct, frozen=True, array_like=True):
    rest: RankSnapshot
    views: tuple[int, ...]
    calls: tuple[_Call, ...]
    threads: int | None
    left_with: int | None


class Packed(Struct, frozen=True, array_like=True):
    ranks: tuple[_Rank, ...] = ()
    views: tuple[bytes, ...] = ()
    calls: tuple[bytes, ...] = ()
    threads: tuple[bytes, ...] = ()
    verdicts: tuple[Verdict, ...] = ()


def _place(table: dict[_Item, int], item: _Item) -> int:
    return table.setdefault(item, len(table))


def _with_verdict(left: Departure | None, verdict: Verdict | None) -> Departure | None:
    return replace(left, failure=replace(left.failure, verdict=verdict)) if left and left.failure else left


class Packer:
    def __init__(self) -> None:
        self._members: dict[str, tuple[Runs, frozenset[int]]] = {}

    def pack(self, ranks: Iterable[RankSnapshot], names: Collection[str] = ()) -> Packed:
        """A rank passes through every group of the job, so that is told only of groups with these names."""
        views: dict[bytes, int] = {}
        calls: dict[bytes, int] = {}
        threads: dict[bytes, int] = {}
        verdicts: dict[Verdict, int] = {}

        def left_with(left: Departure | None) -> int | None:
            verdict = left.failure.verdict if left and left.failure else None
            return _place(verdicts, verdict) if verdict else None

        def pack_view(view: Membership) -> int:
            rest = replace(view, members=(), shrunk_to=(), verdict=None, left=_with_verdict(view.left, None))
            verdict = _place(verdicts, view.verdict) if view.verdict else None
            lists = self._members_of(view)[0], to_runs(view.shrunk_to)
            return _place(views, msgpack.encode(_View(rest, *lists, verdict, left_with(view.left))))

        def pack_call(call: Operation) -> _Call:
            rest = replace(call, id=0, seq=0, issued_at=0.0, finished_at=0.0, blocked_at=0.0, waited=0.0)
            place = _place(calls, msgpack.encode(rest))
            return place, call.id, call.seq, call.issued_at, call.finished_at, call.blocked_at, call.waited

        def pack_rank(rank: RankSnapshot) -> _Rank:
            told = (v for v in rank.groups if v.name in names or rank.rank in self._members_of(v)[1])
            stacks = rank.stacks and replace(rank.stacks, threads=())
            return _Rank(
                replace(rank, groups=(), operations=(), stacks=stacks, left=_with_verdict(rank.left, None)),
                tuple(map(pack_view, told)),
                tuple(map(pack_call, rank.operations)),
                _place(threads, msgpack.encode(rank.stacks.threads)) if rank.stacks else None,
                left_with(rank.left),
            )

        packed = tuple(map(pack_rank, ranks))
        return Packed(packed, tuple(views), tuple(calls), tuple(threads), tuple(verdicts))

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
        verdicts = [_verdict(verdict, world_size) for verdict in packed.verdicts]
        views = [_with_verdicts(_view(data, world_size), verdicts) for data in packed.views]
        calls = [_call(data, world_size) for data in packed.calls]
        threads = list(map(_threads, packed.threads))
        return tuple([_rank(rank, views, calls, threads, verdicts, world_size) for rank in packed.ranks])
    except (DecodeError, IndexError, RecursionError, ValueError):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


@lru_cache(maxsize=256)
def _verdict(verdict: Verdict, world_size: int) -> Verdict:
    _require(all(0 <= rank < world_size for rank in verdict.culprits))
    return verdict


@lru_cache(maxsize=16384)
def _view(data: bytes, world_size: int) -> _View:
    view = msgpack.decode(data, type=_View)
    rest = view.rest
    _require(view.members and fit(view.members, world_size) and fit(view.shrunk_to, world_size))
    _require(0 <= rest.failed_at + sum(event.at for event in (rest.abort, rest.left) if event) < LATEST)
    return replace(
        view, rest=replace(rest, members=from_runs(view.members), shrunk_to=from_runs(view.shrunk_to))
    )


def _with_verdicts(view: _View, verdicts: list[Verdict]) -> Membership:
    rest = view.rest
    if view.verdict is not None:
        rest = replace(rest, verdict=verdicts[view.verdict])
    if view.left_with is not None:
        rest = replace(rest, left=_with_verdict(rest.left, verdicts[view.left_with]))
    return rest


@lru_cache(maxsize=16384)
def _call(data: bytes, world_size: int) -> Operation:
    call = msgpack.decode(data, type=Operation)
    _require(0 <= call.error_at < LATEST and call.timeout >= 0)
    _require(0 <= (call.peer or 0) < world_size and 0 <= (call.matched or 0) < world_size)
    return call


@lru_cache(maxsize=256)
def _threads(data: bytes) -> tuple[Thread, ...]:
    return msgpack.decode(data, type=tuple[Thread, ...])


def _rank(
    rank: _Rank,
    views: list[Membership],
    calls: list[Operation],
    threads: list[tuple[Thread, ...]],
    verdicts: list[Verdict],
    world_size: int,
) -> RankSnapshot:
    rest = rank.rest
    times = rest.changed_at + rest.heartbeat_at  # A sum is NaN if any part is, and NaN fails the comparison.
    if rest.signal or rest.left or rest.death or rest.graces:
        times += sum(event.at for event in (rest.signal, rest.left, rest.death) if event)
        times += sum(grace.began_at + (grace.ended_at or 0.0) for grace in rest.graces)
    _require(0 <= rest.rank < world_size and rest.silence is None and 0 <= times < LATEST)
    if rest.stacks and rank.threads is not None:
        rest = replace(rest, stacks=replace(rest.stacks, threads=threads[rank.threads]))
    if rank.left_with is not None:
        rest = replace(rest, left=_with_verdict(rest.left, verdicts[rank.left_with]))
    operations = [
        replace(calls[at], id=id, seq=seq, issued_at=issued, finished_at=over, blocked_at=seen, waited=waited)
        for at, id, seq, issued, over, seen, waited in rank.calls
    ]
    return replace(rest, groups=tuple(map(views.__getitem__, rank.views)), operations=tuple(operations))
