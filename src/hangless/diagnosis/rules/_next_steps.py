"""What to do about a mismatch or a deadlock: the sentences that end its message."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from hangless.diagnosis import _text as text
from hangless.diagnosis._parting import have_one_stack
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation, State
from hangless.record._traces import CALLBACK_THREAD, calling_line, frames_to_call

_OWN_GROUPS = (
    "Give each thread a group of its own, from dist.new_group(). Pass async_save its own as process_group."
)


def after_mismatch(calls: dict[int, Operation], culprits: Sequence[int]) -> str:
    """The next step for one collective's calls, by rank, that disagree."""
    sites = [call.site for call in calls.values() if call.site]
    modules = {site.module for site in sites}
    has_one_kind = len({call.kind for call in calls.values()}) == 1
    has_one_line = len({(site.file, site.line, calling_line(site)) for site in sites}) < 2
    is_one_place = has_one_kind and has_one_line and len(modules) < 2 and have_one_stack(calls.items())
    if is_one_place:
        return "Make the arguments agree. Look for one that depends on the rank or on its data."
    if all(modules) and sites:
        return "FSDP needs all ranks to run the same modules. Look for a branch that skips one on some ranks."
    return _branch(culprits)


def _branch(culprits: Sequence[int]) -> str:
    if culprits:
        return f"Look for a branch that only {text.ranks(culprits)} took."
    return "Look for a branch that the ranks took differently, or a loop that one ran more often."


def shared_by_threads(job: JobIndex, calls: dict[int, Operation]) -> list[str]:
    """Sentences on two threads that call collectives on the group of these calls; none if nothing shows that.

    Threads run in a different order on each rank, so their calls are paired with the wrong ones.
    """
    key = next(iter(calls.values())).group
    names = _thread_names(call for call in calls.values() if not _is_from_callback(call))
    # Threads of one kind have names that differ only by a number.
    threads_differ = len({re.sub(r"\d+", "", name) for name in names}) > 1
    lines = {calling_line(call.site) for call in calls.values() if call.site}
    for rank in calls:
        own = [c for c in job.ranks[rank].operations if c.group == key and c.kind not in POINT_TO_POINT]
        unfinished = [call for call in own if call.state is State.PENDING and not _is_from_callback(call)]
        # One call cannot show two threads, and its stack is slow to search.
        own_names = _thread_names(unfinished) if len(unfinished) > 1 else set()
        has_both_lines = (
            threads_differ and len(lines) > 1 and lines <= {calling_line(c.site) for c in own if c.site}
        )
        # A thread waits for one call at a time.
        if has_both_lines or len(own_names) > 1 or sum(bool(call.waiters) for call in unfinished) > 1:
            known = sorted(names | own_names)[:2]
            who = f" ({text.clean(known[0], 48)} and {text.clean(known[1], 48)})" if known[1:] else ""
            return [
                f"Two threads share this group{who}, so the order of its calls is left to chance.",
                _OWN_GROUPS,
            ]
    if threads_differ:
        return [
            "These calls came from different threads, and two threads must not share a group.",
            _OWN_GROUPS,
        ]
    return []


def _is_from_callback(call: Operation) -> bool:
    """Whether a future's callback made the call. DDP's hooks do that, and their order is not chance."""
    return call.stack is not None and call.stack.name == CALLBACK_THREAD


def _thread_names(calls: Iterable[Operation]) -> set[str]:
    """The names of the threads that are known to have made these calls."""
    # The ranks of a large job share a few stacks, which are slow to search.
    distinct = {(call.site, id(call.stack)): call for call in calls}.values()
    return {call.stack.name for call in distinct if call.stack and frames_to_call(call.site, call.stack)}


def after_deadlock(waits: Sequence[Wait], culprits: Sequence[int]) -> str:
    """The next step for the calls of a cycle."""
    kinds = {wait.call.kind for wait in waits}
    if len({wait.rank for wait in waits}) == 1:
        return "A rank cannot answer its own blocking call. Check the peer's number, or use isend and irecv."
    if kinds <= POINT_TO_POINT:
        return "Let one side send while the other receives, with equal tags, or use batch_isend_irecv."
    if kinds & {*POINT_TO_POINT, Kind.CREATE}:
        return _branch(culprits)
    return f"All ranks must use their groups in the same order. {_branch(culprits)}"
