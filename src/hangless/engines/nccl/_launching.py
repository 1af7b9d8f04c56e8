"""Launches calls on NCCL, each with a record in the ledger and the means to see it start and end.

1. A start event is recorded on the current stream, and the call gets its record.
2. The call is handed to the backend, on the caller's thread, where its profiler range, dispatch modes and
   memory pool are. If NCCL must first create a communicator, the launcher thread does that.
3. If the current stream waits for the call, an end event is recorded behind it. Otherwise the call runs on
   a stream of the backend's own, and the backend's work handle tells when it ends. That stream runs one
   launch at a time, so the call has started only once the launch before it there has ended.
"""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import Any

from torch.distributed import DistError

from hangless._native import entry_on_stream
from hangless.compat import _cuda, _nccl
from hangless.engines._interface import CommContext
from hangless.engines._tracked import error_summary
from hangless.engines.nccl._call import StreamCall
from hangless.engines.nccl._communicator import Communicator
from hangless.engines.nccl._polling import PolledComm
from hangless.record._layout import FAILED, HAS_FUTURE, NO_PEER, PENDING

# How often a thread that waits for the launcher records that it is blocked, and checks for a stop.
_LAUNCH_POLL_INTERVAL = 0.02
# A digest is stored in the record's tag, which is a signed 64-bit number.
_DIGEST_MASK = 2**63 - 1
# Tells a failure of NCCL or CUDA from a complaint about the arguments, where both are a plain RuntimeError.
_BACKEND_FAILURE = re.compile(r"nccl.*(failed|error|abort)|CUDA error", re.IGNORECASE | re.DOTALL)


