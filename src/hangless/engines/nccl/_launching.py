"""Launches calls on NCCL, each with a record in the ledger and the means to see it start and end.

1. A start event is recorded on the current stream, and the call gets its record.
2. The call is handed to the backend, on the caller's thread, where its profiler range, dispatch modes and
   memory pool are. If NCCL must first create a communicator, the launcher thread does that.
3. If the current stream waits for the call, an end event is recorded behind it. Otherwise the call runs on
   a stream of the backend's own, and the backend's work handle tells when it ends. That stream runs one
   launch at a time, so the call has started only once the launch before it there has ended.

Steps 1 and 3 are native (`_native.StreamSteps`). So is step 2 for a call that repeats an earlier one.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from torch.distributed import DistError

from hangless.compat import _cuda, _nccl
from hangless.engines._interface import CommContext
from hangless.engines._tracked import error_summary
from hangless.engines.nccl._call import CudaCallInfo, Launch, StreamCall
from hangless.engines.nccl._communicator import Communicator
from hangless.engines.nccl._polling import PolledComm
from hangless.record._layout import FAILED, HAS_FUTURE, NO_PEER, PENDING

# How often a thread that waits for the launcher records that it is blocked, and checks for a stop.
_LAUNCH_POLL_INTERVAL = 0.02
# A program whose sizes keep changing would otherwise fill the memory.
_MAX_REPEATS = 4096
# Tells a failure of NCCL or CUDA from a complaint about the arguments, where both are a plain RuntimeError.
_BACKEND_FAILURE = re.compile(r"nccl.*(failed|error|abort)|CUDA error", re.IGNORECASE | re.DOTALL)

Repeat: TypeAlias = tuple[CudaCallInfo, tuple[int, int] | None]
"""What the checks have found out about a call, and the backend's stream for it unless it is ordered."""


