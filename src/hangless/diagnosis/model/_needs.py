"""The nodes of the wait graph: a pending call, and what it needs from other ranks."""

from __future__ import annotations

from dataclasses import dataclass, field

from hangless.record._snapshot import Operation


@dataclass(eq=False, slots=True)
class Need:
    """What a pending call needs from other ranks before it can finish.

    All ranks in one collective share one need. Needs are compared by identity.
    """

    ranks: tuple[int, ...]
    """The ranks that have yet to make their side of the call."""
    any_one: bool = False
    """One of them is enough, as for a receive from anyone.

    The waiting rank is then listed too, so that all such receives in a group can share the need.
    """
    present: dict[int, Operation | None] = field(default_factory=dict)
    """Once no rank is missing: those that still have to move data, and their calls where known."""
    silent: tuple[int, ...] = ()
    """Silent ranks that it may need. Only with `any_one` are they among `ranks`."""
    since: float = 0.0
    """The last change on the needed ranks.

    A wait that was last seen blocked before this time may have been met since, by a send or receive that is
    already over.
    """
    queued: dict[int, Operation] = field(default_factory=dict)
    """Those of `ranks` whose host has made the call, but whose CUDA stream has not reached it.

    Each comes with that call, or with the oldest pending call of its group.
    """
    is_uncertain: bool = False
    """The need stands for sends and receives that may end only together, so some of `ranks` may be done."""
    waits: list[Wait] = field(default_factory=list)
    """The calls that have this need."""

    def blocking_call_id(self, rank: int) -> int:
        """The id of the started call that this rank's queued one is known to be behind, or 0."""
        call = self.queued[rank]
        return call.offered if call.queued else call.id


@dataclass(eq=False, slots=True)
class Wait:
    """A pending call of a rank that is neither gone nor silent."""

    rank: int
    call: Operation
    need: Need
    blocked_at: float
    """When it was last seen blocked. For a call behind others in its group, the oldest one's time counts."""
    waited: float
    """How long it has been blocked, taken from the oldest call in the same way."""

    @property
    def blocking(self) -> bool:
        """Whether a thread or a CUDA stream is blocked on it."""
        return bool(self.call.waiters or self.call.timed_waiters)

    @property
    def may_block(self) -> bool:
        """Like `blocking`, but also if a CUDA stream may wait for it unseen, as through its future."""
        return self.blocking or (self.call.on_stream and self.call.has_future)

    @property
    def has_own_timeout(self) -> bool:
        """Whether a thread waits for it with a timeout, and so will run again whatever happens."""
        return bool(self.call.timed_waiters) and not self.call.on_stream

    @property
    def broken(self) -> bool:
        """Whether the engine gave up on it with an error, such as a closed connection."""
        return bool(self.call.error) and not self.call.mismatch