class StreamComm(PolledComm):
    """The communicator for a group's CUDA calls."""

    def __init__(
        self, context: CommContext, communicator: Communicator, last_on_stream: dict[int, StreamCall]
    ) -> None:
        super().__init__(context, communicator, last_on_stream)
        self.threads: set[int] = set()
        """The threads that have launched calls, and so might read the garbage that an abort leaves."""
        self._streams: dict[int, Any] = {}  # Of the group's device, by their addresses.
        self._digest = 0  # A hash of all collectives so far. Guarded by the job lock.
        self._launched_keys: set[object] = set()  # See `_connection_key`.
        self._last_launches: dict[tuple[int, int], Sequence[StreamCall]] = {}  # By `_backend_stream`.

    def launch(
        self,
        calls: list[StreamCall],
        device: int,
        ordered: bool,
        run: Callable[[Any], Any],
        agrees: Callable[[StreamCall], bool] | None = None,
        is_batch: bool = False,
    ) -> Any:
        """Records the calls, and has `run` hand them to the backend as one launch.

        With `ordered`, the current stream waits for them. With `agrees`, each collective is first compared
        with the other ranks'. Returns the backend's work handle, or None if the calls are on the current
        stream or have failed.
        """
        try:
            backend_stream = None if ordered else self._backend_stream(calls, device, is_batch)
            if backend_stream:
                _queue_behind(calls, self._last_launches.get(backend_stream, ()))
            stream_address = self._register_all(calls, device, ordered)
            if stream_address is None:
                return None
            if agrees and not self._all_agree(calls, agrees):
                return None
            key = device, is_batch, *map(_connection_key, calls)
            if key in self._launched_keys:
                work = self.communicator.call(run)
            else:
                work = self._launch_first(calls, device, run, is_batch)
                self._launched_keys.add(key)
            return self._follow(calls, work, ordered, stream_address, backend_stream)
        except BaseException as error:
            if self._on_launch_error(calls, error):
                return None
            raise

    def launch_again(self, call: StreamCall, device: int, ordered: bool, name: str, args: Any) -> Any:
        """Like `launch`, for one call of the stock group's method `name`, like one that NCCL has had before.

        It is that function and its helpers, written out for this case. Each Python call shows in the cost.
        """
        communicator = self.communicator
        inside = communicator.inside
        thread = get_ident()
        try:
            if device != communicator.device:
                self._switch_to(device)
            stream_address = _cuda.current_stream_address(device)
            stream = self._streams.get(stream_address) or self._current_stream(device)[1]
            if not ordered:
                peer = call.peer if call.is_message and self._is_between_pair(call) else NO_PEER
                ahead = self._last_launches.get((device, peer))
                if ahead and ahead[-1].is_message:
                    _queue_behind((call,), ahead)
                elif ahead:
                    call.ahead = ahead
            self.threads.add(thread)
            start = self._record_event(stream)
            with self.lock:
                if not self._register_on(call, stream_address, stream, start, ordered):
                    return None
            try:  # As in `Communicator.call`.
                inside[call] = thread
                work = getattr(communicator.group, name)(*args)
            finally:
                inside.pop(call, None)
            if ordered or work is None:
                if work is not None:
                    work.wait()
                    work = None
                call.end = self._record_event(stream)
                self._last_on_stream[stream_address] = call
            else:
                call.work = work
                self._last_launches[device, peer] = (call,)
        except BaseException as error:
            if self._on_launch_error([call], error):
                return None
            raise
        if len(self._pending) > self._poll_at_count:
            self.poll_events()
        return work

    def _follow(
        self,
        calls: list[StreamCall],
        work: Any,
        ordered: bool,
        stream_address: int,
        backend_stream: tuple[int, int] | None,
    ) -> Any:
        """Gives calls that were just launched the means to see their end. Returns the handle, if needed."""
        if ordered or work is None:  # Without a handle, the backend has used the current stream.
            if work is not None:
                work.wait()  # This blocks the stream, and not the thread.
                work = None
            last = calls[-1]
            end = self._record_event(last.stream)
            self._last_on_stream[stream_address] = last
            for call in calls:
                call.end = end
        else:
            for call in calls:
                call.work = work
            if backend_stream:
                # Only now, since launches that overlap on two threads reach the stream in any order.
                self._last_launches[backend_stream] = calls
        if len(self._pending) > self._poll_at_count:
            self.poll_events()
        return work

    def _launch_first(
        self, calls: list[StreamCall], device: int, run: Callable[[Any], Any], is_batch: bool
    ) -> Any:
        """Launches the first call of its sort, for which NCCL may wait on the host to connect the ranks."""
        communicator = self.communicator
        with _counted_as_waiting(calls):
            if is_batch or not self._is_between_pair(calls[0]):
                if device not in communicator.created_on:
                    self._run_on_launcher(calls, lambda: communicator.create_on(device))
            elif not _cuda.is_thread_observed():
                # No revoke reaches a pair's communicator, so nothing could let the caller out again. A send
                # or receive allocates no memory, and so cannot tell on which thread it is made.
                return self._run_on_launcher(calls, lambda: run(communicator.get().group))
            elif communicator.nccl is None:
                self._run_on_launcher(calls, communicator.get)
            return communicator.call(run)

    def launch_graph(self, call: StreamCall, device: int, replay: Callable[[], Any]) -> None:
        """Records the call, and has `replay` put the graph that it stands for on the current stream."""
        try:
            stream_address = self._register_all([call], device, True)
            if stream_address is not None:
                replay()
                self._follow([call], None, True, stream_address, None)
        except BaseException as error:
            if not self._on_launch_error([call], error):
                raise

    def _is_between_pair(self, call: StreamCall) -> bool:
        """Whether the call, if launched alone, uses a communicator and a stream of just its two ranks."""
        return call.is_message and _nccl.has_stream_per_pair(self.communicator.is_connected)

    def _backend_stream(self, calls: list[StreamCall], device: int, is_batch: bool) -> tuple[int, int] | None:
        """A key for the backend's stream on which an asynchronous launch runs. None if that is not known."""
        if is_batch:  # One with collectives may run on the current stream.
            return (device, NO_PEER) if all(call.is_message for call in calls) else None
        return device, calls[0].peer if self._is_between_pair(calls[0]) else NO_PEER

    def run_on_host(self, call: StreamCall, device: int, run: Callable[[], Any]) -> Any:
        """Records and runs a call that ends when `run` returns, such as connecting or splitting."""
        result = None
        try:
            if self._register_all([call], device, False) is not None:
                with _counted_as_waiting([call]):
                    result = self._run_on_launcher([call], run)
                self.finish(call)
        except BaseException as error:
            if not self._on_launch_error([call], error):
                raise
        return result

    def _register_all(self, calls: list[StreamCall], device: int, ordered: bool) -> int | None:
        """Gives the calls records and a start event. Returns their stream's address, or None on failure."""
        if device != self.communicator.device:
            self._switch_to(device)
        stream_address, stream = self._current_stream(device)
        self.threads.add(get_ident())
        start = self._record_event(stream)
        with self.lock:
            for call in calls:
                call.owns_events = len(calls) == 1
                if not self._register_on(call, stream_address, stream, start, ordered):
                    return None
        return stream_address

    def _switch_to(self, device: int) -> None:
        self.communicator.device = device
        self._spare_events = []  # An event belongs to the device on which it was first recorded.
        self._streams = {}

    def _current_stream(self, device: int) -> tuple[int, Any]:
        """The current stream's address and object. The object is kept, since making it takes microseconds."""
        address = _cuda.current_stream_address(device)
        if address not in self._streams:
            self._streams[address] = _cuda.current_stream(device)
        return address, self._streams[address]

    def _register_on(
        self, call: StreamCall, stream_address: int, stream: Any, start: Any, ordered: bool
    ) -> bool:
        """Numbers and records a call, and makes it pending. Returns False if the group has failed.

        The caller holds the lock.
        """
        context = self._context
        if self.stopped or self.verdict or context is None:
            return False
        call.stream = stream
        call.start = start
        call.blocker = self._last_on_stream.get(stream_address)
        call.is_ordered = ordered
        call.is_internal = not ordered
        if call.is_message:
            seq = self._issued_messages = self._issued_messages + 1
            tag = int(call.owns_events)  # A message's tag says whether it can end by itself.
        else:
            seq = self.issued + 1
            tag = call.digest_before = self._digest
            for info in call.earlier:
                seq += 1
                tag = hash((tag, info.agreed)) & _DIGEST_MASK
            tag = self._digest = hash((tag, call.info.agreed)) & _DIGEST_MASK
            self.issued = seq
        call.entry = entry_on_stream(
            context.ledger, context.group, call.metadata, seq, call.site, call.timeout, tag, ordered
        )
        call.seq = seq
        self._pending[call] = None
        call.state = PENDING  # Last: whoever sees this relies on the rest.
        return True

    def _all_agree(self, calls: list[StreamCall], agrees: Callable[[StreamCall], bool]) -> bool:
        """Whether all ranks agree on the collectives. If not, this returns only once there is a verdict."""
        mismatched = next((call for call in calls if not call.is_message and not agrees(call)), None)
        if mismatched:
            self.refuse(mismatched)
            mismatched.wait()
        return mismatched is None

    def _run_on_launcher(self, calls: Sequence[StreamCall], run: Callable[[], Any]) -> Any:
        """Runs a function on the launcher thread, and waits for it only until the group is stopped."""
        task = self.communicator.submit(_cuda.with_thread_state(run, calls[-1].stream))
        while not task.is_over.wait(_LAUNCH_POLL_INTERVAL):
            if self.stopped:
                raise DistError("the group was stopped")
            self.poll()
        # A traceback keeps the task alive, which must not keep the call's tensors.
        result, task.result = task.result, None
        error, task.error = task.error, None
        if error:
            raise error
        return result

    def _on_launch_error(self, calls: list[StreamCall], error: BaseException) -> bool:
        """Deals with an exception in a launch. Returns whether there is now a verdict to raise instead."""
        came_from_outside = not isinstance(error, Exception) or hasattr(error, "verdict")
        if came_from_outside:
            # Ctrl-C or a verdict can arrive at any point, so the call may have a number and yet never run.
            self.stop()
            return False
        if self.is_gpu_fault(error):  # The program gets CUDA's own error, as it would without us.
            self._withdraw(calls)
            return False
        backend_has_failed = self.stopped or isinstance(error, DistError) or _is_backend_failure(error)
        was_registered = calls[-1].id != 0
        if not (backend_has_failed and was_registered):
            self._withdraw(calls)
            return False
        self.note_backend_error(calls[-1], error_summary(error))
        calls[-1].wait()
        return True

    def _withdraw(self, calls: list[StreamCall]) -> None:
        """Takes back the numbers and records of calls that were refused before anything was sent."""
        with self.lock:
            for call in reversed(calls):
                if call.state == PENDING:
                    if not call.is_message:
                        self.issued = call.seq - 1 - len(call.earlier)
                        self._digest = call.digest_before
                    call.entry.finish(None)  # First, or the record would show a call that has failed.
                    self.finish(call, FAILED)

    def order_after(self, calls: list[StreamCall], work: Any) -> None:
        """Records that the current stream now waits for these calls of one launch, whose handle is `work`."""
        last = calls[-1]
        device = self.communicator.device
        if last.state != PENDING or device is None or _cuda.is_capturing():
            return
        stream_address = _cuda.current_stream_address(device)
        stream = self._streams.get(stream_address) or self._current_stream(device)[1]
        self._last_on_stream[stream_address] = last
        if last.work is not None:
            # From now on, stock torch lets the program free the outputs. So the handle must go.
            outcome = work.get_future_result()
            end = self._record_event(stream)
            weak_work = weakref.ref(work)
            for call in calls:
                call.outcome = outcome
                call.end = end
                call.weak_work = weak_work
                call.work = None  # Last, so that a poll always finds a way to see the end.
        # The stream also waits for the launches ahead. Once one is ordered, so are the rest.
        launch: Sequence[StreamCall] = calls
        while launch and launch[-1].state == PENDING and not launch[-1].is_ordered:
            for call in launch:
                call.is_ordered = True
                call.entry.add_stream()
            launch = launch[-1].ahead

    def _record_event(self, stream: Any) -> Any:
        """Records a CUDA event on the stream, reusing that of a finished call if there is one."""
        try:
            event = self._spare_events.pop()  # One atomic step, so that no lock is needed.
        except IndexError:
            event = _cuda.new_event()
        event.record(stream)
        return event

    def close(self) -> None:
        super().close()
        self._last_launches.clear()  # The calls refer to this object.


