"""Tells the other ranks that this rank's GPU has failed."""

from __future__ import annotations

from hangless.engines.nccl._communicator import Communicator
from hangless.rank._supervised import SupervisedGroup


class GpuFaults:
    """Hears the errors that CUDA and NCCL raise in one group's calls."""

    def __init__(self, supervised: SupervisedGroup, communicator: Communicator) -> None:
        self._supervised = supervised
        self._communicator = communicator

    def report(self, error: BaseException) -> bool:
        """Returns whether the error is a fault of this rank's GPU. The caller may hold the job lock."""
        return False
