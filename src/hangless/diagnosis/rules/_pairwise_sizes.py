"""Sizes that must agree pair by pair: what one rank sends is what the other expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangless.record._snapshot import Kind, Operation

_MAX_PAIRS_SHOWN = 5


class Pair(NamedTuple):
    """The bytes that one rank sends to another in a collective, and the bytes that the other expects."""

    sender: int
    receiver: int
    sent: int
    expected: int


def _pairs(members: Sequence[int], calls: dict[int, Operation]) -> Iterator[Pair]:
    """All pairs of ranks that have both recorded their sizes."""
    senders = []
    receivers = []
    for index, rank in enumerate(members):
        call = calls.get(rank)
        if call is None or call.arguments is None:
            continue
        is_root = call.peer == rank
        if is_root or call.kind is not Kind.SCATTER:
            senders.append((index, rank, call.arguments.sends))
        if is_root or call.kind is not Kind.GATHER:
            receivers.append((index, rank, call.arguments.receives))
    for receiver_index, receiver, receives in receivers:
        for sender_index, sender, sends in senders:
            if receiver_index < len(sends) and sender_index < len(receives):
                yield Pair(sender, receiver, sends[receiver_index], receives[sender_index])


def disagreeing_pairs(members: Sequence[int], calls: dict[int, Operation]) -> list[Pair]:
    return [pair for pair in _pairs(members, calls) if pair.sent != pair.expected]


def odd_one_out(members: Sequence[int], calls: dict[int, Operation], wrong: list[Pair]) -> tuple[int, ...]:
    """The one rank to blame for these pairs, if there is one: the rank that is in all of them.

    If two are, it is the one that departs from a size which all others use.
    """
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
    if len(wrong) > _MAX_PAIRS_SHOWN:
        lines.append(f"... and {len(wrong) - _MAX_PAIRS_SHOWN} more.")
    return lines
