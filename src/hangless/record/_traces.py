"""Joins a rank's trace to its calls.

A call records one line, and follows the stack no further than the first frame outside torch. Under a trainer,
that line is the trainer's. A trace has the rest: the whole stacks of the rank's threads, which its watchdog
takes only while a call cannot finish.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from hangless.record._snapshot import Frame, Operation, RankSnapshot, Site, Stacks, State, Thread

CALLBACK_THREAD = "hangless-futures"
"""The name of our threads that run the callbacks of futures."""
# The names that a thread gets if Python did not start it.
_NATIVE_THREAD = re.compile(r"Dummy-\d+|thread \d+")


def calling_line(site: Site) -> tuple[str, int]:
    """The file and line that the call recorded. It is the same whether or not the user's line is known."""
    frame = site.via or site
    return frame.file, frame.line


def frames_to_call(site: Site | None, thread: Thread | None) -> tuple[Frame, ...]:
    """The thread's frames down to the line that made the call; none if it is not at that line."""
    if site is None or thread is None:
        return ()
    line = calling_line(site)
    depths = [depth for depth, frame in enumerate(thread.frames, 1) if (frame.file, frame.line) == line]
    return thread.frames[: max(depths, default=0)]


def latest_stacks(rank: RankSnapshot) -> Stacks:
    """The stacks that were collected since the rank's last call, or else those of its calls.

    The main thread comes first, without frames if its stack is not known.
    """
    traced = [(call.site, call.stack) for call in rank.operations if call.stack]
    if rank.stacks and (rank.stacks.taken_at >= rank.changed_at or not traced):
        return rank.stacks
    others = [thread for site, thread in traced if site and site.thread]
    main = next((thread for _, thread in traced if thread not in others), Thread(""))
    return Stacks(rank.changed_at, (main, *others))


def with_stacks(operations: Sequence[Operation], trace: Stacks | None) -> tuple[Operation, ...]:
    """The calls, with a `stack` and the user's line for those that the trace explains.

    One thread explains one call. If no thread is at the line of any call, the first that is awaited gets the
    main thread's stack, and keeps its line.
    """
    if trace is None or not trace.threads:
        return tuple(operations)
    unfinished = [call for call in operations if _was_unfinished(call, trace.taken_at)]
    later = (call for call in operations if call.issued_at > trace.taken_at and call.state is State.PENDING)
    if any(call.waiters or call.mismatch for call in later):
        return tuple(operations)  # The rank has moved on, and its watchdog will take another trace.
    trace = _with_backward_joined(trace)
    traced: dict[int, Operation] = {}
    for thread in trace.threads:
        at_line = [call for call in unfinished if frames_to_call(call.site, thread)]
        if not at_line:
            continue
        # Earlier calls from this line of a library may have come from other lines of the user's.
        call = max(at_line, key=lambda call: (bool(call.waiters), call.id))
        if sum(bool(frames_to_call(call.site, other)) for other in trace.threads) > 1:
            # Several threads are at this line, and nothing tells which of them made which call.
            traced[call.id] = replace(call, stack=Thread("", handling=thread.handling))
        else:
            traced[call.id] = replace(call, stack=thread, site=_whole_site(call.site, thread, trace))
            traced.update(_made_by_torch_before(traced[call.id], at_line))
    if unfinished and not traced:
        call = next((call for call in unfinished if call.awaited), unfinished[0])
        traced[call.id] = replace(call, stack=trace.threads[0])
    return tuple(traced.get(call.id, call) for call in operations)


def _with_backward_joined(trace: Stacks) -> Stacks:
    """The trace, with the stack of autograd's thread as the rest of the main thread's.

    On a GPU, the main thread waits in `backward` while that thread makes its calls for it.
    """
    main, *others = trace.threads
    native = [thread for thread in others if thread.frames and _NATIVE_THREAD.fullmatch(thread.name)]
    if len(native) != 1 or not main.frames or main.frames[-1].function != "_engine_run_backward":
        return trace
    joined = replace(main, frames=main.frames + native[0].frames, module=native[0].module)
    return replace(trace, threads=(joined, *(thread for thread in others if thread is not native[0])))


def _was_unfinished(call: Operation, time: float) -> bool:
    has_failed_since = call.state is State.FAILED and call.finished_at > time
    return call.issued_at < time and (call.state is State.PENDING or has_failed_since)


def _whole_site(site: Site | None, thread: Thread, trace: Stacks) -> Site | None:
    """The site, with what the stack of its thread adds."""
    if site is None:
        return None
    site = replace(site, module=thread.module, thread="" if thread is trace.threads[0] else thread.name)
    own = [frame for frame in frames_to_call(site, thread) if not frame.library]
    if not site.library or not own:
        return site
    via = Frame(site.file, site.line, site.function, library=True)
    return replace(
        site, file=own[-1].file, line=own[-1].line, function=own[-1].function, library=False, via=via
    )


def _made_by_torch_before(traced: Operation, at_line: Sequence[Operation]) -> dict[int, Operation]:
    """The other calls from the traced one's line, with its user's line, if torch made them.

    DDP makes many calls in one backward pass, and leaves none pending after it.
    """
    site = traced.site
    if site is None or not site.by_torch:
        return {}
    return {call.id: replace(call, site=replace(site, module="")) for call in at_line if call.id != traced.id}