class StreamComm(PolledComm):
    """The communicator for a group's CUDA calls."""

    def __init__(
        self, context: CommContext, communicator: Communicator, last_on_stream: dict[int, StreamCall]
    ) -> None:
        super().__init__(context, communicator, last_on_stream)
        self.repeats: dict[object, Repeat] = {}
        """By their signatures, the calls that may take `launch_again`."""
        self._launched_keys: set[object] = set()  # See `_connection_key`.
        # The rest is what the native steps work with.
        self.threads = set()
        self._ledger = context.ledger
        self._group = context.group
        self._inside = communicator.inside
        self._last_launches = {}
        self._device = None
        self._streams = {}
        self._new_event = _cuda.new_event
        self._stream_address = _cuda.current_stream_address
        self._stream_object = _cuda.current_stream
        self._is_capturing = _cuda.is_capturing

    def launch(
        self,
        calls: Launch,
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
            self._use_device(device)
            backend_stream = None if ordered else self._backend_stream(calls, device, is_batch)
            if not self._begin(calls, ordered, backend_stream):
                return None
            if agrees and not self._all_agree(calls, agrees):
                return None
            key = device, is_batch, *map(_connection_key, calls)
            if key in self._launched_keys:
                work = self.communicator.call(run)
            else:
                work = self._launch_first(calls, device, run, is_batch)
                self._launched_keys.add(key)
            return self._follow(calls, backend_stream, work)
        except BaseException as error:
            if self.on_launch_error(calls, error):
                return None
            raise

    def remember(self, signature: object, info: CudaCallInfo, device: int, ordered: bool) -> None:
        """Lets later calls with this signature take `launch_again`, now that one has been launched."""
        if len(self.repeats) >= _MAX_REPEATS:
            self.repeats.clear()
        if device == self._device:
            calls = (StreamCall(self, info, 0, 0),)
            self.repeats[signature] = info, None if ordered else self._backend_stream(calls, device, False)

    def _launch_first(self, calls: Launch, device: int, run: Callable[[Any], Any], is_batch: bool) -> Any:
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
            self._use_device(device)
            if self._begin((call,), True, None):
                replay()
                self._follow((call,), None, None)
        except BaseException as error:
            if not self.on_launch_error((call,), error):
                raise

    def _is_between_pair(self, call: StreamCall) -> bool:
        """Whether the call, if launched alone, uses a communicator and a stream of just its two ranks."""
        return call.is_message and _nccl.has_stream_per_pair(self.communicator.is_connected)

    def _backend_stream(self, calls: Launch, device: int, is_batch: bool) -> tuple[int, int] | None:
        """A key for the backend's stream on which an asynchronous launch runs. None if that is not known."""
        if is_batch:  # One with collectives may run on the current stream.
            return (device, NO_PEER) if all(call.is_message for call in calls) else None
        return device, calls[0].peer if self._is_between_pair(calls[0]) else NO_PEER

    def run_on_host(self, call: StreamCall, device: int, run: Callable[[], Any]) -> Any:
        """Records and runs a call that ends when `run` returns, such as connecting or splitting."""
        result = None
        try:
            self._use_device(device)
            self.repeats.clear()  # Once connected, the backend may use other streams for the same calls.
            if self._begin((call,), False, None):
                with _counted_as_waiting((call,)):
                    result = self._run_on_launcher((call,), run)
                self.finish(call)
        except BaseException as error:
            if not self.on_launch_error((call,), error):
                raise
        return result

    def _use_device(self, device: int) -> None:
        if device != self._device:
            self.communicator.device = self._device = device
            self.repeats.clear()
            self._streams.clear()
            self._spare_events.clear()  # An event belongs to the device on which it was first recorded.

    def _flag_ahead(self, calls: Launch) -> None:
        """Is called for a launch that follows a pending message on a stream of the backend's."""
        ahead = calls[0].ahead
        # Receives may be posted, or sends queued, long before anyone needs them. But a message that holds up
        # another kind of call is needed by that call's peers, even if the program waits for neither.
        if ahead and ahead[-1].kind != calls[0].kind:
            for call in ahead:
                call.flag_from_here(HAS_FUTURE)

    def _all_agree(self, calls: Launch, agrees: Callable[[StreamCall], bool]) -> bool:
        """Whether all ranks agree on the collectives. If not, this returns only once there is a verdict."""
        mismatched = next((call for call in calls if not call.is_message and not agrees(call)), None)
        if mismatched:
            self.refuse(mismatched)
            mismatched.wait()
        return mismatched is None

    def _run_on_launcher(self, calls: Launch, run: Callable[[], Any]) -> Any:
        """Runs a function on the launcher thread, and waits for it only until the group is stopped."""
        task = self.communicator.submit(_cuda.with_thread_state(run, calls[-1].stream))
        while not task.is_over.wait(_LAUNCH_POLL_INTERVAL):
            if self.stopped:
                raise DistError("the group was stopped")
            self.poll()
        # A traceback keeps the task alive, which must not keep the call's tensors.
        result, task.result = task.result, None
        if task.error:
            try:
                raise task.error
            finally:
                task.error = None
        return result

    def on_launch_error(self, calls: Launch, error: BaseException) -> bool:
        """Deals with an exception in a launch. Returns whether there is now a verdict to raise instead."""
        came_from_outside = not isinstance(error, Exception) or hasattr(error, "verdict")
        if came_from_outside:
            # Ctrl-C or a verdict can arrive at any point, so the call may have a number and yet never run.
            self.stop()
            return False
        if self.is_gpu_fault(error):  # The program gets CUDA's own error, as it would without us.
            for call in calls:
                self.finish(call, FAILED)
            self.stop()  # Now, or this rank's next call could pair with the peers' last before the verdict.
            return False
        backend_has_failed = self.stopped or isinstance(error, DistError) or _is_backend_failure(error)
        was_registered = calls[-1].id != 0
        if not (backend_has_failed and was_registered):
            self._withdraw(calls)
            return False
        self.note_backend_error(calls[-1], error_summary(error))
        calls[-1].wait()
        return True

    def _withdraw(self, calls: Launch) -> None:
        """Takes back the numbers and records of calls that were refused before anything was sent."""
        with self.lock:
            for call in reversed(calls):
                if call.state == PENDING:
                    if not call.is_message:
                        self.issued = call.seq - call.count
                        self._digest = call.digest_before
                    call.entry.finish(None)  # First, or the record would show a call that has failed.
                    self.finish(call, FAILED)

    def close(self) -> None:
        super().close()
        self._last_launches.clear()  # The calls refer to this object.


@contextlib.contextmanager
def _counted_as_waiting(calls: Launch) -> Iterator[None]:
    """A block in which this thread may wait on the host for the peers of these calls."""
    # A queued call has no timeout running, so those that it is queued behind must count as awaited.
    _, *ahead = calls[-1].with_those_ahead()
    _add_waiters(calls, ahead, 1)
    try:
        yield
    finally:
        _add_waiters(calls, ahead, -1)
    for call in calls:
        if call.is_message:  # The time spent connecting is no sign that a small send cannot finish.
            call.entry.moved()


def _add_waiters(calls: Launch, ahead: Sequence[StreamCall], change: int) -> None:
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
