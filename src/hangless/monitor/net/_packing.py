"""Packs a host's snapshots for sending, so that whatever repeats is sent once and held once.

Group memberships, calls and stacks are mostly alike across a job. So each distinct one goes into a table
of the message, and the ranks refer to it by index. The entries are encoded on their own, and the receiver
caches them by their bytes. It thus decodes and checks each only once for all hosts.

`hangless status` reads this format too, and may be of another release. The order of the fields must stay.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Annotated, TypeVar

from msgspec import DecodeError, Meta, Struct, msgpack
from msgspec.structs import replace

from hangless.monitor.net._clocks import MAX_TIME
from hangless.monitor.net._rank_ranges import RankRanges, from_ranges, ranges_fit, to_ranges
from hangless.record._snapshot import Departure, Membership, Operation, RankSnapshot, Thread
from hangless.record._verdict import Verdict

_Item = TypeVar("_Item")
_Time = Annotated[float, Meta(ge=0, le=MAX_TIME)]
_PackedCall = tuple[int, int, int, _Time, _Time, _Time, _Time]
"""An index into `Packed.calls`, then `id`, `seq`, `issued_at`, `finished_at`, `blocked_at` and `waited`."""


class _PackedGroup(Struct, frozen=True, array_like=True):
    """A `Membership`, with its lists of ranks as ranges and its verdicts as indices into `Packed`."""

    rest: Membership
    """The fields that are not given below."""
    members: RankRanges
    shrunk_to: RankRanges
    verdict: int | None
    left_with: int | None
    """The verdict in the exception with which the rank left the group."""


class _PackedRank(Struct, frozen=True, array_like=True):
    """A `RankSnapshot`, with its large parts as indices into `Packed`."""

    rest: RankSnapshot
    """The fields that are not given below."""
    groups: tuple[int, ...]
    calls: tuple[_PackedCall, ...]
    threads: int | None
    left_with: int | None
    """The verdict in the exception with which the rank left the job."""


class Packed(Struct, frozen=True, array_like=True):
    """The snapshots of one host's ranks, and the tables that they refer to."""

    ranks: tuple[_PackedRank, ...] = ()
    groups: tuple[bytes, ...] = ()
    calls: tuple[bytes, ...] = ()
    threads: tuple[bytes, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    call_stacks: tuple[tuple[int, int], ...] = ()
    """For each of `calls` that has a `stack`: its index there, and that of its one thread in `threads`."""


def _index_in(table: dict[_Item, int], item: _Item) -> int:
    """Returns the item's index in the table, to which it is added if it is new."""
    return table.setdefault(item, len(table))


def _with_verdict(left: Departure | None, verdict: Verdict | None) -> Departure | None:
    """Replaces the verdict in a departure's exception, if it has an exception."""
    return replace(left, failure=replace(left.failure, verdict=verdict)) if left and left.failure else left


class Packer:
    """Packs snapshots. It remembers each group's members, which are slow to convert in a large job."""

    def __init__(self) -> None:
        self._members: dict[str, tuple[RankRanges, frozenset[int]]] = {}

    def pack(self, ranks: Iterable[RankSnapshot], detailed_groups: Collection[str] = ()) -> Packed:
        """Packs the snapshots of one host's ranks.

        Every rank calls `new_group` for every group of the job, and has a record of that even if it is
        no member. Such records are left out, except for the groups named in `detailed_groups`.
        """
        groups: dict[bytes, int] = {}
        calls: dict[tuple[bytes, int | None], int] = {}  # Each with the index of its stack.
        threads: dict[bytes, int] = {}
        verdicts: dict[Verdict, int] = {}

        def left_with(left: Departure | None) -> int | None:
            verdict = left.failure.verdict if left and left.failure else None
            return _index_in(verdicts, verdict) if verdict else None

        def pack_group(group: Membership) -> int:
            left = _with_verdict(group.left, None)
            rest = replace(group, members=(), shrunk_to=(), verdict=None, left=left)
            verdict = _index_in(verdicts, group.verdict) if group.verdict else None
            members, _ = self._members_of(group)
            packed = _PackedGroup(rest, members, to_ranges(group.shrunk_to), verdict, left_with(group.left))
            return _index_in(groups, msgpack.encode(packed))

        def pack_call(call: Operation) -> _PackedCall:
            rest = replace(call, id=0, seq=0, issued_at=0.0, finished_at=0.0, blocked_at=0.0, waited=0.0)
            stack = _index_in(threads, msgpack.encode((call.stack,))) if call.stack else None
            index = _index_in(calls, (msgpack.encode(replace(rest, stack=None)), stack))
            return index, call.id, call.seq, call.issued_at, call.finished_at, call.blocked_at, call.waited

        def pack_rank(rank: RankSnapshot) -> _PackedRank:
            included = (
                group
                for group in rank.groups
                if group.name in detailed_groups or rank.rank in self._members_of(group)[1]
            )
            stacks = rank.stacks and replace(rank.stacks, threads=())
            return _PackedRank(
                replace(rank, groups=(), operations=(), stacks=stacks, left=_with_verdict(rank.left, None)),
                tuple(map(pack_group, included)),
                tuple(map(pack_call, rank.operations)),
                _index_in(threads, msgpack.encode(rank.stacks.threads)) if rank.stacks else None,
                left_with(rank.left),
            )

        packed_ranks = tuple(map(pack_rank, ranks))  # First, since this fills the tables.
        return Packed(
            packed_ranks,
            tuple(groups),
            tuple(call for call, _ in calls),
            tuple(threads),
            tuple(verdicts),
            tuple((index, stack) for index, (_, stack) in enumerate(calls) if stack is not None),
        )

    def _members_of(self, group: Membership) -> tuple[RankRanges, frozenset[int]]:
        if group.key not in self._members:
            self._members[group.key] = to_ranges(group.members), frozenset(group.members)
        return self._members[group.key]

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._members.pop(key, None)


def unpack(packed: Packed, world_size: int) -> tuple[RankSnapshot, ...] | None:
    """Returns the snapshots, or None if they have values that are impossible in this job."""
    try:
        verdicts = [_shared_verdict(verdict, world_size) for verdict in packed.verdicts]
        groups = [_restore_verdicts(_decode_group(data, world_size), verdicts) for data in packed.groups]
        calls = [_decode_call(data, world_size) for data in packed.calls]
        threads = list(map(_decode_threads, packed.threads))
        for index, stack in packed.call_stacks:
            calls[index] = replace(calls[index], stack=threads[stack][0])
        ranks = [_unpack_rank(rank, groups, calls, threads, verdicts, world_size) for rank in packed.ranks]
    except (DecodeError, IndexError, RecursionError, ValueError):
        return None
    return tuple(ranks)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


@lru_cache(maxsize=256)
def _shared_verdict(verdict: Verdict, world_size: int) -> Verdict:
    """Checks a verdict. Through the cache, equal verdicts from all hosts become one object."""
    _require(all(0 <= rank < world_size for rank in verdict.culprits))
    return verdict


@lru_cache(maxsize=16384)
def _decode_group(data: bytes, world_size: int) -> _PackedGroup:
    """Decodes and checks a membership, and puts its lists of ranks back into `rest`."""
    group = msgpack.decode(data, type=_PackedGroup)
    rest = group.rest
    _require(group.members and ranges_fit(group.members, world_size))
    _require(ranges_fit(group.shrunk_to, world_size))
    _require(0 <= rest.failed_at + sum(event.at for event in (rest.abort, rest.left) if event) < MAX_TIME)
    rest = replace(rest, members=from_ranges(group.members), shrunk_to=from_ranges(group.shrunk_to))
    return replace(group, rest=rest)


def _restore_verdicts(group: _PackedGroup, verdicts: list[Verdict]) -> Membership:
    """This step is not cached, because the indices mean something else in each message."""
    rest = group.rest
    if group.verdict is not None:
        rest = replace(rest, verdict=verdicts[group.verdict])
    if group.left_with is not None:
        rest = replace(rest, left=_with_verdict(rest.left, verdicts[group.left_with]))
    return rest


@lru_cache(maxsize=16384)
def _decode_call(data: bytes, world_size: int) -> Operation:
    call = msgpack.decode(data, type=Operation)
    _require(0 <= call.error_at < MAX_TIME and call.timeout >= 0)
    _require(0 <= (call.peer or 0) < world_size and 0 <= (call.matched or 0) < world_size)
    return call


@lru_cache(maxsize=256)
def _decode_threads(data: bytes) -> tuple[Thread, ...]:
    return msgpack.decode(data, type=tuple[Thread, ...])


def _unpack_rank(
    rank: _PackedRank,
    groups: list[Membership],
    calls: list[Operation],
    threads: list[tuple[Thread, ...]],
    verdicts: list[Verdict],
    world_size: int,
) -> RankSnapshot:
    rest = rank.rest
    # One comparison checks all times: their sum is NaN or infinite if any of them is.
    times = rest.changed_at + rest.heartbeat_at + rest.sampled_at
    if rest.signal or rest.left or rest.death or rest.graces or rest.links or rest.gpu_faults:
        times += sum(event.at for event in (rest.signal, rest.left, rest.death) if event)
        times += sum(grace.began_at + (grace.ended_at or 0.0) for grace in rest.graces)
        times += sum(link.failed_at for link in rest.links)
        times += sum(fault.at for fault in rest.gpu_faults)
    _require(0 <= rest.rank < world_size and rest.silence is None and 0 <= times < MAX_TIME)
    if rest.stacks and rank.threads is not None:
        rest = replace(rest, stacks=replace(rest.stacks, threads=threads[rank.threads]))
    if rank.left_with is not None:
        rest = replace(rest, left=_with_verdict(rest.left, verdicts[rank.left_with]))
    operations = [
        replace(
            calls[index],
            id=id,
            seq=seq,
            issued_at=issued_at,
            finished_at=finished_at,
            blocked_at=blocked_at,
            waited=waited,
        )
        for index, id, seq, issued_at, finished_at, blocked_at, waited in rank.calls
    ]
    return replace(rest, groups=tuple(map(groups.__getitem__, rank.groups)), operations=tuple(operations))
