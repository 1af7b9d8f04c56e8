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
_HEADER = struct.Struct(f"<{_FINGERPRINT.size}sQdIIq8x")
_ALIGNMENT = 16
_MAX_TOTAL_INLINE_BYTES = 256 * 1024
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
    inline_bytes: int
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


def is_balanced(headers: Sequence[CallHeader]) -> bool:
    return not sum(header.balance for header in headers) & _MASK


def describe_mismatch(headers: Sequence[CallHeader], members: Sequence[int]) -> str:
    """The sides of a disagreement, for when the monitors cannot show them."""

    def in_words(packed: bytes) -> str:
        kind, dtype, reduce_op, root, length, _ = _FINGERPRINT.unpack(packed)
        details = [f"{length} bytes"] * bool(length)
        details += [layout.DTYPES[dtype], layout.REDUCE_OPS[reduce_op]] * bool(dtype)
        details += [f"root {members[root]}"] * (root != layout.NO_PEER)
        return f"{layout.KINDS[kind]}{f' ({chr(32).join(details)})' if details else ''}"

    sides = fold((members[header.rank], header.fingerprint) for header in headers)
    return "; ".join(f"{ranks(side)}: {in_words(packed)}" for packed, side in list(sides.items())[:4])


def _padded(length: int) -> int:
    return length + -length % _ALIGNMENT


class HeaderExchange:
    """Where the cards are laid out, until the next collective."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        size = len(topology.transport.members)
        self.max_inline_bytes = _MAX_TOTAL_INLINE_BYTES // size // _ALIGNMENT * _ALIGNMENT
        self._staging = Staging()
        self._room = self._staging.take("cards", size * (_HEADER.size + self.max_inline_bytes))
        self._address = self._room.address
        self._bytes = _native.memory(self._address, self._room.length)

    def exchange(self, header: CallHeader, input: Span) -> list[CallHeader]:
        """All cards, by rank."""
        topology = self._topology
        _HEADER.pack_into(self._bytes, 0, *header[:-1])
        if header.inline_bytes > 0:
            input.copy_to(Span.at(self._address + _HEADER.size, header.inline_bytes))
        end = _HEADER.size + _padded(max(header.inline_bytes, 0))
        if topology.local:
            self._lay(topology.concatenate_locally(Span.at(self._address, end)))
        headers: list[CallHeader] = []
        ends = [self._read(0, len(topology.local_ranks), headers)]
        if topology.is_leader:
            self._pass_around(ends, headers)
        if topology.local:
            all_headers = topology.concatenate_locally(
                Span.at(self._address, ends[-1] if topology.is_leader else 0)
            )
            if not topology.is_leader:
                self._lay(all_headers)
                self._read(ends[0], len(topology.transport.members) - len(headers), headers)
        return sorted(headers, key=lambda header: header.rank)

    def _lay(self, headers: bytearray) -> None:
        span_of(headers).copy_to(Span.at(self._address, len(headers)))

    def _read(self, at: int, count: int, headers: list[CallHeader]) -> int:
        for _ in range(count):
            header = CallHeader._make(
                (*_HEADER.unpack_from(self._bytes, at), self._address + at + _HEADER.size)
            )
            headers.append(header)
            at += _HEADER.size + _padded(max(header.inline_bytes, 0))
        return at

    def _pass_around(self, ends: list[int], headers: list[CallHeader]) -> None:
        """`ends` says where the cards of this host, the next, and so on, end."""
        topology, transport, hosts = self._topology, self._topology.transport, self._topology.hosts
        for distance in topology.distances():
            count = min(distance, len(hosts) - distance)
            free = Span.at(self._address + ends[-1], self._room.length - ends[-1])
            receive = transport.receive(topology.leader_at(distance), free)
            topology.wait(
                transport.send(topology.leader_at(-distance), Span.at(self._address, ends[count - 1])),
                receive,
            )
            for host in range(topology.own_host + distance, topology.own_host + distance + count):
                ends.append(self._read(ends[-1], len(hosts[host % len(hosts)]), headers))
