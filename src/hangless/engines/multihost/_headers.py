"""The first step of a collective between hosts: every rank gets every rank's card.

A card holds what must agree, so nothing is written, and the wire sees no size, before all cards fit.
A small input rides on its card, and then this is the only step. It takes log2(hosts) exchanges, in
each of which a leader passes on all the cards that it has so far.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from hangless import _native
from hangless.diagnosis._text import fold, ranks
from hangless.engines.multihost._spans import Span, Staging
from hangless.engines.multihost._topology import Topology, span_of
from hangless.record import _layout as layout

_FINGERPRINT = struct.Struct("<3Bxi2Q")
_CARD = struct.Struct(f"<{_FINGERPRINT.size}sQdIIq8x")
_ALIGNMENT = 16
_ALL_RIDERS = 256 * 1024
_MASK = 2**64 - 1


class CallHeader(NamedTuple):
    fingerprint: bytes
    """Equal on all ranks."""
    balance: int
    """Sums to zero over all ranks if the sizes agree pair by pair. For a sparse tensor, its bytes."""
    weight: float
    site: int
    """Compared only if not zero."""
    rank: int
    riding: int
    """The length of the input behind the card; -1 if that is not there."""
    address: int = 0


def fingerprint(kind: int, dtype: int, reduce_op: int, root: int, length: int, signature: int) -> bytes:
    return _FINGERPRINT.pack(kind, dtype, reduce_op, root, length, signature)


def mix(hash: int, value: int) -> int:
    hash = (hash ^ value) * 0x9E3779B97F4A7C15 & _MASK
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93 & _MASK
    return hash ^ hash >> 32


def balance_of(rank: int, sends: Sequence[int], receives: Sequence[int]) -> int:
    sent = sum(mix(mix(rank + 1, to << 32), size) for to, size in enumerate(sends) if size)
    return sent - sum(mix(mix(by + 1, rank << 32), size) for by, size in enumerate(receives) if size) & _MASK


def is_balanced(cards: Sequence[CallHeader]) -> bool:
    return not sum(card.balance for card in cards) & _MASK


def account_of(cards: Sequence[CallHeader], members: Sequence[int]) -> str:
    """The sides of a disagreement, for when the monitors cannot show them."""

    def in_words(packed: bytes) -> str:
        kind, dtype, reduce_op, root, length, _ = _FINGERPRINT.unpack(packed)
        details = [f"{length} bytes"] * bool(length)
        details += [layout.DTYPES[dtype], layout.REDUCE_OPS[reduce_op]] * bool(dtype)
        details += [f"root {members[root]}"] * (root != layout.NO_PEER)
        return f"{layout.KINDS[kind]}{f' ({chr(32).join(details)})' if details else ''}"

    sides = fold((members[card.rank], card.fingerprint) for card in cards)
    return "; ".join(f"{ranks(side)}: {in_words(packed)}" for packed, side in list(sides.items())[:4])


def _padded(length: int) -> int:
    return length + -length % _ALIGNMENT


class Table:
    """Where the cards are laid out, until the next collective."""

    def __init__(self, level: Topology) -> None:
        self._level = level
        size = len(level.wire.members)
        self.largest_rider = _ALL_RIDERS // size // _ALIGNMENT * _ALIGNMENT
        self._staging = Staging()
        self._room = self._staging.take("cards", size * (_CARD.size + self.largest_rider))
        self._address = self._room.address
        self._bytes = _native.memory(self._address, self._room.length)

    def exchange(self, card: CallHeader, input: Span) -> list[CallHeader]:
        """All cards, by rank."""
        level = self._level
        _CARD.pack_into(self._bytes, 0, *card[:-1])
        if card.riding > 0:
            input.copy_to(Span.at(self._address + _CARD.size, card.riding))
        end = _CARD.size + _padded(max(card.riding, 0))
        if level.local:
            self._lay(level.concatenate_locally(Span.at(self._address, end)))
        cards: list[CallHeader] = []
        ends = [self._read(0, len(level.neighbours), cards)]
        if level.leads:
            self._pass_around(ends, cards)
        if level.local:
            all_cards = level.concatenate_locally(Span.at(self._address, ends[-1] if level.leads else 0))
            if not level.leads:
                self._lay(all_cards)
                self._read(ends[0], len(level.wire.members) - len(cards), cards)
        return sorted(cards, key=lambda card: card.rank)

    def _lay(self, cards: bytearray) -> None:
        span_of(cards).copy_to(Span.at(self._address, len(cards)))

    def _read(self, at: int, count: int, cards: list[CallHeader]) -> int:
        for _ in range(count):
            card = CallHeader._make((*_CARD.unpack_from(self._bytes, at), self._address + at + _CARD.size))
            cards.append(card)
            at += _CARD.size + _padded(max(card.riding, 0))
        return at

    def _pass_around(self, ends: list[int], cards: list[CallHeader]) -> None:
        """`ends` says where the cards of this host, the next, and so on, end."""
        level, wire, hosts = self._level, self._level.wire, self._level.hosts
        for distance in level.distances():
            count = min(distance, len(hosts) - distance)
            free = Span.at(self._address + ends[-1], self._room.length - ends[-1])
            receive = wire.receive(level.leader_at(distance), free)
            level.wait(
                wire.send(level.leader_at(-distance), Span.at(self._address, ends[count - 1])), receive
            )
            for host in range(level.here + distance, level.here + distance + count):
                ends.append(self._read(ends[-1], len(hosts[host % len(hosts)]), cards))
