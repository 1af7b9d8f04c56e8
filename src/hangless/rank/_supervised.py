"""The state of one group on one rank: its phase, its verdict, and how the rank left it.

A failure always takes the same path. A call that cannot finish stops and wakes the watchdog. The
watchdog gets a verdict from the diagnosis and calls `fail`. The waiting thread then raises `error()`.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from torch.distributed import DistBackendError

from hangless import _native
from hangless.diagnosis import _text as text
from hangless.diagnosis._abandoned import abandoned
from hangless.rank._call_source import CallSource
from hangless.rank._context import RankContext
from hangless.rank._errors import CollectiveError
from hangless.rank._lifecycle import TRANSITIONS, Event, Phase
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._frames import sanitize
from hangless.record._snapshot import Abort, Departure, Membership, Site
from hangless.record._verdict import UNKNOWN_CAUSE, Cause, Verdict

_log = logging.getLogger("hangless")
# A call that a peer has finished gets this long to finish here too, and is then failed by the verdict.
# Its last bytes are already on their way.
_FINISH_TIMEOUT = 0.5
# After this, a thread whose call has stopped fails the group without a diagnosis. A watchdog that runs
# delivers a verdict much sooner, with or without the monitor.
_VERDICT_TIMEOUT = 5.0


class GroupOwner(Protocol):
    """Whoever serves a group's calls. Supervision decides when a group ends, and its owner how."""

    def apply_verdict(self, verdict: Verdict) -> None:
        """Fails the group, which includes `mark_failed`."""

    def drain(self) -> None:
        """Gives the pending calls a bounded time to finish."""

    def close(self, departure: Departure) -> None:
        """Ends the group on this rank, which includes `mark_closed`."""

    def close_after_fork(self) -> None:
        """In a forked child, closes the parent's descriptors."""

    def log_abort(self, reason: str) -> None:
        """Tells the user that the group was aborted, through `SupervisedGroup.log_abort`."""


class ErrorListener(Protocol):
    """Hears which thread knows of a failure already, so that it is not interrupted with the same one."""

    def on_abort(self, global_rank: int) -> None:
        """This thread is aborting a group. The caller holds the job lock."""

    def on_raise(self, verdict: Verdict) -> None:
        """This thread is about to raise the verdict. The caller holds the job lock."""


class EarlyVerdict(NamedTuple):
    """A verdict that came while the group was still forming."""

    verdict: Verdict
    has_formed_elsewhere: bool
    """If so, it must form here too, so that on every rank it is the first call that raises."""


