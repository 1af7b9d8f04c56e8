"""The process groups of a rank in a pool, and whether a test has left them as it found them."""

from __future__ import annotations

import importlib
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat import _test_state as torch_state
from hangless.testing._messages import FailGroups, GroupHealth, JobState
from hangless.testing.processes._variables import rank_variables

# A group timeout that is meant never to run out: the pool's own timeouts come first.
_LONG_TIMEOUT = timedelta(minutes=30)


def _is_ours(group: Any) -> bool:
    """Whether this is a hangless group. It does not import the backend, which a stock pool need not load."""
    return hasattr(group, "_is_idle")


def _is_busy(group: Any) -> bool:
    return _is_ours(group) and not group._is_idle()


class RankGroups:
    """Creates a rank's default group, and inspects, aborts and destroys its groups between tests."""

    def __init__(self, backend: str, rank: int, world_size: int, init_method: str) -> None:
        if "nccl" in backend and torch.cuda.is_available():
            torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group(backend, init_method, rank=rank, world_size=world_size)
        self._default: Any = dist.group.WORLD
        self._created = torch_state.groups_created()
        self._variables: list[str | None] | None = None
        self._used_point_to_point = False
        if not _is_ours(self._default):
            torch_state.on_stock_point_to_point(self._note_point_to_point)

    def _note_point_to_point(self) -> None:
        self._used_point_to_point = True

    def set_timeout(self, seconds: float) -> None:
        """Give the groups the timeout that suits a test of `seconds`.

        A hangless group gets the same, since its timeout brings a verdict. A stock group gets a far longer
        one: its timeout would only end the waits before their stacks are taken.
        """
        if _is_ours(self._default):
            self._default.set_timeout(timedelta(seconds=seconds))
            torch_state.set_timeout_of_new_groups(timedelta(seconds=seconds))
        else:
            torch_state.set_stock_timeout(self._default, _LONG_TIMEOUT + timedelta(seconds=seconds))

    def health(self) -> GroupHealth:
        """Whether the groups can serve another test, can only be destroyed, or must be aborted."""
        # As of the first reply, since new ranks would get the same changes from the same `conftest.py`.
        self._variables = self._variables or rank_variables()
        groups = torch_state.live_groups()
        if any(map(_is_busy, groups)) or torch_state.is_coalescing():
            return GroupHealth.BROKEN
        if (
            dist.group.WORLD is not self._default
            or len(groups) != 1
            or torch_state.groups_created() != self._created
            or self._used_point_to_point
            or rank_variables() != self._variables
        ):
            return GroupHealth.CHANGED
        return GroupHealth.UNTOUCHED

    def is_in_collective(self) -> bool:
        return any(map(_is_busy, torch_state.live_groups()))

    def probe(self, timeout: float) -> None:
        """Pass a barrier within `timeout` seconds, or raise."""
        self.set_timeout(_LONG_TIMEOUT.total_seconds())
        # Not a plain barrier: a rank stuck in a stock one could not tear down its fixtures.
        barrier: Any = dist.barrier(async_op=True)
        barrier.wait(timedelta(seconds=timeout))

    def describe(self, has_finished: bool) -> list[JobState]:
        """The rank's hangless jobs. A rank that is still at work, and in no call, is not disturbed."""
        if "hangless.rank._job" not in sys.modules:
            return []
        from hangless.testing.pool._jobs import job_states

        return job_states(only_if_waiting=not has_finished)

    def fail(self, command: FailGroups) -> None:
        from hangless.testing.pool._jobs import fail_groups

        fail_groups(command)

    def abort(self) -> None:
        """Make every call that waits on a hangless group raise."""
        # A stock group has no abort that frees its waiters; they raise when their peers exit.
        if any(map(_is_ours, torch_state.live_groups())):
            importlib.import_module("hangless").abort(reason="the test has ended")

    def destroy(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
