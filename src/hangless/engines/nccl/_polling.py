"""Finds out when calls that NCCL has only enqueued start and end, by polling their CUDA events.

Nothing here synchronises the device or adds a collective, so ranks do not compare their calls as they do on
CPUs. Instead, each collective's record carries a digest of all collectives so far. That lets the monitors
find a mismatch even among calls that have finished.
"""

from __future__ import annotations

import bisect
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from hangless import _native
from hangless.compat import _graphs, _nccl
from hangless.engines._interface import CommContext
from hangless.engines._tracked import Call, TrackedComm, error_summary
from hangless.engines.nccl._call import StreamCall
from hangless.engines.nccl._communicator import Communicator
from hangless.engines.nccl._dtypes import DtypeHistory
from hangless.record import _layout as layout
from hangless.record._agreement import CHECKPOINT_STRIDES, COPIES
from hangless.record._layout import DONE, NO_PEER, PENDING

# A thread that launches faster than the watchdog polls does the polling itself, so that finished calls give
# their records and events back.
_MAX_LAUNCHES_BETWEEN_POLLS = 256


class PolledComm(_native.StreamSteps, TrackedComm):
    """Follows the calls that its subclass `StreamComm` launches, and keeps their records up to date."""

    communicator: Communicator
    # Only a poll can find that a call is done, so the interval is what a wait adds to the call's time.
    poll_intervals = 20e-6, 1e-3

    def __init__(
        self, context: CommContext, communicator: Communicator, last_on_stream: dict[int, StreamCall]
    ) -> None:
        """`last_on_stream` has the last call that each stream waits for. All groups of a rank share it."""
        TrackedComm.__init__(self, context)
        self.communicator = communicator
        self._last_on_stream = last_on_stream
        self.interrupted: list[StreamCall] = []
        """The calls that `stop` has failed. They run on until the backend is aborted."""
        self.is_gpu_fault: Callable[[BaseException], bool] = lambda error: False
        """Is told each error that CUDA or NCCL raises. True if it has reported this rank's GPU as faulty."""
        self._poll_at_count = _MAX_LAUNCHES_BETWEEN_POLLS  # Of pending calls.
        self._spare_events = []
        self._checkpoints = [deque[_native.Entry](maxlen=2) for _ in CHECKPOINT_STRIDES]
        self._dtypes = DtypeHistory()
        self._captures = _graphs.captures()

    def pending_on_streams(self) -> list[StreamCall]:
        """The same as `pending`, with the calls' real type."""
        return self.pending()  # type: ignore[return-value]

    def poll(self) -> None:
        self.poll_events()
        super().poll()

    def _blocked_calls(self) -> list[Call]:
        """Only calls that have started. One that is queued behind a kernel is not waiting for a peer yet."""
        if self._captures.under_way:
            return []  # No event can be queried now, so the calls may well be done.
        calls = super()._blocked_calls()
        return [call for call in calls if isinstance(call, StreamCall) and call.started_at]

    def _record_blocked(self, call: Call) -> bool:
        # Only the backend's delayed future may tell that such a message is done. Until that is due, the time
        # must not count, or two ranks' finished sends could pass for a deadlock.
        assert isinstance(call, StreamCall)
        is_seen_late = call.is_message and call.outcome and not call.handle()
        if is_seen_late and time.monotonic() < call.started_at + _nccl.outcome_delay():
            call.entry.moved()
        return super()._record_blocked(call)

    def poll_events(self) -> None:
        """Finishes the calls that are done, and records which of the others have started."""
        if not self._pending:
            return
        # The second lock keeps a graph capture from beginning meanwhile. A query would break it.
        with self.lock, self._captures.lock:
            if self._captures.under_way or self.stopped:
                return
            calls = self.pending_on_streams()
            try:
                with _graphs.safe_to_query(self.communicator.device or 0):
                    self._poll_calls(calls)
            except RuntimeError as error:  # After a fault in any kernel, every query fails.
                if self.is_gpu_fault(error):
                    return
                for call in calls:
                    call.error = call.error or error_summary(error)
                    self._mark_started(call)
            finally:
                self._poll_at_count = len(self._pending) + _MAX_LAUNCHES_BETWEEN_POLLS

    def _poll_calls(self, calls: list[StreamCall]) -> None:
        collectives = [call for call in calls if not call.is_message]
        done = _count_done(collectives, self._is_done)
        if done:
            self._finish_collectives(collectives[:done])
        # Only the oldest unfinished collective can be running, but any send or receive can.
        for call in collectives[done : done + 1] + [call for call in calls if call.is_message]:
            if call.is_message and self._is_done(call):
                self.finish(call)
            else:
                self._update_record(call)

    def _is_done(self, call: StreamCall) -> bool:
        """Whether the call has succeeded. If the backend has given it up, this sets its error."""
        if call.error or call.mismatch:
            return False
        if work := call.handle():
            if not work.is_completed():
                return False
            outcome = work.get_future_result()
        elif call.end and call.end.query():
            return True
        else:
            # Other work may hold up the stream that has the event, so the backend's future is asked too.
            outcome = call.outcome
            if outcome is None or not outcome.done():  # A call that is still being launched has none.
                return False
        if _nccl.has_failed(outcome):
            call.start.query()  # It raises an error of the GPU, which the rewritten backend's handle hides.
            call.error = "NCCL gave the call up"
        return not call.error

    def _update_record(self, call: StreamCall) -> None:
        """Records that an unfinished call has started, or else which call it is queued behind."""
        if not call.is_message:
            call.entry.insist()  # The diagnosis needs the oldest one's record, however full the ledger is.
        # A call with an error or a mismatch counts as started, since only such a call wakes the watchdog.
        counts_as_started = call.started_at or call.error or call.mismatch
        if counts_as_started or (not call.next_ahead() and call.start and call.start.query()):
            self._mark_started(call)
            is_launched = call.end or call.work
            if not call.error and self.communicator.nccl and is_launched:
                call.error = _nccl.error_of(self.communicator.nccl)
            return
        blocker_id = _running_blocker_id(call)
        if blocker_id != call.blocked_by:
            call.blocked_by = blocker_id
            call.entry.match(NO_PEER, blocker_id)  # A queued call's record has this as its `offered`.

    @staticmethod
    def _mark_started(call: StreamCall) -> None:
        call.started_at = call.started_at or time.monotonic()
        call.entry.flag(layout.STARTED)

    def finish(self, call: Call, state: int = DONE) -> None:
        assert isinstance(call, StreamCall)
        with self.lock:
            if call.state != PENDING or self._context is None:
                return
            if state == DONE and not call.is_message:
                self._finish_collectives([call])
                return
            if not call.is_message:
                self._hold_as_last(call.entry)  # Before the entry is finished, which gives its record up.
            call.entry.finish(state == DONE)
            self._retire((call,), state == DONE)
            self.alarmed = self.alarmed and bool(self._pending)

    def _finish_collectives(self, calls: list[StreamCall]) -> None:
        """Finishes the oldest pending collectives, which are done. The caller holds the lock."""
        self.completed = calls[-1].seq
        self._hold_as_last(calls[-1].entry)
        # Further back, a checkpoint of the shortest stride alone would be replaced within this loop.
        shortest, next_shortest = CHECKPOINT_STRIDES[:2]
        recent = self.completed - 2 * shortest
        dtypes = self._dtypes
        for call in calls:
            seq = call.seq
            is_replay = call.earlier is not None
            if is_replay or call.kind in COPIES:
                dtypes.add(call)
            if is_replay or seq > recent or not seq % next_shortest:
                self._keep_as_checkpoint(call)
            call.entry.finish_with(dtypes.digest)
        self._retire(tuple(calls), True)
        self.alarmed = self.alarmed and bool(self._pending)

    def _keep_as_checkpoint(self, call: StreamCall) -> None:
        for stride, entries in zip(CHECKPOINT_STRIDES, self._checkpoints, strict=True):
            if call.seq % stride >= call.count:  # A replay counts if any of its calls would.
                break  # Each stride is a multiple of the one before.
            if call.entry.hold():
                if len(entries) == entries.maxlen:
                    entries[0].release()
                entries.append(call.entry)

    def _abort(self) -> None:
        """Only notes the calls. The group aborts the backend, once it has told the program's threads."""
        self.interrupted += self.pending_on_streams()

    def close(self) -> None:
        with self.lock:
            super().close()
            for entries in self._checkpoints:
                while entries:
                    entries.pop().release()
            self._dtypes.close()
            self._ledger = None
            self._spare_events.clear()
            for stream, call in list(self._last_on_stream.items()):
                if call.comm is self:
                    del self._last_on_stream[stream]

    def close_after_fork(self) -> None:
        super().close_after_fork()
        self.communicator.close_after_fork()