def _queue_behind(calls: Sequence[StreamCall], ahead: Sequence[StreamCall]) -> None:
    """Notes that a launch follows `ahead` on a stream of the backend's."""
    if not ahead or ahead[-1].state != PENDING:
        return
    for call in calls:
        call.ahead = ahead
    # Receives may be posted, or sends queued, long before anyone needs them. But a message that holds up
    # another kind of call is needed by that call's peers, even if the program waits for neither.
    if ahead[-1].is_message and ahead[-1].kind != calls[0].kind:
        for call in ahead:
            call.flag_from_here(HAS_FUTURE)


@contextlib.contextmanager
def _counted_as_waiting(calls: Sequence[StreamCall]) -> Iterator[None]:
    """A block in which this thread may wait on the host for the peers of these calls."""
    # A queued call has no timeout running, so those that it is queued behind must count as awaited.
    _, *ahead = calls[-1].with_those_ahead()
    _add_waiters(calls, ahead, 1)
    yield
    _add_waiters(calls, ahead, -1)
    for call in calls:
        if call.is_message:  # The time spent connecting is no sign that a small send cannot finish.
            call.entry.moved()


def _add_waiters(calls: Sequence[StreamCall], ahead: Sequence[StreamCall], change: int) -> None:
    """Counts a thread that waits for a launch, and the backend's stream that waits for the calls ahead."""
    for call in calls:
        call.entry.add_waiter(False, change)
    for call in ahead:
        call.entry.add_waiter(True, change)


def _connection_key(call: StreamCall) -> tuple[int, ...]:
    """What NCCL picks its algorithm by. It connects ranks for each, so a launch with a new key may block."""
    kind, dtype, _, reduce_op, elements, peer, _, _ = call.metadata
    return (kind, peer) if call.is_message else (kind, dtype, reduce_op, elements.bit_length(), peer)


def _is_backend_failure(error: BaseException) -> bool:
    return type(error) is RuntimeError and bool(_BACKEND_FAILURE.search(str(error)))