class SupervisedGroup:
    """One rank's membership of one group, as the watchdog sees it."""

    def __init__(
        self,
        context: RankContext,
        index: int,
        membership: Membership,
        *,
        listener: ErrorListener,
        must_defer: Callable[[], bool],
        on_closed: Callable[[SupervisedGroup, Departure], None],
    ) -> None:
        """`must_defer` says whether the current thread is one that moves calls.

        The garbage collector can run a program's finalizer on such a thread, which would then wait for
        itself. What it asks for is left to the watchdog.
        """
        self.context = context
        self.index = index
        """The group's number in this rank's ledger."""
        self.membership = membership
        self.rank = membership.members.index(context.rank)
        """This rank's number within the group."""
        self.size = len(membership.members)
        self.owner: GroupOwner | None = None
        """Set by the owner. Closing clears it, so that this object does not keep its owner alive."""
        self.calls: CallSource | None = None
        """Set by the owner, once there is something to issue calls on."""
        self.phase = Phase.FORMING
        self.verdict: Verdict | None = None
        self.early_verdict: EarlyVerdict | None = None
        self.departure: Departure | None = None
        self.has_shrunk = False
        self.creation_needs_verdict = False
        """Set by the thread that forms the group, once it has timed out or met an error."""
        self.has_gpu_fault = False
        """Set once one of its calls has met a fault of this rank's GPU, and that has been reported."""
        self._listener = listener
        self._must_defer = must_defer
        self._on_closed = on_closed
        self._creation: _native.Entry | None = None
        self._is_aborted = False
        self._failed_or_closed = threading.Event()

    @property
    def label(self) -> str:
        """The group's name, as messages quote it."""
        return f'"{text.clean(self.membership.title, 100)}"'

    @property
    def is_running(self) -> bool:
        """Whether it has formed, and has neither failed nor been closed."""
        return self.phase in (Phase.OPEN, Phase.DRAINING)

    def is_idle(self) -> bool:
        """Whether it is healthy and has no call pending."""
        self._adopt_latched_verdict()
        return self.phase is Phase.OPEN and not self._is_aborted and not self._count_pending()

    def _move(self, event: Event) -> bool:
        """Returns whether the event applies in this phase. The caller holds the job lock."""
        following = TRANSITIONS[self.phase].get(event)
        self.phase = following or self.phase
        return following is not None

    def _count_pending(self) -> int:
        return self.calls.count_pending() if self.calls else 0

    def issued_and_completed(self) -> tuple[int, int]:
        """The numbers of the last collectives issued and finished. Creating the group is number 0."""
        return (self.calls.issued, self.calls.completed) if self.calls else (0, -1)

    # Forming

    def record_creation(self, ledger: _native.Ledger, timeout_ns: int) -> _native.Entry:
        """Writes the group's creation to the ledger as operation 0, with this thread waiting for it."""
        site = self.context.sites.here().number
        creation = self._creation = _native.Entry(ledger, self.index, 0, layout.CREATE, site, timeout_ns, 1)
        creation.hold()  # It stays in the ring for as long as the group is open.
        return creation

    def mark_formed(self, creation: _native.Entry) -> None:
        """Opens the group for calls. The caller holds the job lock."""
        creation.finish(True)
        self._move(Event.FORMED)

    def mark_open(self) -> None:
        """Opens a group that torch forms. No thread of ours is there to apply an early verdict."""
        with self.context.ledger.lock:
            self._move(Event.FORMED)

    # What the watchdog calls

    def poll(self) -> bool:
        """Brings the ledger up to date. Returns whether the group is waiting for a verdict."""
        self._adopt_latched_verdict()
        if self.phase in (Phase.FAILED, Phase.CLOSED):
            return False
        if self.calls:
            self.calls.poll()
        has_stuck_call = self.calls is not None and self.calls.needs_verdict
        return self.creation_needs_verdict or self.has_gpu_fault or self._is_aborted or has_stuck_call

    def needs_polling(self) -> bool:
        """Whether it has calls that no other thread may be polling."""
        return self.calls is not None and self.calls.needs_polling

    def mark_rank_dead(self, global_rank: int) -> None:
        """Makes any call that waits for this rank wake the watchdog."""
        if self.calls and global_rank in self.membership.members:
            self.calls.mark_rank_dead(self.membership.members.index(global_rank))

    # Failing

    def fail(self, verdict: Verdict, completed: int = -1) -> None:
        """Fails the group, unless it has failed already.

        `completed` is the last operation that any member has finished. Those up to it may first finish
        here too, so that all ranks raise from the same call.
        """
        owner = self.owner  # First: if this half is closed during the wait below, the other must still fail.
        with self.context.ledger.lock:
            if self.phase is Phase.FORMING:  # The thread that forms the group applies it.
                self.early_verdict = self.early_verdict or EarlyVerdict(verdict, completed >= 0)
                return
        # Without the lock, which the threads that finish those calls need.
        if self.calls and self.verdict is None and not self.has_gpu_fault:
            self.calls.finish_up_to(completed, time.monotonic() + _FINISH_TIMEOUT)
        if owner:
            owner.apply_verdict(verdict)

    def fail_undiagnosed(self, why: str) -> None:
        """Fails the group with no culprit. This keeps a fault in hangless itself from becoming a hang."""
        message = text.compose(
            f"a call on group {self.label} {UNKNOWN_CAUSE}: {why}",
            ["Read the other ranks' output, and run hangless explain on this host."],
        )
        self.fail(Verdict(Cause.TRANSPORT, (), message))

    def mark_failed(self, verdict: Verdict) -> Verdict | None:
        """Latches the verdict, stops the calls and notes it. The caller holds the job lock.

        Returns the verdict that stands, which may be a peer's. None if the group had ended already.
        """
        if not self._move(Event.FAIL):
            return None
        # Before the calls stop, so that each thread that they wake finds the verdict.
        self.verdict = self.calls.latch(verdict) if self.calls else verdict
        if self.calls:
            self.calls.stop()
        self.context.had_verdict = True
        self.context.links.on_verdict(self.verdict)
        failed = notes.Failed(self.index, self.verdict, time.monotonic(), *self.issued_and_completed())
        self.context.ledger.note(failed)
        self._failed_or_closed.set()  # Last: a thread that this wakes may end the process.
        return self.verdict

    def _adopt_latched_verdict(self) -> None:
        """Takes over a verdict that a peer has latched in the group's memory."""
        if self.calls and self.verdict is None:
            latched = self.calls.latched_verdict()
            if latched:
                self.fail(latched)

    def abort(self, reason: str, site: Site | None = None, *, interrupted: bool = False) -> None:
        """Stops this rank's calls at once. The verdict follows through the diagnosis, like any other."""
        context = self.context
        if self._must_defer():
            context.defer(partial(self.abort, reason, site or context.sites.here().site))
            return
        with context.ledger.lock:
            if self._is_aborted or Event.FAIL not in TRANSITIONS[self.phase]:
                return
            self._is_aborted = True
            self._listener.on_abort(context.rank)
            abort = Abort(time.monotonic(), sanitize(reason), site or context.sites.here().site, interrupted)
            # Before the calls stop, so that a diagnosis which sees them stopped also sees why.
            context.ledger.note(notes.Aborted(self.index, abort))
            if self.calls:
                self.calls.stop()
        context.alarm()

    def on_exception(self, error: BaseException) -> None:
        """Tells the peers if an exception inside a wait, as from a signal handler, has stopped the calls."""
        if self.calls and self.calls.is_stopped and not (self.context.forked or self.has_gpu_fault):
            self._adopt_latched_verdict()  # If that is what stopped them, this rank is not at fault.
            self.abort(type(error).__name__, interrupted=True)

    def ends_within(self, seconds: float) -> bool:
        """Waits at most this long for the group to fail or be closed. Returns whether it has."""
        return self._failed_or_closed.wait(seconds)

    def await_verdict(self) -> None:
        """Waits until the group, whose calls have stopped, has its verdict or is closed."""
        if self._must_defer():
            return
        self._adopt_latched_verdict()
        if self.calls and self.calls.is_out_of_memory:
            self.abort("it ran out of memory")
        if not self._failed_or_closed.wait(_VERDICT_TIMEOUT):
            self._adopt_latched_verdict()
            self.fail_undiagnosed("this rank's watchdog is not running")

    def error(self) -> Exception:
        """The exception to raise for a call that has failed. It waits for the verdict."""
        if self.context.forked:
            return DistBackendError(
                f"hangless: group {self.label} belongs to process {self.context.me.pid}, and this "
                "is a forked child of it, such as a DataLoader worker, which cannot call its collectives. "
                "Make the call in the parent."
            )
        self.await_verdict()
        if self.verdict is None:
            if self.has_shrunk:
                fate = "was replaced by a shrink. Use the group that the shrink returned."
            else:
                fate = "has been destroyed. Destroy it only after its last call, or create a new one."
            return DistBackendError(f"hangless: group {self.label} {fate}")
        with self.context.ledger.lock:
            self._listener.on_raise(self.verdict)
        return CollectiveError(self.verdict)

    def log_abort(self, engine_state: str, reason: str) -> None:
        """Logs that the group was aborted. `engine_state` says which engine, device and streams it used."""
        issued, completed = self.issued_and_completed()
        has_failed = self.departure is None or self.departure.failure is not None
        # `hangless run` prints a failure once for the whole job.
        _log.log(
            logging.INFO if has_failed and self.context.info.launcher_speaks else logging.WARNING,
            f"hangless: aborted group {self.label} on {text.ranks([self.context.rank])}: {engine_state}, "
            f"last enqueued operation {issued}, "
            f"last completed {completed if completed >= 0 else 'none'}; reason: {text.clean(reason, 400)}. "
            f"{self._after_abort()}",
        )

    def _after_abort(self) -> str:
        """The next step with which the abort line ends."""
        if self.departure is None:
            return "For the whole verdict, read the CollectiveError or run hangless explain."
        if self.departure.failure:
            return "Start with that exception."
        return "Wait for all asynchronous work before leaving a group."

    # Leaving

    def leave(self, how: str, error: BaseException | None = None, *, may_drain: bool) -> None:
        """Closes the group, and before that lets its pending calls finish if `may_drain`."""
        owner = self.owner
        if owner is None or self.context.forked:
            return
        try:
            if may_drain and not self._must_defer():
                owner.drain()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            owner.close(self.context.departure(how, error))

    def note_successors(self, members: tuple[int, ...]) -> None:
        """Records which ranks go on together after a shrink."""
        self.has_shrunk = True
        self.context.ledger.note(notes.Shrunk(self.index, members))

    def mark_draining(self) -> bool:
        """Begins a graceful end. False if the group is not open, and so has nothing to wait for."""
        with self.context.ledger.lock:
            return self._move(Event.DRAIN)

    def mark_closed(self, departure: Departure, release_timeout: float) -> None:
        """Fails what is pending, and leaves the group. No peer can hold that up beyond the timeout."""
        # The callbacks run after this block, the last one first, and each even if another raises.
        with contextlib.ExitStack() as afterwards, self.context.ledger.lock:
            if self.context.forked or self.phase is Phase.CLOSED:
                return
            if self._count_pending():
                self._adopt_latched_verdict()  # It explains the pending calls better than this departure.
            pending = self._count_pending()
            # Last, since a child that is forked before the release must still reach the owner.
            afterwards.callback(self._forget_owner)
            afterwards.callback(self._on_closed, self, departure)
            if self.calls:
                afterwards.callback(self.calls.release, time.monotonic() + release_timeout)
            is_abort = self.phase is not Phase.FAILED and (pending or departure.failure)
            if is_abort and self.owner:
                afterwards.callback(self.owner.log_abort, _why_closed(departure, pending))
            try:
                self._move(Event.CLOSE)
                self.departure = departure
                if pending and self.verdict is None:
                    self.verdict = abandoned(self.context.rank, self.membership, departure)
                if self.calls:
                    self.calls.stop()
                # Before `close` lets the peers see that this rank has left, so that they find out why.
                self.context.ledger.note(notes.LeftGroup(self.index, departure, *self.issued_and_completed()))
            finally:
                if self.calls:
                    self.calls.close()
                self._creation = None
                self._failed_or_closed.set()

    def _forget_owner(self) -> None:
        self.owner = None


def _why_closed(departure: Departure, pending: int) -> str:
    reason = f"this rank {departure.how}"
    if departure.failure:
        reason += f" during {departure.failure.type}"
    if pending:
        reason += f" with {pending} {'call' if pending == 1 else 'calls'} pending"
    return reason
