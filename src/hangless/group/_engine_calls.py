"""Presents an engine's calls to supervision, as a `CallSource`."""

from __future__ import annotations

from msgspec import msgpack
from msgspec.structs import replace

from hangless.engines._cpu import CpuEngine
from hangless.engines._interface import Comm, Op
from hangless.engines._shm import MAX_VERDICT_BYTES
from hangless.engines._tracked import TrackedComm
from hangless.record import _notes as notes
from hangless.record._frames import sanitize
from hangless.record._verdict import Verdict
from hangless.record._writer import LedgerWriter


class EngineCalls:
    """The calls of the shared-memory engine, which keeps their records up to date by itself."""

    def __init__(self, comm: Comm, ledger: LedgerWriter) -> None:
        self._comm = comm
        self._ledger = ledger
        self._described: set[int] = set()
        """The ids of the calls whose arguments are in the ledger in full."""

    @property
    def issued(self) -> int:
        return self._comm.issued

    @property
    def completed(self) -> int:
        return self._comm.completed

    @property
    def needs_verdict(self) -> bool:
        return self._comm.alarmed

    @property
    def needs_polling(self) -> bool:
        return False

    @property
    def is_stopped(self) -> bool:
        return self._comm.stopped

    @property
    def is_out_of_memory(self) -> bool:
        return self._comm.out_of_memory

    def count_pending(self) -> int:
        return len(self._comm.pending())

    def poll(self) -> None:
        """Notes, for the calls whose verdict needs them, the arguments that do not fit in a record."""
        for op in self._comm.pending():
            if self._needs_describing(op) and op.id not in self._described:
                self._described.add(op.id)
                self._ledger.note(notes.Described(op.id, CpuEngine.arguments(op)))

    def _needs_describing(self, op: Op) -> bool:
        return op.mismatch

    def mark_rank_dead(self, group_rank: int) -> None:
        self._comm.depart(group_rank)

    def finish_up_to(self, completed: int, deadline: float) -> None:
        """In shared memory no bytes are on their way, so there is nothing to wait for."""

    def latch(self, verdict: Verdict) -> Verdict:
        fitting = verdict.message.encode()[:MAX_VERDICT_BYTES].decode(errors="ignore")
        self._comm.latch(msgpack.encode(replace(verdict, message=fitting)))
        return self.latched_verdict() or verdict

    def latched_verdict(self) -> Verdict | None:
        latched = self._comm.verdict
        return msgpack.decode(latched, type=Verdict) if latched else None

    def stop(self) -> None:
        self._comm.stop()

    def flush(self, timeout: float) -> None:
        """Lets the peers get what finished calls have sent. In shared memory they have it already."""

    def close(self) -> None:
        self._comm.close()

    def release(self, deadline: float) -> None:
        """The native engine lets go of its thread in `close`."""

    def close_after_fork(self) -> None:
        """The native engine notices a fork by itself."""


class TrackedCalls(EngineCalls):
    """The calls of an engine on Gloo or NCCL, whose records change only when a thread polls them."""

    _comm: TrackedComm

    def __init__(self, comm: TrackedComm, ledger: LedgerWriter) -> None:
        super().__init__(comm, ledger)
        self._broken: set[int] = set()
        """The ids of the calls whose error is in the ledger."""

    @property
    def needs_polling(self) -> bool:
        return bool(self._comm.pending())

    def poll(self) -> None:
        """Also notes the backend's errors. They are evidence for the diagnosis, and end no call."""
        self._comm.poll()
        for call in self._comm.pending():
            if call.error and call.id not in self._broken:
                self._broken.add(call.id)
                self._ledger.note(notes.Broken(call.id, sanitize(call.error)))
        super().poll()

    def finish_up_to(self, completed: int, deadline: float) -> None:
        for call in self._comm.pending():
            if not call.is_message and call.seq <= completed and not call.error:
                call.block(deadline)

    def flush(self, timeout: float) -> None:
        self._comm.flush(timeout)

    def release(self, deadline: float) -> None:
        self._comm.release(deadline)

    def close_after_fork(self) -> None:
        self._comm.close_after_fork()
