"""A dump does not say whose it is. Its path does."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath

from hangless.importers._calls import MOST_RANKS

_LABELLED = re.compile(r"(?<!local.)(?<!local)(?<!node.)rank[ _=.-]?0*(\d{1,6})(?!\d)", re.IGNORECASE)
_COPY = re.compile(r" ?\(\d+\)| - Copy| copy(?: \d+)?")
_NUMBER = re.compile(r"\d+")


def labelled_rank(path: str) -> int | None:
    """The number after "rank" in the file's own name."""
    found = _LABELLED.findall(PurePath(path).name)
    return int(found[-1]) if found else None


def ranks_by_name(paths: Sequence[str]) -> dict[str, int]:
    """The number after "rank"; otherwise the one that tells most of the paths apart, the last if in doubt."""
    ranks, numbers, in_name = {}, {}, 0
    for path in paths:
        name = _COPY.sub("", PurePath(path).name)
        if (rank := labelled_rank(name)) is not None:
            ranks[path] = rank
        else:
            # Counted from the end, the name's numbers come first.
            found = _NUMBER.findall(f"{PurePath(path).parent}/{name}")[::-1]
            numbers[path] = [int(digits[:20]) for digits in found]
            in_name = max(in_name, len(_NUMBER.findall(name)))
    best: dict[str, int] = {}
    for place in range(max(map(len, numbers.values()), default=0)):
        choice = {
            path: own[place] for path, own in numbers.items() if own[place:] and own[place] < MOST_RANKS
        }
        # A folder's number that all paths share is no rank, nor is one that only a nameless file leads to.
        if place < in_name:
            choice = {p: n for p, n in choice.items() if len(_NUMBER.findall(PurePath(p).name)) > place}
        elif len(set(choice.values())) < 2:
            continue
        if _merit(choice) > _merit(best):
            best = choice
    return {path: rank for path, rank in (best | ranks).items() if rank < MOST_RANKS}


def _merit(choice: dict[str, int]) -> tuple[int, int]:
    """Process ids tell files apart as well as ranks do, but are larger."""
    distinct = set(choice.values())
    return len(distinct), -max(distinct) if len(distinct) > 1 else 0
