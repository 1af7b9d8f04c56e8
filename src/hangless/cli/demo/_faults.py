"""The faults that `bench faults` and the demo play: what each rank does, and the verdict that is due."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

import hangless
from hangless.cli.demo._freezer import freeze_threads
from hangless.cli.demo._power_cut import prepare_power_cut
from hangless.record._verdict import Cause

WORLD_SIZE = 3
CULPRIT = 2
_ELEMENTS = 1024
_LARGE = 4 * 2**20  # More than the engine's buffers hold.


class NotPlayedError(Exception):
    """This backend or this machine cannot be made to have the fault."""


@dataclass(frozen=True)
class Stage:
    rank: int
    backend: str
    group: dist.ProcessGroup
    timeout: timedelta
    strike: Callable[[], None]
    """Notes that the fault happens now."""


def step(stage: Stage) -> None:
    dist.all_reduce(torch.ones(_ELEMENTS), group=stage.group)


def sleep_for_ever() -> None:
    while True:
        time.sleep(3600)


def _once_the_others_wait(stage: Stage) -> None:
    time.sleep(0.1)
    stage.strike()


def get_killed(stage: Stage) -> None:
    _once_the_others_wait(stage)
    os.kill(os.getpid(), signal.SIGKILL)


def exit_early(stage: Stage) -> None:
    _once_the_others_wait(stage)
    sys.exit(0)


def raise_an_error(stage: Stage) -> None:
    _once_the_others_wait(stage)
    raise ValueError("a bad batch")


def save_checkpoint(stage: Stage) -> None:
    _once_the_others_wait(stage)
    dist.broadcast(torch.zeros(1, dtype=torch.int64), src=0, group=stage.group)


def reduce_another_size(stage: Stage) -> None:
    _once_the_others_wait(stage)
    dist.all_reduce(torch.ones(_ELEMENTS // 2), group=stage.group)


def reduce_with_another_op(stage: Stage) -> None:
    _once_the_others_wait(stage)
    dist.all_reduce(torch.ones(_ELEMENTS), dist.ReduceOp.MAX, group=stage.group)


def create_a_group(stage: Stage) -> None:
    members = list(range(WORLD_SIZE))
    if stage.rank == CULPRIT:
        _once_the_others_wait(stage)
        members.remove(1)
    dist.all_reduce(torch.ones(_ELEMENTS), group=dist.new_group(members, stage.timeout))


def receive_instead(stage: Stage) -> None:
    _once_the_others_wait(stage)
    dist.recv(torch.ones(_ELEMENTS), src=0, group=stage.group)


def fall_asleep(stage: Stage) -> None:
    stage.strike()
    sleep_for_ever()


def get_stopped(stage: Stage) -> None:
    stage.strike()
    os.kill(os.getpid(), signal.SIGSTOP)


def lose_the_host(stage: Stage) -> None:
    """As in a power cut, the rank closes no connection. Stopped, it cannot start another monitor."""
    cut_power = prepare_power_cut(with_monitor=stage.backend == "hangless")
    dist.barrier()
    stage.strike()
    cut_power()


def step_after_barrier(stage: Stage) -> None:
    dist.barrier()
    step(stage)


def hold_the_gil(stage: Stage) -> None:
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)  # PyDLL's calls keep the GIL.
    libc.pthread_mutex_lock(mutex)
    stage.strike()
    libc.pthread_mutex_lock(mutex)


def abort(stage: Stage) -> None:
    _once_the_others_wait(stage)
    if stage.backend == "hangless":
        hangless.abort(stage.group, "the loss is NaN")
    else:
        stage.group.abort()


def step_unless_first(stage: Stage) -> None:
    """Rank 0 stays away, so that there is a wait to interrupt."""
    if stage.rank != 0:
        step(stage)


def get_interrupted(stage: Stage) -> None:
    def press_ctrl_c() -> None:
        _once_the_others_wait(stage)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_ctrl_c).start()
    step(stage)


def large_step(stage: Stage) -> None:
    tensor = torch.ones(_LARGE)
    dist.barrier(stage.group)
    dist.all_reduce(tensor, group=stage.group)


def lose_the_engine(stage: Stage) -> None:
    if stage.backend != "hangless":
        raise NotPlayedError("only the engine of hangless has a thread that can be frozen alone")
    tensor = torch.ones(_LARGE)
    try:
        # Before the call: the thread is idle then, so it is not frozen with a lock in its hand.
        _tracer = freeze_threads("hangless-shm")
    except PermissionError as error:
        raise NotPlayedError(str(error)) from None
    dist.barrier(stage.group)
    stage.strike()
    _work = dist.all_reduce(tensor, group=stage.group, async_op=True)
    sleep_for_ever()  # A thread that waited for the call would move it itself.


@dataclass(frozen=True)
class Fault:
    name: str
    cause: Cause
    within: float
    """The target in seconds, beyond the timeout for a fault that only the timeout can prove."""
    culprit_does: Callable[[Stage], None]
    others_do: Callable[[Stage], None] = step
    waiting: tuple[int, ...] = (0, 1)
    """The ranks that must get an exception."""
    on_another_host: bool = False

    @property
    def culprits(self) -> tuple[int, ...]:
        return () if self.cause is Cause.TRANSPORT else (CULPRIT,)

    def target(self, timeout: float) -> float:
        slow = (Cause.ABSENT, Cause.FROZEN, Cause.UNREACHABLE, Cause.TRANSPORT)
        return self.within + timeout * (self.cause in slow)


_ALL = tuple(range(WORLD_SIZE))
FAULTS = {
    fault.name: fault
    for fault in (
        Fault("killed", Cause.DIED, 0.1, get_killed),
        Fault("exits", Cause.EXITED, 0.1, exit_early),
        Fault("raises", Cause.RAISED, 0.1, raise_an_error),
        Fault("wrong-collective", Cause.MISMATCH, 2, save_checkpoint, waiting=_ALL),
        Fault("wrong-size", Cause.MISMATCH, 2, reduce_another_size, waiting=_ALL),
        Fault("wrong-op", Cause.MISMATCH, 2, reduce_with_another_op, waiting=_ALL),
        Fault("wrong-members", Cause.MISMATCH, 2, create_a_group, create_a_group, waiting=_ALL),
        Fault("wait-cycle", Cause.DEADLOCK, 2, receive_instead, waiting=_ALL),
        Fault("asleep", Cause.ABSENT, 1, fall_asleep),
        Fault("stopped", Cause.FROZEN, 1, get_stopped),
        Fault("holds-gil", Cause.FROZEN, 1, hold_the_gil),
        Fault("aborts", Cause.ABORTED, 0.1, abort),
        Fault("ctrl-c", Cause.ABORTED, 0.2, get_interrupted, step_unless_first, waiting=(1, CULPRIT)),
        Fault("host-lost", Cause.UNREACHABLE, 1, lose_the_host, step_after_barrier, on_another_host=True),
        Fault("engine-stuck", Cause.TRANSPORT, 1, lose_the_engine, large_step),
    )
}
