"""The first step of a collective between hosts: every rank gets every rank's header.

A header holds what must agree, so no output is written, and Gloo is given no size, before all headers have
been compared. A small input travels inline, right behind its header, and then this is the only step.

1. The ranks of each host gather their headers through shared memory.
2. The leaders run log2(hosts) rounds, rounded up. In each, a leader passes on the headers that it has so
   far, so their number doubles. This is Bruck's all-gather.
3. Each leader hands all the headers to its host's other ranks.

A leader receives each header once: 64 bytes for a rank, and at most 256 KiB of inline inputs in all.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from hangless import _native
from hangless.diagnosis._text import fold, ranks
from hangless.engines.multihost._spans import Span, Staging, span_of
from hangless.engines.multihost._topology import Topology
from hangless.record import _layout as layout

# The arguments of `fingerprint`.
_FINGERPRINT = struct.Struct("<3Bxi2Q")
# The fields of `CallHeader`, without the address.
_HEADER = struct.Struct(f"<{_FINGERPRINT.size}sQdIIqB7x")
# Inline inputs are padded to this, so that each is aligned for any dtype and can be reduced where it lies.
_ALIGNMENT = 16
# Every rank receives every inline input, so the limit is on their sum.
_MAX_TOTAL_INLINE_BYTES = 256 * 1024
_MAX_SIDES_SHOWN = 4
_MASK = 2**64 - 1


class CallHeader(NamedTuple):
    """What one rank tells all the others about a collective, before any of them writes an output."""

    fingerprint: bytes
    """What must be equal on all ranks."""
    balance: int
    """See `balance_of`. For a sparse tensor, the size of this rank's entries instead."""
    weight: float
    """The factor by which this rank's input is multiplied in a reduction."""
    site: int
    """In a reduction, the hash of the user's line, or 0 if that is not to be compared.

    In a copy, the rank's own number for that line, which tells a new conflict of dtypes from an old one.
    """
    rank: int
    inline_bytes: int
    """The length of the input that follows the header, or -1 if the input is not sent inline."""
    copied_dtype: int
    """In a copy, the result of `compared_dtype`."""
    address: int = 0
    """Where the inline input lies in this process, once the header has been received."""


def fingerprint(kind: int, dtype: int, reduce_op: int, root: int, length: int, signature: int) -> bytes:
    """Packs the arguments that must be equal on all ranks."""
    return _FINGERPRINT.pack(kind, dtype, reduce_op, root, length, signature)


def mix(hash: int, value: int) -> int:
    """Adds a value to a 64-bit hash, as `mix` in csrc/collective.c does."""
    hash = (hash ^ value) * 0x9E3779B97F4A7C15 & _MASK
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93 & _MASK
    return hash ^ hash >> 32


def balance_of(rank: int, sends: Sequence[int], receives: Sequence[int]) -> int:
    """One number with which to check that every rank expects what each other rank sends it.

    The sender of a block adds a hash of the sender, the receiver and the size, and the receiver subtracts
    that hash. So all ranks' balances sum to zero if the sizes agree pair by pair.
    """
    sent = sum(mix(mix(rank + 1, to << 32), size) for to, size in enumerate(sends) if size)
    expected = sum(mix(mix(by + 1, rank << 32), size) for by, size in enumerate(receives) if size)
    return (sent - expected) & _MASK


def is_balanced(headers: Sequence[CallHeader]) -> bool:
    """Whether the sizes of all ranks agree pair by pair."""
    return (sum(header.balance for header in headers) & _MASK) == 0


