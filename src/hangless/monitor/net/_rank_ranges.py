"""Writes a list of ranks as ranges, so that a group of any size usually takes a few bytes to send."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

RankRanges = tuple[tuple[int, int, int], ...]
"""The start, stop and step of each range, as in `range`."""


def to_ranges(ranks: Sequence[int]) -> RankRanges:
    """Compresses a list of ranks, and keeps its order. No rank may come twice in a row."""
    ranges = []
    first = 0
    while first < len(ranks):
        end = first + 1
        step = ranks[end] - ranks[first] if end < len(ranks) else 1
        while end < len(ranks) and ranks[end] - ranks[end - 1] == step:
            end += 1
        ranges.append((ranks[first], ranks[end - 1] + step, step))
        first = end
    return tuple(ranges)


@lru_cache(maxsize=8192)
def from_ranges(ranges: RankRanges) -> tuple[int, ...]:
    """Expands ranges. The cache lets the snapshots of all a group's ranks share one tuple of members."""
    return tuple(chain.from_iterable(range(*each) for each in ranges))


def ranges_fit(ranges: RankRanges, world_size: int) -> bool:
    """Whether these could be ranks of the job. It expands nothing, since a bad range may be huge."""
    count = 0
    for start, stop, step in ranges:
        if not step or abs(stop) > 2 * world_size or not 0 <= start < world_size:
            return False
        ranks = range(start, stop, step)
        if not ranks or not 0 <= ranks[-1] < world_size:
            return False
        count += len(ranks)
    return count <= world_size
