"""The faults that `bench faults` and the demo play: what each rank does, and the verdict that is due.

The names of the functions here appear in those verdicts, in the place of the user's code.
"""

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
# More than the engine's buffers hold, so that such a call cannot finish unless every rank keeps moving it.
_LARGE_ELEMENTS = 4 * 2**20

# The culprit waits this long before its fault, so that the others are already blocked in their call.
_FAULT_DELAY = 0.1


class NotPlayedError(Exception):
    """This backend or this machine cannot be made to have the fault."""


@dataclass(frozen=True)
class RankSetup:
    """What a rank's part in a fault gets to work with. `timeout` is that of `group`."""

    rank: int
    backend: str
    group: dist.ProcessGroup
    timeout: timedelta
    mark_fault: Callable[[], None]
    """Records that the fault happens now. The time to the exceptions is counted from here."""


def step(setup: RankSetup) -> None:
    """One healthy training step."""
    dist.all_reduce(torch.ones(_ELEMENTS), group=setup.group)


def fill_recorder(group: dist.ProcessGroup | None, entries: int) -> None:
    """Give torch's Flight Recorder this many entries. The calls are empty, so that Gloo ends them at once."""
    for work in [dist.all_reduce(torch.ones(0), group=group, async_op=True) for _ in range(entries)]:
        work.wait()


def sleep_for_ever() -> None:
    while True:
        time.sleep(3600)


def _mark_fault_once_others_wait(setup: RankSetup) -> None:
    time.sleep(_FAULT_DELAY)
    setup.mark_fault()


def get_killed(setup: RankSetup) -> None:
    _mark_fault_once_others_wait(setup)
    os.kill(os.getpid(), signal.SIGKILL)


def exit_early(setup: RankSetup) -> None:
    _mark_fault_once_others_wait(setup)
    sys.exit(0)


def raise_an_error(setup: RankSetup) -> None:
    _mark_fault_once_others_wait(setup)
    raise ValueError("a bad batch")


def save_checkpoint(setup: RankSetup) -> None:
    """Call a different collective from the others, as a branch that only one rank takes would."""
    _mark_fault_once_others_wait(setup)
    dist.broadcast(torch.zeros(1, dtype=torch.int64), src=0, group=setup.group)


