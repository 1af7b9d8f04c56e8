"""Lists of ranks as runs, so that a group of any size usually takes a few bytes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

Runs = tuple[tuple[int, int, int], ...]
"""Start, stop and step of each, as in `range`."""


def to_runs(ranks: Sequence[int]) -> Runs:
    """Keeps the order. No rank may follow itself."""
    runs, first = [], 0
    while first < len(ranks):
        after = first + 1
        step = ranks[after] - ranks[first] if after < len(ranks) else 1
        while after < len(ranks) and ranks[after] - ranks[after - 1] == step:
            after += 1
        runs.append((ranks[first], ranks[after - 1] + step, step))
        first = after
    return tuple(runs)


@lru_cache(maxsize=8192)
def from_runs(runs: Runs) -> tuple[int, ...]:
    """Equal runs give the same object, so that all views of a group share one list of members."""
    return tuple(chain.from_iterable(range(*run) for run in runs))


def fit(runs: Runs, world_size: int) -> bool:
    """Whether they could be ranks of this job, without expanding them."""
    count = 0
    for start, stop, step in runs:
        if not step or abs(stop) > 2 * world_size or not 0 <= start < world_size:
            return False
        run = range(start, stop, step)
        if not run or not 0 <= run[-1] < world_size:
            return False
        count += len(run)
    return count <= world_size
