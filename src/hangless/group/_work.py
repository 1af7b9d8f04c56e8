"""The handles of asynchronous calls on CPU tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat._runtime import (
    is_finishing_backward,
    is_in_backward,
    known_to_graphs,
    run_after_backward,
    take_back_from_graphs,
)
from hangless.engines._interface import Op
from hangless.group._futures import Promise
from hangless.group._group import Group
from hangless.group._waiting import NO_LIMIT, checked_timeout, wait_on_host
from hangless.rank._call_sites import CallSite
from hangless.record import _layout as layout
from hangless.record._snapshot import POINT_TO_POINT
from hangless.system._locks import process_lock

_first_use_lock = process_lock()
"""Keeps two threads from both making a handle's future, or both running its last step."""
_init_work = dist.Work.__init__


class CpuWork(dist.Work):
    """What all handles on the CPU have in common."""

    def synchronize(self) -> None:
        """There is no stream to order on the CPU."""

    def block_current_stream(self) -> None:
        self.wait()


class Work(CpuWork):
    """The handle of one call."""

    __slots__ = ("_call_site", "_outputs", "group", "op")  # Making a dict would show in a small send's time.

    _finish: Callable[[Op], None] | None = None
    _future: torch.futures.Future[Any] | None = None

    def __init__(self, group: Group, op: Op, outputs: Sequence[torch.Tensor], call_site: CallSite) -> None:
        _init_work(self)
        self.group = group
        self.op = op
        self._outputs = outputs
        self._call_site = call_site

    def finish_with(self, finish: Callable[[Op], None]) -> None:
        """Sets a last step, for a result that Python must put together.

        It runs once, before anyone learns that the call is over.
        """
        self._finish = finish

    def _run_finish(self) -> None:
        with _first_use_lock:
            if self._finish:
                self._finish(self.op)
                self._finish = None

    def wait(self, timeout: timedelta | None = NO_LIMIT) -> bool:
        if timeout is not NO_LIMIT:
            timeout = checked_timeout(timeout)
        wait_on_host(self.group, self.op, timeout)
        if self._finish:
            self._run_finish()
        if known_to_graphs:
            take_back_from_graphs(self._outputs, self)
        return True

    def is_completed(self) -> bool:
        state = self.op.poll()
        if state == layout.DONE and self._finish:
            self._run_finish()
        return state != layout.PENDING

    def is_success(self) -> bool:
        return self.op.state != layout.FAILED

    def exception(self) -> Exception | None:
        return None if self.is_success() else self.group.error()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self._outputs)

    def source_rank(self) -> int:
        self.wait()
        return self.op.peer

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        with _first_use_lock:
            if self._future is not None:
                return self._future
            promise = Promise(self.op, self.group, self._call_site, self.result)
            future = self._future = promise.future()
        self.group.completer.add(promise)  # Outside the lock, since it may run callbacks.
        # DDP waits for this future in C++, which knows neither our exception's type nor Ctrl-C.
        if is_in_backward() and layout.KINDS[self.op.kind] not in POINT_TO_POINT:
            if is_finishing_backward():
                _wait_in_python(self.group, promise)
            else:
                run_after_backward(partial(_wait_in_python, self.group, promise))
        return future


def _wait_in_python(group: Group, promise: Promise) -> None:
    """Waits for a future of the backward pass, and raises the group's error with its own type."""
    promise.wait()
    comm = group.engine.comm
    # A call that one of its callbacks made may be the one that failed.
    has_later_call_failed = group.supervised.verdict is not None and comm.completed < comm.issued
    if promise.op.state == layout.FAILED or has_later_call_failed:
        raise group.error()


class Batch(CpuWork):
    """Several calls behind one handle. With none, it is what a finished synchronous call returns."""

    def __init__(self, works: Sequence[dist.Work] = ()) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        if timeout is not NO_LIMIT:
            timeout = checked_timeout(timeout)
        for work in self._works:
            work.wait(timeout)
        return True

    def is_completed(self) -> bool:
        return all([work.is_completed() for work in self._works])  # noqa: C419 (each must be asked)

    def is_success(self) -> bool:
        return all(work.is_success() for work in self._works)

    def exception(self) -> Exception | None:
        return next((work.exception() for work in self._works if not work.is_success()), None)

    def result(self) -> list[torch.Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> torch.futures.Future[Any]:
        return torch.futures.collect_all([work.get_future() for work in self._works]).then(
            lambda _: self.result()
        )