def reduce_another_size(setup: RankSetup) -> None:
    _mark_fault_once_others_wait(setup)
    dist.all_reduce(torch.ones(_ELEMENTS // 2), group=setup.group)


def reduce_with_another_op(setup: RankSetup) -> None:
    _mark_fault_once_others_wait(setup)
    dist.all_reduce(torch.ones(_ELEMENTS), dist.ReduceOp.MAX, group=setup.group)


def create_a_group(setup: RankSetup) -> None:
    """Create a group, for which the culprit lists other members than the rest do."""
    members = list(range(WORLD_SIZE))
    if setup.rank == CULPRIT:
        _mark_fault_once_others_wait(setup)
        members.remove(1)
    dist.all_reduce(torch.ones(_ELEMENTS), group=dist.new_group(members, setup.timeout))


def receive_instead(setup: RankSetup) -> None:
    """Wait for a message from rank 0, which waits for this rank in its `all_reduce`."""
    _mark_fault_once_others_wait(setup)
    dist.recv(torch.ones(_ELEMENTS), src=0, group=setup.group)


def fall_asleep(setup: RankSetup) -> None:
    setup.mark_fault()
    sleep_for_ever()


def get_stopped(setup: RankSetup) -> None:
    setup.mark_fault()
    os.kill(os.getpid(), signal.SIGSTOP)


def lose_the_host(setup: RankSetup) -> None:
    """Fall silent together with the monitor, and close no connection, as in a power cut."""
    cut_power = prepare_power_cut(with_monitor=setup.backend == "hangless")
    dist.barrier()
    setup.mark_fault()
    cut_power()


def step_after_barrier(setup: RankSetup) -> None:
    dist.barrier()
    step(setup)


def hold_the_gil(setup: RankSetup) -> None:
    """Block for ever with the GIL held, by locking a mutex twice."""
    libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL during a call.
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    setup.mark_fault()
    libc.pthread_mutex_lock(mutex)


def abort(setup: RankSetup) -> None:
    _mark_fault_once_others_wait(setup)
    if setup.backend == "hangless":
        hangless.abort(setup.group, "the loss is NaN")
    else:
        setup.group.abort()


def step_unless_first(setup: RankSetup) -> None:
    """Take a step, except on rank 0. It stays away, so that the culprit has a wait to be interrupted in."""
    if setup.rank != 0:
        step(setup)


def get_interrupted(setup: RankSetup) -> None:
    """Take a step, and receive SIGINT while waiting in it."""

    def press_ctrl_c() -> None:
        _mark_fault_once_others_wait(setup)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_ctrl_c).start()
    step(setup)


def large_step(setup: RankSetup) -> None:
    tensor = torch.ones(_LARGE_ELEMENTS)
    dist.barrier(setup.group)
    dist.all_reduce(tensor, group=setup.group)


def lose_the_engine(setup: RankSetup) -> None:
    """Freeze the engine's thread, then start a call that only this thread would move."""
    if setup.backend != "hangless":
        raise NotPlayedError("only the engine of hangless has a thread that can be frozen alone")
    tensor = torch.ones(_LARGE_ELEMENTS)
    try:
        # Before the call: the thread is idle then, so it holds no lock when it is frozen.
        _tracer = freeze_threads("hangless-shm")
    except PermissionError as error:
        raise NotPlayedError(str(error)) from None
    dist.barrier(setup.group)
    setup.mark_fault()
    _work = dist.all_reduce(tensor, group=setup.group, async_op=True)
    sleep_for_ever()  # A thread that waited for the call would move it itself.


@dataclass(frozen=True)
class Fault:
    """One fault: what the culprit and the other ranks do, and the cause that the verdict should give."""

    name: str
    cause: Cause
    target_seconds: float
    """How soon the exceptions should come. Where only the timeout proves the fault, this comes on top."""
    culprit_action: Callable[[RankSetup], None]
    others_action: Callable[[RankSetup], None] = step
    waiting: tuple[int, ...] = (0, 1)
    """The ranks that must get an exception."""
    on_another_host: bool = False
    """Whether the culprit runs on a simulated host of its own."""

    @property
    def culprits(self) -> tuple[int, ...]:
        """The ranks that the verdict should blame. A stuck transport is no rank's fault."""
        return () if self.cause is Cause.TRANSPORT else (CULPRIT,)

    def target(self, timeout: float) -> float:
        """The seconds from the fault within which every waiting rank should have its exception."""
        needs_timeout = self.cause in (Cause.ABSENT, Cause.FROZEN, Cause.UNREACHABLE, Cause.TRANSPORT)
        return self.target_seconds + timeout if needs_timeout else self.target_seconds


_ALL_RANKS = tuple(range(WORLD_SIZE))
FAULTS = {
    fault.name: fault
    for fault in (
        Fault("killed", Cause.DIED, 0.1, get_killed),
        Fault("exits", Cause.EXITED, 0.1, exit_early),
        Fault("raises", Cause.RAISED, 0.1, raise_an_error),
        Fault("wrong-collective", Cause.MISMATCH, 2, save_checkpoint, waiting=_ALL_RANKS),
        Fault("wrong-size", Cause.MISMATCH, 2, reduce_another_size, waiting=_ALL_RANKS),
        Fault("wrong-op", Cause.MISMATCH, 2, reduce_with_another_op, waiting=_ALL_RANKS),
        Fault("wrong-members", Cause.MISMATCH, 2, create_a_group, create_a_group, waiting=_ALL_RANKS),
        Fault("wait-cycle", Cause.DEADLOCK, 2, receive_instead, waiting=_ALL_RANKS),
        Fault("asleep", Cause.ABSENT, 1, fall_asleep),
        Fault("stopped", Cause.FROZEN, 1, get_stopped),
        Fault("holds-gil", Cause.FROZEN, 1, hold_the_gil),
        Fault("aborts", Cause.ABORTED, 0.1, abort),
        Fault("ctrl-c", Cause.ABORTED, 0.2, get_interrupted, step_unless_first, waiting=(1, CULPRIT)),
        Fault("host-lost", Cause.UNREACHABLE, 1, lose_the_host, step_after_barrier, on_another_host=True),
        Fault("engine-stuck", Cause.TRANSPORT, 1, lose_the_engine, large_step),
    )
}
