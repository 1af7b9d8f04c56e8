"""Paragraphs that several causes share: waiting calls, stacks and a group's history."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.record._snapshot import REDUCTIONS, Frame, Operation, RankSnapshot, State, Thread

Cells = tuple[str, ...]

_MAX_USER_FRAMES = 6
_MAX_LIBRARY_FRAMES = 3
_MAX_THREADS = 3
_shown_fields = attrgetter(
    "group", "seq", "kind", "dtype", "count", "reduce_op", "peer", "tag", "site", "queued"
)


def place(job: JobIndex, call: Operation) -> str:
    view = job.groups.get(call.group)
    return text.place(view, call) if view else "a closed group"


def call_at(job: JobIndex, call: Operation) -> str:
    return f"{text.action(call)} ({place(job, call)}) at {text.line(call.site)}"


def last_call(job: JobIndex, rank: RankSnapshot) -> str:
    if not rank.operations:
        return "It had made no call." if rank.has_ledger else "It has no record of any call."
    call = rank.operations[-1]
    return f"Its last call{'' if call.state is State.DONE else ', unfinished'}: {call_at(job, call)}."


def waiting(job: JobIndex, waits: Iterable[Wait]) -> list[str]:
    """One call of each rank in each group: the one that it is blocked on, else the oldest."""
    shown: dict[tuple[int, str], Wait] = {}
    for wait in waits:
        first = shown.setdefault((wait.rank, wait.call.group), wait)
        if (wait.blocking and not first.blocking) or first.call.queued > wait.call.queued:
            shown[wait.rank, wait.call.group] = wait
    cells = cached_cells(
        lambda c: (f"{'queued for' if c.queued else 'in'} {text.action(c)}", place(job, c), text.line(c.site))
    )
    return text.table((wait.rank, cells(wait.call)) for wait in shown.values())


def cached_cells(describe: Callable[[Operation], Cells]) -> Callable[[Operation], Cells]:
    """Thousands of ranks make the same call, and wording it is most of the cost of a message."""
    known: dict[Hashable, Cells] = {}

    def cached(call: Operation) -> Cells:
        fields = _shown_fields(call)
        return known.get(fields) or known.setdefault(fields, describe(call))

    return cached


def call_cells(job: JobIndex) -> Callable[[Operation], Cells]:
    return cached_cells(lambda call: (text.action(call), place(job, call), text.line(call.site)))


def common_line(calls: Iterable[Operation]) -> str:
    """In brackets, if they all came from one."""
    sites = {call.site for call in calls}
    return f" ({text.line(sites.pop())})" if len(sites) == 1 and None not in sites else ""


def engine_error(waits: Iterable[Wait]) -> list[str]:
    """The first error; the others usually follow from it."""
    first = min((wait for wait in waits if wait.broken), key=lambda wait: wait.call.error_at, default=None)
    return [f"The engine's error on rank {first.rank}:", f"  {first.call.error}"] if first else []


def frames(stack: Sequence[Frame]) -> list[str]:
    """The user's innermost frames, then the last few of the library code that they called."""
    own = [index for index, frame in enumerate(stack) if not frame.library]
    inner = stack[own[-1] + 1 :] if own else stack
    shown = [*(stack[index] for index in own[-_MAX_USER_FRAMES:]), *inner[-_MAX_LIBRARY_FRAMES:]]
    return ["..."] * (len(own) > _MAX_USER_FRAMES) + [text.line(frame) for frame in shown]


def innermost(thread: Thread) -> str:
    own = [frame for frame in thread.frames if not frame.library] or thread.frames
    return text.line(own[-1] if own else None)


def stacks(rank: RankSnapshot) -> list[str]:
    """The threads that run the program, and its workers. Equal stacks are shown once."""
    if rank.stacks is None:
        return []
    threads = [thread for thread in rank.stacks.threads if thread.frames]
    threads.sort(key=lambda thread: not thread.holds_gil)
    workers = [worker for worker in rank.stacks.workers if worker.frames]
    return _merged(threads, "thread", _MAX_THREADS) + _merged(workers, "worker", 2)


def _merged(threads: list[Thread], noun: str, limit: int) -> list[str]:
    alike = text.fold(
        (index, (thread.holds_gil, *frames(thread.frames))) for index, thread in enumerate(threads)
    )
    lines = []
    for indices in list(alike.values())[:limit]:
        first = threads[indices[0]]
        others = f" and {len(indices) - 1} more" if indices[1:] else ""
        lines.append(f"{noun} {text.clean(first.name, 48)}{others}{', holding the GIL' * first.holds_gil}:")
        lines += [f"  {frame}" for frame in frames(first.frames)]
    if hidden := sum(map(len, list(alike.values())[limit:])):
        lines.append(f"... and {text.plural(hidden, f'more {noun}')}")
    return lines


def lines_of(calls: dict[int, Operation]) -> list[list[int]]:
    """The ranks by the line that they called from, without calls that torch made itself."""
    sites = ((rank, call.site) for rank, call in calls.items())
    return list(text.fold((r, (s.file, s.line)) for r, s in sites if s and not s.by_torch).values())


def divergence(job: JobIndex, keys: Iterable[str], before: float = float("inf")) -> list[str]:
    """The first reduction that ranks reached from different lines, which a skipped call causes."""
    for key in sorted(keys):
        for seq, calls in sorted(job.calls[key].items()):
            if seq >= before or len({call.site for call in calls.values()}) < 2:
                continue
            if any(call.kind not in REDUCTIONS for call in calls.values()):
                continue
            if len(sides := lines_of(calls)) > 1:
                rows = ((rank, (text.line(calls[rank].site),)) for side in sides for rank in side)
                view = job.groups[key]
                return [
                    f"The ranks' lines first diverged at {text.operation(view)} {seq} of {text.group(view)}; "
                    "a call may have been skipped or added there:",
                    *(f"  {row}" for row in text.table(rows)),
                ]
    return []
