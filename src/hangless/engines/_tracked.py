"""The engine around one of torch's own backends.

Such a backend cannot be trusted to return, to fail, or to say why. So callers never wait on it: they
wait on a `Call`, which has a record in the ledger and ends when the backend is done or the group is
stopped. An error of the backend ends nothing. It is evidence, and the call waits for its verdict.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from hangless import _native
from hangless.engines._interface import CommContext
from hangless.record import _layout as layout
from hangless.record._layout import DONE, FAILED, NO_PEER, PENDING, RECV, SEND

_POLL_INTERVAL, _MAX_POLL_DELAY = 0.02, 0.1
_MAX_SITE_CONFLICTS = 64
_NOISE = re.compile(r"^\[\S+:\d+\] |\. This is typically caused.*", re.DOTALL)


def error_summary(error: BaseException) -> str:
    return _NOISE.sub("", str(error)).strip().partition("\n")[0][:300] or type(error).__name__


class CallMetadata(NamedTuple):
    """What a call's record says of its arguments."""

    kind: int
    dtype: int = 0
    itemsize: int = 1
    reduce_op: int = 0
    elements: int = 0
    peer: int = NO_PEER
    tag: int = 0
    signature: int = 0


@contextlib.contextmanager
def _lock_released(lock: Any) -> Iterator[None]:
    """A signal handler may wait for a call while the code that it interrupted holds the lock."""
    held = lock._release_save() if lock._is_owned() else None
    try:
        yield
    finally:
        if held:
            lock._acquire_restore(held)


class Call:
    entry: _native.Entry  # Unless it was refused.
    id = seq = waited = alarmed = 0
    mismatch = has_future = False
    is_submitted = True
    error = ""
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    gathered = bytearray()

    def __init__(self, comm: TrackedComm, facts: CallMetadata, timeout: int, kept: Any) -> None:
        self.comm, self.facts, self.timeout, self.kept = comm, facts, timeout, kept
        self.kind, self.peer = facts.kind, facts.peer
        self.is_message = facts.kind in (SEND, RECV)
        self.state = FAILED
        self.running = threading.Lock()
        """Held until it is over. Unlike an Event, a lock is left sound by an exception from any point."""

    def wait(self, duration: int = -1, counted: bool = True, /) -> int:
        if self.state != PENDING:
            return self.state
        timed = duration >= 0
        try:
            self.entry.add_waiter(timed, counted)
            self.block(time.monotonic() + duration / 1e9 if timed else float("inf"))
            self.entry.add_waiter(timed, -counted)
        except BaseException:  # The caller is about to forget the call, so nothing may go on writing.
            self.give_up()
            raise
        return self.state

    def give_up(self) -> None:
        """In an `except` block. Another group's verdict, armed in this thread, first lets the call end."""
        error = sys.exc_info()[1]
        try:
            if hasattr(error, "verdict") and self.is_submitted:
                self.block(float("inf"))
        finally:
            if self.state == PENDING or not hasattr(error, "verdict"):
                self.comm.stop()

    def block(self, until: float) -> None:
        if self.comm.lock._is_owned():  # type: ignore[attr-defined]
            with _lock_released(self.comm.lock):
                return self.block(until)
        nap, longest_nap = self.comm.poll_intervals
        while self.state == PENDING and (left := until - time.monotonic()) > 0:
            if self.running.acquire(timeout=min(left, nap)):
                self.running.release()
            else:
                self.comm.poll()
                nap = min(1.25 * nap, longest_nap)
        return None

    def poll(self) -> int:
        if self.state == PENDING:
            self.entry.flag(layout.POLLED)
        return self.state

    def notify(self) -> bool:
        with self.comm.lock:
            if self.state == PENDING:
                self.has_future = True
                self.entry.flag(layout.HAS_FUTURE)
            return self.state == PENDING

    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.sends, self.receives

    def received(self) -> bytearray:
        gathered, self.gathered = self.gathered, bytearray()
        return gathered


