"""The ranks of a group by host. Each host's first rank, its leader, speaks for it on the wire."""

from __future__ import annotations

from collections.abc import Sequence

from hangless import _native
from hangless.engines.multihost._gate import Gate, StoppedError
from hangless.engines.multihost._spans import NOTHING, Span, address_of
from hangless.engines.multihost._transport import Transfer, Transport
from hangless.record import _layout as layout

_BLOCKING = True, 0, 0, 2**62


def span_of(buffer: bytearray) -> Span:
    return Span.at(address_of(buffer), len(buffer))


class Topology:
    def __init__(
        self, wire: Transport, hosts: Sequence[Sequence[int]], local: _native.Comm | None, gate: Gate
    ) -> None:
        """`hosts` has the group's own rank numbers. `local` joins this host's ranks, if there are several."""
        self.wire, self.hosts, self.local, self._gate = wire, hosts, local, gate
        self.here = next(index for index, ranks in enumerate(hosts) if wire.rank in ranks)
        self.neighbours = hosts[self.here]
        self.leaders = [ranks[0] for ranks in hosts]
        self.leads = wire.rank == self.neighbours[0]
        self.is_flat = len(hosts) == len(wire.members)
        self.others = [host for host in range(len(hosts)) if host != self.here]

    def wait(self, *transfers: Transfer) -> None:
        with self._gate.aside():
            self.wire.wait(*transfers)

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
        what = kind, codes[0], 1, codes[1], 1.0, root, 0, 0
        with self._gate.aside():  # The native communicator is stopped by itself.
            op = self.local.issue(_BLOCKING, what, input.pieces, output.pieces, (), None, sizes)
        if op.state != layout.DONE:
            raise MemoryError if self.local.out_of_memory else StoppedError
        return op

    def spread(self, span: Span, root: int | None = None) -> None:
        """From the leader, or else from `root`, to the host's other ranks."""
        if self.local and span.length:
            root = self.neighbours[0] if root is None else root
            views = (span, NOTHING) if root == self.wire.rank else (NOTHING, span)
            self._locally(layout.BROADCAST, *views, self.neighbours.index(root))

    def reduce_on_leader(self, span: Span, codes: tuple[int, int]) -> None:
        if self.local and span.length:
            self._locally(layout.REDUCE, span, NOTHING, 0, codes)

    def gather_locally(self, own: Span, blocks: Sequence[Span]) -> None:
        sizes = tuple([block.length for block in blocks])
        self._locally(layout.ALL_GATHER, own, Span.joined(blocks), sizes=sizes)

    def concatenate_locally(self, own: Span) -> bytearray:
        """What each of the host's ranks passed, whatever its length."""
        return self._locally(layout.SPARSE_ALL_REDUCE, own, NOTHING).received()

    def distances(self) -> list[int]:
        return [1 << step for step in range((len(self.hosts) - 1).bit_length())]

    def leader_at(self, distance: int) -> int:
        return self.leaders[(self.here + distance) % len(self.hosts)]
