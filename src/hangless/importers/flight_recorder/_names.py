"""Works out from its path which rank wrote a dump, since the dump itself does not say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath

from hangless.importers._calls import MAX_RANKS

# Matches "rank_3" and the like, but not "local_rank3" or "node_rank3".
_LABELLED_RANK = re.compile(r"(?<!local.)(?<!local)(?<!node.)rank[ _=.-]?0*(\d{1,6})(?!\d)", re.IGNORECASE)
# What browsers and file managers add to the name of a copy.
_COPY_SUFFIX = re.compile(r" ?\(\d+\)| - Copy| copy(?: \d+)?")
_NUMBER = re.compile(r"\d+")


def labelled_rank(path: str) -> int | None:
    """The number after "rank" in the file's own name."""
    found = _LABELLED_RANK.findall(PurePath(path).name)
    return int(found[-1]) if found else None


def ranks_by_name(paths: Sequence[str]) -> dict[str, int]:
    """The rank of each path, where one can be found.

    It is the number after "rank" in the file's name. For the other paths, every position of a number is
    tried, counted from the end. The position that tells most paths apart wins, and in a tie the one nearest
    the end.
    """
    ranks = {}
    numbers = {}
    max_numbers_in_name = 0
    for path in paths:
        name = _COPY_SUFFIX.sub("", PurePath(path).name)
        if (rank := labelled_rank(name)) is not None:
            ranks[path] = rank
        else:
            # Counted from the end, the name's numbers come first.
            found = _NUMBER.findall(f"{PurePath(path).parent}/{name}")[::-1]
            numbers[path] = [int(digits[:20]) for digits in found]
            max_numbers_in_name = max(max_numbers_in_name, len(_NUMBER.findall(name)))
    best: dict[str, int] = {}
    for position in range(max(map(len, numbers.values()), default=0)):
        choice = {
            path: path_numbers[position]
            for path, path_numbers in numbers.items()
            if position < len(path_numbers) and path_numbers[position] < MAX_RANKS
        }
        # While some files have a number at this position in their names, the others' folders do not count.
        # Beyond that, a folder's number is a rank only if the paths differ in it.
        if position < max_numbers_in_name:
            choice = {p: n for p, n in choice.items() if len(_NUMBER.findall(PurePath(p).name)) > position}
        elif len(set(choice.values())) < 2:
            continue
        if _score(choice) > _score(best):
            best = choice
    return {path: rank for path, rank in (best | ranks).items() if rank < MAX_RANKS}


def _score(choice: dict[str, int]) -> tuple[int, int]:
    """How much these numbers look like ranks: first by how many differ, then by how small they are.

    Process ids tell files apart as well as ranks do, but are larger.
    """
    distinct = set(choice.values())
    return len(distinct), -max(distinct) if len(distinct) > 1 else 0
