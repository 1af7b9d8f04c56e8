"""Tells the other ranks that this rank's GPU has failed.

The rank only writes the error down. Whether it is at fault, or the victim of an earlier failure, is for the
diagnosis to say.
"""

from __future__ import annotations

import time

import torch
from msgspec.structs import replace

from hangless.diagnosis._gpu_errors import gpu_error
from hangless.engines.nccl._communicator import Communicator
from hangless.rank._errors import shortened
from hangless.rank._job import running_jobs
from hangless.rank._supervised import SupervisedGroup
from hangless.record._snapshot import Failure, GpuFault


class GpuFaults:
    """Hears the errors that CUDA and NCCL raise in one group's calls."""

    def __init__(self, supervised: SupervisedGroup, communicator: Communicator) -> None:
        self._supervised = supervised
        self._communicator = communicator

    def report(self, error: BaseException) -> bool:
        """Returns whether the error is a fault of this rank's GPU, for which the group will get a verdict.

        Any thread may call it, with or without the job lock. It neither blocks nor calls CUDA.
        """
        supervised = self._supervised
        text = _text_of(error)
        found = gpu_error(text)
        if found is None or supervised.context.forked:
            return False
        # A group that has failed or is being aborted has its cause already, and raises that.
        is_healthy = supervised.is_running and not (supervised.calls and supervised.calls.is_stopped)
        if not supervised.has_gpu_fault and (is_healthy or found.is_sticky):
            failure = Failure(type(error).__qualname__, shortened(text))
            self._note(GpuFault(time.monotonic(), failure, self._communicator.device, found.is_sticky))
        return is_healthy

    def _note(self, fault: GpuFault) -> None:
        supervised = self._supervised
        context = supervised.context
        context.gpus.report(replace(fault, groups=(supervised.membership.key,)))
        for job in running_jobs() if fault.is_sticky else ():
            if job.context is not context:  # A side group, which has lost this GPU too.
                job.context.gpus.report(fault)
        supervised.has_gpu_fault = True  # Before the alarm: the watchdog reads it when it wakes.
        context.alarm_unless_busy()


def _text_of(error: BaseException) -> str:
    """The error's text, or "" if it is of a type that says nothing about the GPU."""
    # The allocator raises before anything is sent, so the program may free memory and call again.
    may_be_retried = isinstance(error, torch.OutOfMemoryError)
    if not isinstance(error, RuntimeError) or may_be_retried or hasattr(error, "verdict"):
        return ""
    # Not `str`, which may run the program's code.
    return "\n".join(argument for argument in error.args if isinstance(argument, str))
