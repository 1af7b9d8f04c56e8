"""Graph algorithms on waits. None recurses, since a chain can be as long as the job is wide."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hangless.diagnosis.model._needs import Need, Wait

Waits = dict[int, list[Wait]]
_Node = int | Need


def stuck(waits: Waits, *, every: bool) -> Waits:
    """The largest set of ranks that hold each other up, each with its waits that cannot complete.

    A wait cannot complete if it needs one of these ranks, or can choose only among them. A rank
    belongs if one of its waits cannot complete, or with `every`, if none can.
    """
    users: dict[Need, list[int]] = defaultdict(list)
    for rank, own in waits.items():
        for wait in own:
            users[wait.need].append(rank)
    needing: dict[int, list[Need]] = defaultdict(list)
    holds: dict[Need, int] = {}  # How many more ranks must come free before it can complete.
    for need in users:
        inside = [rank for rank in need.ranks if rank in waits]
        holds[need] = int(len(inside) == len(need.ranks) > 0) if need.any_one else len(inside)
        for rank in inside:
            needing[rank].append(need)

    slack = {rank: 1 if every else len(own) for rank, own in waits.items()}
    free = [need for need, count in holds.items() if not count]
    for need in free:
        for rank in users[need]:
            slack[rank] -= 1
            for other in needing[rank] if slack[rank] == 0 else ():
                holds[other] -= 1
                if holds[other] == 0:
                    free.append(other)
    return {rank: [w for w in own if holds[w.need] > 0] for rank, own in waits.items() if slack[rank] > 0}


def knots(waits: Waits) -> list[Waits]:
    """Among stuck ranks, the sets that wait for each other and for no stuck rank outside.

    These are the strongly connected components with no way out, found by Tarjan's algorithm.
    """

    def successors(node: _Node) -> Iterator[_Node]:
        if isinstance(node, Need):
            return (rank for rank in node.ranks if rank in waits)
        return (wait.need for wait in waits[node])

    found = []
    order: dict[_Node, int] = {}
    low: dict[_Node, int] = {}  # Only for nodes whose component is still open.
    opened: list[_Node] = []
    for start in waits:
        path: list[tuple[_Node, Iterator[_Node]]] = [] if start in order else [(start, successors(start))]
        while path:
            node, rest = path[-1]
            if node not in order:
                order[node] = low[node] = len(order)
                opened.append(node)
            after = next(rest, None)
            if after is None:
                path.pop()
                if low[node] < order[node]:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
                    continue
                component: set[_Node] = set()
                while node not in component:
                    component.add(opened[-1])
                    del low[opened.pop()]
                if all(other in component for member in component for other in successors(member)):
                    found.append({r: waits[r] for r in sorted(n for n in component if isinstance(n, int))})
            elif after not in order:
                path.append((after, successors(after)))
            elif after in low:
                low[node] = min(low[node], order[after])
    return found
