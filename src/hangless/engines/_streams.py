"""Calls that a backend only enqueues, as NCCL does. CUDA events tell when each starts and ends.

Nothing here synchronises the device or adds a collective. Each collective's record carries a digest of
all so far, which is how monitors can compare calls that have finished.
"""

from __future__ import annotations

import bisect
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.distributed import DistError

from hangless import _native
from hangless.compat import _cuda
from hangless.engines._interface import Place
from hangless.engines._nccl import Communicator
from hangless.engines._wire import plainly
from hangless.engines._wrapping import Call, Facts, WrappingComm
from hangless.record import _layout as layout
from hangless.record._layout import NO_PEER, ON_STREAM, PENDING

_LOOK_EVERY = 0.02
# A thread that issues calls faster than the watchdog looks at them looks itself.
_MOST_UNSEEN = 256
_SPARE_EVENTS = 1024
# Of each of these, the records of the last two multiples are kept. Ranks that are less far apart
# than a stride then have a digest of the same operation.
_STRIDES = (4, 16, 64, 256, 1024, 4096)
_MASK = 2**63 - 1
_BROKEN = re.compile(r"nccl.*(failed|error|abort)|CUDA error", re.IGNORECASE | re.DOTALL)


class Request(NamedTuple):
    facts: Facts
    agreed: int
    """Stands for what must be equal on all ranks."""
    site: int
    timeout: int
    sizes: Callable[[], tuple[tuple[int, ...], tuple[int, ...]]] | None = None


class StreamCall(Call):
    stream: Any
    start: Any = None
    end: Any = None
    work: Any = None
    """The backend's, if it runs the call on a stream of its own."""
    blocker: StreamCall | None = None
    """The last call that its stream was ordered after."""
    has_started = is_ordered = is_internal = False
    is_alone = True
    """No other call shares its events."""
    blocked_by = digest_before = 0

    def __init__(self, comm: WrappingComm, request: Request) -> None:
        super().__init__(comm, request.facts, request.timeout, None)
        self.request = request

    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.request.sizes() if self.request.sizes else ((), ())


class _Launching:
    __slots__ = ("_calls", "_comm")

    def __init__(self, comm: StreamComm, calls: list[StreamCall]) -> None:
        self._comm, self._calls = comm, calls

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return error is not None and self._comm.on_launch_error(self._calls, error)