def _running_blocker_id(call: StreamCall) -> int:
    """The id of the running call that holds this one up, or 0 if some other kernel does."""
    blocker: Any = _pending_blocker(call)
    while blocker and not blocker.started_at:
        if blocker.is_message and blocker.comm is call.comm:
            # Each poll works this out for the messages in order, which spares a walk along all of them.
            return int(blocker.blocked_by)
        # A queued collective waits first for its group's oldest one, and that one for its streams.
        oldest = blocker
        if not blocker.is_message:
            oldest = next(other for other in blocker.comm.pending() if not other.is_message)
        blocker = _pending_blocker(blocker) if oldest is blocker else oldest
    return blocker.id if blocker else 0


def _pending_blocker(call: StreamCall) -> StreamCall | None:
    """A pending call that this one is directly behind, on the program's stream or else on the backend's."""
    blocker = call.blocker
    return blocker if blocker and blocker.state == PENDING else call.next_ahead()


def _count_done(calls: list[StreamCall], is_done: Callable[[StreamCall], bool]) -> int:
    """How many of a group's pending collectives are done. They end in order, so this can bisect."""
    calls = list(itertools.takewhile(lambda call: not call.error, calls))
    if not calls or is_done(calls[-1]):
        return len(calls)
    return bisect.bisect_left(calls, True, hi=len(calls) - 1, key=lambda call: not is_done(call))
