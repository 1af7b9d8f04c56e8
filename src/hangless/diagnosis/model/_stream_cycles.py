"""Cycles from call to call. A rank may have several streams, and not all that it waits in is in the way."""

from __future__ import annotations

from collections.abc import Iterable

from hangless.diagnosis.model._cycles import Waits, knots, stuck
from hangless.diagnosis.model._needs import Need, Wait
from hangless.record._snapshot import Kind

# These may finish before all members have come.
_PARTIAL = frozenset({Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER, Kind.ALL_TO_ALL})


def find_call_cycles(candidates: Iterable[Wait], *, through_hosts: bool) -> list[Waits]:
    """Sets of these waits that each need a call which is queued behind one of them.

    With `through_hosts`, a call that has not been made counts as being behind all of its rank's waits.
    """
    waits = [wait for wait in candidates if not wait.need.is_uncertain]
    node_of: dict[int, dict[int, int]] = {}
    for node, wait in enumerate(waits):
        node_of.setdefault(wait.rank, {})[wait.call.id] = node

    def in_the_way(need: Need, rank: int) -> list[int]:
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
    by_rank: list[Waits] = []
    for cycle in knots(stuck(nodes, every=False)):
        by_rank.append({})
        for node in cycle:
            by_rank[-1].setdefault(waits[node].rank, []).append(waits[node])
    return by_rank