class TrackedComm:
    """Keeps the books. A subclass hands the calls to its backend, and says when each is done."""

    poll_intervals = _POLL_INTERVAL, _POLL_INTERVAL
    """The first and the longest sleep of a thread that waits."""

    def __init__(self, context: CommContext) -> None:
        self.rank, self.size, self.lock = context.rank, context.size, context.lock
        self.verdict: bytes | None = None
        self.departed = self.issued = self.completed = 0
        self.alarmed = self.stopped = self.out_of_memory = False
        self._context: CommContext | None = context
        self._issued_messages = 0
        self._pending: dict[Call, None] = {}
        self._last: _native.Entry | None = None
        self._site_conflicts: dict[object, _native.Entry] = {}
        self._next_poll_at = 0.0

    def _register(self, call: Call, site: int, waiters: int, tag: int, *standing: int) -> bool:
        """Gives the call its place in the order. False if the group has failed. Hold the lock."""
        context = self._context
        if self.stopped or self.verdict or context is None:
            return False
        if call.is_message:
            call.seq = self._issued_messages = self._issued_messages + 1
        else:
            call.seq = self.issued = self.issued + 1
        kind, dtype, itemsize, reduce_op, elements, peer, _, signature = call.facts
        call.entry = _native.Entry(
            context.ledger, context.group, call.seq, kind, site, call.timeout, waiters,
            dtype, itemsize, reduce_op, elements, peer, tag, signature, *standing,
        )  # fmt: skip
        call.id = call.entry.id
        call.running.acquire()
        self._pending[call] = None
        call.state = PENDING
        return True

    def finish(self, call: Call, state: int = DONE) -> None:
        with self.lock:
            if call.state != PENDING or self._context is None:
                return
            if not call.is_message:
                self.completed = call.seq if state == DONE else self.completed
                self._hold_as_last(call.entry)
            call.entry.finish(state == DONE)
            call.state, call.kept = state, None
            self._pending.pop(call, None)
            self.alarmed = self.alarmed and bool(self._pending)
            call.running.release()
            if call.has_future:
                os.eventfd_write(self._context.completion_fd, 1)

    def _hold_as_last(self, entry: _native.Entry) -> None:
        """The newest collective's record stays in the ring: it tells how far this rank has come."""
        if entry.hold():
            if self._last:
                self._last.release()
            self._last = entry

    def broke(self, call: Call, error: str) -> None:
        call.error = call.error or error
        self._poll_now()

    def refuse(self, call: Call, flags: int = 0, description: str = "") -> None:
        """The ranks' calls disagree. Nothing has been written."""
        call.entry.flag(layout.MISMATCH | flags)
        call.mismatch, call.error = True, description
        self._poll_now()

    def note_site_conflict(self, call: Call, sites: object) -> None:
        """Keeps the record of the first call at each combination of lines, for the monitor to warn about."""
        with self.lock:
            if sites not in self._site_conflicts and len(self._site_conflicts) < _MAX_SITE_CONFLICTS:
                call.entry.flag(layout.SITES_DIFFER)
                call.entry.hold()
                self._site_conflicts[sites] = call.entry
                self._alarm()

    def _alarm(self) -> None:
        if self._context:
            os.eventfd_write(self._context.alarm_fd, 1)

    def _poll_now(self) -> None:
        self._next_poll_at = 0.0
        self.poll()

    def poll(self) -> None:
        """Writes down which calls are stuck, and wakes the watchdog when one first needs a verdict."""
        if not self._pending or time.monotonic() < self._next_poll_at:
            return
        with self.lock:
            began, calls = time.thread_time(), self._stuck_calls()
            self.alarmed = any([self._record_blocked(call) for call in calls])  # noqa: C419 (each must be asked)
            # Thousands of pending calls must not keep the GIL from the threads that move them.
            self._next_poll_at = time.monotonic() + min(
                _POLL_INTERVAL / 2 + 20 * (time.thread_time() - began), _MAX_POLL_DELAY
            )

    def _stuck_calls(self) -> list[Call]:
        """A collective that is queued behind another has had no chance to move."""
        calls = self.pending()
        head = next((call for call in calls if not call.is_message), None)
        return [call for call in calls if call.is_message or call is head]

    def _record_blocked(self, call: Call) -> bool:
        call.waited, wanted = call.entry.blocked()
        is_doomed = call.mismatch or call.waited >= call.timeout or (wanted and bool(call.error))
        # A rank that has left may have done its part, so that is worth a look but proves nothing.
        before, call.alarmed = call.alarmed, is_doomed + (wanted and self._lost_peer(call))
        if call.alarmed > before:
            self.alarmed = self.alarmed or is_doomed
            self._alarm()
        return is_doomed

    def _lost_peer(self, call: Call) -> bool:
        if not call.is_message:
            return self.departed != 0
        if call.peer != NO_PEER:
            return bool(self.departed >> call.peer & 1)
        return self.departed.bit_count() >= max(1, self.size - 1)

    def pending(self) -> list[Call]:
        return list(self._pending)

    def depart(self, rank: int, /) -> None:
        with self.lock:
            self.departed |= 1 << rank
            for call in self.pending():
                call.alarmed = 0  # This is news even to a call that has raised the alarm.
            self._poll_now()

    def latch(self, verdict: bytes, /) -> None:
        self.verdict = self.verdict or verdict

    def stop(self) -> None:
        """Fails every pending and later call of this rank."""
        with self.lock:
            if self._context is None:
                return
            self.stopped = True
            self._abort()
            for call in self.pending():
                self.finish(call, FAILED)
            self._alarm()

    def close(self) -> None:
        with self.lock:
            self.stop()
            for entry in filter(None, [self._last, *self._site_conflicts.values()]):
                entry.release()
            self._context, self._last, self._site_conflicts = None, None, {}

    def close_after_fork(self) -> None:
        self._context, self.stopped, self.lock = None, True, threading.RLock()
        for call in self._pending:
            call.state = FAILED

    def flush(self, timeout: float) -> None:
        """Before `close`, and without the lock: lets the peers get what finished calls have sent."""

    def _abort(self) -> None:
        """Ends the backend's work, in bounded time. May be called more than once."""

    def release(self, deadline: float) -> str:
        """After `close`, and without the lock: waits for the backend to let go. Returns why it did not."""
        return ""


class FailedComm(TrackedComm):
    """For a group that other ranks have formed and failed before this one could join them."""

    def issue(self, *_: object) -> Call:
        return Call(self, CallMetadata(layout.CREATE), 0, None)
