"""Cycles from call to call. A rank may have several streams, and not all that it waits in is in the way."""

from __future__ import annotations

from collections.abc import Iterable

from hangless.diagnosis.model._cycles import Waits, knots, stuck
from hangless.diagnosis.model._needs import Need, Wait
from hangless.record._snapshot import Kind

# These may finish before all members have come.
_PARTIAL = frozenset({Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER, Kind.ALL_TO_ALL})


def call_knots(candidates: Iterable[Wait], *, through_hosts: bool) -> list[Waits]:
    """Sets of these waits that each need a call which is queued behind one of them.

    With `through_hosts`, a call that has not been made counts as being behind all of its rank's waits.
    """
    waits = [wait for wait in candidates if not wait.need.unsure]
    places: dict[int, dict[int, int]] = {}
    for place, wait in enumerate(waits):
        places.setdefault(wait.rank, {})[wait.call.id] = place

    def in_the_way(need: Need, rank: int) -> list[int]:
        own = places.get(rank, {})
        if rank in need.queued:
            return [own[need.holder(rank)]] if need.holder(rank) in own else []
        return list(own.values()) if through_hosts else []

    # The same algorithms as for ranks, with each wait in the place of a rank.
    needs: dict[Need, Need] = {}
    for wait in waits:
        if wait.need not in needs:
            found = [in_the_way(wait.need, rank) for rank in wait.need.ranks]
            needs_only_some = wait.need.any_one or (wait.call.on_stream and wait.call.kind in _PARTIAL)
            may_finish = needs_only_some and not all(found)
            ahead = () if may_finish else tuple(place for own in found for place in own)
            needs[wait.need] = Need(ahead, any_one=wait.need.any_one)
    nodes = {place: [Wait(place, wait.call, needs[wait.need], 0.0, 0.0)] for place, wait in enumerate(waits)}
    by_rank: list[Waits] = []
    for knot in knots(stuck(nodes, every=False)):
        by_rank.append({})
        for place in knot:
            by_rank[-1].setdefault(waits[place].rank, []).append(waits[place])
    return by_rank
