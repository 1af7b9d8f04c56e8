"""A thread's wait for one call, on the CPU or on a GPU."""

from __future__ import annotations

from datetime import timedelta
from typing import Protocol

import torch.distributed as dist

from hangless.engines._interface import Op
from hangless.group._config import nanoseconds
from hangless.record import _layout as layout

NO_LIMIT = timedelta(0)
"""What torch passes to `Work.wait` when the caller gives no timeout."""


class AwaitedGroup(Protocol):
    """What a wait needs of the call's group. `SupervisedGroup` describes the members."""

    @property
    def label(self) -> str: ...
    def on_exception(self, error: BaseException) -> None: ...
    def error(self) -> Exception: ...


def checked_timeout(timeout: object) -> timedelta:
    """The argument of `Work.wait` as a duration. Like torch's bindings, it takes a float as seconds."""
    if isinstance(timeout, timedelta):
        return timeout
    if isinstance(timeout, float):
        return timedelta(seconds=timeout)
    is_integer = isinstance(timeout, int)
    if timeout is None or (is_integer and not timeout):
        return NO_LIMIT
    raise TypeError(
        f"hangless: Work.wait takes its timeout as a datetime.timedelta, not as {type(timeout).__name__}. "
        f"Write, for example, work.wait(timedelta(seconds={timeout if is_integer else 60}))."
    )


def wait_on_host(group: AwaitedGroup, op: Op, timeout: timedelta | None) -> None:
    """Blocks until the call is done. Raises the group's error if it fails, or once `timeout` runs out."""
    limit = nanoseconds(timeout) if timeout and timeout > NO_LIMIT else -1
    try:
        state = op.wait(limit)
    except BaseException as error:
        group.on_exception(error)
        raise
    if state == layout.FAILED:
        raise group.error()
    if state == layout.PENDING:
        raise dist.DistBackendError(
            f"hangless: waiting for {layout.KINDS[op.kind]} on group {group.label} timed out "
            f"after {limit / 1e9:g} s. The call is still pending. "
            "Wait for it again, or run hangless status to see which rank it waits for."
        )
