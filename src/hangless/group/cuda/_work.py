"""The handle of a call on a GPU. As on NCCL, `wait` orders the current stream and returns."""

from __future__ import annotations

import sys
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat import _cuda
from hangless.compat._runtime import is_in_backward, is_waiting_for_backward, run_after_backward
from hangless.engines._tracked import error_summary
from hangless.engines.nccl._call import Launch
from hangless.group._waiting import NO_LIMIT, checked_timeout, wait_on_host
from hangless.group.cuda._group import CudaGroup
from hangless.record._layout import BARRIER, FAILED, HAS_FUTURE, PENDING

_init_work = dist.Work.__init__  # `super()` would show in the cost of a call.
_STREAM_ONLY = timedelta(0)
"""The timeout with which `wait` never blocks the host. It is told from others by its identity."""


class StreamWork(dist.Work):
    """The handle of one call, or of one batch, that NCCL has enqueued."""

    __slots__ = ("_calls", "_group", "_nccl", "_work")

    def __init__(self, group: CudaGroup, calls: Launch, work: Any) -> None:
        """`work` is the backend's, unless the calls ran on the stream that they were issued on."""
        _init_work(self)
        self._group = group
        self._calls = calls
        self._work = work
        self._nccl = group.communicator.nccl  # The rewritten backend's work points to it without owning it.

    def _await_verdict_on(self, error: RuntimeError) -> None:
        """Raises the verdict on an error of NCCL's handle. It returns if the program should get the error."""
        comm = self._group.comm
        if not (hasattr(error, "verdict") or comm.is_gpu_fault(error)) and self._calls[-1].state == PENDING:
            # NCCL's error is only evidence. The verdict names who caused it.
            comm.note_backend_error(self._calls[-1], error_summary(error))
            wait_on_host(self._group.supervised, self._calls[-1], None)

    def _note_ordered(self) -> None:
        """Records that the current stream waits for the calls."""
        if self._work is not None:
            self._group.comm.order_after(self._calls, self._work)

    def wait(self, timeout: timedelta | None = NO_LIMIT) -> bool:
        """Orders the current stream. With a timeout, blocking waits or a barrier, the host waits too."""
        is_timed = timeout is not NO_LIMIT and timeout is not _STREAM_ONLY
        if is_timed:
            timeout = checked_timeout(timeout)
        group = self._group
        comm = group.comm
        work = self._work
        last = self._calls[-1]
        if work is not None and not comm.stopped:
            if last.error:  # The older backend's `wait` would abort NCCL before other threads are told.
                wait_on_host(group.supervised, last, None)
            try:
                work.wait()
                comm.order_after(self._calls, work)
            except RuntimeError as error:
                self._await_verdict_on(error)
                raise
        if comm.stopped and not self.is_success():
            raise group.supervised.error()
        blocks_host = (is_timed and timeout) or group.blocking_wait or last.kind == BARRIER
        if blocks_host and timeout is not _STREAM_ONLY:
            for call in self._calls:
                if call.state == PENDING and _cuda.is_capturing():  # Its end could never be seen.
                    raise RuntimeError(
                        "hangless: the host cannot wait for a call while it captures a graph. "
                        "Wait for it before the capture begins."
                    )
                wait_on_host(self._group.supervised, call, timeout)
        return True

    def synchronize(self) -> None:
        self.wait(_STREAM_ONLY)

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        self._group.comm.poll_events()
        return all([call.poll() != PENDING for call in self._calls])  # noqa: C419 (each must be asked)

    def is_success(self) -> bool:
        return all(call.state != FAILED for call in self._calls)

    def exception(self) -> Exception | None:
        return None if self.is_success() else self._group.supervised.error()

    def result(self) -> list[torch.Tensor]:
        return [] if self._work is None else list(self._work.result())

    def get_future(self) -> Any:
        """NCCL's own future, which is complete at once and orders the streams of those who use it."""
        future = None
        if self._work is not None and not self._group.comm.stopped:
            try:
                future = self._work.get_future()
            except RuntimeError as error:
                self._await_verdict_on(error)
                raise
        if future is None:
            if self._group.supervised.verdict:
                raise self._group.supervised.error()
            future = torch.futures.Future()
            future.set_result(self.result())
            return future
        # Taking the future orders no stream. Its `wait` does, but inside torch, where we cannot see it.
        for call in self._calls:
            call.flag_from_here(HAS_FUTURE)
        caller = sys._getframe().f_back
        if is_in_backward() and (caller is None or is_waiting_for_backward(caller)):
            # The caller is DDP's C++, which waits in a callback at the end of the pass. A callback that is
            # queued by another one runs after that.
            run_after_backward(partial(run_after_backward, self._note_ordered))
        return future

    def source_rank(self) -> int:
        return self._calls[-1].peer

    _source_rank = source_rank

    def get_future_result(self) -> Any:
        return self._work.get_future_result()

    def _get_duration(self) -> float:
        return float(self._work._get_duration())
