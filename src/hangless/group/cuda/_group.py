"""The part of a group that serves CUDA tensors. It lives and fails with the rest.

In the ledger it is a group of its own, since CPU and CUDA calls need not come in one order.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from hangless import _native
from hangless._options import YES
from hangless.compat import _cuda, _nccl, _world
from hangless.diagnosis._text import fold, plural
from hangless.engines._interface import Op
from hangless.engines._tracked import CallMetadata
from hangless.engines.multihost._plans import PAIRWISE
from hangless.engines.nccl._communicator import Communicator
from hangless.engines.nccl._launching import StreamComm
from hangless.engines.nccl._polling import CudaCallInfo, StreamCall
from hangless.group._group import Group
from hangless.rank._lifecycle import Event, Phase
from hangless.record import _layout as layout
from hangless.record._snapshot import Departure, Membership
from hangless.record._verdict import Cause, Verdict
from hangless.system._threads import start_thread

_log = logging.getLogger("hangless")
_MODES_THAT_KILL = ("", "1", "3")
_INTERNAL = " (NCCL ran that on an internal stream)"
_STALLED_NS = 200_000_000
# An abort can let a peer's call finish with garbage, so the peers get this long to hear the verdict first.
_HEAD_START = 0.1
_SPOILS_FINISHED_CALLS = (Cause.MISMATCH, Cause.DEADLOCK)


class CudaGroup(Group):
    comm: StreamComm

    def __init__(self, whole: Group, index: int, membership: Membership) -> None:
        super().__init__(
            whole.job, index, membership, whole.timeout, whole.options, whole.settings, whole.board
        )
        self.whole = whole
        self.blocking_wait = _nccl.environment.users_value("TORCH_NCCL_BLOCKING_WAIT") in YES
        mode = _nccl.environment.users_value("TORCH_NCCL_ASYNC_ERROR_HANDLING")
        self._may_kill = mode in _MODES_THAT_KILL and not self.blocking_wait
        self.communicator = Communicator(self._new_nccl)
        self._unfinished: list[StreamCall] = []
        self._has_said_stuck = False

    def open(self, ledger: _native.Ledger) -> None:
        """Hold the lock. NCCL itself is made only once it is needed."""
        self._creation = self._record_creation(ledger)
        self._creation.finish(True)
        self.comm = StreamComm(self._place(ledger), self.communicator, self.job.stream_holders)
        self._comm = self._wrapping = self.comm
        self._move(Event.FORMED)

    def _store(self, key: str) -> _world.Store:
        store = _nccl.own_connection(self.board.store())
        return _world.PrefixStore(f"{self.board.prefix}/nccl/{key}", store)  # type: ignore[no-any-return]

    def _names(self) -> _nccl.Names:
        return _nccl.Names(self.whole.membership.name, self.title, self.membership.members)

    def nccl_options(self) -> Any:
        """Torch 2.16 asks every new group for them, which must not bring CUDA up."""
        nccl = self.communicator.nccl
        return (
            nccl.backend.options if nccl else _nccl.options_for(self.settings.backend_options, self._names())
        )

    def _new_nccl(self) -> _nccl.Nccl:
        device = _cuda.current_device() if self.communicator.device is None else self.communicator.device
        store = self._store(self.membership.key)
        return _nccl.new_nccl(store, self.rank, self._names(), self.settings.backend_options, device)

    def _supervise(self, kind: int, device: int, run: Callable[[], Any]) -> Any:
        """Something that all ranks do on the host, with a record like any call's."""
        site = self.job.sites.here().number
        call = StreamCall(self.comm, CudaCallInfo(CallMetadata(kind), kind), site, self.whole.timeout_ns)
        try:
            result = self.comm.run_on_host(call, device, run)
        except BaseException as error:
            self.on_exception(error)
            raise
        if call.state != layout.DONE:
            raise self.error()
        return result

    def connect(self, device: int) -> None:
        if not _nccl.is_lazy(self.settings.backend_options):
            self._supervise(layout.CREATE, device, lambda: _nccl.connect(self.communicator.get(), device))
            self.communicator.is_connected = True

    def split(self, ranks: Sequence[int], name: str, options: Any) -> _nccl.Nccl | None:
        """NCCL's own split, if the parent is connected. Otherwise children connect by themselves."""
        parent, device = self.communicator.nccl, self.communicator.device
        if parent is None or device is None or not self.communicator.is_connected:
            return None
        names = _nccl.Names(name, f"{self.title}:split", [self.membership.members[rank] for rank in ranks])
        with _nccl.environment.disarmed():
            return self._supervise(  # type: ignore[no-any-return]
                layout.SPLIT,
                device,
                lambda: _nccl.split_nccl(parent, device, self._store(name), ranks, names, options),
            )

    def _needs_describing(self, op: Op) -> bool:
        stalled = isinstance(op, StreamCall) and op.kind in PAIRWISE and op.waited >= _STALLED_NS
        return stalled or op.mismatch

    def _fail(self, verdict: Verdict) -> None:
        self.whole._fail(verdict)

    def go_down(self, verdict: Verdict) -> None:
        """An abort lets the streams go on with garbage. So first the verdict, then the threads, then that."""
        with self.job.ledger.lock:
            if self.phase not in (Phase.OPEN, Phase.DRAINING):
                return
            self._take_stock()
            super()._fail(verdict)
            if self._unfinished or (verdict.cause in _SPOILS_FINISHED_CALLS and self.comm.issued):
                self.job.arming.arm(verdict, self.comm.threads, self)
            self._abort_backend()

    def _take_stock(self) -> None:
        self.comm.poll_events()
        self._unfinished = self.comm.interrupted + self.comm.pending_on_streams()

    def _abort_backend(self) -> None:
        self.communicator.end(abort=True, after=_HEAD_START * bool(self._unfinished))
        if not self.communicator.has_ended() or self.job.arming.undelivered:
            with contextlib.suppress(RuntimeError):  # At exit. Then the job waits for the abort itself.
                start_thread("abort", self._see_it_through)

    def _see_it_through(self) -> None:
        patience = self.settings.abort_timeout
        deadline = time.monotonic() + _HEAD_START + patience
        self.await_end()
        while self.job.arming.is_main_thread_unaware() and self._may_kill:
            if self.job.arming.is_main_thread_in_our_wait():
                deadline = time.monotonic() + patience
            if time.monotonic() > deadline:
                _log.error(
                    f"hangless: ending rank {self.job.rank}, whose main thread has not come back to Python "
                    f"to get its error within {patience:g} s (abort_timeout). "
                    f"TORCH_NCCL_ASYNC_ERROR_HANDLING=2 lets it live. The error: {self.verdict}"
                )
                with contextlib.suppress(Exception):
                    sys.stderr.flush()
                os._exit(1)
            time.sleep(0.01)

    def await_end(self) -> None:
        patience = self.settings.abort_timeout
        if not self.communicator.await_end(patience) and not self._has_said_stuck:
            self._has_said_stuck = True
            if reason := self.communicator.why_stuck(patience):
                _log.warning(f"hangless: group {self.label} on rank {self.job.rank}: {reason}")

    def _drain_if_open(self) -> None:
        with self.job.arming.while_leaving(self):  # Destroying a group returns, whatever became of it.
            super()._drain_if_open()
            with self.job.ledger.lock:  # A verdict that has ended the wait is still arming threads.
                pass

    def close(self, departure: Departure) -> None:
        if self.job.forked or self.phase is Phase.CLOSED:
            return
        is_exit = departure.how == "exited"
        try:
            if is_exit and not departure.failure:  # Even a script's synchronous calls may still be running.
                self._drain_if_open()
        finally:
            self._close_streams(departure, is_exit)

    def _close_streams(self, departure: Departure, is_exit: bool) -> None:
        with self.job.ledger.lock:
            is_sound = self.phase in (Phase.OPEN, Phase.DRAINING)
            if is_sound:
                self._take_stock()
            self.job.ending_gpus[:] = [g for g in self.job.ending_gpus if not g.communicator.has_ended()]
            self.job.ending_gpus.append(self)
            is_clean = is_sound and not (self._unfinished or departure.failure or is_exit)
            try:
                self._close(departure)
                if is_sound and self._unfinished and self.verdict:
                    self.job.arming.arm(self.verdict, self.comm.threads, self)
            finally:
                self.communicator.end(abort=False) if is_clean else self._abort_backend()
        if is_clean and not self._may_be_held_up():
            self.await_end()

    def _may_be_held_up(self) -> bool:
        """NCCL's shutdown waits for the whole device. Then the job waits for all groups together."""
        others = [group.gpu for group in self.job.open_groups() if group.gpu and group.gpu is not self]
        return any(gpu._has_said_stuck for gpu in self.job.ending_gpus) or any(
            gpu._is_busy() for gpu in others
        )

    def _is_busy(self) -> bool:
        self.comm.poll_events()
        return bool(self.pending())

    def _log_abort(self, reason: str) -> None:
        if self.communicator.device is not None:
            super()._log_abort(reason)

    def _whereabouts(self) -> str:
        streams = fold((call.id, (call.stream.cuda_stream, call.is_internal)) for call in self._unfinished)
        pending = [
            f"{plural(len(ids), 'call')} issued on stream {stream:#x}{_INTERNAL * internal}"
            for (stream, internal), ids in streams.items()
        ]
        return (
            f"engine nccl, device cuda:{self.communicator.device}, {', '.join(pending) or 'no call pending'}"
        )
