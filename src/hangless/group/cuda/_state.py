"""What the CUDA halves of a rank's groups share, since they share its streams and its GPU."""

from __future__ import annotations

import logging
import threading

from hangless.compat import _cuda
from hangless.engines.nccl._call import StreamCall
from hangless.engines.nccl._communicator import Communicator
from hangless.engines.nccl._launching import StreamComm
from hangless.group.cuda._async_errors import AsyncErrors
from hangless.rank._supervised import SupervisedGroup

_log = logging.getLogger("hangless")
# Once the abort is over and the main thread has its error, the enforcing thread ends well within this.
_ENFORCER_EXIT_TIMEOUT = 0.5


class NcclShutdown:
    """The wait for one group's NCCL backend to end, by an abort or a graceful shutdown."""

    def __init__(self, group: SupervisedGroup, communicator: Communicator, timeout: float) -> None:
        self.communicator = communicator
        self.is_overdue = False
        self.enforcer: threading.Thread | None = None
        """The thread that ends the process if the abort does not free its main thread."""
        self._group = group
        self._timeout = timeout

    def wait(self) -> None:
        """Returns once NCCL has ended or has had its time. The first time that runs out, it warns."""
        if not self.communicator.await_end(self._timeout) and not self.is_overdue:
            self.is_overdue = True
            if reason := self.communicator.why_stuck(self._timeout):
                _log.warning(
                    f"hangless: group {self._group.label} on rank {self._group.context.rank}: {reason}"
                )


class CudaState:
    """A job's state on the GPU side. Groups enter and leave it under the job lock."""

    def __init__(self) -> None:
        self.has_gpus = _cuda.has_gpus()
        self.async_errors = AsyncErrors()
        self.stream_holders: dict[int, StreamCall] = {}
        """For each stream, by its address, the last call of any group that it was ordered after."""
        self.open_groups: dict[SupervisedGroup, StreamComm] = {}
        """The CUDA halves that are not closed, each with its calls."""
        self._shutdowns: list[NcclShutdown] = []

    def add_shutdown(self, shutdown: NcclShutdown) -> None:
        """Has the job wait for this one as it ends, and forgets those that are over."""
        self._shutdowns[:] = [each for each in self._shutdowns if not each.communicator.has_ended()]
        self._shutdowns.append(shutdown)

    def await_shutdowns(self) -> None:
        while self._shutdowns:
            shutdown = self._shutdowns.pop()
            shutdown.wait()
            # It may free the group's store as it ends, and to be in torch while Python exits is a crash.
            if shutdown.enforcer and not self.async_errors.is_main_thread_unaware():
                shutdown.enforcer.join(_ENFORCER_EXIT_TIMEOUT)

    def may_hold_up_shutdown(self) -> bool:
        """Whether a graceful shutdown could block now. NCCL's waits for all work on the device."""
        if any(shutdown.is_overdue for shutdown in self._shutdowns):
            return True
        for comm in list(self.open_groups.values()):
            comm.poll_events()
            if comm.pending():
                return True
        return False
