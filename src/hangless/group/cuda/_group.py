"""The half of a group that serves CUDA tensors: it connects NCCL, and ends it."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from hangless._options import TRUE_WORDS, Settings
from hangless.compat import _cuda, _nccl, _world
from hangless.diagnosis._text import fold, plural
from hangless.engines._interface import CommContext, Op
from hangless.engines._tracked import CallMetadata
from hangless.engines.nccl._call import CudaCallInfo, StreamCall
from hangless.engines.nccl._communicator import Communicator
from hangless.engines.nccl._launching import StreamComm
from hangless.group._draining import Drainer
from hangless.group._engine_calls import TrackedCalls
from hangless.group.cuda._gpu_faults import GpuFaults
from hangless.group.cuda._state import CudaState, NcclShutdown
from hangless.group.rendezvous._store import RendezvousStore
from hangless.rank._lifecycle import Phase
from hangless.rank._supervised import SupervisedGroup
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._agreement import PAIRWISE
from hangless.record._snapshot import Departure
from hangless.record._verdict import Cause, Verdict, headline
from hangless.system._threads import start_thread

_log = logging.getLogger("hangless")
# The values of TORCH_NCCL_ASYNC_ERROR_HANDLING with which stock torch ends the process after an error.
_MODES_THAT_KILL = ("", "1", "3")
# A call that has waited this long gets its sizes noted, in case they are what the ranks disagree on.
_DESCRIBE_DELAY_NS = 200_000_000
# An abort can let a peer's call finish with garbage, so the peers get this long to hear the verdict first.
_ABORT_DELAY = 0.1
# Between two checks of whether the main thread has raised its error.
_DELIVERY_CHECK_INTERVAL = 0.01
# After these, even calls that have finished may have been paired with the wrong calls of other ranks.
_CAUSES_THAT_SPOIL_FINISHED_CALLS = (Cause.MISMATCH, Cause.DEADLOCK)


class _StreamCalls(TrackedCalls):
    """The CUDA half's calls. NCCL compares no sizes, so the diagnosis does that for a call that stalls."""

    def _needs_describing(self, op: Op) -> bool:
        is_stalled = isinstance(op, StreamCall) and op.kind in PAIRWISE and op.waited >= _DESCRIBE_DELAY_NS
        return is_stalled or op.mismatch


