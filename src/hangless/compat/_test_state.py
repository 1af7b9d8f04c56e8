"""What the test harness needs to know and reset of torch's process groups between tests."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from hangless.compat import _patches


def live_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def groups_created() -> int:
    """The counter from which torch names new groups."""
    return int(c10d._world.group_count)


def is_coalescing() -> bool:
    """Whether a block of torch's `_coalescing_manager` has been left open."""
    return bool(c10d._world.pg_coalesce_state)


def set_timeout_of_new_groups(timeout: timedelta) -> None:
    """Sets the timeout of the groups that are created from now on without one."""
    _patches.DEFAULT_TIMEOUT.install(timeout)


def set_stock_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Sets the timeout of a stock group's backends, through whichever method this torch has for that."""
    for device in group._device_types:
        backend: Any = group._get_backend(device)
        setter = getattr(backend, "set_timeout", None) or getattr(backend, "_set_default_timeout", None)
        if setter:
            setter(timeout)


def on_stock_point_to_point(callback: Callable[[], None]) -> None:
    """Calls `callback` before each send or receive on a stock group. Gloo cannot tell if one is pending."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            callback()
            return method(*args, **kwargs)

        return call

    for patch in (_patches.SEND, _patches.RECV, _patches.RECV_ANYSOURCE):
        patch.install(watched(patch.current()))
