"""The half of a group that serves CPU tensors."""

from __future__ import annotations

from hangless.engines._cpu import CpuEngine
from hangless.engines._interface import CommContext
from hangless.engines._tracked import TrackedComm
from hangless.group._draining import Drainer
from hangless.group._engine_calls import EngineCalls, TrackedCalls
from hangless.group.rendezvous._formation import Formation
from hangless.rank._supervised import SupervisedGroup
from hangless.record._snapshot import Departure


class CpuGroup:
    """Holds the engine that a group's formation gave it, from its opening to its close."""

    def __init__(
        self, supervised: SupervisedGroup, formation: Formation, drainer: Drainer, abort_timeout: float
    ) -> None:
        self.supervised = supervised
        self.formation = formation
        self._drainer = drainer
        self._abort_timeout = abort_timeout
        self._engine: CpuEngine | None = None
        self._calls: EngineCalls | None = None

    def open(self, comm_context: CommContext) -> CpuEngine:
        """Starts the engine, once the ranks have met. The caller holds the job lock."""
        engine = self._engine = self.formation.engine(comm_context)
        ledger = self.supervised.context.ledger
        if isinstance(engine.comm, TrackedComm):
            self._calls = TrackedCalls(engine.comm, ledger)
        else:
            self._calls = EngineCalls(engine.comm, ledger)
        self.supervised.calls = self._calls
        return engine

    def drain(self) -> None:
        if self._engine:
            self._drainer.drain(self.supervised, self._engine.comm, self._abort_timeout)

    def flush(self, departure: Departure) -> None:
        """Lets peers on other hosts get what finished calls have sent. A rank that failed does not wait."""
        if self._calls:
            self._calls.flush(0 if departure.failure else self._abort_timeout)

    def close(self, departure: Departure) -> None:
        self.supervised.mark_closed(departure, self._abort_timeout)

    def close_after_fork(self) -> None:
        self.formation.close_meeting()
        if self._calls:
            self._calls.close_after_fork()

    def log_abort(self, reason: str) -> None:
        self.supervised.log_abort(f"engine {self.formation.engine_name}, device cpu, no stream", reason)
