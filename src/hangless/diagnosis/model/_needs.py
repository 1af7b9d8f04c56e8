"""A pending call, and what it needs from other ranks."""

from __future__ import annotations

from dataclasses import dataclass, field

from hangless.record._snapshot import Operation


@dataclass(eq=False, slots=True)
class Need:
    ranks: tuple[int, ...]
    """Those that have yet to make their side of the call."""
    any_one: bool = False
    """One of them is enough. The waiting rank is listed too, so that the need can be shared."""
    present: dict[int, Operation | None] = field(default_factory=dict)
    """With no rank missing: those that still have to move data, and their calls where known."""
    unseen: tuple[int, ...] = ()
    """Silent ranks that it may need. Only with `any_one` are they among `ranks`."""
    since: float = 0.0
    """A look before this time may have missed a send or receive that is over by now."""
    queued: dict[int, Operation] = field(default_factory=dict)
    """Of `ranks`, those whose host has made the call: each with it, or with its group's oldest."""
    is_uncertain: bool = False
    """It stands for sends and receives that may end only together, so some of `ranks` may be done."""
    waits: list[Wait] = field(default_factory=list)

    def blocking_call_id(self, rank: int) -> int:
        """The id of the started call that this rank's queued one is known to be behind, or 0."""
        call = self.queued[rank]
        return call.offered if call.queued else call.id


@dataclass(eq=False, slots=True)
class Wait:
    """A pending call of a rank that is still there, and can be seen."""

    rank: int
    call: Operation
    need: Need
    blocked_at: float
    waited: float
    """Like `blocked_at`, taken from the group's oldest call if this one is queued behind it."""

    @property
    def blocking(self) -> bool:
        return bool(self.call.waiters or self.call.timed_waiters)

    @property
    def has_own_timeout(self) -> bool:
        return bool(self.call.timed_waiters) and not self.call.on_stream

    @property
    def broken(self) -> bool:
        return bool(self.call.error) and not self.call.mismatch
