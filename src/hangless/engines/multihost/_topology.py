"""The ranks of a group by host. Each host's first rank, its leader, speaks for it on the wire."""

from __future__ import annotations

from collections.abc import Sequence

from hangless import _native
from hangless.engines.multihost._gate import Gate, StoppedError
from hangless.engines.multihost._spans import EMPTY, Span, address_of
from hangless.engines.multihost._transport import Transfer, Transport
from hangless.record import _layout as layout

_BLOCKING = True, 0, 0, 2**62


def span_of(buffer: bytearray) -> Span:
    return Span.at(address_of(buffer), len(buffer))


class Topology:
    def __init__(
        self, transport: Transport, hosts: Sequence[Sequence[int]], local: _native.Comm | None, gate: Gate
    ) -> None:
        """`hosts` has the group's own rank numbers. `local` joins this host's ranks, if there are several."""
        self.transport, self.hosts, self.local, self._gate = transport, hosts, local, gate
        self.own_host = next(index for index, ranks in enumerate(hosts) if transport.rank in ranks)
        self.local_ranks = hosts[self.own_host]
        self.leaders = [ranks[0] for ranks in hosts]
        self.is_leader = transport.rank == self.local_ranks[0]
        self.one_rank_per_host = len(hosts) == len(transport.members)
        self.other_hosts = [host for host in range(len(hosts)) if host != self.own_host]

    def wait(self, *transfers: Transfer) -> None:
        with self._gate.released():
            self.transport.wait(*transfers)

    def _locally(
        self,
        kind: int,
        input: Span,
        output: Span,
        root: int = layout.NO_PEER,
        codes: tuple[int, int] = (0, 0),
        sizes: tuple[int, ...] | None = None,
    ) -> _native.Op:
        assert self.local
        spec = kind, codes[0], 1, codes[1], 1.0, root, 0, 0
        with self._gate.released():  # The native communicator is stopped by itself.
            op = self.local.issue(_BLOCKING, spec, input.pieces, output.pieces, (), None, sizes)
        if op.state != layout.DONE:
            raise MemoryError if self.local.out_of_memory else StoppedError
        return op

    def broadcast_locally(self, span: Span, root: int | None = None) -> None:
        """From the leader, or else from `root`, to the host's other ranks."""
        if self.local and span.length:
            root = self.local_ranks[0] if root is None else root
            views = (span, EMPTY) if root == self.transport.rank else (EMPTY, span)
            self._locally(layout.BROADCAST, *views, self.local_ranks.index(root))

    def reduce_on_leader(self, span: Span, codes: tuple[int, int]) -> None:
        if self.local and span.length:
            self._locally(layout.REDUCE, span, EMPTY, 0, codes)

    def gather_locally(self, own: Span, blocks: Sequence[Span]) -> None:
        sizes = tuple([block.length for block in blocks])
        self._locally(layout.ALL_GATHER, own, Span.joined(blocks), sizes=sizes)

    def concatenate_locally(self, own: Span) -> bytearray:
        """What each of the host's ranks passed, whatever its length."""
        return self._locally(layout.SPARSE_ALL_REDUCE, own, EMPTY).received()

    def distances(self) -> list[int]:
        return [1 << step for step in range((len(self.hosts) - 1).bit_length())]

    def leader_at(self, distance: int) -> int:
        return self.leaders[(self.own_host + distance) % len(self.hosts)]
