"""One part of a watched group: the calls that have one count, and the end of them."""

from __future__ import annotations

from typing import Protocol

from msgspec.structs import replace

from hangless import _native
from hangless.rank._job import Job
from hangless.rank._lifecycle import Phase
from hangless.rank._supervised import SupervisedGroup
from hangless.record import _layout as layout
from hangless.record._snapshot import Departure, Membership
from hangless.record._verdict import Verdict
from hangless.watch._copied_calls import CopiedCalls
from hangless.watch._errors import PeerError
from hangless.watch._open_call import OpenCall, Record

# After torch has raised on a rank that only waited, that rank waits this long at most for the verdict. Most
# come in a tenth of a second, but a broken connection that no rank explains takes 2.5 s.
_VERDICT_TIMEOUT = 3.0


class PartSampler(Protocol):
    """What a part needs of the sampler, which describes the members."""

    def sample_in_full(self, since: float = ...) -> None: ...
    def alert(self) -> None: ...
    def check(self) -> None: ...


class _NoListener:
    """The `ErrorListener` of a group whose verdict is raised nowhere."""

    def on_abort(self, global_rank: int) -> None: ...
    def on_raise(self, verdict: Verdict) -> None: ...


class Part:
    """The `GroupOwner` and `CallSource` of one supervised group. It stops no call, since it runs none.

    A watched group has a part for the CPU, which also has its creation. It may have one for NCCL, and one for
    its monitored barriers.
    """

    needs_polling = False
    is_out_of_memory = False

    def __init__(self, job: Job, membership: Membership, sampler: PartSampler) -> None:
        self.context = job.context
        self.supervised = SupervisedGroup(
            job.context,
            job.registry.next_index(),
            replace(membership, watched=True),
            listener=_NoListener(),
            must_defer=lambda: False,
            on_closed=job.on_group_closed,
        )
        self.copied: CopiedCalls | None = None
        self.shares_count_with: Part | None = None
        """The group's part for NCCL, if torch numbers the collectives of both together."""
        self.is_unreadable = False
        """It has collectives that no recorder shows."""
        self.waits: set[OpenCall] = set()
        """The calls that a wrapper has recorded, and that a thread waits for or that have failed."""
        self.direct_issued = membership.issued
        self.direct_completed = membership.completed
        """The counts of the collectives that a wrapper has recorded."""
        self.departure: Departure | None = None
        """Set if the rank has left, but that is to be noted only with the next sample."""
        self.is_stopped = False
        self._last_direct: _native.Entry | None = None
        self._ends_cleanly = False
        self._sampler = sampler
        self.supervised.owner = self
        self.supervised.calls = self
        self.supervised.mark_open()
        job.registry.note_joined(self.supervised)
        job.registry.add(self.supervised)

    def begin_collective(self, kind: int, timeout: int, *, is_wait_certain: bool) -> OpenCall | None:
        """Records a collective that no recorder has, and that this thread is about to block in."""
        native = self.context.ledger.native
        if native is None or self.is_stopped:
            return None
        self.direct_issued += 1
        site = self.context.sites.here().number
        record = Record(self.supervised.index, self.direct_issued, kind, site, timeout)
        call = OpenCall(self.context.ledger, native, record)
        call.set_waiters(int(is_wait_certain), int(not is_wait_certain))
        self.waits.add(call)
        return call

    def fail_and_await_verdict(self, call: OpenCall, error: PeerError) -> None:
        """For a call that a wrapper has recorded, and for which torch has raised."""
        with self.context.ledger.lock:  # Or a verdict could come in between, and leave the record pending.
            if self.is_stopped:
                self.waits.discard(call)
                call.entry.finish(False)
                return
            self.waits.add(call)
            call.fail(error)
        self._sampler.sample_in_full()  # Others may wait for this rank in a collective.
        self.await_verdict()

    def end_collective(self, call: OpenCall, *, is_done: bool) -> None:
        self.waits.discard(call)
        if is_done and call.entry.hold():
            self._last_direct = call.entry
            self.direct_completed = call.record.seq
        call.entry.finish(is_done)

    def is_just_being_created(self, seconds: float) -> bool:
        """Whether the group's creation is under way, and has not yet waited this long."""
        return any(
            call.record.kind == layout.CREATE and call.waited < seconds * 1e9 for call in list(self.waits)
        )

    @property
    def has_collectives_on_gloo(self) -> bool:
        """Whether any is pending on record, and has no verdict."""
        copied = None if self.is_stopped else self.copied
        return bool(copied and copied.pending and not copied.reader.recorder.is_on_streams)

    def open_calls(self) -> list[OpenCall]:
        """A copy, so that the wrappers need no lock."""
        return [*self.waits, *(list(self.copied.pending.values()) if self.copied else ())]

    def await_verdict(self) -> None:
        """Holds up a thread whose call has failed. If the rank ended first, it could get the blame."""
        self.context.alarm()
        if not self.supervised.ends_within(_VERDICT_TIMEOUT):
            self.supervised.fail_undiagnosed("torch has given up on it, and the diagnosis gave no verdict")

    # The methods of `CallSource`.

    @property
    def issued(self) -> int:
        return max(self.direct_issued, self.copied.issued if self.copied else -1)

    @property
    def completed(self) -> int:
        # Torch finishes the pending calls of a group that is destroyed, and Gloo marks a call only after it
        # has returned. So a rank that leaves in good order is taken to have done its part in all.
        if self._ends_cleanly and self.direct_completed >= 0:
            return self.issued
        return self.copied.completed if self.copied and self.direct_completed >= 0 else self.direct_completed

    @property
    def needs_verdict(self) -> bool:
        return any(call.error for call in self.open_calls())

    def count_pending(self) -> int:
        """None count, since leaving does not cut them short."""
        return 0

    def poll(self) -> None:
        """The sampler does the work on its own thread, so that it cannot hold up the watchdog."""
        self._sampler.check()

    def mark_rank_dead(self, group_rank: int) -> None:
        self._sampler.alert()

    def finish_up_to(self, completed: int, deadline: float) -> None:
        """Does nothing: a verdict stops no call."""

    def latch(self, verdict: Verdict) -> Verdict:
        return verdict

    def latched_verdict(self) -> Verdict | None:
        return None

    def stop(self) -> None:
        """Later calls get no record. After a verdict, a call that is still blocked stays on record."""
        with self.context.ledger.lock:
            self.is_stopped = True
            is_closed = self.supervised.phase is Phase.CLOSED
            for call in list(self.waits):
                if call.error or is_closed:
                    self.waits.discard(call)
                    call.entry.finish(False)
            if self.copied and (is_closed or self.needs_verdict):
                self.copied.end(self._ends_cleanly)

    def release(self, deadline: float) -> None:
        self._last_direct = None

    # The methods of `GroupOwner`. `close` serves both protocols.

    def apply_verdict(self, verdict: Verdict) -> None:
        with self.context.ledger.lock:
            self.supervised.mark_failed(verdict)

    def drain(self) -> None:
        """Does nothing: torch waits for its calls itself."""

    def close(self, departure: Departure | None = None) -> None:
        """Notes that the rank has left. As a `CallSource`, which gets no departure, it has nothing to do."""
        if departure is None:
            return
        departure = self.departure or departure
        try:
            # After the departure's time, which tells a reader that no call is missing.
            self._sampler.sample_in_full(since=departure.at)
        finally:
            self._ends_cleanly = departure.failure is None and not self.needs_verdict
            self.supervised.mark_closed(departure, 0.0)

    def close_after_fork(self) -> None:
        self.is_stopped = True

    def log_abort(self, reason: str) -> None:
        """Does nothing: hangless has aborted nothing."""