class CudaGroup:
    """Holds a group's NCCL backend, which is made only when a CUDA call or a `device_id` needs it."""

    comm: StreamComm  # Set by `open`.

    def __init__(
        self,
        supervised: SupervisedGroup,
        group_name: str,
        settings: Settings,
        store: RendezvousStore,
        state: CudaState,
        drainer: Drainer,
        fail_both_halves: Callable[[Verdict], None],
    ) -> None:
        self.supervised = supervised
        self.context = supervised.context
        self.settings = settings
        self.async_errors = state.async_errors
        self.communicator = Communicator(self._new_nccl)
        self.blocking_wait = _nccl.user_value("TORCH_NCCL_BLOCKING_WAIT") in TRUE_WORDS
        error_mode = _nccl.user_value("TORCH_NCCL_ASYNC_ERROR_HANDLING")
        self._may_kill = error_mode in _MODES_THAT_KILL and not self.blocking_wait
        self._names = _nccl.GroupNames(group_name, supervised.membership.title, supervised.membership.members)
        self._store = store
        self._state = state
        self._drainer = drainer
        self._fail_both_halves = fail_both_halves
        self._shutdown = NcclShutdown(supervised, self.communicator, settings.abort_timeout)
        self._has_unseen_calls = False
        self._unfinished: list[StreamCall] = []
        """The calls that were still on the GPU when the group failed or was closed."""
        supervised.owner = self

    @property
    def was_used(self) -> bool:
        """Whether any call or connection has reached a GPU."""
        return self.communicator.device is not None

    def open(self, comm_context: CommContext, timeout_ns: int) -> None:
        """Opens this half, which waits for no peer. The caller holds the job lock."""
        creation = self.supervised.record_creation(comm_context.ledger, timeout_ns)
        self.comm = StreamComm(comm_context, self.communicator, self._state.stream_holders)
        self.comm.is_gpu_fault = GpuFaults(self.supervised, self.communicator).report
        self.supervised.calls = _StreamCalls(self.comm, self.context.ledger)
        self.supervised.mark_formed(creation)
        self._state.open_groups[self.supervised] = self.comm

    def note_unseen_calls(self) -> None:
        """Notes that a CUDA graph may run calls of this group at any time, with no record of them."""
        if not self._has_unseen_calls:
            self._has_unseen_calls = True
            self.context.ledger.note(notes.CapturedUnseen(self.supervised.index))

    # Connecting

    def _nccl_store(self, key: str) -> _world.Store:
        store = _nccl.with_own_connection(self._store.store())
        return _world.PrefixStore(f"{self._store.prefix}/nccl/{key}", store)  # type: ignore[no-any-return]

    def nccl_options(self) -> Any:
        """The backend's `Options`. Torch 2.16 asks every new group for them, so this must not start CUDA."""
        if nccl := self.communicator.nccl:
            return nccl.backend.options
        return _nccl.options_for(self.settings.backend_options, self._names)

    def _new_nccl(self) -> _nccl.Nccl:
        device = _cuda.current_device() if self.communicator.device is None else self.communicator.device
        store = self._nccl_store(self.supervised.membership.key)
        return _nccl.new_nccl(store, self.supervised.rank, self._names, self.settings.backend_options, device)

    def _run_on_host(self, kind: int, device: int, timeout_ns: int, run: Callable[[], Any]) -> Any:
        """Runs a step in which all ranks wait for each other on the host, with a record like any call's."""
        site = self.context.sites.here().number
        call = StreamCall(self.comm, CudaCallInfo(CallMetadata(kind), kind), site, timeout_ns)
        try:
            result = self.comm.run_on_host(call, device, run)
        except BaseException as error:
            self.supervised.on_exception(error)
            raise
        if call.state != layout.DONE:
            raise self.supervised.error()
        return result

    def connect(self, device: int, timeout_ns: int) -> None:
        """Connects NCCL now and not at the first call, unless its options ask for the latter."""
        if not _nccl.is_lazy(self.settings.backend_options):
            self._run_on_host(layout.CREATE, device, timeout_ns, lambda: self.communicator.connect(device))

    def split(self, ranks: Sequence[int], name: str, options: Any, timeout_ns: int) -> _nccl.Nccl | None:
        """This rank's backend from NCCL's own split. All of the group's ranks call it.

        None if `ranks` is empty, or if this group is not connected. Then children connect by themselves.
        """
        parent = self.communicator.nccl
        device = self.communicator.device
        if parent is None or device is None or not self.communicator.is_connected:
            return None
        members = [self._names.members[rank] for rank in ranks]
        names = _nccl.GroupNames(name, f"{self._names.description}:split", members)

        def split() -> _nccl.Nccl | None:
            return _nccl.split_nccl(parent, device, self._nccl_store(name), ranks, names, options)

        with _nccl.environment.disarmed():
            return self._run_on_host(layout.SPLIT, device, timeout_ns, split)  # type: ignore[no-any-return]

    # Failing. `Group.apply_verdict` has the order of these steps, and holds the job lock for them.

    def apply_verdict(self, verdict: Verdict) -> None:
        self._fail_both_halves(verdict)

    def mark_failed(self, verdict: Verdict) -> None:
        self._find_unfinished_calls()  # First: afterwards all calls count as failed, and none is polled.
        if standing := self.supervised.mark_failed(verdict):
            self.log_abort(headline(standing))

    def _find_unfinished_calls(self) -> None:
        self.comm.poll_events()
        self._unfinished = self.comm.interrupted + self.comm.pending_on_streams()

    def interrupt_threads(self, verdict: Verdict) -> None:
        """Raises the verdict in the threads that have issued calls, if any output could be garbage."""
        spoils_finished_calls = verdict.cause in _CAUSES_THAT_SPOIL_FINISHED_CALLS and self.comm.issued
        if self._unfinished or self._has_unseen_calls or spoils_finished_calls:
            self.async_errors.arm(verdict, self.comm.threads, self)

    def abort_nccl(self) -> None:
        """Begins the abort, and returns at once."""
        may_be_running = self._unfinished or self._has_unseen_calls
        self.communicator.end(abort=True, after=_ABORT_DELAY if may_be_running else 0.0)
        if not self.communicator.has_ended() or self.async_errors.undelivered:
            # At exit no thread may start. Then the job waits for the abort itself.
            with contextlib.suppress(RuntimeError):
                self._shutdown.enforcer = start_thread("abort", self._enforce_abort)

    def _enforce_abort(self) -> None:
        """Waits for the abort. Ends the process if its main thread stays stuck, as stock torch would."""
        timeout = self.settings.abort_timeout
        deadline = time.monotonic() + _ABORT_DELAY + timeout
        self._shutdown.wait()
        while self.async_errors.is_main_thread_unaware() and self._may_kill:
            if self.async_errors.is_main_thread_in_our_wait():
                deadline = time.monotonic() + timeout
            if time.monotonic() > deadline:
                _log.error(
                    f"hangless: ending rank {self.context.rank}, whose main thread has not come back to "
                    f"Python to get its error within {timeout:g} s (abort_timeout). "
                    f"The error: {self.supervised.verdict}\n"
                    "To let it live, set TORCH_NCCL_ASYNC_ERROR_HANDLING=2."
                )
                with contextlib.suppress(Exception):
                    sys.stderr.flush()
                os._exit(1)
            time.sleep(_DELIVERY_CHECK_INTERVAL)

    def log_abort(self, reason: str) -> None:
        if not self.was_used:
            return
        streams = fold((call.id, (call.stream.cuda_stream, call.is_internal)) for call in self._unfinished)
        pending = []
        for (stream, is_internal), ids in streams.items():
            remark = " (NCCL ran that on an internal stream)" if is_internal else ""
            pending.append(f"{plural(len(ids), 'call')} issued on stream {stream:#x}{remark}")
        calls = ", ".join(pending) or "no call pending"
        self.supervised.log_abort(f"engine nccl, device cuda:{self.communicator.device}, {calls}", reason)

    # Ending

    def drain(self) -> None:
        with self.async_errors.while_leaving(self):  # Destroying a group returns, whatever became of it.
            self._drainer.drain(self.supervised, self.comm, self.settings.abort_timeout)
            # A verdict that has ended the wait may still be interrupting threads, with the lock held.
            # This thread must count as leaving until that is over.
            with self.context.ledger.lock:
                pass

    def close(self, departure: Departure) -> None:
        """Shuts NCCL down gracefully if nothing is amiss, and otherwise aborts it."""
        if self.context.forked or self.supervised.phase is Phase.CLOSED:
            return
        try:
            # On a GPU, even a script's synchronous calls may still be running when it ends.
            if departure.how == "exited" and not departure.failure:
                self.drain()
        finally:
            self._close(departure)

    def _close(self, departure: Departure) -> None:
        with self.context.ledger.lock:
            was_running = self.supervised.is_running
            if was_running:
                self._find_unfinished_calls()
            self._state.open_groups.pop(self.supervised, None)
            self._state.add_shutdown(self._shutdown)
            must_abort = self._unfinished or departure.failure or departure.how == "exited"
            is_graceful = was_running and not must_abort
            try:
                self.supervised.mark_closed(departure, self.settings.abort_timeout)
                # As after a failure, the threads hear of the unfinished calls before the abort frees them.
                if was_running and self._unfinished and self.supervised.verdict:
                    self.async_errors.arm(self.supervised.verdict, self.comm.threads, self)
            finally:
                if is_graceful:
                    self.communicator.end(abort=False)
                else:
                    self.abort_nccl()
        # If other groups could hold it up, the job waits for all of them together when it ends.
        if is_graceful and not self._state.may_hold_up_shutdown():
            self._shutdown.wait()

    def close_after_fork(self) -> None:
        self.comm.close_after_fork()
