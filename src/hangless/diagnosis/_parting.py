"""The paragraph that shows where the stacks of a verdict's sides part.

Under a trainer, the sides often have the same user's line, `trainer.train()`. The branch that split them is
then at the outermost frame in which they differ.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._needs import Wait
from hangless.record._frames import API_FILES, installed_path
from hangless.record._snapshot import Frame, Operation, RankSnapshot

_MAX_SIDES = 3
# The usual names of functions that only pass a call on.
_DECORATOR = re.compile(r".*wrap.*|.*decorat.*|inner|_fn|_call_impl")
_Stack = tuple[Frame, ...]


class _Side(NamedTuple):
    """Ranks that have the same stack."""

    ranks: list[int]
    stack: _Stack
    lines: tuple[str, ...]
    """The frames as text, which is equal on hosts that keep the same code in different folders."""


def parting(calls: Iterable[tuple[int, Operation]], elsewhere: Iterable[RankSnapshot] = ()) -> list[str]:
    """The frames from the one in which the stacks part. Empty if the calls' own lines say as much.

    `elsewhere` are ranks in no call. The message shows their stacks already, so they get only that one frame.
    """
    stacks = {rank: call.stack.frames for rank, call in calls if call.stack}
    shown_already = {rank.rank: _main_stack(rank) for rank in elsewhere}
    sides = _sides(stacks | shown_already)
    if len(sides) < 2:
        return []
    depth = next(
        (
            at
            for at, lines in enumerate(zip(*(side.lines for side in sides), strict=False))
            if len(set(lines)) > 1
        ),
        min(len(side.lines) for side in sides) - 1,  # One stack ends in a frame that the others go beyond.
    )
    rests = [side.stack[depth : depth + 1 if side.ranks[0] in shown_already else None] for side in sides]
    rests = [_without_passing_frames(rest) for rest in rests]
    if all(len(rest) == 1 and not rest[0].library for rest in rests):
        return []

    names = [text.ranks(side.ranks) for side in sides[:_MAX_SIDES]]
    width = max(map(len, names))
    below = f" below {sides[0].lines[depth - 1]}" if depth else ""
    lines = [f"Their stacks part{below}:"]
    for name, rest in zip(names, rests, strict=False):
        lines += [f"{'' if row else name:{width}}   {frame}" for row, frame in enumerate(_outline(rest))]
    if others := [rank for side in sides[_MAX_SIDES:] for rank in side.ranks]:
        lines.append(f"... and {text.ranks(others)}")
    return lines


def parting_of_waits(waits: Iterable[Wait], elsewhere: Iterable[RankSnapshot] = ()) -> list[str]:
    """`parting` for these waiting calls."""
    return parting(((wait.rank, wait.call) for wait in waits), elsewhere)


def have_one_stack(calls: Iterable[tuple[int, Operation]]) -> bool:
    """Whether the stacks of these calls are all the same, as far as they are known."""
    return len(_sides({rank: call.stack.frames for rank, call in calls if call.stack})) < 2


def _main_stack(rank: RankSnapshot) -> _Stack:
    return rank.stacks.threads[0].frames if rank.stacks and rank.stacks.threads else ()


def _sides(stacks: dict[int, _Stack]) -> list[_Side]:
    """The ranks by their stack: the largest side, and then the others from the smallest."""
    sides: dict[tuple[str, ...], _Side] = {}
    # By identity first: the ranks of a large job share a few stacks, which are slow to hash.
    for ranks in text.fold((rank, id(stack)) for rank, stack in stacks.items()).values():
        if stack := _comparable(stacks[ranks[0]]):
            lines = tuple(map(text.line, stack))
            sides.setdefault(lines, _Side([], stack, lines)).ranks.extend(ranks)
    ordered = sorted(sides.values(), key=lambda side: (-len(side.ranks), min(side.ranks)))
    return ordered[:1] + sorted(ordered[1:], key=lambda side: len(side.ranks))


def _comparable(stack: _Stack) -> _Stack:
    """The stack from the user's first frame to the line that called torch.distributed.

    What lies outside that, and native frames, depend on how the stack was taken.
    """
    frames = [frame for frame in stack if not frame.library or frame.file.endswith((".py", ">"))]
    own = [index for index, frame in enumerate(frames) if not frame.library]
    if not own:  # A library's own thread, which begins in Python's threading.
        own = [index for index, frame in enumerate(frames) if installed_path(frame.file)][:1] or [0]
    in_api = (at for at, frame in enumerate(frames) if at > own[-1] and frame.file.endswith(API_FILES))
    return tuple(frames[own[0] : next(in_api, None)])


def _without_passing_frames(stack: _Stack) -> _Stack:
    """The first frame, and those after it that do more than pass the call on.

    Frames of torch and of Python's own library count only if the stack has no others.
    """
    callees = [frame for frame in stack[1:] if not (frame.library and _DECORATOR.fullmatch(frame.function))]
    if not all(map(_is_runtime, stack)):
        callees = [frame for frame in callees if not _is_runtime(frame)]
    return stack[0], *callees


def _is_runtime(frame: Frame) -> bool:
    return frame.library and installed_path(frame.file).partition("/")[0] in ("", "torch")


def _outline(stack: _Stack) -> list[str]:
    """The first frame and its callee, the user's innermost frame and its callee, and the last frame."""
    own = max((index for index, frame in enumerate(stack) if not frame.library), default=0)
    wanted = {0, 1, own, own + 1, len(stack) - 1}
    lines = []
    for index, frame in enumerate(stack):
        if index in wanted:
            lines.append(text.line(frame))
        elif index - 1 in wanted:
            lines.append("...")
    return lines
