"""The bookkeeping for calls that one of torch's backends moves. The Gloo and NCCL engines build on it.

Such a backend cannot be trusted to return, to fail, or to say why. So callers never wait on it. They wait
on a `Call`, which has a record in the ledger and ends when the backend is done or the group is stopped.
An error of the backend ends nothing: it is kept as evidence, and the call waits for its verdict.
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

# How often a waiting thread records that its call is still blocked, as in csrc/comm.c.
_POLL_INTERVAL = 0.02
# The longest that `poll` holds off after a slow pass. It must stay below `MAX_CHECK_GAP` in csrc/ledger.c,
# or part of the time waited would not be counted.
_MAX_POLL_DELAY = 0.1
# Each conflict that is remembered takes up a record of the ledger until the group is closed.
_MAX_CONFLICTS = 64
# What Gloo puts around its errors: a position in its source, and general advice.
_BOILERPLATE = re.compile(r"^\[\S+:\d+\] |\. This is typically caused.*", re.DOTALL)


def error_summary(error: BaseException) -> str:
    """A backend's error in one short line, fit for a verdict."""
    first_line = _BOILERPLATE.sub("", str(error)).strip().partition("\n")[0]
    return first_line[:300] or type(error).__name__


class CallMetadata(NamedTuple):
    """What a call's record says of its arguments. `_native.StreamCallFields` reads the fields by position."""

    kind: int
    dtype: int = 0
    itemsize: int = 1
    reduce_op: int = 0
    elements: int = 0
    peer: int = NO_PEER
    """The root of a collective, or the other rank of a send or receive."""
    tag: int = 0
    signature: int = 0
    """A hash of whatever else must be equal on all ranks, such as the sizes of an all-gather's blocks."""


@contextlib.contextmanager
def _lock_released(lock: Any) -> Iterator[None]:
    """Releases a reentrant lock for the block, however many times this thread holds it."""
    held = lock._release_save() if lock._is_owned() else None
    try:
        yield
    finally:
        if held:
            lock._acquire_restore(held)