def describe_mismatch(headers: Sequence[CallHeader], members: Sequence[int]) -> str:
    """Says which ranks made which call. A verdict uses this when the monitors cannot show the sides."""

    def in_words(packed: bytes) -> str:
        kind, dtype, reduce_op, root, length, _ = _FINGERPRINT.unpack(packed)
        details = []
        if length:
            details.append(f"{length} bytes")
        if dtype:
            details += [layout.DTYPES[dtype], layout.REDUCE_OPS[reduce_op]]
        if root != layout.NO_PEER:
            details.append(f"root {members[root]}")
        name = f"{layout.KINDS[kind]}"
        return f"{name} ({' '.join(details)})" if details else name

    sides = fold((members[header.rank], header.fingerprint) for header in headers)
    shown = list(sides.items())[:_MAX_SIDES_SHOWN]
    return "; ".join(f"{ranks(side)}: {in_words(packed)}" for packed, side in shown)


def _padded(length: int) -> int:
    return length + -length % _ALIGNMENT


class HeaderExchange:
    """Exchanges the headers of one collective after another, in one buffer.

    The buffer holds this host's headers, then the next host's, and so on round the circle. Each is followed
    by its inline input, which stays valid until the next exchange.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        size = len(topology.transport.members)
        self.max_inline_bytes = _MAX_TOTAL_INLINE_BYTES // size // _ALIGNMENT * _ALIGNMENT
        self._staging = Staging()
        self._buffer = self._staging.buffer("headers", size * (_HEADER.size + self.max_inline_bytes))
        self._address = self._buffer.address
        self._bytes = _native.memory(self._address, self._buffer.length)

    def exchange(self, header: CallHeader, input: Span) -> list[CallHeader]:
        """Returns all ranks' headers, in rank order. The caller is inside the gate."""
        topology = self._topology
        _HEADER.pack_into(self._bytes, 0, *header[:-1])
        if header.inline_bytes > 0:
            input.copy_to(Span.at(self._address + _HEADER.size, header.inline_bytes))
        own_end = _HEADER.size + _padded(max(header.inline_bytes, 0))
        if topology.local:
            self._overwrite(topology.concatenate_locally(Span.at(self._address, own_end)))
        headers: list[CallHeader] = []
        host_ends = [self._parse(0, len(topology.local_ranks), headers)]
        if topology.is_leader:
            self._exchange_between_leaders(host_ends, headers)
        if topology.local:
            # Only the leader contributes. This is a broadcast whose length the others need not know.
            length = host_ends[-1] if topology.is_leader else 0
            all_headers = topology.concatenate_locally(Span.at(self._address, length))
            if not topology.is_leader:
                self._overwrite(all_headers)
                self._parse(host_ends[0], len(topology.transport.members) - len(headers), headers)
        return sorted(headers, key=lambda header: header.rank)

    def _overwrite(self, packed: bytearray) -> None:
        """Copies packed headers to the start of the buffer."""
        span_of(packed).copy_to(Span.at(self._address, len(packed)))

    def _parse(self, offset: int, count: int, headers: list[CallHeader]) -> int:
        """Appends the `count` headers at that offset of the buffer. Returns the offset where they end."""
        for _ in range(count):
            inline_address = self._address + offset + _HEADER.size
            header = CallHeader._make((*_HEADER.unpack_from(self._bytes, offset), inline_address))
            headers.append(header)
            offset += _HEADER.size + _padded(max(header.inline_bytes, 0))
        return offset

    def _exchange_between_leaders(self, host_ends: list[int], headers: list[CallHeader]) -> None:
        """Adds the other hosts' headers. `host_ends` gets the offset at which each host's headers end."""
        topology = self._topology
        transport = topology.transport
        hosts = topology.hosts
        for distance in topology.distances():
            count = min(distance, len(hosts) - distance)  # The last round brings only what is missing.
            free = Span.at(self._address + host_ends[-1], self._buffer.length - host_ends[-1])
            receive = transport.receive(topology.leader_at(distance), free)
            send = transport.send(topology.leader_at(-distance), Span.at(self._address, host_ends[count - 1]))
            topology.wait(send, receive)
            first = topology.own_host + distance
            for host in range(first, first + count):
                host_ends.append(self._parse(host_ends[-1], len(hosts[host % len(hosts)]), headers))
