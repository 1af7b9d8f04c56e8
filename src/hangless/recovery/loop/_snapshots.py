"""Takes a rank's snapshots, when its keeper's plans say so."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec.structs import replace

from hangless.compat._copies import copy_all
from hangless.compat._cuda import device_in_use
from hangless.recovery._messages import GaveUp, Plan, Taken
from hangless.recovery.loop._connection import KeeperConnection
from hangless.recovery.loop._cuda_copy import CudaCopier, CudaCopy
from hangless.recovery.loop._slot import MappedSlot
from hangless.recovery.state._layout import Layout, signature_of
from hangless.recovery.state._objects import Objects, State

# A snapshot that must be taken at a given step waits this long for the one before it to be committed, and is
# then skipped. The wait is no collective call, so the diagnosis does not see it, and it has to end by itself.
ROUND_TIMEOUT = 10.0
_COPY_CHECK_INTERVAL = 0.0005


class _Pending(NamedTuple):
    """A snapshot whose CUDA tensors are still being copied."""

    taken: Taken
    copies: list[CudaCopy]
    step_count: int
    """The steps since the snapshot before."""
    setup_time: float
    """The part of its cost that later snapshots will not have."""


class SnapshotTaker:
    """Takes the snapshots of one loop."""

    def __init__(
        self,
        keeper: KeeperConnection,
        objects: Objects,
        every: int | None,
        has_failed: Callable[[], bool],
    ) -> None:
        """`has_failed` says whether the job has a verdict. A failed call may have left garbage behind."""
        self._keeper = keeper
        self._objects = objects
        self._every = every
        self._has_failed = has_failed
        self._slots = [MappedSlot(fd) for fd in keeper.slots]
        self._signature: object = None
        self._layout: Layout | None = None
        self._reserved = 0
        self._cuda: CudaCopier | None = None
        self._is_gpu_busy = False
        """A GPU has written to the slots, and has not been seen to finish the loop."""
        self._pending: _Pending | None = None
        self._has_waited_in_vain = False
        self._counted_from = 0
        self._counted_since = 0.0

    def begin(self, step: int) -> None:
        """Starts the clock by which the steps are timed."""
        if (index := device_in_use()) is not None:
            self._cuda = CudaCopier([torch.device("cuda", index)])
        self._count_from(step)

    def _count_from(self, step: int) -> None:
        self._counted_from = step
        self._counted_since = time.perf_counter()

    def before_step(self, step: int) -> None:
        self._objects.between_steps()
        if self._every and step % self._every:
            self._finish_copy(0.0)
            return
        plan = self._await_plan() if self._every else self._plan_if_ready()
        if plan and (step >= plan.step or time.perf_counter() - self._counted_since > plan.overdue_after):
            self._take(plan, step)

    def at_end(self, step: int, *, is_over: bool) -> None:
        """Takes the last snapshot, so that a later failure does not run any step again."""
        self._objects.between_steps()
        self._has_waited_in_vain = False  # The keeper now gives up a slow write that has held the round up.
        if plan := self._await_plan():
            self._take(plan, step, is_last=True, is_over=is_over)
            if self._pending and self._finish_copy(ROUND_TIMEOUT):
                self._is_gpu_busy = False

    def _plan_if_ready(self) -> Plan | None:
        return self._keeper.plan() if self._finish_copy(0.0) else None

    def _await_plan(self) -> Plan | None:
        """Waits only once in each round, so that rounds which have stalled do not slow the loop for good."""
        timeout = 0.0 if self._has_waited_in_vain else ROUND_TIMEOUT
        plan = self._keeper.plan(timeout) if self._finish_copy(timeout) else None
        self._has_waited_in_vain = plan is None
        return plan

    def _take(self, plan: Plan, step: int, *, is_last: bool = False, is_over: bool = False) -> None:
        began_at = time.perf_counter()
        step_count = max(1, step - self._counted_from)
        step_time = (began_at - self._counted_since) / step_count
        if self._cuda:
            self._cuda.before_reading()
        state = self._objects.state()
        layout = self._layout_for(state)
        if layout.size > self._reserved:
            if not self._keeper.reserve(layout.size):
                return
            self._reserved = layout.size
        slot = self._slots[plan.slot]
        try:
            places = slot.prepare(layout, state.tree)
        except OSError as error:
            self._keeper.answer(GaveUp(f"a snapshot of {layout.size} bytes got no memory: {error}."))
            return
        copies = self._copy(slot, places, list(state.tensors.values()))
        taken = Taken(step, layout.size, time.perf_counter() - began_at, step_time, is_last, is_over)
        self._pending = _Pending(taken, copies, step_count, slot.take_setup_time())
        if not copies:
            self._finish_copy(0.0)
        self._count_from(step)

    def _layout_for(self, state: State) -> Layout:
        signature = signature_of(state.tensors, state.tree)
        if self._layout is None or signature != self._signature:
            self._layout = Layout(state.tensors, state.tree)
            self._signature = signature
        return self._layout

    def _copy(
        self, slot: MappedSlot, places: list[torch.Tensor], sources: list[torch.Tensor]
    ) -> list[CudaCopy]:
        """Copies the tensors, but only begins to copy those on a GPU."""
        if not any(source.is_cuda for source in sources):
            copy_all(places, sources, non_blocking=False)
            return []
        on_gpu = [pair for pair in zip(places, sources, strict=True) if pair[1].is_cuda]
        others = [pair for pair in zip(places, sources, strict=True) if not pair[1].is_cuda]
        copy_all([place for place, _ in others], [source for _, source in others], non_blocking=False)
        self._cuda = self._cuda or CudaCopier([])
        self._is_gpu_busy = True
        return self._cuda.begin(on_gpu, is_pinned=slot.pin(on_gpu[0][1].device))

    def _finish_copy(self, timeout: float) -> bool:
        """Answers the plan if its snapshot is complete within `timeout`. Returns whether none is pending."""
        if self._pending is None:
            return True
        taken, copies, step_count, setup_time = self._pending
        deadline = time.monotonic() + timeout
        while not all(copy.is_done() for copy in copies):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_COPY_CHECK_INTERVAL)
        is_whole = self._cuda is None or self._cuda.finish()
        # Asked after the copy has ended. An abort lets kernels run on garbage, but the verdict comes first.
        if not is_whole or self._has_failed():
            taken = replace(taken, size=0)
        if copies:
            on_gpu = max(copy.time_of_steps() for copy in copies) / step_count
            cost = max(copy.cost() for copy in copies)
            taken = replace(taken, cost=cost, step_time=max(taken.step_time, on_gpu))
        self._pending = None
        self._keeper.answer(replace(taken, cost=max(taken.cost - setup_time, 0.0)))
        return True

    def close(self) -> None:
        if self._cuda:
            self._cuda.close()
        if self._is_gpu_busy:
            # Unpinning would wait for the GPU, which may be stuck in the call that has ended the loop.
            _abandoned.append((self._slots, self._pending))
            return
        for slot in self._slots:
            slot.close()


_abandoned: list[object] = []
"""Memory that a GPU may still use. It is kept until the process ends."""
