"""Finds the ranks that hold each other up.

Nothing here recurses, since a chain of waits can be as long as the job has ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hangless.diagnosis.model._needs import Need, Wait

Waits = dict[int, list[Wait]]
"""Waits by their rank."""
_Node = int | Need


def stuck(waits: Waits, *, every: bool) -> Waits:
    """The largest set of ranks that hold each other up, each with its waits that cannot complete.

    A wait cannot complete if it needs one of these ranks, or can choose only among them. A rank
    belongs if one of its waits cannot complete, or with `every`, if none can.
    """
    # Start by taking all ranks for stuck. Then free those whose needs can be met, and so on from them.
    waiting_ranks: dict[Need, list[int]] = defaultdict(list)
    for rank, own in waits.items():
        for wait in own:
            waiting_ranks[wait.need].append(rank)
    needing: dict[int, list[Need]] = defaultdict(list)
    ranks_to_go: dict[Need, int] = {}  # How many more ranks must come free before the need can be met.
    for need in waiting_ranks:
        inside = [rank for rank in need.ranks if rank in waits]
        if not need.any_one:
            ranks_to_go[need] = len(inside)
        elif inside and len(inside) == len(need.ranks):
            ranks_to_go[need] = 1
        else:
            ranks_to_go[need] = 0
        for rank in inside:
            needing[rank].append(need)

    # How many more of its waits must be able to complete before the rank is free.
    waits_to_go = {rank: 1 if every else len(own) for rank, own in waits.items()}
    met = [need for need, count in ranks_to_go.items() if not count]
    for need in met:  # It grows meanwhile.
        for rank in waiting_ranks[need]:
            waits_to_go[rank] -= 1
            if waits_to_go[rank] != 0:
                continue
            for other in needing[rank]:
                ranks_to_go[other] -= 1
                if ranks_to_go[other] == 0:
                    met.append(other)
    return {
        rank: [wait for wait in own if ranks_to_go[wait.need] > 0]
        for rank, own in waits.items()
        if waits_to_go[rank] > 0
    }


def find_cycles(waits: Waits) -> list[Waits]:
    """The cycles among stuck ranks: the sets that wait for each other and for no stuck rank outside.

    These are the strongly connected components with no way out, found by Tarjan's algorithm. The graph's
    nodes are ranks and needs in turn.
    """

    def successors(node: _Node) -> Iterator[_Node]:
        if isinstance(node, Need):
            return (rank for rank in node.ranks if rank in waits)
        return (wait.need for wait in waits[node])

    found = []
    order: dict[_Node, int] = {}  # When each node was first visited.
    low: dict[_Node, int] = {}  # The earliest open node that each reaches. Only open nodes have an entry.
    opened: list[_Node] = []  # The visited nodes whose component is not yet complete.
    for start in waits:
        path: list[tuple[_Node, Iterator[_Node]]] = [] if start in order else [(start, successors(start))]
        while path:
            node, rest = path[-1]
            if node not in order:
                order[node] = len(order)
                low[node] = order[node]
                opened.append(node)
            after = next(rest, None)
            if after is None:
                path.pop()
                if low[node] < order[node]:
                    parent, _ = path[-1]
                    low[parent] = min(low[parent], low[node])
                    continue
                # This node is the first of its component, which is all that was opened after it.
                component: set[_Node] = set()
                while node not in component:
                    component.add(opened[-1])
                    del low[opened.pop()]
                if all(other in component for member in component for other in successors(member)):
                    ranks = sorted(member for member in component if isinstance(member, int))
                    found.append({rank: waits[rank] for rank in ranks})
            elif after not in order:
                path.append((after, successors(after)))
            elif after in low:
                low[node] = min(low[node], order[after])
    return found
