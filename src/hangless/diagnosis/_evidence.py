"""Paragraphs that several causes share: waiting calls, stacks and a group's history."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._watched import is_sampled_since
from hangless.record._frames import installed_path
from hangless.record._snapshot import REDUCTIONS, Frame, Operation, RankSnapshot, State, Thread
from hangless.record._traces import calling_line

Cells = tuple[str, ...]
"""One row of a table, without its first column, which holds the ranks."""

# How much of a rank's stacks a message shows.
_MAX_USER_FRAMES = 6
_MAX_LIBRARY_FRAMES = 3
_MAX_THREADS = 3
_MAX_WORKERS = 2
_shown_fields = attrgetter(
    "group", "seq", "kind", "dtype", "count", "reduce_op", "peer", "tag", "site", "queued"
)


def place(job: JobIndex, call: Operation) -> str:
    """As in "the default group, operation 41"."""
    view = job.groups.get(call.group)
    return text.place(view, call) if view else "a closed group"


def whence(call: Operation) -> str:
    """The call's line. If that is not the user's and its caller has gone on, also where the rank is now."""
    now = _gone_on_to(call)
    return f"{text.line(call.site)}; now at {text.line(now)}" if now else text.line(call.site)


def _gone_on_to(call: Operation) -> Frame | None:
    if not call.stack or (call.site and not call.site.library):
        return None
    return next((frame for frame in reversed(call.stack.frames) if not frame.library), None)


def call_at(job: JobIndex, call: Operation) -> str:
    """The call with its arguments, its group and its line."""
    what = f"{text.action(call)} ({place(job, call)})"
    is_watched = call.group in job.groups and job.groups[call.group].watched
    return what if is_watched and not call.site else f"{what} at {whence(call)}"


def last_call(job: JobIndex, rank: RankSnapshot) -> str:
    """A sentence on the last call that this rank made."""
    if not rank.operations:
        return "It had made no call." if rank.has_ledger else "It has no record of any call."
    call = rank.operations[-1]
    if not is_sampled_since(rank, rank.death.at if rank.death and not rank.left else rank.changed_at):
        return f"It may have made calls since its last on record: {call_at(job, call)}."
    return f"Its last call{'' if call.state is State.DONE else ', unfinished'}: {call_at(job, call)}."


def waiting(job: JobIndex, waits: Iterable[Wait]) -> list[str]:
    """A table with one call of each rank in each group: the one that it is blocked on, else the oldest."""
    shown: dict[tuple[int, str], Wait] = {}
    for wait in waits:
        chosen = shown.setdefault((wait.rank, wait.call.group), wait)
        if (wait.blocking and not chosen.blocking) or (chosen.call.queued and not wait.call.queued):
            shown[wait.rank, wait.call.group] = wait

    def describe(call: Operation) -> Cells:
        state = "queued for" if call.queued else "in"
        return f"{state} {text.action(call)}", place(job, call), whence(call)

    cells = cached_cells(describe)
    return text.table((wait.rank, cells(wait.call)) for wait in shown.values())


def cached_cells(describe: Callable[[Operation], Cells]) -> Callable[[Operation], Cells]:
    """Wraps `describe`, so that it runs once for all calls that look the same.

    Thousands of ranks make the same call, and describing it is most of the cost of a message.
    """
    known: dict[Hashable, Cells] = {}

    def cached(call: Operation) -> Cells:
        fields = _shown_fields(call), _gone_on_to(call)
        return known.get(fields) or known.setdefault(fields, describe(call))

    return cached


def call_cells(job: JobIndex) -> Callable[[Operation], Cells]:
    """A function that gives a call's usual cells: what it is, its group, and its line."""
    return cached_cells(lambda call: (text.action(call), place(job, call), whence(call)))


