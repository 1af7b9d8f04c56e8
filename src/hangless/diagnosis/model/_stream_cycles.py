"""Finds cycles among calls rather than among ranks, as CUDA streams require.

A rank may have several streams, so not every call that it waits in keeps it from reaching another.
"""

from __future__ import annotations

from collections.abc import Iterable

from hangless.diagnosis.model._cycles import Waits, find_cycles, stuck
from hangless.diagnosis.model._needs import Need, Wait
from hangless.record._snapshot import Kind

# These may finish before all members have come.
_PARTIAL = frozenset({Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER, Kind.ALL_TO_ALL})


def find_call_cycles(candidates: Iterable[Wait], *, through_hosts: bool) -> list[Waits]:
    """The cycles in which each wait needs a call that is queued behind another of them.

    With `through_hosts`, a call that has not been made counts as being behind all of its rank's waits.
    """
    waits = [wait for wait in candidates if not wait.need.is_uncertain]
    # A wait's node is its index in `waits`. This finds it by rank and the id of the call.
    node_of: dict[int, dict[int, int]] = {}
    for node, wait in enumerate(waits):
        node_of.setdefault(wait.rank, {})[wait.call.id] = node

    def in_the_way(need: Need, rank: int) -> list[int]:
        """The nodes that keep this rank from meeting the need."""
        own = node_of.get(rank, {})
        if rank in need.queued:
            return [own[need.blocking_call_id(rank)]] if need.blocking_call_id(rank) in own else []
        return list(own.values()) if through_hosts else []

    # The same algorithms as for ranks, with each wait in the place of a rank.
    needs: dict[Need, Need] = {}
    for wait in waits:
        if wait.need not in needs:
            found = [in_the_way(wait.need, rank) for rank in wait.need.ranks]
            needs_only_some = wait.need.any_one or (wait.call.on_stream and wait.call.kind in _PARTIAL)
            may_finish = needs_only_some and not all(found)
            ahead = () if may_finish else tuple(node for own in found for node in own)
            needs[wait.need] = Need(ahead, any_one=wait.need.any_one)
    nodes = {node: [Wait(node, wait.call, needs[wait.need], 0.0, 0.0)] for node, wait in enumerate(waits)}
    cycles: list[Waits] = []
    for cycle in find_cycles(stuck(nodes, every=False)):
        by_rank: Waits = {}
        for node in cycle:
            by_rank.setdefault(waits[node].rank, []).append(waits[node])
        cycles.append(by_rank)
    return cycles
