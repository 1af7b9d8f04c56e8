"""Which ranks of a group share a host, and the collectives among those that share this one."""

from __future__ import annotations

from collections.abc import Sequence

from hangless import _native
from hangless.engines.multihost._gate import Gate, StoppedError
from hangless.engines.multihost._spans import EMPTY, Span
from hangless.engines.multihost._transport import Transfer, Transport
from hangless.record import _layout as layout

# The `CallOptions` of a step within the host: blocking, with no call site. It never times out, because the
# call that it is part of has a timeout of its own.
_LOCAL_OPTIONS = True, 0, 0, 2**62


class Topology:
    """A group's ranks, arranged by host. Only a host's first rank, its leader, talks to other hosts.

    The methods that wait or move data are called inside the gate, and leave it while they wait.
    """

    def __init__(
        self, transport: Transport, hosts: Sequence[Sequence[int]], local: _native.Comm | None, gate: Gate
    ) -> None:
        """`hosts` lists each host's group ranks. `local` joins this host's ranks, if there are several."""
        self.transport = transport
        self.hosts = hosts
        self.local = local
        self._gate = gate
        self.own_host = next(host for host, ranks in enumerate(hosts) if transport.rank in ranks)
        self.other_hosts = [host for host in range(len(hosts)) if host != self.own_host]
        self.local_ranks = hosts[self.own_host]
        self.leaders = [ranks[0] for ranks in hosts]
        self.is_leader = transport.rank == self.local_ranks[0]
        self.one_rank_per_host = len(hosts) == len(transport.members)

    def wait(self, *transfers: Transfer) -> None:
        with self._gate.released():
            self.transport.wait(*transfers)

    def _run_locally(
        self,
        kind: int,
        input: Span,
        output: Span,
        root: int = layout.NO_PEER,
        codes: tuple[int, int] = (0, 0),
        sizes: tuple[int, ...] | None = None,
    ) -> _native.Op:
        """Runs a collective among this host's ranks. `codes` are those of the dtype and the reduce op."""
        assert self.local
        dtype, reduce_op = codes
        spec = kind, dtype, 1, reduce_op, 1.0, root, 0, 0
        # The gate is not needed here: once the native communicator is stopped, it touches no tensor either.
        with self._gate.released():
            op = self.local.issue(_LOCAL_OPTIONS, spec, input.pieces, output.pieces, (), None, sizes)
        if op.state != layout.DONE:
            raise MemoryError if self.local.out_of_memory else StoppedError
        return op

    def broadcast_locally(self, span: Span, root: int | None = None) -> None:
        """Copies the span from `root`, by default the leader, to the host's other ranks."""
        if self.local and span.length:
            root = self.local_ranks[0] if root is None else root
            local_root = self.local_ranks.index(root)
            if root == self.transport.rank:
                self._run_locally(layout.BROADCAST, span, EMPTY, local_root)
            else:
                self._run_locally(layout.BROADCAST, EMPTY, span, local_root)

    def reduce_on_leader(self, span: Span, codes: tuple[int, int]) -> None:
        """Replaces the leader's span with the reduction of the spans of all the host's ranks."""
        if self.local and span.length:
            self._run_locally(layout.REDUCE, span, EMPTY, 0, codes)

    def all_gather_locally(self, own: Span, blocks: Sequence[Span]) -> None:
        """Fills `blocks`, one for each of the host's ranks, with what those ranks pass as `own`."""
        sizes = tuple([block.length for block in blocks])
        self._run_locally(layout.ALL_GATHER, own, Span.joined(blocks), sizes=sizes)

    def concatenate_locally(self, own: Span) -> bytearray:
        """What each of the host's ranks has passed, in rank order. The lengths need not be known."""
        # The native half of a sparse all-reduce is just such a gather.
        return self._run_locally(layout.SPARSE_ALL_REDUCE, own, EMPTY).received()

    def distances(self) -> list[int]:
        """The powers of two below the number of hosts."""
        return [1 << step for step in range((len(self.hosts) - 1).bit_length())]

    def leader_at(self, distance: int) -> int:
        """The leader of the host that is so many hosts after this one, counting round in a circle."""
        return self.leaders[(self.own_host + distance) % len(self.hosts)]
