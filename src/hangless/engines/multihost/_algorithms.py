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
from hangless.engines.multihost._spans import NOTHING, Span, Staging
from hangless.engines.multihost._topology import Topology

Step = Iterator[None]

_KIB = 1024
_STEP_BYTES, _SMALLEST_PIECE = 4096 * _KIB, 64 * _KIB
_ALIGNMENT = 64
_STEPS_AT_ONCE = 3


def piece_bytes(parts: int) -> int:
    """What one step moves of each of that many parts."""
    return max(_STEP_BYTES // max(parts, 1) // _ALIGNMENT * _ALIGNMENT, _SMALLEST_PIECE)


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

    def finish(self, how: Arithmetic, inputs: list[int], target: Span, raw: bool) -> None:
        into = target if target.address else self.stages[0].take("result", target.length)
        how.finish(inputs, into, raw=raw)
        into.copy_to(target)

    @staticmethod
    def _trade(
        level: Topology, stage: Staging, sends: Mapping[int, Span], receives: Mapping[int, int]
    ) -> Iterator[dict[int, Span] | None]:
        """Between leaders, by host. Yields once, and then gives what has arrived."""
        if not level.leads:
            yield None
            yield {}
            return
        wire, leaders = level.wire, level.leaders
        receives = {host: length for host, length in receives.items() if length}
        room = stage.take("arrivals", sum(receives.values())).split(list(receives.values()))
        arrivals = dict(zip(receives, room, strict=True))
        transfers = [wire.receive(leaders[host], span) for host, span in arrivals.items()]
        flat: dict[int, Span] = {}
        for host, span in sends.items():
            if span.length:
                if id(span) not in flat:
                    flat[id(span)] = stage.flat(f"departure {len(flat)}", span)
                transfers.append(wire.send(leaders[host], flat[id(span)]))
        yield None
        level.wait(*transfers)
        yield arrivals

    def _copy(
        self, level: Topology, stage: Staging, sends: Mapping[int, Span], targets: Mapping[int, Span]
    ) -> Step:
        trade = self._trade(level, stage, sends, {host: span.length for host, span in targets.items()})
        next(trade)
        yield
        for host, span in (next(trade) or {}).items():
            span.copy_to(targets[host])

    def _partial(
        self, level: Topology, stage: Staging, how: Arithmetic, source: Span, expendable: bool
    ) -> Span:
        """On the leader, its host's share of the result."""
        if level.is_flat:
            return source
        if how.changes_inputs:
            room = stage.take("partial", source.length * how.growth)
            source = how.prepare(stage.flat("input", source), level.wire.rank, room)
        elif level.leads and level.local and not expendable:
            source = source.copy_to(stage.take("partial", source.length))
        level.reduce_on_leader(source, how.partial_codes)
        return source

    def _reduce(
        self, level: Topology, stage: Staging, how: Arithmetic, parts: list[Span], target: Span
    ) -> Step:
        """Each leader finishes its host's part of all the hosts' shares."""
        own = parts[level.here]
        sends = {host: parts[host] for host in level.others}
        trade = self._trade(level, stage, sends, dict.fromkeys(level.others, own.length))
        next(trade)
        yield
        if arrivals := next(trade):
            arrivals[level.here] = stage.flat("own", own)
            self.finish(how, [arrivals[host].address for host in sorted(arrivals)], target, level.is_flat)

    def all_reduce(self, level: Topology, how: Arithmetic, span: Span, root: int | None) -> None:
        hosts, here, growth = len(level.hosts), level.here, 1 if level.is_flat else how.growth
        at_once = hosts == 2 and growth == 1 and root is None
        stride = piece_bytes(1) // 2 if at_once else piece_bytes(hosts * growth) * hosts

        def step(stage: Staging, start: int) -> Step:
            chunk = result = span.cut(start, stride)
            share = self._partial(level, stage, how, chunk, True)
            if at_once:
                yield from self._reduce(level, stage, how, [share, share], result)
            else:
                size = -(-chunk.length // hosts // _ALIGNMENT) * _ALIGNMENT or _ALIGNMENT
                if root is not None and root != here:
                    result = stage.take("finished", chunk.length)
                parts = result.split([size] * hosts)
                yield from self._reduce(level, stage, how, share.split([size * growth] * hosts), parts[here])
                readers = [host for host in level.others if root in (None, host)]
                targets = {host: parts[host] for host in level.others if root in (None, here)}
                yield from self._copy(level, stage, dict.fromkeys(readers, parts[here]), targets)
            level.spread(result)

        self._run(step, span.length, stride)

    def reduce_scatter(self, level: Topology, how: Arithmetic, blocks: list[Span], target: Span) -> None:
        by_host = [Span.joined(blocks[rank] for rank in ranks) for ranks in level.hosts]
        growth = 1 if level.is_flat else how.growth
        stride = piece_bytes(len(by_host) * growth)
        before = level.neighbours[: level.neighbours.index(level.wire.rank)]
        offset = sum(blocks[rank].length for rank in before)

        def step(stage: Staging, start: int) -> Step:
            pieces = [span.cut(start, stride) for span in by_host]
            share = self._partial(level, stage, how, Span.joined(pieces), False)
            parts = share.split([piece.length * growth for piece in pieces])
            if level.local is None:
                yield from self._reduce(level, stage, how, parts, target.cut(start, stride))
                return
            result = stage.take("finished", pieces[level.here].length)
            yield from self._reduce(level, stage, how, parts, result)
            level.spread(result)
            first, last = max(start, offset), min(start + result.length, offset + target.length)
            result.cut(first - start, last - first).copy_to(target.cut(first - offset, last - first))

        self._run(step, _longest(by_host), stride)

    def all_gather(self, level: Topology, source: Span, blocks: list[Span]) -> None:
        if level.local:
            level.gather_locally(source, [blocks[rank] for rank in level.neighbours])
        else:
            source.copy_to(blocks[level.wire.rank])
        by_host = [Span.joined(blocks[rank] for rank in ranks) for ranks in level.hosts]
        stride = piece_bytes(len(by_host))

        def step(stage: Staging, start: int) -> Step:
            targets = {host: by_host[host].cut(start, stride) for host in level.others}
            own = by_host[level.here].cut(start, stride)
            yield from self._copy(level, stage, dict.fromkeys(level.others, own), targets)
            if level.local:
                level.spread(Span.joined(targets.values()))

        self._run(step, _longest(by_host), stride)

    def broadcast(self, level: Topology, span: Span, root: int) -> None:
        hosts, stride = len(level.hosts), piece_bytes(2)
        first = next(host for host, ranks in enumerate(level.hosts) if root in ranks)
        place = (level.here - first) % hosts
        children = [(first + child) % hosts for child in (2 * place + 1, 2 * place + 2) if child < hosts]

        def step(stage: Staging, start: int) -> Step:
            chunk = span.cut(start, stride)
            parent = {(first + (place - 1) // 2) % hosts: chunk} if place else {}
            yield from self._copy(level, stage, {}, parent)
            level.spread(chunk, None if place else root)
            yield from self._copy(level, stage, dict.fromkeys(children, chunk), {})

        self._run(step, span.length, stride)

    def pairwise(self, level: Topology, sources: list[Span], targets: list[Span]) -> None:
        stride = piece_bytes(len(level.hosts))
        sources[level.here].copy_to(targets[level.here])
        sources[level.here] = targets[level.here] = NOTHING

        def step(stage: Staging, start: int) -> Step:
            sends, receives = (
                {rank: span.cut(start, stride) for rank, span in enumerate(spans) if span.length > start}
                for spans in (sources, targets)
            )
            return self._copy(level, stage, sends, receives)

        self._run(step, _longest(sources + targets), stride)
