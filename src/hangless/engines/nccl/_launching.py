"""Hands calls to NCCL's backend, each with a record and between two events."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from torch.distributed import DistError

from hangless.compat import _cuda
from hangless.engines._interface import CommContext
from hangless.engines._tracked import error_summary
from hangless.engines.nccl._communicator import Communicator
from hangless.engines.nccl._polling import PolledComm, StreamCall
from hangless.record._layout import FAILED, ON_STREAM, PENDING

_LAUNCH_POLL_INTERVAL = 0.02
# A thread that issues calls faster than the watchdog looks at them looks itself.
_MAX_LAUNCHES_BETWEEN_POLLS = 256
_MASK = 2**63 - 1
_BROKEN = re.compile(r"nccl.*(failed|error|abort)|CUDA error", re.IGNORECASE | re.DOTALL)


class StreamComm(PolledComm):
    def __init__(
        self, context: CommContext, communicator: Communicator, last_on_stream: dict[int, StreamCall]
    ) -> None:
        super().__init__(context, communicator, last_on_stream)
        self.threads: set[int] = set()
        self._digest = 0
        self._launched_keys: set[object] = set()

    def launch(
        self,
        calls: list[StreamCall],
        device: int,
        ordered: bool,
        run: Callable[[Any], Any],
        agrees: Callable[[StreamCall], bool] | None = None,
    ) -> Any:
        """Records the calls, and has `run` hand them to the backend. Returns the handle that this gives.

        With `ordered`, the current stream waits for them. If the launch broke, they have failed.
        """
        last = calls[-1]
        try:
            address = self._register_all(calls, device, ordered)
            if address is None or (agrees and not self._are_agreed(calls, agrees)):
                return None
            key = _connection_key(last) if last.owns_events else tuple(map(_connection_key, calls))
            if key in self._launched_keys and (nccl := self.communicator.nccl):
                work = run(nccl.group)
            else:  # NCCL connects ranks at the first call that needs it, and waits for them on the host.
                work = self._run_on_launcher(calls, lambda: run(self.communicator.get().group))
                self._launched_keys.add(key)
            if ordered or work is None:
                if work is not None:
                    work.wait()
                end, work, self._last_on_stream[address] = self._record(last.stream), None, last
                for call in calls:
                    call.end = end
            else:
                for call in calls:
                    call.work = work
        except BaseException as error:
            if self._on_launch_error(calls, error):
                return None
            raise
        self._launches_since_poll += 1
        if self._launches_since_poll > _MAX_LAUNCHES_BETWEEN_POLLS:
            self.poll_events()
        return work

    def run_on_host(self, call: StreamCall, device: int, run: Callable[[], Any]) -> Any:
        result = None
        try:
            if self._register_all([call], device, False) is not None:
                result = self._run_on_launcher([call], run)
                self.finish(call)
        except BaseException as error:
            if not self._on_launch_error([call], error):
                raise
        return result

    def _register_all(self, calls: list[StreamCall], device: int, ordered: bool) -> int | None:
        """Returns the address of their stream, or None if the group has failed."""
        address, stream = _cuda.current_stream(device)
        if device != self.communicator.device:
            self.communicator.device, self._spare_events = device, []
        self.threads.add(get_ident())
        start, owns_events = self._record(stream), len(calls) == 1
        with self.lock:
            for call in calls:
                call.stream, call.start, call.blocker = stream, start, self._last_on_stream.get(address)
                call.is_ordered, call.is_internal, call.owns_events = ordered, not ordered, owns_events
                tag = 0
                if not call.is_message:
                    call.digest_before = self._digest
                    tag = self._digest = hash((self._digest, call.described.agreed)) & _MASK
                if not self._register(call, call.site, 0, tag, ON_STREAM, ordered):
                    return None
        return address

    def _are_agreed(self, calls: list[StreamCall], agrees: Callable[[StreamCall], bool]) -> bool:
        odd = next((call for call in calls if not call.is_message and not agrees(call)), None)
        if odd:
            self.refuse(odd)
            odd.wait()
        return odd is None

    def _run_on_launcher(self, calls: Sequence[StreamCall], run: Callable[[], Any]) -> Any:
        """Runs it on another thread, which can be left behind."""
        task = self.communicator.submit_launch(_cuda.as_on_this_thread(run, calls[-1].stream))
        for call in calls:
            call.entry.add_waiter(False, 1)
        while not task.is_over.wait(_LAUNCH_POLL_INTERVAL):
            if self.stopped:
                raise DistError("the group was stopped")
            self.poll()
        for call in calls:
            call.entry.add_waiter(False, -1)
        result, error, task.result, task.error = task.result, task.error, None, None
        if error:
            raise error
        return result

    def _on_launch_error(self, calls: list[StreamCall], error: BaseException) -> bool:
        """Returns whether the calls now have a verdict, which is to be raised instead."""
        if not isinstance(error, Exception) or hasattr(error, "verdict"):
            self.stop()  # It came from outside, and at any point: the call may have its place and never run.
            return False
        if not (self.stopped or isinstance(error, DistError) or _is_broken(error)) or not calls[-1].id:
            self._withdraw(calls)
            return False
        self.broke(calls[-1], error_summary(error))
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
                    self.finish(call, FAILED)

    def order_after(self, call: StreamCall) -> None:
        """The current stream now waits for the call."""
        if call.state == PENDING and self.communicator.device is not None:
            self._last_on_stream[_cuda.current_stream(self.communicator.device)[0]] = call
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


def _connection_key(call: StreamCall) -> tuple[int, ...]:
    """NCCL connects ranks for each algorithm, which it picks by these."""
    kind, dtype, _, reduce_op, elements, peer, _, _ = call.facts
    return kind, dtype, reduce_op, elements.bit_length(), peer


def _is_broken(error: Exception) -> bool:
    return type(error) is RuntimeError and bool(_BROKEN.search(str(error)))
