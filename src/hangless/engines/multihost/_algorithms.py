"""Moves the data of a collective between hosts, once all ranks' headers agree.

A tensor is moved in steps of a few MiB, so that the staging memory does not grow with it. A step is a
generator that yields when it has posted its transfers. The next step then posts its own before this one
waits, which keeps the network busy. All ranks interleave their steps in the same way, so their transfers
match.

The docstring of each algorithm gives its steps and its traffic, for a tensor of N bytes on H hosts. A *part*
is the slice of a reduction that one leader finishes. A *partial result* is the reduction over one host.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from hangless.engines.multihost._plans import Arithmetic
from hangless.engines.multihost._spans import EMPTY, Span, Staging
from hangless.engines.multihost._topology import Topology

Step = Iterator[None]

_KIB = 1024
# What one step moves to or from all peers together.
_STEP_BYTES = 4096 * _KIB
# With very many peers a step grows instead, so that its transfers do not become tiny.
_MIN_PIECE_BYTES = 64 * _KIB
# Tensors are sliced at multiples of this, so that no element of any dtype is split.
_ALIGNMENT = 64
# A step yields at most twice, so no more than this many are ever in progress. Each has its own staging.
_STEPS_AT_ONCE = 3
# What `next` gives for a step that has ended.
_ENDED = object()


def piece_bytes(parts: int) -> int:
    """How many bytes of each of that many parts one step moves."""
    return max(_STEP_BYTES // max(parts, 1) // _ALIGNMENT * _ALIGNMENT, _MIN_PIECE_BYTES)


def _part_bytes(length: int, parts: int) -> int:
    """The smallest aligned size, above zero, of which that many parts cover the length."""
    rounded_up = -(-length // parts // _ALIGNMENT) * _ALIGNMENT
    return rounded_up or _ALIGNMENT


def _max_length(spans: Sequence[Span]) -> int:
    return max((span.length for span in spans), default=0)


class Algorithms:
    """The collectives' algorithms, and the staging memory that they reuse. All run inside the gate."""

    def __init__(self, moved: Callable[[], None]) -> None:
        """`moved` is called whenever the steps have advanced, so that a long call does not look blocked."""
        self._moved = moved
        self.stagings = [Staging() for _ in range(_STEPS_AT_ONCE)]

    def _run_steps(self, step: Callable[[Staging, int], Step], length: int, stride: int) -> None:
        """Runs `step` for each `stride` bytes of `length`. A round starts one step and advances them all."""
        starts = deque(enumerate(range(0, length, stride)))
        running: list[Step] = []
        while starts or running:
            if starts:
                index, start = starts.popleft()
                # The newest goes first, so that it posts its transfers before an older one waits.
                running.insert(0, step(self.stagings[index % _STEPS_AT_ONCE], start))
            running = [each for each in running if next(each, _ENDED) is not _ENDED]
            self._moved()

    def reduce_into(self, arithmetic: Arithmetic, inputs: list[int], target: Span, raw: bool) -> None:
        """Reduces the buffers at these addresses. They are ranks' inputs if `raw`, else partial results."""
        into = target if target.address else self.stagings[0].buffer("result", target.length)
        arithmetic.finish(inputs, into, raw=raw)
        into.copy_to(target)

    @staticmethod
    def _exchange(
        topology: Topology, staging: Staging, sends: Mapping[int, Span], receives: Mapping[int, int]
    ) -> Iterator[dict[int, Span] | None]:
        """Sends spans to other hosts' leaders, and receives the given numbers of bytes from them.

        The first `next` posts the transfers. The second waits, and gives what has arrived from each host.
        A rank that is no leader moves nothing.
        """
        if not topology.is_leader:
            yield None
            yield {}
            return
        transport = topology.transport
        leaders = topology.leaders
        receives = {host: length for host, length in receives.items() if length}
        buffers = staging.buffer("arrivals", sum(receives.values())).split(list(receives.values()))
        arrivals = dict(zip(receives, buffers, strict=True))
        transfers = [transport.receive(leaders[host], span) for host, span in arrivals.items()]
        staged: dict[int, Span] = {}  # By `id`, so that a span for several hosts is copied only once.
        for host, span in sends.items():
            if span.length:
                if id(span) not in staged:
                    staged[id(span)] = staging.contiguous(f"departure {len(staged)}", span)
                transfers.append(transport.send(leaders[host], staged[id(span)]))
        yield None
        topology.wait(*transfers)
        yield arrivals

    def _copy_between_leaders(
        self, topology: Topology, staging: Staging, sends: Mapping[int, Span], targets: Mapping[int, Span]
    ) -> Step:
        """Sends spans to other hosts, and fills `targets` with what they send. Yields once."""
        lengths = {host: span.length for host, span in targets.items()}
        exchange = self._exchange(topology, staging, sends, lengths)
        next(exchange)
        yield
        for host, span in (next(exchange) or {}).items():
            span.copy_to(targets[host])

    def _reduce_within_host(
        self, topology: Topology, staging: Staging, arithmetic: Arithmetic, source: Span, may_overwrite: bool
    ) -> Span:
        """Returns a span that, on the leader, holds this host's partial result."""
        if topology.one_rank_per_host:
            return source
        if arithmetic.changes_inputs:
            prepared = staging.buffer("partial", source.length * arithmetic.growth)
            source = staging.contiguous("input", source)
            source = arithmetic.prepare(source, topology.transport.rank, prepared)
        elif topology.is_leader and topology.local and not may_overwrite:
            source = source.copy_to(staging.buffer("partial", source.length))
        topology.reduce_on_leader(source, arithmetic.partial_codes)
        return source

    def _reduce_between_leaders(
        self, topology: Topology, staging: Staging, arithmetic: Arithmetic, parts: list[Span], target: Span
    ) -> Step:
        """Sends each host its part of our partial result, and reduces ours into `target`. Yields once."""
        own = parts[topology.own_host]
        sends = {host: parts[host] for host in topology.other_hosts}
        exchange = self._exchange(topology, staging, sends, dict.fromkeys(topology.other_hosts, own.length))
        next(exchange)
        yield
        if arrivals := next(exchange):
            arrivals[topology.own_host] = staging.contiguous("own", own)
            # Always in the order of the hosts, so that the result has the same bits wherever it is computed.
            inputs = [arrivals[host].address for host in sorted(arrivals)]
            self.reduce_into(arithmetic, inputs, target, topology.one_rank_per_host)

    def all_reduce(self, topology: Topology, arithmetic: Arithmetic, span: Span, root: int | None) -> None:
        """Reduces the span in place on all ranks, or only on `root`, for which every rank must be a host.

        1. Each host reduces its ranks' inputs on its leader.
        2. Each leader gets its part of every partial result, and reduces it: it sends N(H-1)/H bytes.
        3. The leaders gather the finished parts, which is as much again.
        4. Each leader broadcasts the result on its host.

        Partial results in a wider dtype make step 2 that much larger. Without those, two hosts replace
        steps 2 and 3 with one exchange of their whole partial results, which is the same N bytes.
        """
        hosts = len(topology.hosts)
        own_host = topology.own_host
        others = topology.other_hosts
        growth = 1 if topology.one_rank_per_host else arithmetic.growth
        in_one_exchange = hosts == 2 and growth == 1 and root is None
        stride = piece_bytes(1) if in_one_exchange else piece_bytes(hosts * growth) * hosts
        gets_result = root in (None, own_host)

        def step(staging: Staging, start: int) -> Step:
            chunk = span.slice(start, stride)
            partial = self._reduce_within_host(topology, staging, arithmetic, chunk, True)
            result = chunk if gets_result else staging.buffer("finished", chunk.length)
            if in_one_exchange:
                # Otherwise a strided chunk would be copied twice: once to send it, and once to reduce it.
                if topology.is_leader:
                    partial = staging.contiguous("input", partial)
                yield from self._reduce_between_leaders(topology, staging, arithmetic, [partial] * 2, result)
            else:
                size = _part_bytes(chunk.length, hosts)
                parts = partial.split([size * growth] * hosts)
                finished = result.split([size] * hosts)
                own = finished[own_host]
                yield from self._reduce_between_leaders(topology, staging, arithmetic, parts, own)
                sends = {host: own for host in others if root in (None, host)}
                targets = {host: finished[host] for host in others if gets_result}
                yield from self._copy_between_leaders(topology, staging, sends, targets)
            topology.broadcast_locally(result)

        self._run_steps(step, span.length, stride)

    def reduce_scatter(
        self, topology: Topology, arithmetic: Arithmetic, blocks: list[Span], target: Span
    ) -> None:
        """Reduces all ranks' blocks for this rank into `target`.

        These are steps 1, 2 and 4 of `all_reduce`, where a host's part is the blocks of its ranks. A leader
        sends each other host's blocks once. Each rank keeps only its own block of what its leader broadcasts.
        """
        by_host = [Span.joined(blocks[rank] for rank in ranks) for ranks in topology.hosts]
        growth = 1 if topology.one_rank_per_host else arithmetic.growth
        stride = piece_bytes(len(by_host) * growth)
        earlier_ranks = topology.local_ranks[: topology.local_ranks.index(topology.transport.rank)]
        own_start = sum(blocks[rank].length for rank in earlier_ranks)  # Within this host's part.

        def step(staging: Staging, start: int) -> Step:
            pieces = [span.slice(start, stride) for span in by_host]
            partial = self._reduce_within_host(topology, staging, arithmetic, Span.joined(pieces), False)
            parts = partial.split([piece.length * growth for piece in pieces])
            if topology.local is None:  # The host's part is this rank's block.
                result = target.slice(start, stride)
                yield from self._reduce_between_leaders(topology, staging, arithmetic, parts, result)
                return
            result = staging.buffer("finished", pieces[topology.own_host].length)
            yield from self._reduce_between_leaders(topology, staging, arithmetic, parts, result)
            topology.broadcast_locally(result)
            # Copy the range that is both in this step and in this rank's block.
            first = max(start, own_start)
            length = min(start + result.length, own_start + target.length) - first
            result.slice(first - start, length).copy_to(target.slice(first - own_start, length))

        self._run_steps(step, _max_length(by_host), stride)

    def all_gather(self, topology: Topology, source: Span, blocks: list[Span]) -> None:
        """Fills `blocks` with each rank's source.

        1. The ranks of each host gather their blocks.
        2. Each leader sends its host's blocks to the H-1 others, and so receives every remote block once.
        3. Each leader broadcasts what it has received on its host.
        """
        if topology.local:
            topology.all_gather_locally(source, [blocks[rank] for rank in topology.local_ranks])
        else:
            source.copy_to(blocks[topology.transport.rank])
        by_host = [Span.joined(blocks[rank] for rank in ranks) for ranks in topology.hosts]
        stride = piece_bytes(len(by_host))

        def step(staging: Staging, start: int) -> Step:
            targets = {host: by_host[host].slice(start, stride) for host in topology.other_hosts}
            sends = dict.fromkeys(topology.other_hosts, by_host[topology.own_host].slice(start, stride))
            yield from self._copy_between_leaders(topology, staging, sends, targets)
            if topology.local:
                topology.broadcast_locally(Span.joined(targets.values()))

        self._run_steps(step, _max_length(by_host), stride)

    def broadcast(self, topology: Topology, span: Span, root: int) -> None:
        """Copies the root's span to all ranks, down a binary tree of hosts with the root's host on top.

        1. A leader receives from its parent: N bytes.
        2. It broadcasts them on its host. On the top host, the root does that.
        3. It sends them to its children: up to 2N bytes.
        """
        hosts = len(topology.hosts)
        stride = piece_bytes(2)
        top = next(host for host, ranks in enumerate(topology.hosts) if root in ranks)
        node = (topology.own_host - top) % hosts  # The tree is numbered like a heap.
        is_top = node == 0
        parent = (top + (node - 1) // 2) % hosts
        children = [(top + child) % hosts for child in (2 * node + 1, 2 * node + 2) if child < hosts]

        def step(staging: Staging, start: int) -> Step:
            chunk = span.slice(start, stride)
            yield from self._copy_between_leaders(topology, staging, {}, {} if is_top else {parent: chunk})
            topology.broadcast_locally(chunk, root if is_top else None)
            yield from self._copy_between_leaders(topology, staging, dict.fromkeys(children, chunk), {})

        self._run_steps(step, span.length, stride)

    def pairwise(self, topology: Topology, sources: list[Span], targets: list[Span]) -> None:
        """Sends a span to each rank and fills one from each: a gather, a scatter or an all-to-all.

        Every rank must be a host. Each byte travels once, straight to the rank that it is for.
        """
        stride = piece_bytes(len(topology.hosts))
        own = topology.own_host
        sources[own].copy_to(targets[own])
        sources[own] = EMPTY
        targets[own] = EMPTY

        def slices(spans: list[Span], start: int) -> dict[int, Span]:
            return {rank: span.slice(start, stride) for rank, span in enumerate(spans) if span.length > start}

        def step(staging: Staging, start: int) -> Step:
            sends = slices(sources, start)
            return self._copy_between_leaders(topology, staging, sends, slices(targets, start))

        self._run_steps(step, _max_length(sources + targets), stride)