class Call:
    """One call of a `TrackedComm`. It is an `Op`, and `_interface.py` describes those members."""

    # The defaults are on the class, so that a call does not pay for setting them.
    entry: _native.Entry
    """Its record. A call that was issued after the group had failed has none."""
    id = 0
    seq = 0
    waited = 0
    """The nanoseconds for which it has been blocked."""
    alarm_reasons = 0
    """How many reasons to wake the watchdog it had when it was last polled."""
    mismatch = False
    has_future = False
    is_submitted = True
    """False until whatever moves the call is sure to have it."""
    error = ""
    """What the backend has reported, or how the ranks disagree."""
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    gathered = bytearray()
    """The result of a sparse all-reduce."""

    def __init__(self, comm: TrackedComm, metadata: CallMetadata, timeout: int, kept: Any) -> None:
        self.comm = comm
        self.metadata = metadata
        self.timeout = timeout  # In nanoseconds.
        self.kept = kept
        self.kind = metadata.kind
        self.peer = metadata.peer
        self.is_message = metadata.kind in (SEND, RECV)
        self.state = FAILED  # Until the communicator has accepted it.
        # A one-shot flag: locked while the call is pending. An exception can reach a waiting thread at any
        # point, and could leave an Event's inner lock held, so that the call could never be finished.
        self.running = threading.Lock()

    def wait(self, duration: int = -1, counted: bool = True, /) -> int:
        if self.state != PENDING:
            return self.state
        timed = duration >= 0
        waiters = 1 if counted else 0
        try:
            self.entry.add_waiter(timed, waiters)
            self.block(time.monotonic() + duration / 1e9 if timed else float("inf"))
            self.entry.add_waiter(timed, -waiters)
        except BaseException:  # The caller is about to forget the call, so nothing may go on writing.
            self.give_up()
            raise
        return self.state

    def give_up(self) -> None:
        """Makes it safe for the exception that is being handled to reach the caller.

        That usually means stopping the communicator. But the verdict of another group, raised in this thread
        from outside, is no reason to fail this group, so then the call is first allowed to end.
        """
        is_verdict = False
        try:  # From here on, even a second exception cannot skip the stop.
            is_verdict = hasattr(sys.exc_info()[1], "verdict")
            if is_verdict and self.is_submitted:
                self.block(float("inf"))
        finally:
            if self.state == PENDING or not is_verdict:
                self.comm.stop()

    def block(self, until: float) -> None:
        """Sleeps until the call has ended or `time.monotonic` reaches `until`, and polls meanwhile."""
        if self.comm.lock._is_owned():  # type: ignore[attr-defined]
            # This is a signal handler, and the code that it interrupted holds the lock. No other thread
            # could finish the call without it.
            with _lock_released(self.comm.lock):
                return self.block(until)
        interval, max_interval = self.comm.poll_intervals
        while self.state == PENDING:
            left = until - time.monotonic()
            if left <= 0:
                break
            if self.running.acquire(timeout=min(left, interval)):
                self.running.release()  # For the next thread that waits.
            else:
                self.comm.poll()
                interval = min(1.25 * interval, max_interval)
        return None

    def poll(self) -> int:
        if self.state == PENDING:
            self.entry.flag(layout.POLLED)
        return self.state

    def notify(self) -> bool:
        with self.comm.lock:  # Or the call could end between the check and the flag, and nobody be told.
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
    """A `Comm` that numbers and records calls, notices blocked ones, and fails them when it is stopped.

    A subclass hands the calls to its backend, and calls `finish` when each is done. `lock` is the job lock.
    It guards the counters, the pending calls and every change of a call's state.
    """

    poll_intervals = _POLL_INTERVAL, _POLL_INTERVAL
    """The first and the longest interval at which a waiting thread calls `poll`."""

    def __init__(self, context: CommContext) -> None:
        self.rank = context.rank
        self.size = context.size
        self.lock = context.lock
        self.verdict: bytes | None = None
        self.departed = 0
        self.issued = 0
        self.completed = 0
        self.alarmed = False
        self.stopped = False
        self.out_of_memory = False
        self._context: CommContext | None = context  # None once closed: its descriptors may be gone.
        self._issued_messages = 0
        self._pending: dict[Call, None] = {}  # A set that keeps the order of issue.
        self._last_collective: _native.Entry | None = None
        self._conflicts: dict[object, _native.Entry] = {}
        self._next_poll_at = 0.0

    def _register(self, call: Call, site: int, waiters: int, tag: int) -> bool:
        """Numbers and records a call, and makes it pending. Returns False if the group has failed.

        The caller holds the lock.
        """
        context = self._context
        if self.stopped or self.verdict or context is None:
            return False
        if call.is_message:
            call.seq = self._issued_messages + 1
            self._issued_messages = call.seq
        else:
            call.seq = self.issued + 1
            self.issued = call.seq
        kind, dtype, itemsize, reduce_op, elements, peer, _, signature = call.metadata
        call.entry = _native.Entry(
            context.ledger, context.group, call.seq, kind, site, call.timeout, waiters,
            dtype, itemsize, reduce_op, elements, peer, tag, signature,
        )  # fmt: skip
        call.id = call.entry.id
        call.running.acquire()
        self._pending[call] = None
        call.state = PENDING  # Last: whoever sees this relies on the entry, and `finish` on the held lock.
        return True

    def finish(self, call: Call, state: int = DONE) -> None:
        """Ends a call, and wakes whoever waits for it. A call that has ended already stays as it is."""
        with self.lock:
            if call.state != PENDING or self._context is None:
                return
            if not call.is_message:
                if state == DONE:
                    self.completed = call.seq
                self._hold_as_last(call.entry)  # Before the entry is finished, which gives its record up.
            call.entry.finish(state == DONE)
            call.state = state
            call.kept = None  # After the state, since freeing a tensor can run any code.
            self._pending.pop(call, None)
            if not self._pending:
                self.alarmed = False
            call.running.release()
            if call.has_future:
                os.eventfd_write(self._context.completion_fd, 1)

    def _hold_as_last(self, entry: _native.Entry) -> None:
        """Keeps the newest collective's record in the ledger, where it shows how far this rank has come."""
        if entry.hold():
            if self._last_collective:
                self._last_collective.release()
            self._last_collective = entry

    def note_backend_error(self, call: Call, error: str) -> None:
        """Notes that the backend has failed the call. It stays pending until it has a verdict."""
        call.error = call.error or error
        self._poll_now()

    def refuse(self, call: Call, flags: int = 0, description: str = "") -> None:
        """Notes that the ranks' calls disagree. Nothing has been written, and the call awaits its verdict."""
        call.entry.flag(layout.MISMATCH | flags)
        call.mismatch = True
        call.error = description
        self._poll_now()

    def note_conflict(self, call: Call, conflict: object, flag: int) -> bool:
        """Notes a call that goes ahead although the ranks' lines or dtypes differ, for the monitor to warn.

        Only the first call with each `conflict` gets the flag, and its record stays in the ledger. Returns
        whether this is that call.
        """
        with self.lock:
            if conflict in self._conflicts or len(self._conflicts) == _MAX_CONFLICTS or self.stopped:
                return False
            call.entry.flag(flag)
            call.entry.hold()
            self._conflicts[conflict] = call.entry
            self._wake_watchdog()
            return True

    def _wake_watchdog(self) -> None:
        if self._context:
            os.eventfd_write(self._context.alarm_fd, 1)

    def _poll_now(self) -> None:
        """Polls even if the last pass was a moment ago."""
        self._next_poll_at = 0.0
        self.poll()

    def poll(self) -> None:
        """Records which calls are blocked, and wakes the watchdog when one first needs a verdict."""
        if not self._pending or time.monotonic() < self._next_poll_at:
            return
        with self.lock:
            began = time.thread_time()
            need_verdicts = [self._record_blocked(call) for call in self._blocked_calls()]
            self.alarmed = any(need_verdicts)
            # Polling gets about a twentieth of the time, so that thousands of pending calls do not keep
            # the GIL from the threads that move them.
            cost = time.thread_time() - began
            self._next_poll_at = time.monotonic() + min(_POLL_INTERVAL / 2 + 20 * cost, _MAX_POLL_DELAY)

    def _blocked_calls(self) -> list[Call]:
        """The pending sends and receives, and the oldest collective. Later ones have had no turn yet."""
        calls = self.pending()
        oldest = next((call for call in calls if not call.is_message), None)
        return [call for call in calls if call.is_message or call is oldest]

    def _record_blocked(self, call: Call) -> bool:
        """Records that the call is blocked. Returns whether it needs a verdict."""
        call.waited, is_awaited = call.entry.blocked()
        needs_verdict = call.mismatch or call.waited >= call.timeout or (is_awaited and bool(call.error))
        reasons = 1 if needs_verdict else 0
        if is_awaited and self._lost_peer(call):
            # This proves nothing: the rank may have done its part before it left, with its bytes still on
            # their way. So the monitor is asked to look, but `alarmed` is not set.
            reasons += 1
        is_news = reasons > call.alarm_reasons
        call.alarm_reasons = reasons
        if is_news:
            self.alarmed = self.alarmed or needs_verdict  # First: the watchdog reads it when it wakes.
            self._wake_watchdog()
        return needs_verdict

    def _lost_peer(self, call: Call) -> bool:
        """Whether a rank that the call depends on has departed."""
        if not call.is_message:
            return self.departed != 0
        if call.peer != NO_PEER:
            return bool(self.departed >> call.peer & 1)
        return self.departed.bit_count() >= max(1, self.size - 1)  # A receive from any rank needs just one.

    def pending(self) -> list[Call]:
        return list(self._pending)

    def depart(self, rank: int, /) -> None:
        with self.lock:
            self.departed |= 1 << rank
            for call in self.pending():
                call.alarm_reasons = 0  # This is news even to a call that has woken the watchdog before.
            self._poll_now()

    def latch(self, verdict: bytes, /) -> None:
        self.verdict = self.verdict or verdict

    def stop(self) -> None:
        """Fails every pending and later call of this rank."""
        with self.lock:
            if self._context is None:
                return
            self.stopped = True
            self._abort()  # First: a caller may reuse its tensors as soon as its call has failed.
            for call in self.pending():
                self.finish(call, FAILED)
            self._wake_watchdog()

    def close(self) -> None:
        with self.lock:
            self.stop()
            for entry in filter(None, [self._last_collective, *self._conflicts.values()]):
                entry.release()
            self._context = None
            self._last_collective = None
            self._conflicts = {}

    def close_after_fork(self) -> None:
        """Fails a forked child's copies of the calls, without touching the parent's ledger or backend."""
        self._context = None
        self.stopped = True
        self.lock = threading.RLock()  # A thread that the child does not have may hold the old one.
        for call in self._pending:
            call.state = FAILED

    # For subclasses to override.

    def flush(self, timeout: float) -> None:
        """Lets the peers get what finished calls have sent. Called before `close`, without the lock."""

    def _abort(self) -> None:
        """Ends the backend's work, in bounded time. Called with the lock held, possibly more than once."""

    def release(self, deadline: float) -> None:
        """Waits for the backend to let go. It is called after `close`, without the job lock."""


class FailedComm(TrackedComm):
    """Fails every call. It serves a group that the other ranks formed and failed before this one joined."""

    def issue(self, *_: object) -> Call:
        return Call(self, CallMetadata(layout.CREATE), 0, None)
