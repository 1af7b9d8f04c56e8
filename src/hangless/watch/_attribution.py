"""Works out which pending collective a thread waits for, and which one has failed.

A recorder's entry names the thread that made the call, but a handle does not name its entry.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hangless.compat import _work
from hangless.importers.flight_recorder._format import Entry
from hangless.watch._copied_calls import CopiedCalls
from hangless.watch._open_call import OpenCall
from hangless.watch._part import Part
from hangless.watch._waiting_threads import How, WaitingThread


class LastCall(NamedTuple):
    """The last collective that a thread has made."""

    part: Part | None
    """None if its group is not watched."""
    entry: Entry


def _copied_of(parts: Sequence[Part]) -> list[tuple[Part, CopiedCalls]]:
    return [(part, part.copied) for part in parts if part.copied and part.copied.pending]


def assign_waiters(
    parts: Sequence[Part],
    threads: Sequence[WaitingThread],
    last_calls: dict[str, LastCall],
    *,
    sees_all: bool,
) -> None:
    """Enters each thread as a waiter of a pending call, and gives that call the thread's line.

    `sees_all` says that no call is pending without a record. Where the call is only a guess, the thread
    counts as a timed waiter, which proves no deadlock.
    """
    pending = _copied_of(parts)
    waiters: Counter[OpenCall] = Counter()
    timed_waiters: Counter[OpenCall] = Counter()
    for thread in threads:
        calls, is_certain = _awaited_by(thread, pending, last_calls.get(thread.ident))
        # The test is slow. Once a thread has passed it, that thread stays until the call ends.
        if is_certain and sees_all and waiters[calls[0][1]] >= calls[0][1].waiters:
            is_certain = _work.is_recorded_collective(thread.frame.f_locals.get("self"))
        counter = waiters if is_certain and sees_all else timed_waiters
        counter.update(call for _, call in calls)
        for part, call in calls if len(calls) == 1 else ():
            if not call.record.site:
                with part.context.ledger.lock:
                    call.set_site(part.context.sites.of(thread.frame).number)
    for _, copied in pending:
        for call in list(copied.pending.values()):
            if not call.error:
                call.set_waiters(waiters[call], timed_waiters[call])


def _awaited_by(
    thread: WaitingThread, pending: list[tuple[Part, CopiedCalls]], last: LastCall | None
) -> tuple[list[tuple[Part, OpenCall]], bool]:
    """The calls that the thread may wait for, and whether it is certain to need the one that is returned."""
    if thread.how is How.IN_CALL and last and last.part and last.part.copied:
        call = last.part.copied.pending.get(last.entry.record_id)
        if call:
            return [(last.part, call)], True
    if thread.how is How.INSIDE_TORCH:
        pending = [
            (part, copied)
            for part, copied in pending
            if thread.ident in copied.threads.values() and not copied.reader.recorder.is_on_streams
        ]
    # Whoever is missing from a group's oldest call is missing from all later ones.
    oldest = [(part, call) for part, copied in pending for call in list(copied.pending.values())[:1]]
    return oldest, len(oldest) == 1 and thread.how in (How.IN_CALL, How.ON_HANDLE)


def failed_call(parts: Sequence[Part], thread: str, last: LastCall | None) -> tuple[Part | None, int]:
    """The part and entry id of the collective whose error this thread has got. No part if none is watched.

    It is one that was pending at the last look, or else the last that the thread has made.
    """
    own = [
        (part, id)
        for part, copied in _copied_of(parts)
        for id, call in copied.pending.items()
        if copied.threads.get(id) == thread and not call.error
    ]
    in_last_group = [pair for pair in own if last and pair[0] is last.part]
    guess = (last.part, last.entry.record_id) if last else (None, -1)
    return next(iter(in_last_group or own), guess)
