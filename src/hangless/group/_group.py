"""One rank's part in one group, from its creation to its end."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from msgspec import msgpack
from msgspec.structs import replace
from torch.distributed import DistBackendError

from hangless import _native
from hangless._options import Options, Settings
from hangless.diagnosis._abandoned import abandoned
from hangless.engines._cpu import CpuEngine
from hangless.engines._interface import Comm, CommContext, Op
from hangless.engines._shm import MAX_VERDICT_BYTES
from hangless.engines._tracked import TrackedComm
from hangless.engines.multihost._comm import is_engine_thread
from hangless.group._takeover import Takeover
from hangless.group.rendezvous._formation import Formation, GaveUpError
from hangless.group.rendezvous._store import RendezvousStore, SupersededError
from hangless.rank._errors import CollectiveError
from hangless.rank._lifecycle import TRANSITIONS, Event, Phase
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._frames import sanitize
from hangless.record._snapshot import Abort, Departure, Membership, Site
from hangless.record._verdict import Cause, Verdict, headline

if TYPE_CHECKING:
    from hangless.group._futures import Promise
    from hangless.group.cuda._group import CudaGroup
    from hangless.rank._job import Job

_log = logging.getLogger("hangless")
_FOREVER = 2**62
# For a call that a peer has finished to finish here too, before a verdict fails it.
_SETTLING = 0.5
# The watchdog gives a stopped group its verdict well within this, with or without the monitor.
_VERDICT_PATIENCE = 5.0


def nanoseconds(duration: timedelta) -> int:
    """To torch, zero means no limit."""
    return min(int(duration.total_seconds() * 1e9), _FOREVER) or _FOREVER


class Group:
    engine: CpuEngine  # Once formed.

    def __init__(
        self,
        job: Job,
        index: int,
        membership: Membership,
        timeout: timedelta,
        options: Options,
        settings: Settings,
        board: RendezvousStore,
    ) -> None:
        self.job = job
        self.board = board
        self.membership = membership
        self.options = options
        self.settings = settings
        self.rank = membership.members.index(job.rank)
        self.size = len(membership.members)
        self.set_timeout(timeout)
        self.phase = Phase.FORMING
        self.verdict: Verdict | None = None
        self.departure: Departure | None = None
        self.has_shrunk = False
        self.hook: Promise | None = None
        """The last future that got callbacks during a backward pass; see `Promise.hold_back_later_calls`."""
        self.allows_shortcut = settings.call_sites == "off"
        """Whether an all-reduce may be issued by `_native.all_reduce_again`."""
        self.takeover: Takeover | None = None
        self.gpu: CudaGroup | None = None
        self._index = index
        self._comm: Comm | None = None
        self._wrapping: TrackedComm | None = None
        self._creation: _native.Entry | None = None
        self._formation = Formation(self)
        self._aborted = False
        self._described: set[int] = set()
        self._broken: set[int] = set()
        self._settled = threading.Event()  # It has a verdict, or is closed.

    @property
    def title(self) -> str:
        return self.membership.title

    @property
    def label(self) -> str:
        return f'"{self.title}"'

    def name_for(self, descendant: str) -> str:
        """A name on which all ranks agree, and that stays short however deep the descent."""
        return f"{descendant}-{hashlib.blake2b(self.membership.key.encode(), digest_size=6).hexdigest()}"

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout, self.timeout_ns = timeout, nanoseconds(timeout)

    def _move(self, event: Event) -> bool:
        following = TRANSITIONS[self.phase].get(event)
        self.phase = following or self.phase
        return following is not None

    def _counts(self) -> tuple[int, int]:
        return (self._comm.issued, self._comm.completed) if self._comm else (0, -1)

    def form(self, memory: int | None = None, failing_as: str = "gave up creating the group") -> None:
        """Waits for all members, unless they share `memory` already."""
        try:
            job, ledger = self.job, self.job.ledger.native
            if ledger is None:
                raise DistBackendError(
                    "hangless: the default group was destroyed while another was being created"
                )
            creation = self._creation = self._record_creation(ledger)
            with contextlib.closing(self._formation):
                with contextlib.suppress(GaveUpError):
                    self._formation.run(creation, memory)
                    self._open(ledger, creation)
                if self._formation.verdict:
                    self._fail(self._formation.verdict)
            if self._comm is None:
                raise self.error()
            for rank, group in itertools.product(list(job.dead), filter(None, (self, self.gpu))):
                group.mark_rank_dead(rank)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self.abort(type(error).__name__, interrupted=True)
            self.close(self.job.departure(failing_as, None if isinstance(error, SupersededError) else error))
            raise

    def _record_creation(self, ledger: _native.Ledger) -> _native.Entry:
        site = self.job.sites.here().number
        creation = _native.Entry(ledger, self._index, 0, layout.CREATE, site, self.timeout_ns, 1)
        creation.hold()
        return creation

    def _place(self, ledger: _native.Ledger) -> CommContext:
        job, must_agree = self.job, self.settings.call_sites == "error"
        return CommContext(
            self.rank,
            self.size,
            ledger,
            job.ledger.lock,
            self._index,
            job.alarm_fd,
            job.completer.fd,
            must_agree,
        )

    def _open(self, ledger: _native.Ledger, creation: _native.Entry) -> None:
        with self.job.ledger.lock:
            if self.phase is Phase.FORMING:
                self.engine = self._formation.engine(self._place(ledger))
                self._comm = self.engine.comm
                self._wrapping = self._comm if isinstance(self._comm, TrackedComm) else None
                self.gpu = self.job.add_gpu_part(self, ledger)
                creation.finish(True)
                self._move(Event.FORMED)

    def mark_rank_dead(self, rank: int) -> None:
        """From now on, a call that is blocked on this dead rank raises the alarm."""
        if self._comm and rank in self.membership.members:
            self._comm.depart(self.membership.members.index(rank))

    def is_idle(self) -> bool:
        self._adopt_latched_verdict()
        is_idle = self.phase is Phase.OPEN and not self._aborted and not self.pending()
        return is_idle and (self.gpu is None or self.gpu.is_idle())

    def pending(self) -> Sequence[Op]:
        return self._comm.pending() if self._comm else []

    def poll(self) -> bool:
        """The watchdog's round. Returns whether the group is waiting for a verdict."""
        self._adopt_latched_verdict()
        if self.phase in (Phase.FAILED, Phase.CLOSED):
            return False
        if self._wrapping:
            self._wrapping.poll()
            for call in self._wrapping.pending():
                if call.error and call.id not in self._broken:
                    self._broken.add(call.id)
                    self.job.ledger.note(notes.Broken(call.id, sanitize(call.error)))
        for op in self.pending():
            if self._needs_describing(op) and op.id not in self._described:
                self._described.add(op.id)
                self.job.ledger.note(notes.Described(op.id, CpuEngine.arguments(op)))
        return self._formation.alarmed or self._aborted or bool(self._comm and self._comm.alarmed)

    def _needs_describing(self, op: Op) -> bool:
        return op.mismatch

    def _adopt_latched_verdict(self) -> None:
        if self._comm and self.verdict is None and (latched := self._comm.verdict):
            self.fail(msgpack.decode(latched, type=Verdict))

    def needs_polling(self) -> bool:
        """Whether it has calls that only the watchdog may be there to look at."""
        return bool(self._wrapping and self._wrapping.pending())

    def fail(self, verdict: Verdict, completed: int = -1) -> None:
        """What a peer has finished, the forming or the calls up to `completed`, is finished here too."""
        with self.job.ledger.lock:
            if self.phase is Phase.FORMING:
                self._formation.hear(verdict, completed >= 0)
                return
        if self._wrapping and self.verdict is None:
            deadline = time.monotonic() + _SETTLING
            for call in self._wrapping.pending():
                if not call.is_message and call.seq <= completed and not call.error:
                    call.block(deadline)
        self._fail(verdict)

    def _fail(self, verdict: Verdict) -> None:
        with self.job.ledger.lock:
            if not self._move(Event.FAIL):
                return
            self.verdict = _latch(self._comm, verdict) if self._comm else verdict
            if self._comm:
                self._comm.stop()
            self.job.had_verdict = True
            self.job.ledger.note(notes.Failed(self._index, self.verdict, time.monotonic(), *self._counts()))
            self._settled.set()
            if self.gpu:
                self.gpu.go_down(self.verdict)
        self._log_abort(headline(self.verdict))

    def fail_undiagnosed(self, why: str) -> None:
        """The last resort, so that a fault in hangless itself cannot become a hang."""
        message = f"a call on group {self.label} cannot finish, and its cause is unknown: {why}"
        self.fail(Verdict(Cause.TRANSPORT, (), sanitize(message)))

    def abort(self, reason: str, site: Site | None = None, *, interrupted: bool = False) -> None:
        """Stops this rank's calls at once. The verdict follows through the diagnosis, like any other."""
        if is_engine_thread():
            self.job.watchdog.defer(partial(self.abort, reason, site or self.job.sites.here().site))
            return
        with self.job.ledger.lock:
            if self._aborted or Event.FAIL not in TRANSITIONS[self.phase]:
                return
            self._aborted = True
            self.job.arming.exempt_this_thread(Cause.ABORTED, (self.job.rank,))
            abort = Abort(time.monotonic(), sanitize(reason), site or self.job.sites.here().site, interrupted)
            self.job.ledger.note(notes.Aborted(self._index, abort))
            if self._comm:
                self._comm.stop()
        self.job.alarm()

    def on_exception(self, error: BaseException) -> None:
        """If a signal handler raised inside a wait, the engine has stopped, and the peers must hear of it."""
        if self.gpu:
            self.gpu.on_exception(error)
        if self._comm and self._comm.stopped and not self.job.forked:
            self._adopt_latched_verdict()
            self.abort(type(error).__name__, interrupted=True)

    def await_verdict(self) -> None:
        if is_engine_thread():
            return
        self._adopt_latched_verdict()
        if self._comm and self._comm.out_of_memory:
            self.abort("it ran out of memory")
        if not self._settled.wait(_VERDICT_PATIENCE):
            self._adopt_latched_verdict()
            self.fail_undiagnosed("this rank's watchdog is not running")

    def error(self) -> Exception:
        """What to raise for a call that has failed."""
        if self.job.forked:
            return DistBackendError(
                f"hangless: group {self.label} belongs to process {self.job.me.pid}, and this "
                "is a forked child of it, such as a DataLoader worker, which cannot call its collectives."
            )
        self.await_verdict()
        if self.verdict is None:
            fate = "was replaced by a shrink" if self.has_shrunk else "has been destroyed"
            return DistBackendError(f"hangless: group {self.label} {fate}")
        with self.job.ledger.lock:
            self.job.arming.exempt_this_thread(self.verdict.cause, self.verdict.culprits)
            self.job.arming.leave_to_autograd()
        return CollectiveError(self.verdict)

    def destroy(self) -> None:
        """Graceful after a clean run, and an abort otherwise."""
        error = sys.exc_info()[1]
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        self.leave("destroyed the group", error, may_drain=error is None)

    def leave(self, how: str, error: BaseException | None = None, *, may_drain: bool) -> None:
        if self.job.forked:
            return
        try:
            for group in filter(None, (self.gpu, self)) if may_drain and not is_engine_thread() else ():
                group._drain_if_open()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self.close(self.job.departure(how, error))

    def note_successors(self, members: tuple[int, ...]) -> None:
        self.has_shrunk = True
        self.job.ledger.note(notes.Shrunk(self._index, members))

    def _drain_if_open(self) -> None:
        with self.job.ledger.lock:
            draining = self._move(Event.DRAIN)
        if draining and self._comm:
            with self.job.closing():
                self.job.drainer.drain(self._comm, self.size, self.settings.abort_timeout)

    def close(self, departure: Departure) -> None:
        """Aborts whatever is pending. It is local, and waits for no peer."""
        if is_engine_thread():
            self.job.watchdog.defer(partial(self.close, departure))
            return
        try:
            if self.gpu:
                self.gpu.close(departure)
            if self._wrapping:
                self._wrapping.flush(0 if departure.failure else self.settings.abort_timeout)
        finally:
            self._close(departure)

    def _close(self, departure: Departure) -> None:
        with contextlib.ExitStack() as afterwards, self.job.ledger.lock:
            if self.job.forked or self.phase is Phase.CLOSED:
                return
            if self.pending():
                self._adopt_latched_verdict()
            pending = self.pending()
            afterwards.callback(self.job.forget, self, departure)
            if self._wrapping:
                afterwards.callback(self._wrapping.release, time.monotonic() + self.settings.abort_timeout)
            if self.phase is not Phase.FAILED and (pending or departure.failure):
                afterwards.callback(self._log_abort, _why_closed(departure, pending))
            try:
                self._move(Event.CLOSE)
                self.departure, self._formation.cancelled = departure, True
                if pending and self.verdict is None:
                    self.verdict = abandoned(self.job.rank, self.membership, departure)
                if self._comm:
                    self._comm.stop()
                # Before the peers can see that this rank has left, so that they find out why.
                self.job.ledger.note(notes.LeftGroup(self._index, departure, *self._counts()))
            finally:
                if self._comm:
                    self._comm.close()
                self._creation = self.hook = None
                self._settled.set()

    def close_after_fork(self) -> None:
        self._formation.close_meeting()
        if self._wrapping:
            self._wrapping.close_after_fork()

    def _log_abort(self, reason: str) -> None:
        issued, completed = self._counts()
        if self.gpu and self.gpu.communicator.device is not None and issued <= completed:
            return  # Its other part has the calls to tell of.
        _log.warning(
            f"hangless: aborted group {self.label} on rank {self.job.rank}: {self._whereabouts()}, "
            f"last enqueued operation {issued}, "
            f"last completed {completed if completed >= 0 else 'none'}; reason: {reason}"
        )

    def _whereabouts(self) -> str:
        return f"engine {self._formation.engine_name}, device cpu, no stream"


def _latch(comm: Comm, verdict: Verdict) -> Verdict:
    """Fails the group on all ranks that share its memory. Returns the verdict that came first."""
    fitting = verdict.message.encode()[:MAX_VERDICT_BYTES].decode(errors="ignore")
    comm.latch(msgpack.encode(replace(verdict, message=fitting)))
    return verdict if comm.verdict is None else msgpack.decode(comm.verdict, type=Verdict)


def _why_closed(departure: Departure, pending: Sequence[Op]) -> str:
    during = f" during {departure.failure.type}" if departure.failure else ""
    calls = f" with {len(pending)} call{'s' * (len(pending) != 1)} pending" if pending else ""
    return f"this rank {departure.how}{during}{calls}"
