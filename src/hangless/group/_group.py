"""One rank's part in one process group, from its creation to its end."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from torch.distributed import DistBackendError

from hangless import _native
from hangless.engines._cpu import CpuEngine
from hangless.engines._fast_path import FORMS
from hangless.engines._interface import CommContext
from hangless.engines.multihost._comm import is_engine_thread
from hangless.group._config import GroupConfig, nanoseconds
from hangless.group._cpu import CpuGroup
from hangless.group._futures import Completer, Promise
from hangless.group.cuda._group import CudaGroup
from hangless.group.rendezvous._formation import GaveUpError
from hangless.group.rendezvous._store import RendezvousStore, SupersededError
from hangless.rank._errors import unwinding_error
from hangless.rank._lifecycle import Phase
from hangless.rank._registry import GroupRegistry
from hangless.rank._supervised import SupervisedGroup
from hangless.record._snapshot import Departure, Site
from hangless.record._verdict import Verdict, headline


class Group:
    """What a `ProcessGroup` of ours issues its calls on: a CPU half, and a CUDA half where there are GPUs.

    The halves form, fail and end together. In the ledger each is a group of its own, because the ranks
    need not interleave their CPU and CUDA calls in the same way.
    """

    # Both are set once the group has formed.
    engine: CpuEngine
    fast_path: _native.FastPath

    def __init__(
        self,
        cpu: CpuGroup,
        config: GroupConfig,
        store: RendezvousStore,
        registry: GroupRegistry,
        completer: Completer,
        new_cuda_half: Callable[[Group], CudaGroup | None],
    ) -> None:
        supervised = cpu.supervised
        self.cpu = cpu
        self.cuda: CudaGroup | None = None
        self.supervised = supervised
        """The CPU half's state, which stands for the whole group."""
        self.context = supervised.context
        sites = supervised.context.sites
        self.sites: Any = sites.nearest if config.settings.call_sites == "off" else sites
        self.membership = supervised.membership
        self.rank = supervised.rank
        self.size = supervised.size
        self.label = supervised.label
        self.options = config.options
        self.settings = config.settings
        self.takeover = config.takeover
        self.store = store
        self.completer = completer
        self.set_timeout(config.settings.timeout or config.timeout)
        self.hook: Promise | None = None
        """The last future that got callbacks during a backward pass; see `Promise.hold_back_later_calls`."""
        self.allows_shortcut = True
        """Whether calls may bypass `CallRunner._run`, by `fast_path` or as repeats of CUDA calls."""
        self._registry = registry
        self._new_cuda_half = new_cuda_half
        supervised.owner = self

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.timeout_ns = nanoseconds(timeout)

    def name_for(self, descendant: str) -> str:
        """A name for a group made from this one. All ranks agree on it, and it does not grow with depth."""
        return f"{descendant}-{hashlib.blake2b(self.membership.key.encode(), digest_size=6).hexdigest()}"

    def is_idle(self) -> bool:
        """Whether both halves are healthy and have no call pending."""
        return self.supervised.is_idle() and (self.cuda is None or self.cuda.supervised.is_idle())

    # Forming

    def form(self, memory: int | None = None, failing_as: str = "gave up creating the group") -> None:
        """Waits for all members and opens the group. If that fails, it closes the group and raises.

        `memory` is the descriptor of memory that the members share already, as after a shrink.
        `failing_as` is how the ledger then says that this rank left.
        """
        try:
            self._form(memory)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self.abort(type(error).__name__, interrupted=True)
            failure = None if isinstance(error, SupersededError) else error
            self.close(self.context.departure(failing_as, failure))
            raise

    def _form(self, memory: int | None) -> None:
        supervised = self.supervised
        ledger = self.context.ledger.native
        if ledger is None:
            raise DistBackendError(
                "hangless: the default group was destroyed while another was being created"
            )
        creation = supervised.record_creation(ledger, self.timeout_ns)
        with contextlib.closing(self.cpu.formation) as formation:
            with contextlib.suppress(GaveUpError):
                formation.run(creation, memory, self.timeout_ns)
                self._open(ledger, creation)
            if supervised.early_verdict:
                self.apply_verdict(supervised.early_verdict.verdict)
        if supervised.calls is None:
            raise self.error()
        # The watchdog could not pass on the deaths that it heard of before there were engines.
        for global_rank in list(self._registry.dead):
            supervised.mark_rank_dead(global_rank)
            if self.cuda:
                self.cuda.supervised.mark_rank_dead(global_rank)

    def _open(self, ledger: _native.Ledger, creation: _native.Entry) -> None:
        # With the lock, a verdict finds the group either forming or with both halves open.
        with self.context.ledger.lock:
            if self.supervised.phase is not Phase.FORMING:  # Another thread has closed it.
                return
            self.engine = self.cpu.open(self._comm_context(self.supervised, ledger))
            self.fast_path = self._new_fast_path()
            if cuda := self._new_cuda_half(self):
                cuda.open(self._comm_context(cuda.supervised, ledger), self.timeout_ns)
                self._registry.add(cuda.supervised)
                self.cuda = cuda
            self.supervised.mark_formed(creation)

    def _new_fast_path(self) -> _native.FastPath:
        sites = self.sites
        compares_sites = self.settings.call_sites != "off"
        # Only the nearest sites have tables that native code can search.
        roles, by_line = (None, None) if compares_sites else (sites.roles, sites.by_line)
        # It skips itself and the two frames that native code skips. Otherwise their keys would differ.
        find_site = partial(sites.here, 3)
        return _native.FastPath(
            FORMS, self.engine.comm, self.rank, self.size, find_site, roles, by_line, compares_sites
        )

    def _comm_context(self, half: SupervisedGroup, ledger: _native.Ledger) -> CommContext:
        return CommContext(
            rank=self.rank,
            size=self.size,
            ledger=ledger,
            lock=self.context.ledger.lock,
            group=half.index,
            alarm_fd=self.context.alarm_fd,
            completion_fd=self.completer.fd,
            sites_must_agree=self.settings.call_sites == "error",
        )

    # Failing

    def apply_verdict(self, verdict: Verdict) -> None:
        """Fails both halves, whichever of them the verdict is about. The order matters:

        1. The verdict is latched, so that no later one replaces it. In shared memory that binds all ranks.
        2. The calls are stopped, which wakes the threads that wait for them.
        3. The failure is noted in the ledger, so that this rank counts as a victim even if it exits.
        4. The threads that could read an unfinished CUDA call's output get the error.
        5. Only then is NCCL aborted, because that lets the streams go on with garbage.
        """
        with self.context.ledger.lock:
            standing = self.supervised.mark_failed(verdict)  # Steps 1 to 3.
            if standing is None:
                return
            if self.cuda and self.cuda.supervised.is_running:
                self.cuda.mark_failed(standing)  # The same for that half.
                self.cuda.interrupt_threads(standing)
                self.cuda.abort_nccl()
        self.log_abort(headline(standing))

    def log_abort(self, reason: str) -> None:
        issued, completed = self.supervised.issued_and_completed()
        # If only the CUDA half had calls to tell of, its line is enough.
        if not (self.cuda and self.cuda.was_used and issued <= completed):
            self.cpu.log_abort(reason)

    def abort(self, reason: str, site: Site | None = None, *, interrupted: bool = False) -> None:
        """Stops this rank's CPU calls at once. The verdict that follows fails the rest."""
        self.supervised.abort(reason, site, interrupted=interrupted)

    def on_exception(self, error: BaseException) -> None:
        """Tells the peers if an exception inside a call, as from a signal handler, has stopped a half."""
        if self.cuda:
            self.cuda.supervised.on_exception(error)
        self.supervised.on_exception(error)

    def error(self) -> Exception:
        """The exception to raise for a CPU call that has failed."""
        return self.supervised.error()

    # Ending

    def destroy(self) -> None:
        """Ends the group: gracefully after a clean run, and with an abort while an exception unwinds."""
        error = unwinding_error()
        how = "destroyed the group"
        if self.supervised.owner:
            self.supervised.leave(how, error, may_drain=error is None)
        elif self.cuda and self.cuda.supervised.owner:  # Ctrl-C kept an earlier call from closing that half.
            self.close(self.context.departure(how, error))

    def drain(self) -> None:
        if self.cuda:
            self.cuda.drain()
        self.cpu.drain()

    def close(self, departure: Departure) -> None:
        """Aborts whatever is pending. No peer can hold that up for longer than `abort_timeout`."""
        if is_engine_thread():  # A finalizer has called this, and the engine cannot join its own thread.
            self.context.defer(partial(self.close, departure))
            return
        try:
            # The CUDA half first: closing the rank's last group closes the job.
            if self.cuda:
                self.cuda.close(departure)
            self.cpu.flush(departure)
        finally:
            try:
                self.cpu.close(departure)
            finally:
                self.hook = None  # It refers to this group, and to a call's tensors.

    def close_after_fork(self) -> None:
        self.cpu.close_after_fork()
