"""The stacks of all ranks as trees, in which frames that ranks have in common appear once."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from hangless.diagnosis import _text as text
from hangless.record._snapshot import Failure, Frame, JobSnapshot, RankSnapshot
from hangless.record._traces import latest_stacks

# These limits keep the output to about a screen. What is cut from a tree is counted in a line of its own.
_MAX_TREES = 6
_MAX_BRANCHES = 16
_MAX_FORKS = 5
# `_page.css` has a class for each depth up to this one.
_MAX_DEPTH = 6
_MAX_LINES = 40
_MAX_LIBRARY_LINES = 3


class Line(NamedTuple):
    """One frame as text. `library` is set if it is not the user's code, and the page then dims it."""

    text: str
    library: bool


class Branch(NamedTuple):
    """Frames that these ranks share, outermost first. They continue the last branch of lower depth."""

    depth: int
    ranks: list[int]
    lines: Sequence[Line]


# Each distinct stack, with the ranks that have it.
_Stacks = dict[tuple[Line, ...], list[int]]


def merge_stacks(job: JobSnapshot, preferred: Collection[int] = ()) -> dict[str, list[Branch]]:
    """Return a tree for each kind of thread. Of too many forks, those of `preferred` ranks are kept."""
    as_lines = functools.cache(_as_lines)
    trees: dict[str, _Stacks] = {}
    for rank in job.ranks:
        for title, frames in _threads(rank):
            if frames:
                trees.setdefault(title, {}).setdefault(as_lines(frames), []).append(rank.rank)
    return {
        title: _branches(stacks, frozenset(preferred)) for title, stacks in list(trees.items())[:_MAX_TREES]
    }


def _threads(rank: RankSnapshot) -> Iterator[tuple[str, tuple[Frame, ...]]]:
    """The rank's stacks, each with its tree's title. Threads whose names differ by a number share a tree."""
    for left in (rank.left, *(view.left for view in rank.groups)):
        if left and left.failure and not left.failure.verdict:
            yield from _exceptions(left.failure)
            break
    stacks = latest_stacks(rank)
    for index, thread in enumerate(stacks.threads):
        name = re.sub(r"\d+", "N", text.clean(thread.name, 60))
        yield f"Thread {name}" if index else "Main thread", thread.frames
        if thread.handling:
            yield from _exceptions(thread.handling)
    yield from (("Worker processes", worker.frames) for worker in stacks.workers)


def _exceptions(failure: Failure) -> Iterator[tuple[str, tuple[Frame, ...]]]:
    """The traceback of an exception, and those of the ones that led to it."""
    yield f"Exception {text.clean(failure.type, 60)}", failure.frames
    for earlier in failure.earlier:
        where = " in a worker" if earlier.process else ""
        yield f"Earlier exception {text.clean(earlier.type, 60)}{where}", earlier.frames


def _as_lines(frames: tuple[Frame, ...]) -> tuple[Line, ...]:
    """A stack as lines, from the user's first frame on."""
    # What comes before the user's code differs with how a stack was taken, and would keep equal ones apart.
    start = next((index for index, frame in enumerate(frames) if not frame.library), 0)
    return tuple(Line(text.line(frame), frame.library) for frame in frames[start:])


def _shortened(branch: Sequence[Line]) -> list[Line]:
    """Cut long runs of library frames short. The first line stays, since the stacks part there."""
    lines: list[Line] = []
    for library, run in groupby(branch, lambda line: line.library):
        own = list(run)
        lines += _cut(own, _MAX_LIBRARY_LINES + 1, "library frames") if library else own
    return _cut(lines, _MAX_LINES, "frames")


def _cut(lines: list[Line], limit: int, noun: str) -> list[Line]:
    """Shorten to `limit` lines: the first, a count of those left out, and the last ones."""
    if len(lines) <= limit:
        return lines
    return [lines[0], Line(f"... {len(lines) - limit + 1} {noun}", True), *lines[2 - limit :]]


def _ranks(stacks: _Stacks) -> list[int]:
    return sorted({rank for ranks in stacks.values() for rank in ranks})


def _branches(stacks: _Stacks, preferred: frozenset[int]) -> list[Branch]:
    """Merge stacks into a tree, listed depth first."""
    branches: list[Branch] = []

    def priority(fork: _Stacks) -> tuple[bool, int]:
        ranks = _ranks(fork)
        return preferred.isdisjoint(ranks), len(ranks)

    def grow(stacks: _Stacks, start: int, depth: int) -> None:
        """Add the branches of stacks that agree on their first `start` lines."""
        forks: dict[Line, _Stacks] = {}
        for stack, ranks in stacks.items():
            if stack[start:]:
                forks.setdefault(stack[start], {})[stack] = ranks
        # The rarest stack is the likeliest to explain a hang; the commonest shows what is normal.
        ordered = sorted(forks.values(), key=priority)
        if len(ordered) > _MAX_FORKS:
            ordered.insert(_MAX_FORKS - 1, ordered.pop())
        for index, fork in enumerate(ordered):
            if index >= _MAX_FORKS or depth >= _MAX_DEPTH or len(branches) >= _MAX_BRANCHES:
                rest = {stack: ranks for other in ordered[index:] for stack, ranks in other.items()}
                note = Line(f"... {text.plural(len(rest), 'other stack')}", True)
                branches.append(Branch(depth, _ranks(rest), [note]))
                return
            # What the first and the last stack in sorted order share, all of them share.
            low = min(fork)
            high = max(fork)
            shared = min(len(low), len(high))
            end = next((at for at in range(start, shared) if low[at] != high[at]), shared)
            branches.append(Branch(depth, _ranks(fork), _shortened(low[start:end])))
            grow(fork, end, depth + 1)

    grow(stacks, 0, 0)
    return branches
