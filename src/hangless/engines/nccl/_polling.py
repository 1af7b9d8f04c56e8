"""Calls that a backend only enqueues, as NCCL does. CUDA events tell when each starts and ends.

Nothing here synchronises the device or adds a collective. Each collective's record carries a digest of
all so far, which is how monitors can compare calls that have finished.
"""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from hangless import _native
from hangless.compat import _cuda, _nccl
from hangless.engines._interface import CommContext
from hangless.engines._tracked import Call, CallMetadata, TrackedComm, error_summary
from hangless.engines.nccl._communicator import Communicator
from hangless.record import _layout as layout
from hangless.record._layout import DONE, NO_PEER, PENDING

Sizes: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]

_MAX_SPARE_EVENTS = 1024
# Of each of these, the records of the last two multiples are kept. Ranks that are less far apart
# than a stride then have a digest of the same operation.
_CHECKPOINT_STRIDES = (4, 16, 64, 256, 1024, 4096)


class CudaCallInfo(NamedTuple):
    facts: CallMetadata
    agreed: int
    """Stands for what must be equal on all ranks."""
    sizes: Callable[[], Sizes] | None = None


class StreamCall(Call):
    stream: Any
    start: Any = None
    end: Any = None
    work: Any = None
    """The backend's, if it runs the call on a stream of its own."""
    blocker: StreamCall | None = None
    """The last call that its stream was ordered after."""
    has_started = is_ordered = is_internal = False
    owns_events = True
    """No other call shares its events."""
    blocked_by = digest_before = 0

    def __init__(self, comm: TrackedComm, described: CudaCallInfo, site: int, timeout: int) -> None:
        Call.__init__(self, comm, described.facts, timeout, None)
        self.described, self.site = described, site

    def sizes(self) -> Sizes:
        return self.described.sizes() if self.described.sizes else ((), ())


class PolledComm(TrackedComm):
    """Follows the calls that a subclass launches."""

    poll_intervals = 20e-6, 1e-3

    def __init__(
        self, context: CommContext, communicator: Communicator, last_on_stream: dict[int, StreamCall]
    ) -> None:
        """`holders` is shared by the rank's groups: the last call that each stream was ordered after."""
        super().__init__(context)
        self.communicator, self._last_on_stream = communicator, last_on_stream
        self.interrupted: list[StreamCall] = []
        """Those that `stop` failed. They run on until the backend is aborted."""
        self._launches_since_poll = 0
        self._spare_events: list[Any] = []
        self._checkpoints = [deque[_native.Entry](maxlen=2) for _ in _CHECKPOINT_STRIDES]
        self._captures = _cuda.captures()

    def pending_on_streams(self) -> list[StreamCall]:
        return self.pending()  # type: ignore[return-value]

    def poll(self) -> None:
        self.poll_events()
        super().poll()

    def _stuck_calls(self) -> list[Call]:
        """One that is only queued behind a kernel is not yet waiting for anybody."""
        if self._captures.under_way:
            return []
        return [call for call in super()._stuck_calls() if isinstance(call, StreamCall) and call.has_started]

    def poll_events(self) -> None:
        if not self._pending:
            return
        with self.lock, self._captures.lock:
            if self._captures.under_way or self.stopped:
                return
            self._launches_since_poll = 0
            calls = self.pending_on_streams()
            collectives = [call for call in calls if not call.is_message]
            try:
                done = _count_done(collectives, self._is_done)
                for call in collectives[:done]:
                    self.finish(call)
                for call in collectives[done : done + 1] + [call for call in calls if call.is_message]:
                    if call.is_message and self._is_done(call):
                        self.finish(call)
                    else:
                        self._update_record(call)
            except RuntimeError as error:  # After a fault in any kernel, every query fails.
                for call in calls:
                    call.error = call.error or error_summary(error)
                    self._start(call)

    def _is_done(self, call: StreamCall) -> bool:
        if call.error or call.mismatch:
            return False
        if call.work is None:
            return bool(call.end and call.end.query())
        if not call.work.is_completed():
            return False
        call.error = "NCCL gave the call up" if _nccl.has_failed(call.work) else ""
        return not call.error

    def _update_record(self, call: StreamCall) -> None:
        if not call.is_message:
            call.entry.insist()
        if call.has_started or call.error or call.mismatch or (call.start and call.start.query()):
            self._start(call)
            if not call.error and self.communicator.nccl and (call.end or call.work):
                call.error = _nccl.error_of(self.communicator.nccl)
            return
        id = _running_before(call)
        if id != call.blocked_by:
            call.blocked_by = id
            call.entry.match(NO_PEER, id)

    @staticmethod
    def _start(call: StreamCall) -> None:
        call.has_started = True
        call.entry.flag(layout.STARTED)

    def finish(self, call: Call, state: int = DONE) -> None:
        with self.lock:
            if isinstance(call, StreamCall) and call.state == PENDING:
                if state == DONE:
                    if call.seq % _CHECKPOINT_STRIDES[0] == 0 and not call.is_message:
                        self._keep_as_checkpoint(call)
                    if call.owns_events and len(self._spare_events) < _MAX_SPARE_EVENTS:
                        self._spare_events += (call.start, call.end) if call.end else (call.start,)
                call.start = call.end = call.work = call.blocker = None
            TrackedComm.finish(self, call, state)

    def _keep_as_checkpoint(self, call: Call) -> None:
        for stride, entries in zip(_CHECKPOINT_STRIDES, self._checkpoints, strict=True):
            if call.seq % stride:
                break
            if call.entry.hold():
                if len(entries) == entries.maxlen:
                    entries[0].release()
                entries.append(call.entry)

    def _abort(self) -> None:
        """The group aborts the backend, once it has told the threads that could read what that leaves."""
        self.interrupted += self.pending_on_streams()

    def close(self) -> None:
        with self.lock:
            super().close()
            for entries in self._checkpoints:
                while entries:
                    entries.pop().release()
            self._spare_events.clear()
            for stream, call in list(self._last_on_stream.items()):
                if call.comm is self:
                    del self._last_on_stream[stream]

    def close_after_fork(self) -> None:
        super().close_after_fork()
        self.communicator.close_after_fork()


def _running_before(call: StreamCall) -> int:
    """The id of the running call that holds this one up, or 0 if that is some other kernel."""
    blocker: Any = call.blocker
    while blocker and blocker.state == PENDING and not blocker.has_started:
        oldest = (
            blocker if blocker.is_message else next(c for c in blocker.comm.pending() if not c.is_message)
        )
        blocker = blocker.blocker if oldest is blocker else oldest
    return blocker.id if blocker and blocker.state == PENDING else 0


def _count_done(calls: list[StreamCall], is_done: Callable[[StreamCall], bool]) -> int:
    """A communicator's collectives end in order, so a few queries are enough for any number."""
    calls = list(itertools.takewhile(lambda call: not call.error, calls))
    if not calls or is_done(calls[-1]):
        return len(calls)
    return bisect.bisect_left(calls, True, hi=len(calls) - 1, key=lambda call: not is_done(call))
