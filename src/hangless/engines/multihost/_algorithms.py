"""Collectives between hosts, once all cards agree.

Data moves in steps of bounded size. A step is a generator that yields when it has posted transfers,
so the next step posts its own before this one waits. All ranks interleave their steps in the same way.

- Reductions: each host reduces on its leader, each leader finishes one part, and the parts are gathered.
  Two hosts trade everything in one exchange instead. A host's link carries under twice the tensor.
- A broadcast flows down a binary tree of leaders. In an all-gather, leaders trade their hosts' blocks.
- `reduce` and the pairwise calls treat every rank as a host.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from hangless.engines.multihost._plans import Arithmetic
from hangless.engines.multihost._spans import EMPTY, Span, Staging
from hangless.engines.multihost._topology import Topology

Step = Iterator[None]

_KIB = 1024
_STEP_BYTES, _MIN_PIECE_BYTES = 4096 * _KIB, 64 * _KIB
_ALIGNMENT = 64
_STEPS_AT_ONCE = 3


def piece_bytes(parts: int) -> int:
    """What one step moves of each of that many parts."""
    return max(_STEP_BYTES // max(parts, 1) // _ALIGNMENT * _ALIGNMENT, _MIN_PIECE_BYTES)


def _longest(spans: Sequence[Span]) -> int:
    return max((span.length for span in spans), default=0)


class Algorithms:
    def __init__(self, moved: Callable[[], None]) -> None:
        self._moved = moved
        self.stages = [Staging() for _ in range(_STEPS_AT_ONCE)]

    def _run(self, step: Callable[[Staging, int], Step], length: int, stride: int) -> None:
        starts = deque(enumerate(range(0, length, stride)))
        running: list[Step] = []
        while starts or running:
            if starts:
                index, start = starts.popleft()
                running.insert(0, step(self.stages[index % _STEPS_AT_ONCE], start))
            running = [each for each in running if next(each, self) is None]
            self._moved()

    def finish(self, arithmetic: Arithmetic, inputs: list[int], target: Span, raw: bool) -> None:
        into = target if target.address else self.stages[0].take("result", target.length)
        arithmetic.finish(inputs, into, raw=raw)
        into.copy_to(target)

    @staticmethod
    def _exchange(
        topology: Topology, stage: Staging, sends: Mapping[int, Span], receives: Mapping[int, int]
    ) -> Iterator[dict[int, Span] | None]:
        """Between leaders, by host. Yields once, and then gives what has arrived."""
        if not topology.is_leader:
            yield None
            yield {}
            return
        transport, leaders = topology.transport, topology.leaders
        receives = {host: length for host, length in receives.items() if length}
        room = stage.take("arrivals", sum(receives.values())).split(list(receives.values()))
        arrivals = dict(zip(receives, room, strict=True))
        transfers = [transport.receive(leaders[host], span) for host, span in arrivals.items()]
        flat: dict[int, Span] = {}
        for host, span in sends.items():
            if span.length:
                if id(span) not in flat:
                    flat[id(span)] = stage.flat(f"departure {len(flat)}", span)
                transfers.append(transport.send(leaders[host], flat[id(span)]))
        yield None
        topology.wait(*transfers)
        yield arrivals

    def _copy(
        self, topology: Topology, stage: Staging, sends: Mapping[int, Span], targets: Mapping[int, Span]
    ) -> Step:
        exchange = self._exchange(
            topology, stage, sends, {host: span.length for host, span in targets.items()}
        )
        next(exchange)
        yield
        for host, span in (next(exchange) or {}).items():
            span.copy_to(targets[host])

    def _partial(
        self, topology: Topology, stage: Staging, arithmetic: Arithmetic, source: Span, expendable: bool
    ) -> Span:
        """On the leader, its host's share of the result."""
        if topology.one_rank_per_host:
            return source
        if arithmetic.changes_inputs:
            room = stage.take("partial", source.length * arithmetic.growth)
            source = arithmetic.prepare(stage.flat("input", source), topology.transport.rank, room)
        elif topology.is_leader and topology.local and not expendable:
            source = source.copy_to(stage.take("partial", source.length))
        topology.reduce_on_leader(source, arithmetic.partial_codes)
        return source

    def _reduce(
        self, topology: Topology, stage: Staging, arithmetic: Arithmetic, parts: list[Span], target: Span
    ) -> Step:
        """Each leader finishes its host's part of all the hosts' shares."""
        own = parts[topology.own_host]
        sends = {host: parts[host] for host in topology.other_hosts}
        exchange = self._exchange(topology, stage, sends, dict.fromkeys(topology.other_hosts, own.length))
        next(exchange)
        yield
        if arrivals := next(exchange):
            arrivals[topology.own_host] = stage.flat("own", own)
            self.finish(
                arithmetic,
                [arrivals[host].address for host in sorted(arrivals)],
                target,
                topology.one_rank_per_host,
            )

    def all_reduce(self, topology: Topology, arithmetic: Arithmetic, span: Span, root: int | None) -> None:
        hosts, own_host, growth = (
            len(topology.hosts),
            topology.own_host,
            1 if topology.one_rank_per_host else arithmetic.growth,
        )
        at_once = hosts == 2 and growth == 1 and root is None
        stride = piece_bytes(1) // 2 if at_once else piece_bytes(hosts * growth) * hosts

        def step(stage: Staging, start: int) -> Step:
            chunk = result = span.cut(start, stride)
            share = self._partial(topology, stage, arithmetic, chunk, True)
            if at_once:
                yield from self._reduce(topology, stage, arithmetic, [share, share], result)
            else:
                size = -(-chunk.length // hosts // _ALIGNMENT) * _ALIGNMENT or _ALIGNMENT
                if root is not None and root != own_host:
                    result = stage.take("finished", chunk.length)
                parts = result.split([size] * hosts)
                yield from self._reduce(
                    topology, stage, arithmetic, share.split([size * growth] * hosts), parts[own_host]
                )
                readers = [host for host in topology.other_hosts if root in (None, host)]
                targets = {host: parts[host] for host in topology.other_hosts if root in (None, own_host)}
                yield from self._copy(topology, stage, dict.fromkeys(readers, parts[own_host]), targets)
            topology.broadcast_locally(result)

        self._run(step, span.length, stride)

    def reduce_scatter(
        self, topology: Topology, arithmetic: Arithmetic, blocks: list[Span], target: Span
    ) -> None:
        by_host = [Span.joined(blocks[rank] for rank in ranks) for ranks in topology.hosts]
        growth = 1 if topology.one_rank_per_host else arithmetic.growth
        stride = piece_bytes(len(by_host) * growth)
        before = topology.local_ranks[: topology.local_ranks.index(topology.transport.rank)]
        offset = sum(blocks[rank].length for rank in before)

        def step(stage: Staging, start: int) -> Step:
            pieces = [span.cut(start, stride) for span in by_host]
            share = self._partial(topology, stage, arithmetic, Span.joined(pieces), False)
            parts = share.split([piece.length * growth for piece in pieces])
            if topology.local is None:
                yield from self._reduce(topology, stage, arithmetic, parts, target.cut(start, stride))
                return
            result = stage.take("finished", pieces[topology.own_host].length)
            yield from self._reduce(topology, stage, arithmetic, parts, result)
            topology.broadcast_locally(result)
            first, last = max(start, offset), min(start + result.length, offset + target.length)
            result.cut(first - start, last - first).copy_to(target.cut(first - offset, last - first))

        self._run(step, _longest(by_host), stride)

    def all_gather(self, topology: Topology, source: Span, blocks: list[Span]) -> None:
        if topology.local:
            topology.gather_locally(source, [blocks[rank] for rank in topology.local_ranks])
        else:
            source.copy_to(blocks[topology.transport.rank])
        by_host = [Span.joined(blocks[rank] for rank in ranks) for ranks in topology.hosts]
        stride = piece_bytes(len(by_host))

        def step(stage: Staging, start: int) -> Step:
            targets = {host: by_host[host].cut(start, stride) for host in topology.other_hosts}
            own = by_host[topology.own_host].cut(start, stride)
            yield from self._copy(topology, stage, dict.fromkeys(topology.other_hosts, own), targets)
            if topology.local:
                topology.broadcast_locally(Span.joined(targets.values()))

        self._run(step, _longest(by_host), stride)

    def broadcast(self, topology: Topology, span: Span, root: int) -> None:
        hosts, stride = len(topology.hosts), piece_bytes(2)
        first = next(host for host, ranks in enumerate(topology.hosts) if root in ranks)
        position = (topology.own_host - first) % hosts
        children = [
            (first + child) % hosts for child in (2 * position + 1, 2 * position + 2) if child < hosts
        ]

        def step(stage: Staging, start: int) -> Step:
            chunk = span.cut(start, stride)
            parent = {(first + (position - 1) // 2) % hosts: chunk} if position else {}
            yield from self._copy(topology, stage, {}, parent)
            topology.broadcast_locally(chunk, None if position else root)
            yield from self._copy(topology, stage, dict.fromkeys(children, chunk), {})

        self._run(step, span.length, stride)

    def pairwise(self, topology: Topology, sources: list[Span], targets: list[Span]) -> None:
        stride = piece_bytes(len(topology.hosts))
        sources[topology.own_host].copy_to(targets[topology.own_host])
        sources[topology.own_host] = targets[topology.own_host] = EMPTY

        def step(stage: Staging, start: int) -> Step:
            sends, receives = (
                {rank: span.cut(start, stride) for rank, span in enumerate(spans) if span.length > start}
                for spans in (sources, targets)
            )
            return self._copy(topology, stage, sends, receives)

        self._run(step, _longest(sources + targets), stride)
