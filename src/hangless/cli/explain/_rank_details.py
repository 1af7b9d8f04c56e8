"""Describes all that a snapshot holds about one rank, for the "In full" part of the output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.diagnosis._gpu_text import its_gpus
from hangless.diagnosis.model._silent_hosts import last_contact
from hangless.record._snapshot import (
    POINT_TO_POINT,
    Departure,
    Failure,
    Frame,
    Kind,
    Operation,
    RankSnapshot,
    Stacks,
    State,
)
from hangless.record._traces import latest_stacks
from hangless.record._verdict import headline

_MAX_CALL_ROWS = 12
_MAX_ERRORS = 3


def describe_rank(rank: RankSnapshot, *, ended: bool) -> list[str]:
    """Return a heading, then lines of details. `ended` says that the process is known to be gone."""
    host = f" on {text.clean(rank.host, 64)}" if rank.host else ""
    process = f" (pid {rank.pid}{host})" if rank.pid else host
    heading = f"{text.ranks([rank.rank])}{process}: {_state(rank, ended)}"
    lines = [heading, *its_gpus(rank), *_events(rank), *_calls(rank), *_stacks(latest_stacks(rank))]
    return [text.clean(line, 400) for line in lines]


def describe_imported_rank(rank: RankSnapshot) -> tuple[str, ...]:
    """Return the state of a rank from a dump or log, then lines of details.

    Times are left out, so that ranks that did the same get equal lines and can be shown together.
    """
    pending = [call for call in rank.operations if call.state is State.PENDING]
    numbered = (call for call in rank.operations if call.seq or call.kind in POINT_TO_POINT)
    calls = tuple(replace(call, waited=0.0) for call in numbered)
    lines = [
        f"{pending[0].kind} is unfinished" if pending else "no call is known to be unfinished",
        *(
            f"Issued {group.issued} and finished {group.completed} in {text.group(group)}."
            for group in rank.groups[:_MAX_CALL_ROWS]
            if group.issued > 0
        ),
        *(_calls(replace(rank, operations=calls)) if calls else ()),
    ]
    for thread in rank.stacks.threads if rank.stacks else ():
        lines += [f"Stack {thread.name}, innermost last:", *_frames(thread.frames)]
    return tuple(text.clean(line, 400) for line in lines)


def _state(rank: RankSnapshot, ended: bool) -> str:
    """What the rank was doing, or how it ended, in a few words."""
    if rank.left:
        status = rank.left.status or (rank.death and not rank.left.failure and rank.death.status)
        return f"{rank.left.how}, with status {status}" if status else rank.left.how
    if death := rank.death:
        if death.signal:
            return f"killed by {death.signal}"
        return "gone" if death.status is None else f"ended with status {death.status}"
    if rank.silence:
        return f"out of reach, {last_contact(rank.silence)}"
    if rank.stopped:
        return "stopped"
    if rank.gil_held:
        return "holding the GIL"
    pending = [call for call in rank.operations if call.state is State.PENDING]
    awaited = [call for call in pending if call.waiters or call.timed_waiters]
    if awaited:
        doing = f"waiting in {awaited[0].kind}"
    elif pending:
        doing = f"busy elsewhere, with {text.plural(len(pending), 'call')} pending"
    else:
        doing = "in no call"
    return f"ended while {doing}" if ended else doing


def _events(rank: RankSnapshot) -> Iterator[str]:
    """Lines about the rank's signals, graces, aborts, verdicts and exceptions."""
    if rank.signal:
        yield f"Received {rank.signal.name}."
    for grace in rank.graces:
        if grace.ended_at is None:
            yield f"In a grace of {text.seconds(grace.seconds)} ({grace.reason})."
    for fault in rank.gpu_faults:
        yield from _exception("A CUDA call met", fault.failure)
    departures: list[Departure | None] = [rank.left]
    for group in rank.groups:
        if group.abort:
            reason = f": {group.abort.reason}" if group.abort.reason else "."
            yield f"Aborted {text.group(group)} at {text.line(group.abort.site)}{reason}"
        if group.verdict:
            yield f"Was told for {text.group(group)}: {headline(group.verdict)}"
        departures.append(group.left)
    for failure in dict.fromkeys(left.failure for left in departures if left and left.failure):
        yield from _exception("Raised", failure)


def _exception(verb: str, failure: Failure) -> Iterator[str]:
    """An exception's text and frames, then those of the ones that led to it."""
    first_line, *more = failure.text.split("\n")
    where = f", in {failure.process}" if failure.process else ""
    yield f"{verb} {failure.type}{where}: {first_line}"
    if not failure.verdict:
        yield from (f"  {line}" for line in more)
    yield from _frames(failure.frames)
    for earlier in failure.earlier:
        yield from _exception("It came from", earlier)


def _calls(rank: RankSnapshot) -> Iterator[str]:
    """A table of the rank's last calls, in which a run of equal calls takes one row."""
    if not rank.operations:
        yield "Its calls are not known." if rank.silence else "No call is recorded."
        return
    groups = {group.key: text.group(group) for group in rank.groups}
    rows = []
    for _, alike in groupby(rank.operations, _row_key):
        calls = list(alike)
        last = calls[-1]
        state = str(last.state)
        if last.state is not State.DONE and last.waited:
            state += f" ({text.seconds(last.waited)})"
        place = groups.get(last.group, "a closed group") + _numbers(calls)
        rows.append((state, text.clean(text.action(last), 80), place, text.line(last.site)))
    # An unfinished call may explain the hang, so it is shown even if it is older than the last rows.
    older_unfinished = [row for row in rows[:-_MAX_CALL_ROWS] if row[0] != State.DONE]
    shown = older_unfinished[:_MAX_CALL_ROWS] + rows[-_MAX_CALL_ROWS:]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    yield "Last known calls, oldest first:" if rank.silence else "Last calls, oldest first:"
    for row in shown:
        yield "  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
    for error in list(dict.fromkeys(call.error for call in rank.operations if call.error))[:_MAX_ERRORS]:
        yield f"The engine said: {error}"


def _row_key(call: Operation) -> object:
    """Consecutive calls share a row if this is equal for them."""
    return call.state, call.group, text.action(call), call.site


def _numbers(calls: Sequence[Operation]) -> str:
    """The operation numbers of a row's calls, or how many they are if they have no place in that order."""
    if calls[0].kind in POINT_TO_POINT or calls[0].kind is Kind.CREATE:
        return f", {len(calls)} times" if calls[1:] else ""
    noun = "operations" if len(calls) > 1 else "operation"
    return f", {noun} {text.ranges(call.seq for call in calls)}"


def _stacks(stacks: Stacks) -> Iterator[str]:
    for noun, threads in (("Thread", stacks.threads), ("Worker", stacks.workers)):
        for thread in threads:
            if thread.frames:
                gil = ", holding the GIL" if thread.holds_gil else ""
                yield f"{noun} {thread.name}{gil}, innermost last:"
                yield from _frames(thread.frames)
            if thread.handling:
                yield from _exception("Handling", thread.handling)


def _frames(frames: Sequence[Frame]) -> Iterator[str]:
    return (f"  {frame.file}:{frame.line} in {frame.function}" for frame in frames)