def agreement(job: JobIndex, key: str, seq: int) -> str:
    """A sentence on the collectives up to this one, in which no difference was found.

    Only equal lines of the user's show that ranks were in step. A library makes calls for many purposes from
    one line, and with equal arguments, as FSDP does for layers of one size.
    """
    last = f"{text.operation(job.groups[key])} {seq}"
    sites = {call.site for call in job.calls[key].get(seq, {}).values()}
    site = sites.pop() if len(sites) == 1 else None
    if site and not (site.by_torch or site.library or site.via):
        return f"All ranks agreed up to {last} ({text.line(site)})."
    return f"Up to {last} the arguments were equal, but the ranks may have been out of step before."


def engine_error(waits: Iterable[Wait]) -> list[str]:
    """A paragraph with the engine's first error in these calls. The others usually follow from it."""
    first = min((wait for wait in waits if wait.broken), key=lambda wait: wait.call.error_at, default=None)
    return [f"The engine's error on rank {first.rank}:", f"  {first.call.error}"] if first else []


def frames(stack: Sequence[Frame]) -> list[str]:
    """The user's innermost frames, the call into a package if they made one, and the last few frames."""
    own = [index for index, frame in enumerate(stack) if not frame.library]
    inner = stack[own[-1] + 1 :] if own else stack
    entry = [frame for frame in inner[:-_MAX_LIBRARY_FRAMES] if own and installed_path(frame.file)][:1]
    shown = [*(stack[index] for index in own[-_MAX_USER_FRAMES:]), *entry, *inner[-_MAX_LIBRARY_FRAMES:]]
    lines = [text.line(frame) for frame in shown]
    return ["...", *lines] if len(own) > _MAX_USER_FRAMES else lines


def innermost(thread: Thread) -> str:
    """The thread's innermost line in the user's code, or in any code if it has none there."""
    own = [frame for frame in thread.frames if not frame.library] or thread.frames
    return text.line(own[-1] if own else None)


def stacks(rank: RankSnapshot) -> list[str]:
    """The stacks of a rank's threads, the GIL's holder first, and of its workers."""
    if rank.stacks is None:
        return []
    threads = [thread for thread in rank.stacks.threads if thread.frames]
    threads.sort(key=lambda thread: not thread.holds_gil)
    workers = [worker for worker in rank.stacks.workers if worker.frames]
    return _merged(threads, "thread", _MAX_THREADS) + _merged(workers, "worker", _MAX_WORKERS)


def _merged(threads: list[Thread], noun: str, limit: int) -> list[str]:
    """Up to `limit` different stacks. Threads with equal stacks share one."""
    alike = text.fold(
        (index, (thread.holds_gil, *frames(thread.frames))) for index, thread in enumerate(threads)
    )
    lines = []
    for indices in list(alike.values())[:limit]:
        first = threads[indices[0]]
        others = f" and {len(indices) - 1} more" if indices[1:] else ""
        gil = ", holding the GIL" if first.holds_gil else ""
        lines.append(f"{noun} {text.clean(first.name, 48)}{others}{gil}:")
        lines += [f"  {frame}" for frame in frames(first.frames)]
    if hidden := sum(map(len, list(alike.values())[limit:])):
        lines.append(f"... and {text.plural(hidden, f'more {noun}')}")
    return lines


def lines_of(calls: dict[int, Operation]) -> list[list[int]]:
    """The ranks, grouped by the line that they called from. Calls that torch made itself are left out."""
    sites = {rank: call.site for rank, call in calls.items() if call.site and not call.site.by_torch}
    # Beneath a library, the user's line may be known on some ranks only, and then shows no difference.
    has_own = not any(site.library for site in sites.values())
    lines = ((r, (calling_line(s), has_own and (s.file, s.line))) for r, s in sites.items())
    return list(text.fold(lines).values())


def divergence(job: JobIndex, keys: Iterable[str], before: float = float("inf")) -> list[str]:
    """A paragraph on the first reduction that ranks reached from different lines, if there is one.

    After a rank skips a call, its later calls pair up with the wrong ones, long before anything hangs.
    """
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