class StreamComm(WrappingComm):
    naps = 20e-6, 1e-3

    def __init__(self, place: Place, communicator: Communicator, holders: dict[int, StreamCall]) -> None:
        """`holders` is shared by the rank's groups: the last call that each stream was ordered after."""
        super().__init__(place)
        self.communicator, self._holders = communicator, holders
        self.threads: set[int] = set()
        self.interrupted: list[StreamCall] = []
        """Those that `stop` failed. They run on until the backend is aborted."""
        self._digest = self._unseen = 0
        self._familiar: set[object] = set()
        self._spare_events: list[Any] = []
        self._checkpoints = [deque[_native.Entry](maxlen=2) for _ in _STRIDES]
        self._captures = _cuda.captures()

    def launch(
        self,
        requests: Sequence[Request],
        device: int,
        ordered: bool,
        run: Callable[[Any], Any],
        agrees: Callable[[StreamCall], bool] | None = None,
    ) -> tuple[list[StreamCall], Any]:
        """Records the calls, and has `run` hand them to the backend. Returns them with what that gives.

        With `ordered`, the current stream waits for them. If the launch broke, they have their verdict.
        """
        calls = [StreamCall(self, request) for request in requests]
        last, work = calls[-1], None
        with _Launching(self, calls):
            if not self._enter_all(calls, device, ordered):
                return calls, None
            if agrees and (odd := next((c for c in calls if not c.is_message and not agrees(c)), None)):
                self.refuse(odd)
                odd.wait()
                return calls, None
            manner = tuple([(call.kind, call.peer) for call in calls])
            if manner in self._familiar:
                work = run(self.communicator.get().group)
            else:  # NCCL connects ranks at the first call that needs it, and waits for them on the host.
                work = self._aside(calls, lambda: run(self.communicator.get().group))
                self._familiar.add(manner)
            self._follow(calls, work)
        if self._unseen > _MOST_UNSEEN and last.state == PENDING:
            self.poll()
        return calls, work

    def run_on_host(self, request: Request, device: int, run: Callable[[], Any]) -> tuple[StreamCall, Any]:
        call, result = StreamCall(self, request), None
        with _Launching(self, [call]):
            if self._enter_all([call], device, False):
                result = self._aside([call], run)
                self.finish(call)
        return call, result

    def _enter_all(self, calls: list[StreamCall], device: int, ordered: bool) -> bool:
        stream = _cuda.current_stream(device)
        if device != self.communicator.device:
            self.communicator.device, self._spare_events = device, []
        self.threads.add(threading.get_ident())
        start = self._record(stream)
        with self.lock:
            for call in calls:
                call.stream, call.start, call.blocker = stream, start, self._holders.get(stream.cuda_stream)
                call.is_ordered, call.is_internal = ordered, not ordered
                call.is_alone, call.digest_before = len(calls) == 1, self._digest
                if not call.is_message:
                    self._digest = hash((self._digest, call.request.agreed)) & _MASK
                tag = 0 if call.is_message else self._digest
                if not self._enter(call, call.request.site, 0, tag, ON_STREAM, ordered):
                    return False
        return True

    def _follow(self, calls: list[StreamCall], work: Any) -> None:
        last, end = calls[-1], None
        if last.is_ordered or work is None:
            if work is not None:
                work.wait()
            end, work = self._record(last.stream), None
            self._holders[last.stream.cuda_stream] = last
        for call in calls:
            call.end, call.work = end, work
        self._unseen += len(calls)

    def _aside(self, calls: Sequence[StreamCall], run: Callable[[], Any]) -> Any:
        """Runs it on another thread, which can be left behind."""
        stream = calls[-1].stream

        def run_there() -> Any:
            with _cuda.on_stream(stream):
                return run()

        task = self.communicator.aside(run_there)
        for call in calls:
            call.entry.add_waiter(False, 1)
        while not task.is_over.wait(_LOOK_EVERY):
            if self.stopped:
                raise DistError("the group was stopped")
            self.tend()
        for call in calls:
            call.entry.add_waiter(False, -1)
        if task.error:
            raise task.error
        return task.result

    def on_launch_error(self, calls: list[StreamCall], error: BaseException) -> bool:
        """Returns whether the calls now have a verdict, which is to be raised instead."""
        if not isinstance(error, Exception) or hasattr(error, "verdict"):
            self.stop()  # It came from outside, and at any point: the call may have its place and never run.
            return False
        if not (self.stopped or isinstance(error, DistError) or _is_broken(error)) or not calls[-1].id:
            self._withdraw(calls)
            return False
        self.broke(calls[-1], plainly(error))
        calls[-1].wait()
        return True

    def _withdraw(self, calls: list[StreamCall]) -> None:
        """The backend refused the arguments and sent nothing, so the calls give up their places."""
        with self.lock:
            for call in reversed(calls):
                if call.state == PENDING:
                    if not call.is_message:
                        self.issued, self._digest = call.seq - 1, call.digest_before
                    call.entry.finish(None)
                    self.finish(call, layout.FAILED)

    def order_after(self, call: StreamCall) -> None:
        """The current stream now waits for the call."""
        if call.state == PENDING and self.communicator.device is not None:
            self._holders[_cuda.current_stream(self.communicator.device).cuda_stream] = call
            if not call.is_ordered:
                call.is_ordered = True
                call.entry.add_waiter(True, 1)

    def _record(self, stream: Any) -> Any:
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = _cuda.new_event()
        event.record(stream)
        return event

    def tend(self) -> None:
        self.poll()
        super().tend()

    def _stuck_calls(self) -> list[Call]:
        """One that is only queued behind a kernel is not yet waiting for anybody."""
        if self._captures.under_way:
            return []
        return [call for call in super()._stuck_calls() if isinstance(call, StreamCall) and call.has_started]

    def poll(self) -> None:
        if not self._pending:
            return
        with self.lock, self._captures.lock:
            if self._captures.under_way or self.stopped:
                return
            self._unseen = 0
            calls = [call for call in self._pending if isinstance(call, StreamCall)]
            collectives = [call for call in calls if not call.is_message]
            try:
                done = _count_done(collectives, self._is_done)
                for call in collectives[:done]:
                    self.finish(call)
                for call in collectives[done : done + 1] + [call for call in calls if call.is_message]:
                    if call.is_message and self._is_done(call):
                        self.finish(call)
                    else:
                        self._look_at(call)
            except RuntimeError as error:  # After a fault in any kernel, every query fails.
                for call in calls:
                    call.error = call.error or plainly(error)
                    self._start(call)

    def _is_done(self, call: StreamCall) -> bool:
        if call.error or call.mismatch:
            return False
        if call.work is None:
            return bool(call.end and call.end.query())
        if not call.work.is_completed():
            return False
        call.error = "NCCL gave the call up" if _cuda.has_failed(call.work) else ""
        return not call.error

    def _look_at(self, call: StreamCall) -> None:
        if not call.is_message:
            call.entry.insist()
        if call.has_started or call.error or call.mismatch or (call.start and call.start.query()):
            self._start(call)
            if not call.error and self.communicator.nccl and (call.end or call.work):
                call.error = _cuda.error_of(self.communicator.nccl)
            return
        blocker = call.blocker
        while blocker and blocker.state == PENDING and not blocker.has_started:
            blocker = blocker.blocker
        id = blocker.id if blocker and blocker.state == PENDING else 0
        if id != call.blocked_by:
            call.blocked_by = id
            call.entry.match(NO_PEER, id)

    @staticmethod
    def _start(call: StreamCall) -> None:
        call.has_started = True
        call.entry.flag(layout.STARTED)

    def finish(self, call: Call, state: int = layout.DONE) -> None:
        with self.lock:
            if isinstance(call, StreamCall) and call.state == PENDING:
                if state == layout.DONE and call.seq % _STRIDES[0] == 0 and not call.is_message:
                    self._keep_as_checkpoint(call)
                if state == layout.DONE and call.is_alone and len(self._spare_events) < _SPARE_EVENTS:
                    self._spare_events += filter(None, (call.start, call.end))
                call.start = call.end = call.work = call.blocker = None
            super().finish(call, state)

    def _keep_as_checkpoint(self, call: Call) -> None:
        for stride, entries in zip(_STRIDES, self._checkpoints, strict=True):
            if call.seq % stride:
                break
            if call.entry.hold():
                if len(entries) == entries.maxlen:
                    entries[0].release()
                entries.append(call.entry)

    def _abort(self) -> None:
        """The group aborts the backend, once it has told the threads that could read what that leaves."""
        self.interrupted += [call for call in self._pending if isinstance(call, StreamCall)]

    def close(self) -> None:
        with self.lock:
            super().close()
            for entries in self._checkpoints:
                while entries:
                    entries.pop().release()
            self._spare_events.clear()
            for stream in [stream for stream, call in self._holders.items() if call.comm is self]:
                del self._holders[stream]

    def close_after_fork(self) -> None:
        super().close_after_fork()
        self.communicator.close_after_fork()


def _is_broken(error: Exception) -> bool:
    return type(error) is RuntimeError and bool(_BROKEN.search(str(error)))


def _count_done(calls: list[StreamCall], is_done: Callable[[StreamCall], bool]) -> int:
    """A communicator's collectives end in order, so a few queries are enough for any number."""
    if not calls or is_done(calls[-1]):
        return len(calls)
    return bisect.bisect_left(calls, True, hi=len(calls) - 1, key=lambda call: not is_done(call))
