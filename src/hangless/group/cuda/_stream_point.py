"""A wait of the host for a CUDA stream, which a verdict or Ctrl-C can end."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat import _cuda, _graphs
from hangless.engines.nccl._polling import PolledComm
from hangless.group._waiting import NO_LIMIT, checked_timeout
from hangless.rank._supervised import SupervisedGroup


class StreamPoint(dist.Work):
    """The handle of all that the current stream has been given so far."""

    def __init__(self, group: SupervisedGroup, device: int) -> None:
        super().__init__()
        self._group = group
        self._device = device
        self._event = _cuda.new_event()
        self._event.record(_cuda.current_stream(device))

    def is_completed(self) -> bool:
        with _graphs.safe_to_query(self._device):
            return bool(self._event.query()) or not self.is_success()

    def wait(self, timeout: timedelta | None = NO_LIMIT) -> bool:
        seconds = checked_timeout(timeout).total_seconds()
        deadline = time.monotonic() + (seconds if seconds > 0 else float("inf"))
        interval, max_interval = PolledComm.poll_intervals
        while not self.is_completed():
            if time.monotonic() > deadline:
                raise dist.DistBackendError(
                    f"hangless: waiting for barrier on group {self._group.label} timed out after "
                    f"{seconds:g} s. This rank's CUDA stream is still busy with earlier work."
                )
            time.sleep(interval)
            interval = min(1.25 * interval, max_interval)
        if error := self.exception():
            raise error
        return True

    def is_success(self) -> bool:
        return self._group.verdict is None

    def exception(self) -> Exception | None:
        return None if self.is_success() else self._group.error()

    def result(self) -> list[torch.Tensor]:
        return []

    def get_future(self) -> torch.futures.Future[Any]:
        """It is complete at once, like the future of any call on NCCL."""
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result([])
        return future
