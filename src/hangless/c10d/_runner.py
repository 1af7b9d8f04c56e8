"""What every call goes through once its arguments are checked: its call site, its timeout and its handle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hangless.c10d._arguments import (
    argument_error,
)
from hangless.compat._runtime import (
    dispatch_modes,
    is_being_traced,
    is_profiling,
    let_graphs_await,
    may_graphs_await,
)
from hangless.compat._world import UNSET_TIMEOUT
from hangless.engines._interface import Op
from hangless.group._config import nanoseconds
from hangless.group._group import Group
from hangless.group._work import Batch, Work
from hangless.rank._call_sites import CallSite
from hangless.record._layout import DONE, FAILED

FINISHED = Batch()
"""The handle of every call that has succeeded by the time it returns."""
# The calls whose call sites can be compared between ranks. Others are rightly reached from different lines.
_REDUCTIONS = ("all_reduce", "sparse_all_reduce", "reduce", "reduce_scatter")


class ReadyHandle(NamedTuple):
    """What a CUDA call's start function returns in place of an `Op`, because it makes the handle itself."""

    work: Any


class CallRunner:
    """The base of the mixins that serve calls. It starts each call, and turns its outcome into a handle."""

    _group: Group
    _coalescing: list[dist.Work] | None = None
    """The handles of the calls since `_start_coalescing`, or None outside such a batch."""

    def _run_fast(self, form: int, first: Any, second: Any, opts: Any, tag: Any = 0) -> Any:
        """Starts a call that fits a row of `engines/_fast_path.py`, and returns its handle. Else None.

        Native code does what the checks and `_run` would. It skips exactly two frames when it looks for the
        user's line: this one, and the method that called it.
        """
        group = self._group
        if not group.allows_shortcut:
            return None
        if group.hook:
            group.hook.let_callbacks_go_first()
        try:
            issued = group.fast_path.issue(form, first, second, opts, tag, group.timeout_ns)
        except BaseException as error:
            group.on_exception(error)
            raise
        if issued is True:
            return FINISHED
        if issued is None:
            return None
        op, blocking, outputs, call_site = issued
        return self._handle_of(op, blocking, outputs, call_site)

    def _run(
        self,
        call: str,
        opts: Any,
        outputs: Sequence[Tensor],
        start: Callable[..., Op | ReadyHandle],
        *args: Any,
    ) -> Any:
        """Starts a call with `start(call_options, *args)`, and returns its handle.

        `call` is its name in messages, and the handle's result is `outputs`. `testing/_plant.py` shadows
        this method by name on a group's objects to count their calls, so look it up on the object.
        """
        group = self._group
        if group.hook:
            group.hook.let_callbacks_go_first()
        if dispatch_modes() and is_being_traced():
            raise argument_error(
                call, "make_fx cannot record it; trace torch.distributed's functional collectives instead"
            )
        # Exactly three frames are skipped unseen: `here`, this one, and the method that called it. More
        # frames of ours do no harm, but with fewer the search would begin beyond the user's line.
        call_site = group.sites.here(3)
        own_timeout = opts.timeout
        blocking = not opts.asyncOp
        timeout_ns = group.timeout_ns if own_timeout <= UNSET_TIMEOUT else nanoseconds(own_timeout)
        compares_sites = group.settings.call_sites != "off" and call in _REDUCTIONS
        site_hash = call_site.hash if compares_sites else 0
        call_options = blocking, call_site.number, site_hash, timeout_ns  # C reads these by position.
        try:
            if is_profiling():
                with torch.profiler.record_function(f"hangless:{call}"):
                    op = start(call_options, *args)
            else:
                op = start(call_options, *args)
        except BaseException as error:
            group.on_exception(error)
            raise
        if isinstance(op, ReadyHandle):
            return op.work
        return self._handle_of(op, blocking, outputs, call_site)

    def _handle_of(self, op: Op, blocking: bool, outputs: Sequence[Tensor], call_site: CallSite) -> Any:
        """The handle of a call that has been issued. Raises if the call is not to have one."""
        group = self._group
        state = op.state
        if blocking and state == DONE:
            return FINISHED
        # A call that was refused has no place in the group's order. One that failed since has a handle.
        if state == FAILED and (blocking or not op.id):
            raise group.error()
        work = Work(group, op, outputs, call_site)
        if may_graphs_await() and call_site.from_python:
            let_graphs_await(outputs, work)
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work

    def _start_coalescing(self, device: object = None) -> None:
        """Begins a batch. CPU calls still start one by one, and only their handles are joined."""
        self._coalescing = []

    def _end_coalescing(self, device: object = None) -> dist.Work:
        works, self._coalescing = self._coalescing, None
        return Batch(works or ())

    # The names that other versions of torch call.
    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing
