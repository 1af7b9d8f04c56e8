"""Finds this job's ranks among the culprits of verdicts that its processes received in other jobs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hangless.record._snapshot import Departure, Link, RankSnapshot
from hangless.record._verdict import Verdict


def with_local_culprits(ranks: Sequence[RankSnapshot]) -> Sequence[RankSnapshot]:
    """The ranks, with each such verdict naming those of its culprits that are in this job.

    A rank cannot do that itself, since it knows only its own number in both jobs.
    """
    failed = [link for rank in ranks for link in rank.links if link.culprits]
    if not failed:
        return ranks
    local = {(link.title, link.rank): rank.rank for rank in ranks for link in rank.links}
    named: dict[Verdict, Verdict] = {}
    for link in failed:
        if link.verdict and link.verdict not in named:
            places = ((link.title, culprit) for culprit in link.culprits)
            culprits = sorted(local[place] for place in places if place in local)
            named[link.verdict] = replace(link.verdict, culprits=tuple(culprits))
    return [
        change_verdicts(rank, lambda verdict: named.get(verdict, verdict)) if rank.links else rank
        for rank in ranks
    ]


def change_verdicts(rank: RankSnapshot, change: Callable[[Verdict], Verdict]) -> RankSnapshot:
    """The rank's snapshot, with `change` applied to every verdict in it."""

    def of_departure(left: Departure | None) -> Departure | None:
        if left and left.failure and left.failure.verdict:
            return replace(left, failure=replace(left.failure, verdict=change(left.failure.verdict)))
        return left

    def of_link(link: Link) -> Link:
        return replace(link, verdict=link.verdict and change(link.verdict), culprits=())

    groups = (
        replace(view, verdict=view.verdict and change(view.verdict), left=of_departure(view.left))
        for view in rank.groups
    )
    return replace(
        rank, groups=tuple(groups), left=of_departure(rank.left), links=tuple(map(of_link, rank.links))
    )
