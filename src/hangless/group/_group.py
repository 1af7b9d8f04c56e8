"""One rank's part in one group, from its creation to its end."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from torch.distributed import DistBackendError

from hangless import _native
from hangless._options import Options, Settings
from hangless.diagnosis._abandoned import abandoned
from hangless.engines._meeting import Meeting
from hangless.engines._shm import ShmEngine
from hangless.group._errors import CollectiveError
from hangless.group._lifecycle import TRANSITIONS, Event, Phase
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._frames import storable
from hangless.record._snapshot import POINT_TO_POINT, Abort, Departure, Membership, Site
from hangless.record._verdict import Cause, Verdict, headline

if TYPE_CHECKING:
    from hangless.group._futures import Promise
    from hangless.group._job import Job

_log = logging.getLogger("hangless")
_FOREVER = 2**62
_NAP = 0.02
_HANDOUT = 0.1
# The watchdog gives a stopped group its verdict well within this, with or without the monitor.
_VERDICT_PATIENCE = 5.0


def nanoseconds(duration: timedelta) -> int:
    """To torch, zero means no limit."""
    return min(int(duration.total_seconds() * 1e9), _FOREVER) or _FOREVER


class Group:
    engine: ShmEngine  # Once formed.

    def __init__(
        self,
        job: Job,
        index: int,
        membership: Membership,
        timeout: timedelta,
        options: Options,
        settings: Settings,
    ) -> None:
        self.job = job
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
        self._index = index
        self._comm: _native.Comm | None = None
        self._creation: _native.Entry | None = None
        self._meeting: Meeting | None = None
        self._early: tuple[Verdict, float] | None = None  # A verdict that came while forming, and when.
        self._overdue = False
        self._aborted = False
        self._described: set[int] = set()
        self._settled = threading.Event()  # It has a verdict, or is closed.

    @property
    def title(self) -> str:
        description = self.membership.description
        return self.membership.name if description in ("", "undefined") else description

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

    def form(self, check: Callable[[], None] = lambda: None, memory: int | None = None) -> None:
        """Waits for all members, unless they share `memory` already. `check` may raise to give up."""
        try:
            ledger = self.job.ledger.native
            if ledger is None:
                raise DistBackendError(
                    "hangless: the default group was destroyed while another was being created"
                )
            self._creation = _native.Entry(ledger, self._index, 0, 0, self.job.sites.here().number, self.timeout_ns, 1)
            self._creation.hold()
            self._open(ledger, self._meet(self._creation, check) if memory is None else memory)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self.abort(type(error).__name__, interrupted=True)
            self.close(self.job.departure("gave up creating the group", error))
            raise

    def _meet(self, creation: _native.Entry, check: Callable[[], None]) -> int:
        address = self.job.address(f"group {self.membership.key}")
        meeting = self._meeting = Meeting(address, self.job.me, self.size, hosting=self.rank == 0)
        try:
            nap, asked = _NAP / 64, False
            while self.phase is Phase.FORMING:
                began, early = time.monotonic_ns(), self._early
                if met := meeting.poll():
                    self.job.peers.update((peer.rank, peer) for peer in met[1])
                    return met[0]
                # A rank that aborts may have had the memory a moment before this one.
                if early and (early[0].cause is not Cause.ABORTED or time.monotonic() > early[1] + _HANDOUT):
                    self._fail(early[0])
                    break
                self._overdue = creation.blocked(began)[0] >= self.timeout_ns
                if nap == _NAP and not asked:  # A member may be gone already.
                    asked = True
                    self.job.alarm()
                check()
                meeting.pause(nap)
                nap = min(2 * nap, _NAP)
            raise self.error()
        finally:
            self._meeting, self._overdue = None, False
            meeting.close()

    def _open(self, ledger: _native.Ledger, memory: int) -> None:
        job = self.job
        try:
            with self.job.ledger.lock:
                if self.phase is Phase.FORMING and self._creation:
                    self.engine = ShmEngine(
                        memory,
                        self.rank,
                        self.size,
                        ledger=ledger,
                        group=self._index,
                        alarm_fd=job.alarm_fd,
                        completion_fd=job.completer.fd,
                        sites_must_agree=self.settings.call_sites == "error",
                    )
                    self._comm = self.engine.comm
                    self._creation.finish(True)
                    self._move(Event.FORMED)
        finally:
            os.close(memory)
        if self._comm is None:
            raise self.error()
        if self._early:
            self._fail(self._early[0])
        for rank in list(job.dead):
            self.mourn(rank)

    def mourn(self, rank: int) -> None:
        """From now on, a call that is blocked on this dead rank raises the alarm."""
        if self._comm and rank in self.membership.members:
            self._comm.depart(self.membership.members.index(rank))

    def is_idle(self) -> bool:
        self._adopt_latched_verdict()
        return self.phase is Phase.OPEN and not self._aborted and not self.engine.comm.pending()

    def pending(self) -> list[_native.Op]:
        return self._comm.pending() if self._comm else []

    def tend(self) -> bool:
        """The watchdog's round. Returns whether the group is waiting for a verdict."""
        self._adopt_latched_verdict()
        if self.phase in (Phase.FAILED, Phase.CLOSED):
            return False
        for op in self.pending():
            if op.mismatch and op.id not in self._described:
                self._described.add(op.id)
                self.job.ledger.note(notes.Described(op.id, self.engine.arguments(op)))
        return self._overdue or self._aborted or bool(self._comm and self._comm.alarmed)

    def _adopt_latched_verdict(self) -> None:
        if self._comm and self.verdict is None and (verdict := self.engine.verdict()):
            self.fail(verdict)

    def needs_tending(self) -> bool:
        return False

    def fail(self, verdict: Verdict, completed: int = -1) -> None:
        """If the peers have formed the group, this rank does too, and its first call raises."""
        with self.job.ledger.lock:
            if self.phase is Phase.FORMING:
                self._early = self._early or (verdict, time.monotonic())
                return
        self._fail(verdict)

    def _fail(self, verdict: Verdict) -> None:
        with self.job.ledger.lock:
            if not self._move(Event.FAIL):
                return
            self.verdict = self.engine.latch(verdict) if self._comm else verdict
            if self._comm:
                self._comm.stop()
            self.job.had_verdict = True
            self.job.ledger.note(notes.Failed(self._index, self.verdict, time.monotonic(), *self._counts()))
            self._settled.set()
        self._log_abort(headline(self.verdict))

    def fail_undiagnosed(self, why: str) -> None:
        """The last resort, so that a fault in hangless itself cannot become a hang."""
        message = f"a call on group {self.label} cannot finish, and its cause is unknown: {why}"
        self.fail(Verdict(Cause.TRANSPORT, (), storable(message)))

    def abort(self, reason: str, site: Site | None = None, *, interrupted: bool = False) -> None:
        """Stops this rank's calls at once. The verdict follows through the diagnosis, like any other."""
        with self.job.ledger.lock:
            if self._aborted or Event.FAIL not in TRANSITIONS[self.phase]:
                return
            self._aborted = True
            abort = Abort(time.monotonic(), storable(reason), site or self.job.sites.here().site, interrupted)
            self.job.ledger.note(notes.Aborted(self._index, abort))
            if self._comm:
                self._comm.stop()
        self.job.alarm()

    def on_exception(self, error: BaseException) -> None:
        """If a signal handler raised inside a wait, the engine has stopped, and the peers must hear of it."""
        if self._comm and self._comm.stopped and not self.job.forked:
            self._adopt_latched_verdict()
            self.abort(type(error).__name__, interrupted=True)

    def await_verdict(self) -> None:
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
            with self.job.ledger.lock:
                draining = may_drain and self._move(Event.DRAIN)
            if draining:
                with self.job.closing():
                    self._drain(self.engine.comm)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self.close(self.job.departure(how, error))

    def note_successors(self, members: tuple[int, ...]) -> None:
        self.has_shrunk = True
        self.job.ledger.note(notes.Shrunk(self._index, members))

    def _drain(self, comm: _native.Comm) -> None:
        deadline = time.monotonic() + self.settings.abort_timeout
        for op in comm.pending():
            # Not counted as a wait: a receive that was posted and never needed is nobody's fault.
            while (left := deadline - time.monotonic()) > 0:
                stranded = self._is_stranded(op, comm.departed)
                if op.wait(int(min(left, _NAP) * 1e9), False) != layout.PENDING or stranded:
                    break

    def _is_stranded(self, op: _native.Op, departed: int) -> bool:
        if layout.KINDS[op.kind] not in POINT_TO_POINT:
            return False
        return (
            departed.bit_count() >= self.size - 1
            if op.peer == layout.NO_PEER
            else bool(departed >> op.peer & 1)
        )

    def close(self, departure: Departure) -> None:
        """Aborts whatever is pending. It is local, and waits for no peer."""
        with contextlib.ExitStack() as afterwards, self.job.ledger.lock:
            if self.job.forked or self.phase is Phase.CLOSED:
                return
            if self.pending():
                self._adopt_latched_verdict()
            pending = self.pending()
            afterwards.callback(self.job.forget, self, departure)
            if self.phase is not Phase.FAILED and (pending or departure.failure):
                afterwards.callback(self._log_abort, _why_closed(departure, pending))
            try:
                self._move(Event.CLOSE)
                self.departure = departure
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
        if self._meeting:
            self._meeting.close()

    def _log_abort(self, reason: str) -> None:
        issued, completed = self._counts()
        _log.warning(
            f"hangless: aborted group {self.label} on rank {self.job.rank}: engine {ShmEngine.NAME}, "
            f"device {ShmEngine.DEVICE}, no stream, last enqueued operation {issued}, "
            f"last completed {completed if completed >= 0 else 'none'}; reason: {reason}"
        )


def _why_closed(departure: Departure, pending: Sequence[_native.Op]) -> str:
    during = f" during {departure.failure.type}" if departure.failure else ""
    calls = f" with {len(pending)} call{'s' * (len(pending) != 1)} pending" if pending else ""
    return f"this rank {departure.how}{during}{calls}"
