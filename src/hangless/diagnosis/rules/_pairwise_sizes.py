"""Sizes that must agree pair by pair: what one rank sends is what the other expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangless.record._snapshot import Kind, Operation

_MAX_PAIRS_SHOWN = 5


class Pair(NamedTuple):
    sender: int
    receiver: int
    sent: int
    expected: int


def _pairs(members: Sequence[int], calls: dict[int, Operation]) -> Iterator[Pair]:
    known = [(i, rank, call) for i, rank in enumerate(members) if (call := calls.get(rank))]
    senders = [
        (i, r, c.arguments.sends) for i, r, c in known if c.arguments and _takes_part(r, c, Kind.SCATTER)
    ]
    for j, receiver, call in known:
        if call.arguments and _takes_part(receiver, call, Kind.GATHER):
            receives = call.arguments.receives
            for i, sender, sends in senders:
                if j < len(sends) and i < len(receives):
                    yield Pair(sender, receiver, sends[j], receives[i])


def _takes_part(rank: int, call: Operation, only_root_in: Kind) -> bool:
    return call.kind is not only_root_in or call.peer == rank


def disagreeing_pairs(members: Sequence[int], calls: dict[int, Operation]) -> list[Pair]:
    return [pair for pair in _pairs(members, calls) if pair.sent != pair.expected]


def odd_one_out(members: Sequence[int], calls: dict[int, Operation], wrong: list[Pair]) -> tuple[int, ...]:
    """The rank in every disagreement; of two, the one that departs from a size that all others use."""
    if len(members) < 3:
        return ()
    common = set.intersection(*({pair.sender, pair.receiver} for pair in wrong))
    if len(common) == 2:
        usual = {pair.sent for pair in _pairs(members, calls) if pair.sent == pair.expected}
        if len(usual) != 1 or not all(usual & {pair.sent, pair.expected} for pair in wrong):
            return ()
        common = {pair.receiver if pair.sent in usual else pair.sender for pair in wrong}
    return tuple(common) if len(common) == 1 else ()


def describe_pairs(wrong: list[Pair]) -> list[str]:
    lines = [
        f"Rank {pair.sender} sends {pair.sent} bytes to rank {pair.receiver}, which expects {pair.expected}."
        for pair in wrong[:_MAX_PAIRS_SHOWN]
    ]
    return lines + [f"... and {len(wrong) - _MAX_PAIRS_SHOWN} more."] * (len(wrong) > _MAX_PAIRS_SHOWN)
